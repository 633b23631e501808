// Merges the parts of a split result. Gradients are just added. Each part of O is the average of
// its own keys' values, so it counts by those keys' share of the row's weight:
//
//   w = l exp(scale (m - the largest m))      O = Σ w O / Σ w      LSE = scale m + log Σ w
#include <bit>

#include "support/gpu/split.cuh"

namespace flash::TARGET {
namespace {

constexpr int parts_a_lane = 4;

// Each four columns of a row go to `lanes` neighbouring lanes, which share out their parts. That is
// for O, which has few rows and many parts. A gradient has rows enough to give one lane all parts.
template <class T, bool is_O>
__global__ void merge(const __grid_constant__ Problem p, Output o_or_dk, Output dv, int O_lanes) {
  const int lanes = is_O ? O_lanes : 1;
  constexpr int loads_in_flight = is_O ? parts_a_lane : 1;
  const PartsShape shape(p);
  const int64_t index = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / lanes;
  const int fours = shape.columns / 4, column = int(index % fours) * 4;
  const int64_t row = index / fours;
  const int first = lane() % lanes;
  const int count = row < shape.all_rows(p.batch) ? p.parts : 0;  // spare lanes only shuffle
  const auto* parts = reinterpret_cast<const float4*>(p.part_sums);

  // This is the online softmax once more, so that the parts are read in one pass. A gradient's
  // parts all have a weight of 1. m starts finite, as -inf - -inf would be NaN.
  float m = -FLT_MAX, sums[5] = {};  // four columns, and Σ w
  const auto weight = [&](float x) {
    return is_O ? fast_exp2((x - m) * p.softmax_scale * log2_e) : 1;
  };
  const auto raise_m = [&](float other) {
    const float old_m = m;
    m = fmaxf(m, other);
    UNROLL for (int i = 0; i < 5; i++) sums[i] *= weight(old_m);
  };
  for (int next = first; next < count;) {
    UNROLL for (int n = 0; n < loads_in_flight; n++, next += lanes) {
      const int64_t part = row * count + std::min(next, count - 1);
      const float4 x = load_global(parts + part * fours + column / 4);
      const auto [part_m, l] = is_O ? load_global(p.part_softmax + part) : float2{0, 1};
      const bool empty = next >= count || l == 0;  // then x may be 0 × NaN, from unseen keys
      const float terms[] = {x.x, x.y, x.z, x.w, 1};
      raise_m(part_m);
      UNROLL for (int i = 0; i < 5; i++) sums[i] += empty ? 0 : l * weight(part_m) * terms[i];
    }
  }
  for (int distance = 1; distance < lanes; distance *= 2) {
    raise_m(__shfl_xor_sync(all_lanes, m, distance));
    UNROLL for (int i = 0; i < 5; i++) sums[i] += __shfl_xor_sync(all_lanes, sums[i], distance);
  }
  if (count == 0 || first != 0) return;

  if (is_O && column == 0) store_global(p.lse + row, p.lse_of(m, sums[4]));
  const float factor = is_O && sums[4] != 0 ? 1 / sums[4] : 1;
  const auto head = unsigned(row / shape.rows);
  const int batch = int(head / shape.heads);
  const Output to = batch < p.batch ? o_or_dk : dv;  // dV's parts follow, as further batches
  T* out = address<T>(to, batch % p.batch, int(head % shape.heads), int(row % shape.rows), column);
  UNROLL for (int i = 0; i < 4; i++) {
    if (column + i < p.dim) store_global(out + i * to.column, round_to<T>(factor * sums[i]));
  }
}

}  // namespace

void merge_parts(const Problem& p, Call& call, const Output& first, const Output& second) {
  if (p.parts == 1) return;
  constexpr int threads = 256;
  const bool is_O = p.loop == Loop::over_keys;
  const int wanted = is_O ? ceil_div(p.parts, parts_a_lane) : 1;
  const int lanes = int(std::bit_ceil(unsigned(std::min(wanted, warp_size))));
  const PartsShape shape(p);
  const int64_t fours = shape.all_rows(p.batch) * shape.columns / 4;
  const auto kernel =
      with_type(p.dtype, [&]<class T>(T) { return is_O ? merge<T, true> : merge<T, false>; });
  launch(kernel, {ceil_div(fours * lanes, threads), threads}, call, p, first, second, lanes);
}

}  // namespace flash::TARGET
