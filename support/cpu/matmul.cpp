// The small matmul in which the CPU back end spends most of its time.
//
// A core can do two vector multiply-adds in a cycle, but cannot load their operands that fast.
// So a block of C stays in registers, and every value that is loaded is used several times:
//
//                  B[k, :]  [ vector ][ vector ]
//       A[:, k]  [a]        [  sum   ][  sum   ]      For each k: 2 vectors of B and 6 numbers
//                [a]        [  sum   ][  sum   ]      of A feed 12 multiply-adds.
//                ... 6 rows
#include <cstring>

#include "support/cpu/parallel.h"
#include "support/cpu/tiles.h"

// Sums stay in registers only if every loop over them is unrolled, and a function uses wide vectors
// only if it is inlined into one that may.
#define UNROLL _Pragma("GCC unroll 8")
#define INLINE [[gnu::always_inline]] inline

namespace flash::cpu {
namespace {

// C = scale A B, or C += scale A B, with B and C stored by rows.
struct Matmul {
  FloatView C, A, B;
  float scale;
  bool add;
};

using Floats4 = float __attribute__((vector_size(16)));
template <class Vector>
constexpr int lanes = sizeof(Vector) / sizeof(float);

// The block of C at (i, j) that is `height` rows by `width` vectors.
template <class Vector, int height, int width>
INLINE void multiply_block(const Matmul& matmul, int i, int j) {
  const auto [C, A, B, scale, add] = matmul;
  Vector sums[height][width] = {};
  const float* a = &A(i, 0);
  const float* b = &B(0, j);
  for (int k = 0; k < A.columns; ++k) {
    Vector from_b[width];
    UNROLL for (int x = 0; x < width; ++x) {
      std::memcpy(&from_b[x], b + k * B.row_stride + x * lanes<Vector>, sizeof(Vector));
    }
    UNROLL for (int y = 0; y < height; ++y) {
      const float from_a = a[y * A.row_stride + k * A.column_stride];
      UNROLL for (int x = 0; x < width; ++x) sums[y][x] += from_a * from_b[x];
    }
  }
  UNROLL for (int y = 0; y < height; ++y) {
    UNROLL for (int x = 0; x < width; ++x) {
      float* c = &C(i + y, 0) + j + x * lanes<Vector>;
      Vector result = {};
      if (add) std::memcpy(&result, c, sizeof(Vector));
      result += scale * sums[y][x];
      std::memcpy(c, &result, sizeof(Vector));
    }
  }
}

// A strip of C from (i, j) down: tall blocks while they fit, then shorter ones.
template <class Vector, int height, int width>
INLINE void multiply_strip(const Matmul& matmul, int i, int j) {
  for (; i + height <= matmul.C.rows; i += height) {
    multiply_block<Vector, height, width>(matmul, i, j);
  }
  if constexpr (height > 1) multiply_strip<Vector, height - 1, width>(matmul, i, j);
}

// C from column j on: wide strips while they fit, then narrower ones. Six rows of two vectors
// suit a processor with 16 vector registers, and four rows of four, one with 32. A strip of one
// vector needs eight rows, or each multiply-add would wait for the last one into the same sum.
template <class Vector, int width>
INLINE void multiply_strips(const Matmul& matmul, int j) {
  constexpr int height = width == 1 ? 8 : 8 - width, step = width * lanes<Vector>;
  for (; j + step - lanes<Vector> < matmul.C.columns; j += step) {
    multiply_strip<Vector, height, width>(matmul, 0, j);
  }
  if constexpr (width > 1) multiply_strips<Vector, width / 2>(matmul, j);
}

}  // namespace

void multiply(FloatView C, FloatView A, FloatView B, float scale, bool add) {
  const Matmul as_given = {C, A, B, scale, add};
  const Matmul transposed = {C.transposed(), B.transposed(), A.transposed(), scale, add};
  const Matmul& matmul = C.stored_by_rows() ? as_given : transposed;  // Cᵀ = Bᵀ Aᵀ
  const int first_column = 0;
#ifdef __x86_64__
  using Floats8 = float __attribute__((vector_size(32)));
  using Floats16 = float __attribute__((vector_size(64)));
  if (has_avx512()) return with_avx512<multiply_strips<Floats16, 4>>(matmul, first_column);
  if (has_avx2()) return with_avx2<multiply_strips<Floats8, 2>>(matmul, first_column);
  multiply_strips<Floats4, 2>(matmul, first_column);
#else
  multiply_strips<Floats4, 4>(matmul, first_column);
#endif
}

}  // namespace flash::cpu
