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

struct HugeTable {
  float2* entries;  // [batch, heads, seq]
  uint64_t* flags;  // a byte for each 16 rows, which says whether any of them is huge

  HOST_DEVICE static int words_in_head(const Attention& p) { return ceil_div(p.seq, 128); }
  static HugeTable take(const Attention& p, Call& call) {
    const size_t heads = size_t(p.batch) * p.heads;
    return {call.take<float2>(heads * p.seq), call.take<uint64_t>(heads * words_in_head(p))};
  }
};

// The table's entries for one head.
class HugeRows {
 public:
  DEVICE static bool includes(const Problem& p, float lse) { return is_huge_lse(lse, p.dtype); }

  // What a kernel's main loop subtracts from a row's scores, in base 2.
  DEVICE static float lse2(const Problem& p, float lse) {
    return includes(p, lse) ? 0 : lse_for_backward(lse) * log2_e;
  }

  DEVICE HugeRows(const Problem& p, const Head& h, HugeTable table)
      : p(p),
        lse(p.lse + lse_index(p, opaque(h.batch), opaque(h.head))),
        entries(table.entries + (lse - p.lse)),
        flags(table.flags +
              (int64_t{opaque(h.batch)} * p.heads + opaque(h.head)) * table.words_in_head(p)) {}

  // ---- In the first kernel, where each quad has rows of its own

  // Takes the LSE of each of this lane's rows, and returns whether the warp has a huge one.
  template <int lane_rows>
  DEVICE bool start(int first_row, const float (&their_lse)[lane_rows]) const {
    bool any = false;
    UNROLL for (int r = 0; r < lane_rows; r++) {
      any |= includes(p, their_lse[r]);
      set(first_row + row_of(r), {includes(p, their_lse[r]) ? -FLT_MAX : ordinary, 0});
    }
    any = __any_sync(all_lanes, any);
    if (const int band = first_row / 16 + lane(); lane() < lane_rows / 2 && 16 * band < p.seq) {
      store_global(reinterpret_cast<uint8_t*>(flags) + band, any);
    }
    return any;
  }

  // Takes in a tile of scores: updates m and l, rescales dQ to match, and takes m off S. Rolling
  // these loops up would save registers, but makes a left-padded batch over twice as slow.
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

  // Whether the 128 rows around this one have a huge one, in this head or the next few.
  DEVICE bool any_near(int row, int heads = 1) const {
    const int spare_bytes = std::max(row / 128 * 8 + 8 - ceil_div(p.seq, 16), 0);  // not written
    uint64_t found = 0;
    ROLLED for (int n = 0; n < heads; n++) {
      found |= load_global(flags + int64_t{n} * HugeTable::words_in_head(p) + row / 128);
    }
    return found << 8 * spare_bytes;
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
  uint64_t* flags;
};

}  // namespace flash::TARGET
