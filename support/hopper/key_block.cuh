// A block that owns keys and loops over the rows, for the backward pass: its shared memory and its
// producer. It is row_block.cuh's counterpart, and has the same scheduler.
#pragma once
#include "support/hopper/stats.cuh"
#include "support/hopper/sums.cuh"

namespace flash::TARGET::hopper {

template <int D>
struct KeyArguments {
  Inputs inputs;
  Destination dq, dk, dv;
  Problem p;
  Gradients g;
  Statistics stats;
  RollingSums<D> sums;
  KeySums<D> key_sums;
};

template <class T, int D, Variant variant>
struct KeyBlock {
  static constexpr bool fused = variant == Variant::fused;
  static constexpr int consumers = 2, threads = (1 + consumers + fused) * warpgroup_size;
  // Each consumer keeps the dK and dV of 64 keys in registers. Above head size 128 those do not
  // both fit, so the two consumers share 64 keys.
  static constexpr bool wide = D > 128;
  static constexpr int Br = D <= 64 ? 128 : 64, Bc = wide ? 64 : 128;
  static constexpr int stages = D == 192 ? 3 : 2, kv_stages = fused || wide ? 1 : 2;
  static constexpr int dq_columns = D == 128 ? 64 : D;  // dQ is made 64 rows of these at a time

  template <bool needed, class Buffer>
  using Optional = std::conditional_t<needed, Buffer, Nothing>;

  PanelTile<T, Bc, D> K[kv_stages], V[kv_stages];
  PanelTile<T, Br, D> Q[stages], dO[stages];
  Staging<T, D, 4 * consumers, Br, variant> staging;
  Optional<fused || wide, PanelTile<T, Bc, Br>> handed[2];  // dSᵀ if fused, and Pᵀ if wide
  Optional<fused, SumStaging<dq_columns>> dq_staging;
  alignas(16) float lse2[stages][Br], minus_delta[stages][Br];
  Ring<kv_stages> kv_ring;  // used once for each work tile, which `n` counts
  Ring<stages> q_ring;      // these two once for each step, which `t` counts
  Ring<2> handed_ring;
  Schedule schedule;

  DEVICE static int sum_head(const KeyArguments<D>& a, const WorkTile& work) {
    return (work.batch * a.p.heads + work.head) / a.sums.group;
  }

  DEVICE Head head_of(unsigned n, unsigned t) const {
    const WorkTile& work = schedule.work(n);
    return {work.batch, work.head + schedule.head(t), work.kv_head, work.table};
  }

  DEVICE void load_rows(const KeyArguments<D>& a, const InputMaps& maps, const Head& h, int row,
                        unsigned t) {
    const Coordinates from = query_at(a.p, h, row);
    const int64_t first_stat = a.stats.index(a.p, {h.batch, h.head, row});
    q_ring.fill(t, 2 * sizeof Q[0] + 2 * sizeof lse2[0], [&](Barrier& landed) {
      Q[t % stages].load(maps.q, from, landed);
      dO[t % stages].load(maps.d_o, from, landed);
      load_floats(lse2[t % stages], a.stats.lse2 + first_stat, landed);
      load_floats(minus_delta[t % stages], a.stats.minus_delta + first_stat, landed);
    });
  }

  DEVICE void load_keys(const KeyArguments<D>& a, const InputMaps& maps, unsigned n) {
    const WorkTile& work = schedule.work(n);
    if (fused) a.sums.wait_for_slot(sum_head(a, work));  // the work must not start without one
    const Coordinates from = key_at(a.p, work, work.tile * Bc);
    kv_ring.fill(n, 2 * sizeof K[0], [&](Barrier& landed) {
      K[n % kv_stages].load(maps.k, from, landed);
      V[n % kv_stages].load(maps.v, from, landed);
    });
  }

  // With one buffer, K and V can only come as far as L2 while the work tile before finishes.
  DEVICE void prefetch_keys(const InputMaps& maps, Coordinates from) {
    if (!elected()) return;
    K[0].prefetch(maps.k, from);
    V[0].prefetch(maps.v, from);
  }

  DEVICE void produce(const KeyArguments<D>& a) {
    const InputMaps& maps = a.inputs.for_this_block(a.p);
    schedule.follow(q_ring, [&](unsigned n, unsigned t, Step step, bool first) {
      const WorkTile& work = schedule.work(n);
      if (first && kv_stages > 1) load_keys(a, maps, n);
      if (first && kv_stages == 1) prefetch_keys(maps, key_at(a.p, work, work.tile * Bc));
      load_rows(a, maps, head_of(n, t), step.tile * Br, t);
      if (variant == Variant::dense && step.dense)
        prefetch_dense(a.p, head_of(n, t), step.tile * Br, work.tile * Bc);
      if (first && kv_stages == 1) load_keys(a, maps, n);
    });
  }
};

}  // namespace flash::TARGET::hopper
