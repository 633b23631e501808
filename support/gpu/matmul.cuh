// The two matmuls that attention is made of, each done by one warp on the tensor cores.
// flash.cu draws an `mma`'s operands. With fp32, a register holds one element and k runs to 8, and
// all that speaks of corrections or short sums is for that.
#pragma once
#include "support/gpu/tile.cuh"

namespace flash::TARGET {

using Operand = uint32_t[4];  // one A, or the Bs for 16 columns of the result

// What the tensor cores leave unread of a float.
DEVICE uint32_t low_part(uint32_t x) {
  return std::bit_cast<uint32_t>(std::bit_cast<float>(x) - std::bit_cast<float>(to_tf32(x)));
}

// TF32 has 11 bits. Two correction terms, made with the bits that it drops, bring that to about 21.
template <class T>
inline constexpr bool has_corrections = is_fp32<T> && mma_reads_tf32;
enum MmaTerms { correction_terms = 1, main_term = 2, all_terms = 3 };

// Adds A B to 16 columns of C. Each B that is fetched serves all of C's rows: shared memory is too
// slow to keep the tensor cores busy otherwise. A `mirrored` Bᵀ Aᵀ has the same bits as A B.
template <class T, bool mirrored = false, int Rows, int N>
DEVICE void accumulate(Fragment<Rows, N>& C, int column, const Operand (&a)[Rows / 16],
                       const Operand& b, MmaTerms terms = all_terms) {
  UNROLL for (int m = 0; m < Rows / 16; m++) {
    UNROLL for (int half = 0; half < 2; half++) {
      float* c = &C(2 * m, column / 4 + 2 * half);
      const uint32_t b0 = b[2 * half], b1 = b[2 * half + 1];
      if (has_corrections<T> && (terms & correction_terms)) {
        const Operand a_low = {low_part(a[m][0]), low_part(a[m][1]), low_part(a[m][2]),
                               low_part(a[m][3])};
        if (!mirrored) mma<T>(c, a_low, b0, b1);
        mma<T>(c, a[m], low_part(b0), low_part(b1));
        if (mirrored) mma<T>(c, a_low, b0, b1);
      }
      if (terms & main_term) mma<T>(c, a[m], b0, b1);
    }
  }
}

// Calls add_to(sum) to add to N columns of C, from `column` on. The tensor cores round their sums
// toward zero, and with fp32 that bias would show in a long sum. So with fp32 `sum` starts from
// zero, and is then added to C in the ordinary way. With 16 bits it is only C under another name.
template <class T, int N, int Rows, int D, class AddTo>
DEVICE void short_sum(Fragment<Rows, D>& C, int column, AddTo add_to) {
  if constexpr (is_fp32<T>) {
    Fragment<Rows, N> sum = {};
    add_to(sum);
    for_each(sum, [&](int r, int c) { C(r, column / 4 + c) += sum(r, c); });
  } else {
    add_to(C);
  }
}

// A Bᵀ, as in S = Q Kᵀ. Each lane gives `load_matrices` (ldmatrix) the address of a piece's row.
template <bool mirrored = false, class T, int Rows, int N, int D>
DEVICE Fragment<Rows, N> multiply_transposed(Tile<T, Rows, D>& A, Tile<T, N, D>& B) {
  constexpr int chunks = is_fp32<T> ? 16 : D / per_chunk<T>;  // in one short sum
  Fragment<Rows, N> C = {};
  ROLLED for (int first = 0; first < D / per_chunk<T>; first += chunks) {
    short_sum<T, N>(C, 0, [&](Fragment<Rows, N>& sum) {
      // An error in S is exponentiated. So the corrections go first, while the sum is small too.
      UNROLL for (int terms = has_corrections<T> ? correction_terms : main_term; terms <= main_term;
                  terms++) {
        UNROLL for (int k = 0; k < chunks; k += 2) {
          Operand a[Rows / 16], b;
          UNROLL for (int m = 0; m < Rows / 16; m++) {
            load_matrices<false>(a[m], A.at(16 * m, k, lane() % 16, lane() / 16) + first);
          }
          UNROLL for (int n = 0; n < N; n += 16) {
            const Chunk* row = B.at(n, k, lane() % 8 + lane() / 16 * 8, lane() / 8 % 2);
            load_matrices<false>(b, row + first);
            accumulate<T, mirrored>(sum, n, a, b, MmaTerms(terms));
          }
        }
      }
    });
  }
  return C;
}

// The m-th 16 rows of P, from column k on, as an A. With fp32, `mma` takes a lane's two columns to
// be c and c + 4, not 2 c and 2 c + 1. A sum can go in any order, so long as B's rows follow suit.
template <class T, int Rows, int N>
DEVICE void to_operand(Operand& a, const Fragment<Rows, N>& P, int m, int k) {
  UNROLL for (int i = 0; i < 4; i++) {
    const int r = 2 * m + i % 2;
    if constexpr (is_fp32<T>) {
      a[i] = std::bit_cast<uint32_t>(P(r, k / 4 + i / 2));
    } else {
      a[i] = pack<T>(P(r, k / 4 + i / 2 * 2), P(r, k / 4 + i / 2 * 2 + 1));
    }
  }
}

// The rows of a tile from k on, and 16 columns from n on, as Bs. `load_matrices` can transpose
// only 16-bit elements.
template <class T, int Rows, int D>
DEVICE void load_transposed(Operand& b, Tile<T, Rows, D>& B, int k, int n) {
  if constexpr (is_fp32<T>) {
    UNROLL for (int i = 0; i < 4; i++) {
      const float* element = B.element(k, n + i / 2 * 8, column_of(i % 2), lane() / 4);
      b[i] = std::bit_cast<uint32_t>(load_shared(element));
    }
  } else {
    load_matrices<true>(b, B.at(k, n / per_chunk<T>, lane() % 16, lane() / 16));
  }
}

// C += P B, as in O += P V. P is rounded to T on the way.
template <class T, int Rows, int N, int D>
DEVICE void multiply_add(Fragment<Rows, D>& C, const Fragment<Rows, N>& P, Tile<T, N, D>& B) {
  constexpr int columns = is_fp32<T> ? 32 : D;  // at a time, since a sum from zero takes registers
  UNROLL for (int first = 0; first < D; first += columns) {
    short_sum<T, columns>(C, first, [&](Fragment<Rows, columns>& sum) {
      UNROLL for (int k = 0; k < N; k += 2 * per_chunk<T>) {
        Operand a[Rows / 16], b;
        UNROLL for (int m = 0; m < Rows / 16; m++) to_operand<T>(a[m], P, m, k);
        UNROLL for (int n = 0; n < columns; n += 16) {
          load_transposed(b, B, k, first + n);
          accumulate<T>(sum, n, a, b);
        }
      }
    });
  }
}

// C += A B, or Aᵀ B from A's column `a_column` on, for N of B's columns from `b_column` on. Both
// are tiles of a 16-bit T, and the sum has as many terms as B has rows.
template <bool transposed, class T, int Rows, int N, int Terms, int D>
DEVICE void multiply_add_tiles(Fragment<Rows, N>& C, auto& A, int a_column, Tile<T, Terms, D>& B,
                               int b_column) {
  UNROLL for (int k = 0; k < Terms; k += 16) {
    Operand a[Rows / 16], b;
    UNROLL for (int m = 0; m < Rows / 16; m++) {
      const int down = lane() % 8 + lane() / 16 * 8, across = a_column / 8 + lane() / 8 % 2;
      load_matrices<transposed>(
          a[m], transposed ? A.at(k, 2 * m, down, across)
                           : A.at(16 * m, (a_column + k) / 8, lane() % 16, lane() / 16));
    }
    UNROLL for (int n = 0; n < N; n += 16) {
      load_matrices<true>(b, B.at(k, n / 8, lane() % 16, b_column / 8 + lane() / 16));
      accumulate<T>(C, n, a, b);
    }
  }
}

}  // namespace flash::TARGET
