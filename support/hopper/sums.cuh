// dQ's sums, which many blocks add to, in fp32 in the workspace, and how they are converted to dQ.
#pragma once
#include "support/gpu/split.cuh"
#include "support/hopper/staging.cuh"

namespace flash::TARGET::hopper {

// Each band of 16 rows is kept as it lies in a warp's registers, so every access is contiguous.
// These are this lane's elements i to i + 3 of the fragment that is kept at `sum`.
DEVICE float4* four_at(float* sum, int i) {
  return reinterpret_cast<float4*>(sum + i * warp_size) + lane();
}

// Each warp adds a fragment to a sum by TMA, through a staging buffer, so that it is not held up.
template <int N>
struct SumStaging {
  static constexpr int buffers = N <= 64 ? 2 : 1;
  float4 fours[4][buffers][N / 8 * warp_size];

  DEVICE void add(float* sum, const Accumulator<N>& X, unsigned t) {
    auto& mine = fours[uniform(warp() % 4)][t % buffers];
    wait_until_sent<buffers - 1>();
    UNROLL for (int i = 0; i < N / 2; i += 4) {
      *four_at(&mine[0].x, i) = {X.x[i], X.x[i + 1], X.x[i + 2], X.x[i + 3]};
    }
    send([&] { add_floats(sum, mine); });
  }
};

template <int D>
DEVICE void clear_band(float* sum) {
  UNROLL for (int i = 0; i < D / 2; i += 4) * four_at(sum, i) = {};
}

// Scales and rounds one band of sums into a result, `width` columns at a time. The last loads may
// run on into the next band: a branch between loads would make them wait in turn.
template <class T, int width>
DEVICE void convert_band(float* sum, float scale, const Destination& result, Coordinates to) {
  ROLLED for (int column = 0; column < result.columns; column += width) {
    Rounded<T, width> X;
    UNROLL for (int i = 0; i < width / 2; i += 4) {
      const float4 four = __ldcg(four_at(sum + 16 * column, i));
      X.pairs[i / 2] = pack<T>(four.x * scale, four.y * scale);
      X.pairs[i / 2 + 1] = pack<T>(four.z * scale, four.w * scale);
    }
    store_rows(X, result, to, column);
  }
}

// Where several blocks share a kv head's query heads, they add up its dK and dV in the same way.
template <int D>
struct KeySums {
  float* data;  // [dK and dV][batch and kv head][band]
  int heads, bands;

  HOST_DEVICE int all_bands() const { return 2 * heads * bands; }
  DEVICE float* at(int band) const { return data + int64_t{band} * 16 * D; }

  DEVICE void add(const Accumulator<D>& X, Result which, int head, int key) const {
    float* sum = at((int(which) * heads + head) * bands + key / 16);
    UNROLL for (int i = 0; i < D / 2; i += 4) {
      atomicAdd(four_at(sum, i), float4{X.x[i], X.x[i + 1], X.x[i + 2], X.x[i + 3]});
    }
  }
};

// Counters in global memory order work between blocks: all that a warp wrote before `count_up`, by
// its own stores or through TMA, is there for whoever has seen the count.
DEVICE void count_up(int* counter) {
  wait_until_delivered();
  asm volatile("fence.proxy.async.global;" ::: "memory");
  __syncwarp();
  if (elected()) asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}
DEVICE void wait_for_count(const int* counter, int count) {
  for (int seen = 0;;) {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    if (__all_sync(all_lanes, seen >= count)) break;
    // An acquire empties the SM's L1 cache, so the waiting itself is done with plain loads.
    while (*static_cast<const volatile int*>(counter) < count) __nanosleep(1000);
  }
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Zeroing all of the sums before the main kernel and converting them after it would move ten bytes
// an element through memory. So only a window of heads has sums at any moment, few enough to stay
// in L2. Once a head's work tiles are done, idle warps convert its sum and zero the slot for a
// later head. The last few heads end with the main kernel, so a kernel after it converts those.
// Here a "head" is all of the query heads that one work tile covers.
template <int D>
struct RollingSums {
  static constexpr int bands_in_piece = 2;
  float* data;
  int* counters;  // zero at the start, and named below
  int heads, window;
  int rolled;     // heads that the main kernel converts
  int group;      // query heads in one of those heads
  int bands;      // in one query head
  int additions;  // a head is complete after this many calls of `added`

  HOST_DEVICE int64_t counters_needed() const { return 2 + 2 * int64_t{heads}; }
  DEVICE int* pieces_taken() const { return counters + 1; }  // the first is for the work tiles
  DEVICE int* times_added(int head) const { return counters + 2 + head; }
  DEVICE int* pieces_done(int head) const { return counters + 2 + heads + head; }
  DEVICE int pieces_in_head() const { return group * bands / bands_in_piece; }

  DEVICE int first_slot(int head) const { return head % window * group; }
  DEVICE float* at(int slot, int band, int column = 0) const {
    return data + (int64_t{slot} * bands + band) * 16 * D + 16 * column;
  }
  DEVICE void wait_for_slot(int head) const {
    if (head >= window) wait_for_count(pieces_done(head - window), pieces_in_head());
  }
  DEVICE void added(int head) const {
    head < rolled ? count_up(times_added(head)) : wait_until_sent();
  }

  // Converts one band of a finished head into dQ.
  template <class T, int width>
  DEVICE void convert(const Attention& p, const Destination& dq, int head, int band) const {
    const int query_head = head * group + band / bands;
    const Coordinates to = {query_head / p.heads, query_head % p.heads, band % bands * 16};
    convert_band<T, width>(at(first_slot(head), band), p.scale, dq, to);
  }

  // For the main kernel's idle warps, some of which have few registers. Each takes a piece of a
  // head, waits until that head is finished, and converts the piece, until none is left.
  template <class T>
  DEVICE void roll(const Attention& p, const Destination& dq) const {
    for (;;) {
      const int piece = take_next(pieces_taken()), head = piece / pieces_in_head();
      if (head >= rolled) return;
      wait_for_count(times_added(head), additions);
      const int first_band = piece % pieces_in_head() * bands_in_piece;
      const bool reused = head + window < heads;
      ROLLED for (int band = first_band; band < first_band + bands_in_piece; band++) {
        convert<T, 32>(p, dq, head, band);
        if (reused) clear_band<D>(at(first_slot(head), band));
      }
      if (reused) count_up(pieces_done(head));
    }
  }
};

}  // namespace flash::TARGET::hopper
