// All that the backward pass needs to know of each row: its LSE, and δ = rowsum(dO ∘ O) - dLSE.
#pragma once
#include "support/gpu/huge_rows.cuh"
#include "support/gpu/mask.cuh"
#include "support/gpu/tile.cuh"
#include "support/hopper/tile.cuh"

namespace flash::TARGET::hopper {

template <class T>
DEVICE float dot_of_eight(const T* x, const T* y) {
  const auto load = [](const T* from) {
    return std::bit_cast<std::array<T, 8>>(__ldg(reinterpret_cast<const uint4*>(from)));
  };
  const std::array<T, 8> a = load(x), b = load(y);
  float sum = 0;
  UNROLL for (int i = 0; i < 8; i++) sum += to_float(a[i]) * to_float(b[i]);
  return sum;
}

// Both are kept in the workspace as [batch, heads, rows], padded to whole tiles.
struct Statistics {
  float* lse2;  // in base 2; +inf for padding rows, which makes their P zero
  float* minus_delta;
  int rows;
  HugeTable huge_rows;

  DEVICE int64_t index(const Attention& p, Coordinates at) const {
    return (int64_t{at.batch} * p.heads + at.head) * rows + at.row;
  }

  // Works out and stores those of a warp's 16 rows, a quad to each. A lane gets the two rows that
  // it has a share of. The loads are clamped, not skipped, so that all can start at once.
  template <class T, int D>
  DEVICE auto find(const Problem& p, const Gradients& g, Coordinates at) const {
    struct {
      float lse2[2], delta[2];
      bool any_huge;  // in the whole warp
    } mine;
    float lse[2];
    UNROLL for (int r = 0; r < 2; r++) {
      const int row = std::min(at.row + row_of(r), p.seq - 1);
      const T* o = address<T>(p.o, at.batch, at.head, row);
      const T* d_o = address<T>(g.d_o, at.batch, at.head, row);
      const int64_t entry = lse_index(p, at.batch, at.head, row);
      lse[r] = __ldg(p.lse + entry);
      const float d_lse = g.d_lse ? __ldg(g.d_lse + entry) : 0;
      float sum = 0;
      UNROLL for (int first = 0; first < D; first += 32) {
        const int column = first + 8 * (lane() % 4), real_column = std::min(column, p.dim - 8);
        const float dot = dot_of_eight(o + real_column, d_o + real_column);
        sum += column == real_column ? dot : 0;
      }
      sum = quad_sum(sum);
      if (row != at.row + row_of(r)) lse[r] = -INFINITY;  // a padding row sees nothing
      mine.lse2[r] = HugeRows::lse2(p, lse[r]);
      mine.delta[r] = mine.lse2[r] != INFINITY ? sum - d_lse : 0;
    }
    mine.any_huge = HugeRows(p, {at.batch, at.head}, huge_rows).start(at.row, lse);
    UNROLL for (int r = 0; r < 2 && lane() % 4 == 0; r++) {
      lse2[index(p, at + row_of(r))] = mine.lse2[r];
      minus_delta[index(p, at + row_of(r))] = -mine.delta[r];
    }
    return mine;
  }
};

// Finds m and l for the huge ones among a warp's 16 rows, where no kernel for dQ does it in
// passing. That is rare enough to load each operand of Q Kᵀ straight from global memory.
template <class T>
__device__ __noinline__ void scan_huge_rows(const Problem& p, Head h, int row, HugeTable table) {
  const auto load = [](uint32_t (&x)[4], Matrix<const T> from, int first_row, int first_column) {
    UNROLL for (int i = 0; i < 4; i++) {
      const int down = first_row + row_of(i % 2), across = first_column + column_of(i / 2 * 2);
      const auto* pair = reinterpret_cast<const uint32_t*>(from.data + down * from.row_stride);
      x[i] = down < from.rows && across < from.columns ? __ldg(pair + across / 2) : 0;
    }
  };
  const Matrix<const T> Q = query_matrix<T>(p.q, p, h), K = key_matrix<T>(p.k, p, h);
  const HugeRows huge(p, h, table);
  constexpr int keys = 64;  // a step waits for its loads, so it should have many
  Accumulator<16> no_dQ = {};
  for (int key = 0; key < p.seq_k; key += keys) {
    if (p.seen_through_ranges(h.table, row / p.Br, key / p.Bc) == Visibility::hidden) continue;
    Accumulator<keys> S = {};
    for (int column = 0; column < p.dim; column += 16) {
      uint32_t a[4], b[4];
      load(a, Q, row, column);
      UNROLL for (int n = 0; n < keys; n += 16) {
        load(b, K, key + n, column);
        mma<T>(S.x + n / 2, a, b[0], b[2]);
        mma<T>(S.x + n / 2 + 4, a, b[1], b[3]);
      }
    }
    apply_mask<T, Masks::no_dense>(S, p, h, {}, row, key);
    huge.absorb(S, no_dQ, row);
  }
  huge.normalize(no_dQ, row);
}

struct GradientArguments {
  Gradients g;
  Statistics stats;
  int* tiles_taken;  // the atomic counter of the kernel that makes dK and dV
};

// Above head size 128, the backward's kernels gain nothing by leaving out the dense masks' code.
template <int D>
inline constexpr Variant plain_or_dense = D <= 128 ? Variant::plain : Variant::dense;

// The first of the backward's kernels, when it has two. It also fills in the statistics, and zeroes
// the second kernel's counter.
void query_gradients(const Attention& p, const GradientArguments& backward, Call& call);

}  // namespace flash::TARGET::hopper
