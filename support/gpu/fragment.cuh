// A fragment is a matrix of fp32 results in one warp's registers, spread over its 32 lanes as
// flash.cu draws it. `mma.sync` and `wgmma` agree on this layout, so support/hopper/ uses it too.
// The online softmax, which works on fragments, is at the end of this file.
#pragma once
#include "support/gpu/gpu.cuh"

namespace flash::TARGET {

template <int Rows, int Columns>
struct Fragment {
  static constexpr int lane_rows = Rows / 8, lane_columns = Columns / 4;
  float x[lane_rows * lane_columns];

  // The element in this lane's r-th row and c-th column. Each 16 rows follow the 16 before.
  DEVICE static constexpr int index(int r, int c) {
    return r / 2 * (Columns / 2) + c / 2 * 4 + r % 2 * 2 + c % 2;
  }
  DEVICE float& operator()(int r, int c) { return x[index(r, c)]; }
  DEVICE float operator()(int r, int c) const { return x[index(r, c)]; }
};

// Where this lane's r-th row and c-th column lie in the whole fragment.
DEVICE int row_of(int r) { return 8 * r + lane() / 4; }
DEVICE constexpr int column_offset(int c) { return c / 2 * 8 + c % 2; }
DEVICE int column_of(int c) { return 2 * (lane() % 4) + column_offset(c); }

// Call body(r, c) for each of this lane's pairs of neighbouring elements, or for each element.
// Registers cannot be indexed at run time, so every loop over a fragment is unrolled.
template <int Rows, int Columns, class Body>
DEVICE void for_each_pair(const Fragment<Rows, Columns>& X, Body body) {
  UNROLL for (int c = 0; c < X.lane_columns; c += 2) {
    UNROLL for (int r = 0; r < X.lane_rows; r++) body(r, c);
  }
}
template <int Rows, int Columns, class Body>
DEVICE void for_each(const Fragment<Rows, Columns>& X, Body body) {
  for_each_pair(X, [&](int r, int c) {
    body(r, c);
    body(r, c + 1);
  });
}

template <int Rows, int Columns>
DEVICE void operator*=(Fragment<Rows, Columns>& X, float factor) {
  for_each(X, [&](int r, int c) { X(r, c) *= factor; });
}

DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(all_lanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(all_lanes, x, 2));
}
DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(all_lanes, x, 1);
  return x + __shfl_xor_sync(all_lanes, x, 2);
}

// The softmax of scale · S for a warp's rows, taken one tile of keys at a time.
//
// Each row keeps m, its largest score so far, and l = Σ exp(scale (S - m)). When a tile raises m,
// all that was summed under the old m is too large by one factor, so l and O are rescaled.
// The GPU has an instruction for 2^x but none for e^x, so log2(e) is folded into the scale.
template <int Rows>
struct OnlineSoftmax {
  static constexpr int lane_rows = Rows / 8;
  float scale;              // positive
  float m[lane_rows];       // of S, before the scale
  float l[lane_rows] = {};  // this lane's share, which the quad adds up once, at the end
  float factor[lane_rows] = {}, offset[lane_rows] = {};  // scale log2(e), and m times that

  DEVICE explicit OnlineSoftmax(float scale) : scale(scale) {
    UNROLL for (int r = 0; r < lane_rows; r++) m[r] = -INFINITY;
  }

  // exp(scale (score - m)), as one multiply-add and one 2^x.
  DEVICE float weight(int r, float score) const {
    return fast_exp2(fmaf(score, factor[r], -offset[r]));
  }

  // Takes in a tile of scores: updates m and l, rescales O to match, and turns S into P.
  template <int N, int D>
  DEVICE void absorb(Fragment<Rows, N>& S, Fragment<Rows, D>& O) {
    UNROLL for (int first = 0; first < lane_rows; first += 2) {  // 16 rows at a time
      const float rescale[] = {absorb_row(S, first), absorb_row(S, first + 1)};
      // Late in a long row m seldom rises, but checking for that pays only when O is large.
      const bool max_rose = rescale[0] != 1 || rescale[1] != 1;
      if ((Rows > 16 || D > 128) && !__any_sync(all_lanes, max_rose)) continue;
      UNROLL for (int c = 0; c < O.lane_columns; c++) {
        O(first, c) *= rescale[0];
        O(first + 1, c) *= rescale[1];
      }
    }
  }

  // Adds up l, and divides O by it. A row that saw no key has l = 0, and gets O = 0.
  template <int D>
  DEVICE void normalize(Fragment<Rows, D>& O) {
    UNROLL for (int r = 0; r < lane_rows; r++) {
      l[r] = quad_sum(l[r]);
      const float inverse = l[r] == 0 ? 0 : __fdividef(1, l[r]);
      UNROLL for (int c = 0; c < O.lane_columns; c++) O(r, c) *= inverse;
    }
  }

 private:
  // Returns the factor that rescales what was summed under the old m, exp(scale (old m - new m)).
  template <int N>
  DEVICE float absorb_row(Fragment<Rows, N>& S, int r) {
    const float old_m = m[r];
    m[r] = quad_max(fmaxf(old_m, lane_max(S, r)));
    factor[r] = base2_scale(m[r]);
    offset[r] = m[r] == -INFINITY ? 0 : __fmul_rn(m[r], factor[r]);  // -inf - -inf would be NaN
    const float rescale = fast_exp2(__fmul_rn(old_m, factor[r]) - offset[r]);
    l[r] *= rescale;
    UNROLL for (int c = 0; c < S.lane_columns; c++) {
      S(r, c) = weight(r, S(r, c));
      l[r] += S(r, c);
    }
    return rescale;
  }

  // With one running maximum each step would wait for the last, so there are four.
  template <int N>
  DEVICE static float lane_max(const Fragment<Rows, N>& S, int r) {
    float top[4] = {S(r, 0), S(r, 1), S(r, 2), S(r, 3)};
    UNROLL for (int c = 4; c < S.lane_columns; c++) top[c % 4] = fmaxf(top[c % 4], S(r, c));
    return fmaxf(fmaxf(top[0], top[1]), fmaxf(top[2], top[3]));
  }

  // `offset` is rounded. All weights of a row share that error, so it cancels, unless it is large
  // enough to overflow them, as it can be from 2^26 on. But floats that large are 4 or more apart,
  // so every weight is either 1 or close to 0, and stays so under a slightly different factor.
  // There the factor is a power of two, which leaves nothing to round.
  DEVICE float base2_scale(float top) const {
    constexpr uint32_t exponent_bits = 0x7f800000;
    const float power_of_two = std::bit_cast<float>(std::bit_cast<uint32_t>(scale) & exponent_bits);
    return fabsf(top) * scale < 0x1p26F ? scale * log2_e : power_of_two;
  }
};

}  // namespace flash::TARGET
