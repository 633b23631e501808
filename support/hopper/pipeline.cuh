// How the warps of one block divide the work and hand buffers to each other.
#pragma once
#include "support/gpu/huge_rows.cuh"
#include "support/gpu/mask.cuh"
#include "support/gpu/problem.cuh"

namespace flash::TARGET::hopper {

inline constexpr int warpgroup_size = 4 * warp_size;

// Code for a feature slows a kernel down even when it is not used, so each of these is compiled
// apart. `alibi` and `by_sequence` are for the forward. A `fused` backward makes dQ as well.
enum class Variant { plain, dense, alibi, by_sequence, fused };

// Changes nothing, but tells the compiler that all lanes agree, so it can use one scalar register.
DEVICE int uniform(int x) { return __shfl_sync(all_lanes, x, 0); }
DEVICE int warpgroup() { return uniform(int(threadIdx.x) / warpgroup_size); }

// True in one lane of the warp, always the same one.
DEVICE bool elected() {
  int chosen = 0;
  asm volatile("{.reg .pred me; elect.sync _|me, -1; selp.b32 %0, 1, 0, me;}" : "=r"(chosen));
  return chosen;
}

// Warpgroups start with equal shares of the registers. Those that only copy give some up.
template <int registers>
DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(registers));
}
template <int registers>
DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(registers));
}

// Programmatic dependent launch. A kernel whose grid is `early` may start once the one before it
// has allowed that, and so it must wait before it reads that one's results.
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void wait_for_earlier_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Ping-pong: consumers 0 to N - 1 take turns to use some unit of the SM. Each has a named barrier,
// which opens when it is waiting there and the consumer before it has arrived. A lone
// consumer never waits.
template <int N>
struct PingPong {
  int me;

  DEVICE explicit PingPong(int me) : me(me) {
    if (me == N - 1) end_turn();
  }
  DEVICE void wait_turn() const {
    if (N == 1) return;
    asm volatile("bar.sync %0, %1;" ::"r"(1 + me), "n"(2 * warpgroup_size) : "memory");
  }
  DEVICE void end_turn() const {
    if (N == 1) return;
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + (me + 1) % N), "n"(2 * warpgroup_size) : "memory");
  }
};

// wgmma and TMA see this thread's stores to shared memory only after this fence.
DEVICE void publish_shared_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An mbarrier, in shared memory. A phase ends when enough threads have arrived and all the bytes
// that they announced have landed. Waiters name the phase by its parity.
struct Barrier {
  uint64_t state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  DEVICE void wait(unsigned parity) {
    asm volatile(
        "{.reg .pred over; again: mbarrier.try_wait.parity.shared.b64 over, [%0], %1;"
        "@!over bra again;}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// The barriers of a ring of N buffers. Both sides count from 0, and use t takes buffer t % N.
//
//     writer:  wait_empty(t)   fill the buffer   arrive at full(t)
//     reader:  wait_full(t)    use the buffer    release(t)
//
// Each lap, t / N, is one phase of each barrier. The reader waits for this lap's filling, and the
// writer for the last lap's emptying, which a new barrier reports as over.
template <int N>
struct Ring {
  Barrier filled[N], emptied[N];

  // A writer is the producer, whose TMA copies count as one, or a warp that calls `publish`.
  DEVICE void init(int reading_warpgroups, int writers = 1) {
    for (int i = 0; i < N; i++) {
      filled[i].init(writers);
      emptied[i].init(reading_warpgroups);
    }
  }
  DEVICE Barrier& full(unsigned t) { return filled[t % N]; }
  DEVICE void wait_empty(unsigned t) { emptied[t % N].wait(~(t / N) & 1); }
  DEVICE void wait_full(unsigned t) { full(t).wait(t / N & 1); }
  // For the producer: once the buffer is empty, one lane starts copies of `bytes` in all into it.
  DEVICE void fill(unsigned t, int bytes, auto start_copies) {
    wait_empty(t);
    if (!elected()) return;
    full(t).arrive_expecting(bytes);
    start_copies(full(t));
  }
  // For a buffer that warps fill with their own stores: each calls this when its part is written.
  DEVICE void publish(unsigned t) {
    publish_shared_stores();
    __syncwarp();
    if (lane() == 0) full(t).arrive();
  }
  // Call this after a wgmma has finished. That keeps the warps in step, so one arrival is enough.
  DEVICE void release(unsigned t) {
    if (threadIdx.x % warpgroup_size == 0) emptied[t % N].arrive();
  }
};

// The warp takes the next number from an atomic counter in global memory.
DEVICE int take_next(int* counter) { return uniform(lane() == 0 ? atomicAdd(counter, 1) : 0); }

// A step of the main loop in one word, so that it costs its readers a single load.
struct PackedStep {
  enum : uint8_t { is_last = 1, partial = 2, dense = 4, huge = 8, tile_shift = 4 };
  int bits;

  DEVICE static PackedStep of(Step step, bool last) {
    const int flags = step.huge * huge | step.dense * dense | step.partial * partial;
    return {step.tile << tile_shift | flags | last * is_last};
  }
  DEVICE explicit operator bool() const { return bits >= 0; }  // false once there is no more work
  DEVICE Step step() const {
    return {bits >> tile_shift, bool(bits & partial), bool(bits & dense), bool(bits & huge)};
  }
  DEVICE bool last() const { return bits & is_last; }  // of its work tile
};

// A trained model's largest scores are mostly at the first keys or the nearest. Taking those tiles
// first and second keeps the forward's stale maximum good for all the rest.
DEVICE int jump_to_nearest_keys(const Problem& p, const WorkTile& work) {
  if (p.stride != 1 || work.end - work.begin <= 4) return 0;
  const int nearest = last_key(p, p.first_row + work.tile * p.Br) / p.Bc;
  return std::max(std::min(nearest, work.end - 1) - work.begin - 1, 0);
}

// One warp, the scheduler, takes work tiles and scans their masks, a little ahead of the producer.
// The other warps read the block's n-th work tile, and its t-th step in all, from here.
struct Schedule {
  static constexpr int length = 16;  // more than any reader can fall behind
  WorkTile works[length];
  PackedStep steps[length];
  int heads[length];  // each step's query head, counted from its work tile's first
  Ring<2> ring;

  DEVICE const WorkTile& work(unsigned n) const { return works[n % length]; }
  DEVICE PackedStep step(unsigned t) const { return {uniform(steps[t % length].bits)}; }
  DEVICE int head(unsigned t) const { return heads[t % length]; }

  // For the producer: calls load(n, t, step, whether it is n's first) for each step. Consumers
  // learn of a step when a buffer of `tiles` is full, so an empty one wakes them at the end.
  DEVICE void follow(auto& tiles, auto load) {
    bool first = true;
    for (unsigned n = 0, t = 0;; t++) {
      ring.wait_full(t);
      __syncwarp();
      ring.release(t);
      const PackedStep now = step(t);
      if (!now) return tiles.fill(t, 0, [](Barrier&) {});
      load(n, t, now.step(), first);
      first = now.last();
      n += first;
    }
  }

  // `next_index` gives the number of the block's next work tile. A loop over the rows also has to
  // know which of its steps have huge ones.
  DEVICE void write(const Problem& p, auto next_index, bool jumps,
                    const HugeTable* huge_rows = nullptr) {
    unsigned t = 0;
    for (int n = 0, index; (index = next_index(n)) < p.work_tiles; n++) {
      const WorkTile work = p.work_tile(index);
      works[n % length] = work;
      for (int head = 0; head < p.block_heads; head++) {
        VisibleTiles tiles(p, work, jumps ? jump_to_nearest_keys(p, work) : 0);
        const auto next_step = [&] {
          const Head h = {work.batch, work.head + head};
          if (!huge_rows) return tiles.next();
          return tiles.next(
              [&](int tile) { return HugeRows(p, h, *huge_rows).any_near(tile * p.Br); });
        };
        Step step = next_step();
        // With no visible tile it must still write zeros, and masking a hidden one gives it those.
        if (!step) step = {work.part % std::abs(p.stride), true, bool(p.tables.dense)};
        for (Step next; step; step = next) {
          next = next_step();
          add(t++, PackedStep::of(step, !next && head + 1 == p.block_heads), head);
        }
      }
    }
    add(t, PackedStep::of({}, true), 0);
  }

 protected:
  DEVICE void add(unsigned t, PackedStep step, int head) {
    ring.wait_empty(t);
    steps[t % length] = step;
    heads[t % length] = head;
    __syncwarp();
    if (lane() == 0) ring.full(t).arrive();
  }
};

}  // namespace flash::TARGET::hopper
