// Gradients that many blocks add to, in fp32 in the workspace, and how they get out of there.
#pragma once
#include "hopper/output.cuh"

namespace flash::gpu::hopper {

// Each band of 16 rows is kept as it lies in a warp's registers, so every access is contiguous.
template <int D>
struct Sum {
  static constexpr int band_size = 16 * D;
  float* data;
  int bands;  // in one head

  DEVICE float* at(int head, int band, int column = 0) const {
    return data + (int64_t{head} * bands + band) * band_size + 16 * column;
  }
};

// This lane's elements i to i + 3 of the fragment that is kept at `sum`.
DEVICE float4* four_at(float* sum, int i) {
  return reinterpret_cast<float4*>(sum + i * warp_size) + lane();
}

template <int N>
DEVICE void add_to_sum(float* sum, const Fragment<N>& X) {
  UNROLL for (int i = 0; i < X.size; i += 4) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(four_at(sum, i)), "f"(X[i]),
                 "f"(X[i + 1]), "f"(X[i + 2]), "f"(X[i + 3])
                 : "memory");
  }
}

// The same addition by TMA, through shared memory, so that the warp is not held up.
template <int N>
struct SumOutbox {
  static constexpr int buffers = N == 64 ? 2 : 1;
  float4 fours[4][buffers][N / 8 * warp_size];

  DEVICE void add(float* sum, const Fragment<N>& X, unsigned turn) {
    auto& mine = fours[uniform(warp() % 4)][turn % buffers];
    wait_until_sent<buffers - 1>();
    UNROLL for (int i = 0; i < X.size; i += 4) {
      *four_at(&mine[0].x, i) = {X[i], X[i + 1], X[i + 2], X[i + 3]};
    }
    send([&] { add_floats(sum, mine); });
  }
};

// For a kernel with no shared memory to spare.
template <>
struct SumOutbox<0> {
  DEVICE void add(float* sum, const Fragment<64>& X, unsigned /*turn*/) { add_to_sum(sum, X); }
};

template <int D>
DEVICE void clear_band(float* sum) {
  UNROLL for (int i = 0; i < D / 2; i += 4) * four_at(sum, i) = {};
}

// Scales and rounds a finished band, `width` columns at a time, into the caller's tensor.
template <class T, int D, int width>
DEVICE void write_band(float* sum, float scale, const Destination& to, Place at) {
  ROLLED for (int column = 0; column < to.columns; column += width) {
    Fragment<width> X = {};
    UNROLL for (int i = 0; i < X.size; i += 4) {
      if (D % width != 0 && column + 2 * i >= D) continue;
      const float4 four = __ldcg(four_at(sum + 16 * column, i));
      X[i] = four.x * scale;
      X[i + 1] = four.y * scale;
      X[i + 2] = four.z * scale;
      X[i + 3] = four.w * scale;
    }
    T* first = address<T>(to.view, at.batch, at.head, at.row, column);
    store_rows(X, first, to.view.row, to.rows - at.row, to.columns - column);
  }
}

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

// dQ's sums. Zeroing all of them before the main kernel and rounding them after it would move ten
// bytes an element through memory, a fifth of the time at seq 1024. So only a window of heads has
// sums at any moment, few enough to stay in L2. Once a head's jobs are done, idle warps round its
// sum and zero the slot for a later head. ("Head" means one of the Schedule's, as jobs see them.)
template <int D>
struct RollingSums {
  static constexpr int bands_in_chore = 2;
  Sum<D> sum;
  int heads, window;
  int group;      // query heads in one of those heads
  int additions;  // a head is complete after this many calls of `added`
  int* counters;  // zero at the start, and named below

  HOST_DEVICE int64_t counters_needed() const { return 2 + 2 * int64_t{heads}; }
  DEVICE int* jobs_taken() const { return counters; }
  DEVICE int* chores_taken() const { return counters + 1; }
  DEVICE int* times_added(int head) const { return counters + 2 + head; }
  DEVICE int* chores_done(int head) const { return counters + 2 + heads + head; }
  DEVICE int chores_in_head() const { return group * sum.bands / bands_in_chore; }

  DEVICE int first_slot(int head) const { return head % window * group; }
  DEVICE void wait_for_slot(int head) const {
    if (head >= window) wait_for_count(chores_done(head - window), chores_in_head());
  }
  DEVICE void added(int head) const { count_up(times_added(head)); }

  // A chore is to round a few bands and zero them. Any warp may call this, with a `width` that
  // suits its registers. It returns when every chore has been taken.
  template <class T, int width>
  DEVICE void do_chores(const Attention& p, const Destination& dq) const {
    for (;;) {
      const int chore = take_ticket(chores_taken()), head = chore / chores_in_head();
      if (head >= heads) return;
      wait_for_count(times_added(head), additions);
      const int first_band = chore % chores_in_head() * bands_in_chore;
      const int query_head = head * group + first_band / sum.bands;
      Place at{query_head / p.heads, query_head % p.heads, first_band % sum.bands * 16};
      const bool reused = head + window < heads;
      ROLLED for (int i = 0; i < bands_in_chore; i++, at.row += 16) {
        float* band = sum.at(first_slot(head), first_band + i);
        write_band<T, D, width>(band, p.scale, dq, at);
        if (reused) clear_band<D>(band);
      }
      if (reused) count_up(chores_done(head));
    }
  }
};

}  // namespace flash::gpu::hopper
