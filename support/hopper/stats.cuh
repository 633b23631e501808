// All that the backward pass needs to know of each row: its LSE, and δ = rowsum(dO ∘ O) - dLSE.
#pragma once
#include "support/hopper/tile.cuh"

namespace flash::gpu::hopper {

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
  float* delta;
  int rows;

  DEVICE int64_t index(const Attention& p, Coordinates at) const {
    return (int64_t{at.batch} * p.heads + at.head) * rows + at.row;
  }

  // Works out and stores those of a warp's 16 rows, a quad to each. A lane gets the two rows that
  // it has a share of. The loads are clamped, not skipped, so that all can start at once.
  template <class T, int D>
  DEVICE auto find(const Attention& p, const Gradients& g, Coordinates at) const {
    struct {
      float lse2[2], delta[2];
    } mine;
    UNROLL for (int r = 0; r < 2; r++) {
      const int row = std::min(at.row + row_of(r), p.seq - 1);
      const T* o = address<T>(p.o, at.batch, at.head, row);
      const T* d_o = address<T>(g.d_o, at.batch, at.head, row);
      const int64_t entry = lse_index(p, at.batch, at.head, row);
      const float lse = lse_for_backward(__ldg(p.lse + entry));
      const float d_lse = g.d_lse ? __ldg(g.d_lse + entry) : 0;
      float sum = 0;
      UNROLL for (int first = 0; first < D; first += 32) {
        const int column = first + 8 * (lane() % 4), real_column = std::min(column, p.dim - 8);
        const float dot = dot_of_eight(o + real_column, d_o + real_column);
        sum += column == real_column ? dot : 0;
      }
      sum = quad_sum(sum);
      const bool has_gradient = row == at.row + row_of(r) && lse != INFINITY;
      mine.lse2[r] = has_gradient ? lse * log2_e : INFINITY;
      mine.delta[r] = has_gradient ? sum - d_lse : 0;
    }
    UNROLL for (int r = 0; r < 2 && lane() % 4 == 0; r++) {
      lse2[index(p, at + row_of(r))] = mine.lse2[r];
      delta[index(p, at + row_of(r))] = mine.delta[r];
    }
    return mine;
  }
};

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

}  // namespace flash::gpu::hopper
