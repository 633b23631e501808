// The two matrix products that attention is made of, by one warp on the tensor cores.
//
// One `mma` adds A (16 × 16) times B (16 × 8) to a 16 × 8 slice of a fragment. Its operands are
// made of 8 × 8 blocks. A block is one register, in which lane 4 r + c has two neighbours of row r:
//
//          a block              A: 4 registers       Bᵀ: 2 registers       the result
//      k  0 1 2 3 4 5 6 7        k 0-7  8-15           k 0-7  8-15           n 0-7
//   row 0 │ 0 │ 1 │ 2 │ 3 │     ┌─────┬─────┐         ┌─────┬─────┐        ┌───────┐
//   row 1 │ 4 │ 5 │ 6 │ 7 │ 0-7 │ a0  │ a2  │   n 0-7 │ b0  │ b1  │    0-7 │ x0 x1 │
//     ⋮       (lanes)           ├─────┼─────┤         └─────┴─────┘        ├───────┤
//   row 7 │28 │29 │30 │31 │ 8-15│ a1  │ a3  │                          8-15│ x2 x3 │
//                               └─────┴─────┘                              └───────┘
//
// Two results side by side have the layout of one A, so P goes from one product into the next
// without leaving its registers. With fp32, a register holds one element and k runs to 8.
#pragma once
#include "common/tile.cuh"

namespace flash::TARGET {

using Operand = uint32_t[4];  // one A, or the Bs for 16 columns of the result

// What the tensor cores leave unread of a float.
DEVICE uint32_t low_part(uint32_t x) {
  return std::bit_cast<uint32_t>(std::bit_cast<float>(x) - std::bit_cast<float>(to_tf32(x)));
}

// Tensor cores read a float as TF32, with 11 bits. Three products of high and low parts restore
// fp32's accuracy. They are summed apart from c because the cores round toward zero, and over
// thousands of keys that bias would add up.
DEVICE void mma_fp32(float* c, const Operand& a, uint32_t b0, uint32_t b1) {
  const Operand a_low = {low_part(a[0]), low_part(a[1]), low_part(a[2]), low_part(a[3])};
  float product[4] = {};
  mma<float>(product, a_low, b0, b1);
  mma<float>(product, a, low_part(b0), low_part(b1));
  mma<float>(product, a, b0, b1);
  UNROLL for (int i = 0; i < 4; i++) c[i] += product[i];
}

// Adds A B to 16 columns of C. Each B that is fetched serves all M fragments: shared memory is too
// slow to keep the tensor cores busy otherwise.
template <class T, int M, int N>
DEVICE void accumulate(Fragments<M, N>& C, int column, const Operand (&a)[M], const Operand& b) {
  UNROLL for (int m = 0; m < M; m++) {
    UNROLL for (int half = 0; half < 2; half++) {
      float* c = &C[m][column / 2 + 4 * half];
      if constexpr (std::is_same_v<T, float> && mma_reads_tf32) {
        mma_fp32(c, a[m], b[2 * half], b[2 * half + 1]);
      } else {
        mma<T>(c, a[m], b[2 * half], b[2 * half + 1]);
      }
    }
  }
}

// A Bᵀ, as in S = Q Kᵀ. Each lane gives `load_matrices` the address of one row of one block.
template <class T, int Rows, int N, int D>
DEVICE Fragments<Rows / 16, N> multiply_transposed(Tile<T, Rows, D>& A, Tile<T, N, D>& B) {
  Fragments<Rows / 16, N> C = {};
  constexpr int span =
      std::min(Tile<T, N, D>::chunks_per_row, 16);  // unrolling further only slows the build
  ROLLED for (int first = 0; first < A.chunks_per_row; first += span) {
    UNROLL for (int i = 0; i < span; i += 2) {
      Operand a[Rows / 16], b;
      UNROLL for (int m = 0; m < Rows / 16; m++) {
        load_matrices<false>(a[m], A.at(16 * m, i, lane() % 16, lane() / 16) + first);
      }
      UNROLL for (int n = 0; n < N; n += 16) {
        load_matrices<false>(b, B.at(n, i, lane() % 8 + lane() / 16 * 8, lane() / 8 % 2) + first);
        accumulate<T>(C, n, a, b);
      }
    }
  }
  return C;
}

// The columns of a fragment from k on, as an A. With fp32, `mma` takes a lane's two columns to be
// c and c + 4, not 2 c and 2 c + 1. A sum can go in any order, so long as B's rows follow suit.
template <class T, int N>
DEVICE void to_operand(Operand& a, const Fragment<N>& P, int k) {
  UNROLL for (int i = 0; i < 4; i++) {
    if constexpr (std::is_same_v<T, float>) {
      a[i] = std::bit_cast<uint32_t>(P[k / 2 + i % 2 * 2 + i / 2]);
    } else {
      a[i] = pack<T>(P[k / 2 + 2 * i], P[k / 2 + 2 * i + 1]);
    }
  }
}

// The rows of a tile from k on, and 16 columns from n on, as Bs. `load_matrices` can transpose
// only 16-bit elements.
template <class T, int Rows, int D>
DEVICE void load_transposed(Operand& b, Tile<T, Rows, D>& B, int k, int n) {
  if constexpr (std::is_same_v<T, float>) {
    UNROLL for (int i = 0; i < 4; i++) {
      const float* element = B.element(k, n + i / 2 * 8, column_of(i % 2), lane() / 4);
      b[i] = std::bit_cast<uint32_t>(load_shared(element));
    }
  } else {
    load_matrices<true>(b, B.at(k, n / per_chunk<T>, lane() % 16, lane() / 16));
  }
}

// C += P B, as in O += P V.
template <class T, int M, int N, int D>
DEVICE void multiply_add(Fragments<M, D>& C, const Fragments<M, N>& P, Tile<T, N, D>& B) {
  UNROLL for (int k = 0; k < N; k += 2 * per_chunk<T>) {
    Operand a[M], b;
    UNROLL for (int m = 0; m < M; m++) to_operand<T>(a[m], P[m], k);
    UNROLL for (int n = 0; n < D; n += 16) {
      load_transposed(b, B, k, n);
      accumulate<T>(C, n, a, b);
    }
  }
}

}  // namespace flash::TARGET
