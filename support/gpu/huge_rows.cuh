// The backward pass for rows with a huge LSE, such as padding whose every key has a bias of -1e9.
//
// A float cannot hold log l beside so large an m, so exp(S - LSE) would no longer sum to 1. For
// these rare rows, the first of the backward's kernels runs the online softmax again, and leaves m
// and l apart in a table. The second takes both off S itself, and uses 0 for the row's LSE.
// Both kernels must get the same bits for S, as such large floats lie far apart.
#pragma once
#include "support/gpu/fragment.cuh"
#include "support/gpu/problem.cuh"

namespace flash::TARGET {

// The table's entries for one head.
class HugeRows {
 public:
  DEVICE static bool includes(const Problem& p, float lse) { return is_huge_lse(lse, p.dtype); }

  // What a kernel's main loop subtracts from a row's scores, in base 2.
  DEVICE static float lse2(const Problem& p, float lse) {
    return includes(p, lse) ? 0 : lse_for_backward(lse) * log2_e;
  }

  DEVICE HugeRows(const Problem& p, const Head& h, float2* table)
      : p(p), lse(p.lse + lse_index(p, h.batch, h.head)), entries(table + (lse - p.lse)) {}

  // ---- In the first kernel, where each quad has rows of its own

  DEVICE void start(int row, float its_lse) const {
    set(row, {includes(p, its_lse) ? -FLT_MAX : ordinary, 0});
  }

  // Takes in a tile of scores: updates m and l, rescales dQ to match, and takes m off S.
  template <int Rows, int N, int D>
  DEVICE void absorb(Fragment<Rows, N>& S, Fragment<Rows, D>& dQ, int first_row) const {
    const auto weight = [&](float x) { return fast_exp2(x * p.softmax_scale * log2_e); };
    __syncwarp();  // the entries that one lane of each quad wrote are there for the others
    UNROLL for (int r = 0; r < S.lane_rows; r++) {
      const auto [old_m, old_l] = get(first_row + row_of(r));
      float m = old_m, sum = 0;
      UNROLL for (int c = 0; c < S.lane_columns; c++) m = fmaxf(m, S(r, c));
      m = quad_max(m);
      UNROLL for (int c = 0; c < S.lane_columns; c++) {
        S(r, c) -= m == ordinary ? 0 : m;
        sum += weight(S(r, c));
      }
      const float rescale = m == ordinary ? 1 : weight(old_m - m);
      UNROLL for (int c = 0; c < dQ.lane_columns; c++) dQ(r, c) *= rescale;
      sum = quad_sum(sum);
      __syncwarp();  // and all have read the old entry
      set(first_row + row_of(r), {m, rescale * old_l + sum});
    }
  }

  // Divides dQ by l, and leaves log l in its place, in the units of S.
  template <int Rows, int D>
  DEVICE void normalize(Fragment<Rows, D>& dQ, int first_row) const {
    __syncwarp();
    UNROLL for (int r = 0; r < dQ.lane_rows; r++) {
      const int row = first_row + row_of(r);
      const auto [m, l] = get(row);
      const float log_l =
          m == ordinary ? 0 : log_l_under(load_global(lse + row), p.lse_of(m, 1), l);
      UNROLL for (int c = 0; c < dQ.lane_columns; c++) dQ(r, c) *= fast_exp2(-log_l * log2_e);
      __syncwarp();
      set(row, {m, __fdividef(log_l, p.softmax_scale)});
    }
  }

  // ---- In the second, whose scores are transposed

  // Whether this lane's share of some rows has a huge one.
  DEVICE bool lane_finds_one(int first_row, int rows) const {
    bool found = false;
    for (int i = 0; i < rows; i += warp_size) found |= get(first_row + i + lane()).x != ordinary;
    return found;
  }

  // Takes m and log l off Sᵀ.
  template <int Keys, int N>
  DEVICE void subtract_from(Fragment<Keys, N>& S, int first_row) const {
    UNROLL for (int c = 0; c < S.lane_columns; c++) {
      const auto [m, log_l] = get(first_row + column_of(c));
      UNROLL for (int r = 0; r < S.lane_rows; r++) {
        if (m != ordinary) S(r, c) = fminf(S(r, c) - m, 0) - log_l;
      }
    }
  }

 private:
  static constexpr float ordinary = INFINITY;  // in place of m, for a row that is not huge

  DEVICE float2 get(int row) const {
    return row < p.seq ? load_global(entries + row) : float2{ordinary, 0};
  }
  DEVICE void set(int row, float2 m_and_l) const {
    if (row < p.seq && lane() % 4 == 0) store_global(entries + row, m_and_l);
  }

  const Problem& p;
  const float* lse;
  float2* entries;
};

}  // namespace flash::TARGET
