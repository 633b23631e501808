// The backward pass, with the copies, the matmuls and the exponentials all running at once.
//
// A work tile is a tile of keys, and tiles of rows stream past it. Scores are computed transposed,
// keys down and rows across, so that Pᵀ and dSᵀ go from registers straight into the next matmuls.
// A block has four warpgroups, and rings of buffers between them:
//
//     producer ── Q, dO ──▶ two consumers ─── dSᵀ ───▶ dQ warpgroup ──▶ sums in global memory
//     (one warp; others     Sᵀ  = K Qᵀ     dV += Pᵀ dO   dQ += dS K
//     convert the sums)     dPᵀ = V dOᵀ    dK += dSᵀ Q
//
// That is the "fused" form, with five matmuls. Its additions to dQ come in no fixed order, and cost
// too much for short sequences and large heads. In those cases, for `deterministic` and for dense
// masks, query_gradients.cu makes dQ first, and this kernel runs without its fourth warpgroup.
#include "support/gpu/split.cuh"
#include "support/hopper/host.cuh"
#include "support/hopper/key_block.cuh"

namespace flash::TARGET::hopper {
namespace {

// One consumer warpgroup.
template <class T, int D, Variant variant>
struct KeyGradients {
  using Block = KeyBlock<T, D, variant>;
  static constexpr int Br = Block::Br, Bc = Block::Bc, stages = Block::stages;
  static constexpr bool fused = Block::fused, wide = Block::wide;
  // Some head sizes leave registers spare. Those keep K or V, and more of the rows' LSE and δ.
  static constexpr bool holds_K = D == 80 || D == 96 || D == 192;
  static constexpr int early = (fused && D >= 64) || D == 256 ? 16 : 8;
  // A sum for dP that starts from -δ saves a subtraction after the matmul. That does not help the
  // kernels that are limited by shared memory, or by a dense mask.
  static constexpr bool from_delta = wide || variant == Variant::plain;

  Block& block;
  const KeyArguments<D>& a;
  int me;
  int key = wide ? 0 : me * warpgroup_rows;  // its first, in the tile
  // This is just column_of(0). The shuffle stops ptxas from working it out again at every step.
  int first_stat = __shfl_xor_sync(all_lanes, column_of(0), 4) & 6;
  PingPong<2> exp_unit{me};  // while one has it, the other keeps the tensor cores busy
  unsigned n = 0, t = 0;     // the block's work tiles so far, and its steps

  DEVICE auto Q() const { return block.Q[t % stages].from(); }
  DEVICE auto dO() const { return block.dO[t % stages].from(); }
  DEVICE int warp_key() const { return key + 16 * (warp() % 4); }

  DEVICE void do_work_tile()
    requires(!wide)
  {
    Accumulator<D> dK = {}, dV = {};
    const auto K = held<holds_K>(block.K);
    const auto V = held<D == 80>(block.V);
    for (bool last = false; !last; t++) {
      block.q_ring.wait_full(t);
      Accumulator<Br> dP;
      const Rounded<T, Br> P = recompute_P(K, dP);                    // from Sᵀ = K Qᵀ
      start_multiply_transposed<D>(dP, V, dO(), /*add=*/from_delta);  // dPᵀ = V dOᵀ
      start_multiply_add<Br>(dV, P, dO());                            // dV += Pᵀ dO
      // This reads P while that matmul does too, which PTX leaves undefined. It relies on wgmma
      // never writing its A registers, as on the H100 and H200. Waiting costs 3.5% at dim 64.
      const Rounded<T, Br> dS = differentiate<1>(P, dP);
      if constexpr (fused) hand_over(dS);
      start_multiply_add<Br>(dK, dS, Q());  // dK += dSᵀ Q
      last = block.schedule.step(t).last();
      wait_for<0>(dK);
      pin(dV.x);
      block.q_ring.release(t);
    }
    block.kv_ring.release(n);
    write(dV, Result::dV);
    write(dK, Result::dK);
  }

  // With a wide head, consumer 0 makes P and dV, and consumer 1 makes dS and dK.
  DEVICE void do_work_tile()
    requires wide
  {
    Accumulator<D> dV_or_dK = {};
    const auto K_or_V = held<holds_K>(me == 0 ? block.K : block.V);
    for (bool last = false; !last; t++) {
      block.q_ring.wait_full(t);
      Rounded<T, Br> P_or_dS;
      Accumulator<Br> dP;
      if (me == 0) {
        P_or_dS = recompute_P(K_or_V, dP);
        hand_over(P_or_dS);
      } else {
        start_from_delta(dP);
        start_multiply_transposed<D>(dP, K_or_V, dO(), /*add=*/true);
        block.handed_ring.wait_full(t);
        P_or_dS = differentiate<0>(block.handed[t % 2].get(warp_key()), dP);
      }
      start_multiply_add<Br>(dV_or_dK, P_or_dS, me == 0 ? dO() : Q());
      last = block.schedule.step(t).last();
      wait_for<0>(dV_or_dK);
      block.q_ring.release(t);
      if (me == 1) block.handed_ring.release(t);
    }
    block.kv_ring.release(n);
    write(dV_or_dK, me == 0 ? Result::dV : Result::dK);
  }

  // Every step reads the same tile of K or V, so it moves into registers if it fits there.
  // Test any new use on a GPU: ptxas has been seen to give such registers to dS too, where the two
  // matmuls had one shape. CUDA 12.4, 12.6, 12.8, 12.9, 13.0 and 13.1 keep the ones here intact.
  template <bool fits>
  DEVICE auto held(const PanelTile<T, Bc, D>* buffers) const {
    if constexpr (fits) {
      return buffers[n % Block::kv_stages].get(warp_key());
    } else {
      return buffers[n % Block::kv_stages].from(key);
    }
  }

  // Pᵀ = exp(Sᵀ - lse). It is rounded at once, as there are no registers for both S and dP.
  // A consumer that makes dS too may also get the start of dP's sum here: see `from_delta`.
  DEVICE Rounded<T, Br> recompute_P(const auto& K, Accumulator<Br>& dP) {
    Accumulator<Br> S;
    start_multiply_transposed<D>(S, K, Q());
    const Step step = block.schedule.step(t).step();
    const ColumnValues<early> lse(block.lse2[t % stages] + first_stat);
    wait_for<0>(S);
    if (step.partial) {
      const int first_key = block.schedule.work(n).tile * Bc + warp_key();
      const Head h = block.head_of(n, t);
      block.staging.template mask<true>(S, a.p, h, step, step.tile * Br, first_key);
      if (step.huge) HugeRows(a.p, h, a.stats.huge_rows).subtract_from(S, step.tile * Br);
    }
    if (!wide) exp_unit.wait_turn();
    for_each(S, [&](int r, int c) {
      S(r, c) = fast_exp2(fmaf(S(r, c), a.p.softmax_scale * log2_e, -lse(c)));
    });
    Rounded<T, Br> P(S);
    P.pin();
    if (from_delta && !wide) start_from_delta(dP);  // in the gaps between the exponentials
    // This waits for room to hand over P or dS. A form that hands nothing over passes at once, but
    // the wait still stops ptxas from starting dP early.
    block.handed_ring.wait_empty(fused || wide ? t : 0);
    if (!wide) exp_unit.end_turn();
    return P;
  }

  DEVICE void start_from_delta(Accumulator<Br>& dP) {
    const ColumnValues<0> minus_delta(block.minus_delta[t % stages] + first_stat);
    for_each(dP, [&](int r, int c) { dP(r, c) = minus_delta(c); });
    pin(dP.x);
  }

  // dSᵀ = Pᵀ ∘ (dPᵀ - δ), once dP is ready. `younger` matmuls were started after it.
  template <int younger>
  DEVICE Rounded<T, Br> differentiate(const Rounded<T, Br>& P, Accumulator<Br>& dP) {
    const ColumnValues<D == 64 ? 8 : early> minus_delta(block.minus_delta[t % stages] + first_stat);
    wait_for<younger>(dP);
    for_each(dP, [&](int r, int c) {
      dP(r, c) = P(r, c) * (from_delta ? dP(r, c) : dP(r, c) + minus_delta(c));
    });
    return Rounded<T, Br>(dP);
  }

  DEVICE void hand_over(const Rounded<T, Br>& X) {
    block.handed[t % 2].put(X, warp_key());
    block.handed_ring.publish(t);
  }

  DEVICE void write(Accumulator<D>& sum, Result which) {
    const WorkTile& work = block.schedule.work(n);
    const int first = work.tile * Bc + warp_key();
    if (which == Result::dK) sum *= a.p.scale;
    const int head = work.batch * a.p.kv_heads + work.kv_head;
    if (a.p.parts > 1 && fused) return a.key_sums.add(sum, which, head, first);
    if (a.p.parts > 1) return store_part(a.p, work, which, first, sum);
    block.staging.write(sum, which == Result::dK ? a.dk : a.dv, {work.batch, work.kv_head, first});
  }

  DEVICE void run() {
    for (;; n++) {
      block.q_ring.wait_full(t);
      if (!block.schedule.step(t)) break;
      block.kv_ring.wait_full(n);
      do_work_tile();
    }
    if (!fused) return;
    block.handed_ring.wait_empty(t);
    block.handed_ring.publish(t);  // wakes the dQ warpgroup, to read that the work is over
  }
};

// The dQ warpgroup, which is handed each dSᵀ.
template <class Block, int D>
DEVICE void add_up_dQ(Block& block, const KeyArguments<D>& a) {
  constexpr int columns = Block::dq_columns, across = D / columns;
  constexpr int pieces = Block::Br / warpgroup_rows * across;
  const Schedule& schedule = block.schedule;
  int slot = -1;  // of the work tile's first query head
  for (unsigned t = 0, n = 0;; t++) {
    block.handed_ring.wait_full(t);
    const PackedStep packed = schedule.step(t);
    if (!packed) break;
    if (slot < 0) slot = a.sums.first_slot(block.sum_head(a, schedule.work(n)));
    ROLLED for (int i = 0; i < pieces; i++) {
      const int row = i / across * warpgroup_rows, column = i % across * columns;
      Accumulator<columns> dQ;
      start_transposed_multiply<Block::Bc>(
          dQ, block.handed[t % 2].from(0, row),
          block.K[n % Block::kv_stages].from(0, column));  // dQ = dS K
      wait_for<0>(dQ);
      if (i + 1 == pieces) block.handed_ring.release(t);
      if (i + 1 == pieces && packed.last()) block.kv_ring.release(n);
      const int band = (packed.step().tile * Block::Br + row) / 16 + warp() % 4;
      block.dq_staging.add(a.sums.at(slot + schedule.head(t), band, column), dQ, t * pieces + i);
    }
    if (!packed.last()) continue;
    a.sums.added(block.sum_head(a, schedule.work(n++)));
    slot = -1;
  }
}

template <class T, int D, Variant variant>
__global__ __launch_bounds__((KeyBlock<T, D, variant>::threads),
                             1) void backward_kernel(const __grid_constant__ KeyArguments<D> a) {
  using Block = KeyBlock<T, D, variant>;
  constexpr bool fused = Block::fused;
  static_assert(sizeof(Block) <= 227 << 10);
  Block& block = shared_memory<Block>();
  if (threadIdx.x == 0) {
    block.kv_ring.init(Block::consumers + fused);  // the dQ warpgroup reads K too
    block.schedule.ring.init(1);
    block.q_ring.init(Block::consumers);
    block.handed_ring.init(1, fused ? 4 * Block::consumers : 4);
    publish_shared_stores();
  }
  __syncthreads();
  wait_for_earlier_kernel();
  // Each warpgroup's registers for one thread. With four warpgroups they add up to 512 at most.
  constexpr int producer_registers = fused && D >= 96 ? 32 : 40;
  constexpr int consumer_registers = !fused ? 232 : D == 128 ? 208 : 200;
  constexpr int dq_registers = 512 - producer_registers - 2 * consumer_registers;
  if (const int role = warpgroup(); role == 0) {
    lower_registers<producer_registers>();
    if (uniform(warp()) == 0) block.produce(a);
    // Even the first work tile comes from the counter, so no block waits for one yet to start.
    const auto next_index = [&](int /*n*/) { return take_next(a.sums.counters); };
    if (uniform(warp()) == 1) block.schedule.write(a.p, next_index, false, &a.stats.huge_rows);
    if constexpr (fused) a.sums.template roll<T>(a.p, a.dq);
  } else if (role <= Block::consumers) {
    raise_registers<consumer_registers>();
    KeyGradients<T, D, variant>{block, a, role - 1}.run();
    if constexpr (fused) a.sums.template roll<T>(a.p, a.dq);
    wait_until_sent();
  } else if constexpr (fused) {
    lower_registers<dq_registers>();
    add_up_dQ(block, a);
  }
}

// Before the fused form, each warp takes a band of 16 rows: it finds their statistics and zeroes
// their sums, and those of 16 keys. Its bounds give it the registers to start all loads at once.
constexpr int band_warps = 4, band_threads = band_warps * warp_size;
template <class T, int D>
__global__ void __launch_bounds__(band_threads, 4)
    prepare(const __grid_constant__ KeyArguments<D> a) {
  const RollingSums<D>& sums = a.sums;
  let_next_kernel_start();
  const int band = int(blockIdx.x) * band_warps + warp(), head = band / sums.bands;
  if (band < a.key_sums.all_bands()) clear_band<D>(a.key_sums.at(band));
  if (head >= a.p.batch * a.p.heads) return;
  if (band < sums.counters_needed()) sums.counters[band] = 0;
  if (head < sums.window * sums.group) clear_band<D>(sums.at(0, band));
  const Coordinates rows = {head / a.p.heads, head % a.p.heads, band % sums.bands * 16};
  if (!a.stats.template find<T, D>(a.p, a.g, rows).any_huge) return;
  scan_huge_rows<T>(a.p, a.p.head_at(rows.batch, rows.head), rows.row, a.stats.huge_rows);
}

// After it, each warp converts one band of the keys' sums, or of dQ's that are left.
template <class T, int D>
__global__ void finish(const __grid_constant__ KeyArguments<D> a) {
  const KeySums<D>& keys = a.key_sums;
  const int band = int(blockIdx.x) * band_warps + warp(), bands = a.sums.group * a.sums.bands;
  if (const int n = band - keys.all_bands(); n >= 0) {
    return a.sums.template convert<T, D>(a.p, a.dq, a.sums.rolled + n / bands, n % bands);
  }
  const int head = band / keys.bands % keys.heads;
  const Coordinates to = {head / a.p.kv_heads, head % a.p.kv_heads, band % keys.bands * 16};
  convert_band<T, D>(keys.at(band), 1, band < keys.all_bands() / 2 ? a.dk : a.dv, to);
}

template <int D>
RollingSums<D> take_sums(const Problem& p, bool fused, Call& call) {
  RollingSums<D> sums = {.heads = p.batch * p.heads / p.block_heads,
                         .group = p.block_heads,
                         .bands = p.row_tiles * p.Br / 16,
                         .additions = p.strips * -p.stride * (warpgroup_size / warp_size)};
  // Room for the heads that are being added to, and for twice as many that are being converted.
  // Under a mask, one long work tile can hold its head back, so there is room for more.
  const int in_progress = ceil_div(sm_count(call), p.strips) + 1;
  const int wanted = (p.tables.count() ? 5 : 3) * in_progress;
  sums.window = std::min(std::max(wanted, p.mixed_heads + in_progress), sums.heads);
  sums.rolled = std::max(sums.heads - std::max(p.mixed_heads, in_progress), 0);
  const size_t bands = size_t(sums.window) * sums.group * sums.bands + 1;  // see `convert`
  if (fused) sums.data = call.take<float>(bands * 16 * D);
  sums.counters = call.take<int>(fused ? sums.counters_needed() : 1);
  return sums;
}

template <class T, int D, Variant variant>
void run(const Attention& attention, const Gradients& g, Call& call) {
  using Block = KeyBlock<T, D, variant>;
  constexpr bool fused = Block::fused;
  constexpr int tallest_tile = 128;  // of this kernel and of dQ's
  const int sms = sm_count(call), rows = ceil_div(attention.seq, tallest_tile) * tallest_tile;
  const Tiling tiling = {Loop::over_rows, Block::Br, Block::Bc, sms,
                         fused ? int{sizeof(float)} : 0};
  const Problem p = prepare_problem(attention, tiling, call);
  const int64_t heads = int64_t{p.batch} * p.heads;
  if (heads * rows / 16 > max_length) {
    call.fail(Status::bad_input, "over 2^34 rows: split the batch");
  }
  KeySums<D> key_sums = {nullptr, p.batch * p.kv_heads};
  if (fused && p.parts > 1) {
    key_sums.bands = p.key_tiles * p.Bc / 16;
    key_sums.data = call.take<float>(size_t(key_sums.all_bands()) * 16 * D);
  }
  const KeyArguments<D> a = {
      .inputs = inputs(p, g.d_o, Block::Br, call),
      .dq = {{}, g.dq, p.seq, p.dim},
      .dk = destination(g.dk, like_k(p), call),
      .dv = destination(g.dv, like_k(p), call),
      .p = p,
      .g = g,
      .stats = {call.take<float>(heads * rows), call.take<float>(heads * rows), rows,
                HugeTable::take(p, call)},
      .sums = take_sums<D>(p, fused, call),
      .key_sums = key_sums};
  const auto grid_of = [](int64_t bands) { return Grid{bands / band_warps, band_threads}; };
  const int64_t key_bands = key_sums.all_bands();
  if constexpr (fused) {
    launch(prepare<T, D>, grid_of(std::max(heads * a.sums.bands, key_bands)), call, a);
  } else {
    query_gradients(p, {g, a.stats, a.sums.counters}, call);
  }
  launch(backward_kernel<T, D, variant>, {sms, Block::threads, sizeof(Block), /*early=*/fused},
         call, a);
  const int64_t heads_left = heads - int64_t{a.sums.rolled} * a.sums.group;
  if constexpr (fused)
    launch(finish<T, D>, grid_of(heads_left * a.sums.bands + key_bands), call, a);
  if constexpr (!fused) merge_parts(p, call, g.dk, g.dv);
}

}  // namespace

void backward(const Attention& p, const Gradients& g, Call& call) {
  require_supported(p, call);
  require_aligned(g.d_o, like_q(p), call);
  require_aligned(g.dq, like_q(p), call);
  require_aligned(g.dk, like_k(p), call);
  require_aligned(g.dv, like_k(p), call);
  if (!call.status) return;
  // With few keys to a row, the sums cost more than two extra matmuls, unless they stay in L2.
  // Packed sequences differ in length, and the long ones, which are most of the work, count double.
  const bool small = 4.0 * p.batch * p.heads * p.seq * p.dim <= 32 << 20;
  const bool long_rows = keys_per_row(p) > (small || p.cu_seqlens_k ? 384 : 768);
  if (p.dim <= 128 && !g.deterministic && !has_dense_mask(p) && long_rows) {
    return with_type_and_size<32, 64, 80, 96, 128>(
        p, [&]<class T, int D>() { run<T, D, Variant::fused>(p, g, call); });
  }
  with_type_and_size<64, 128, 192, 256>(p, [&]<class T, int D>() {
    if (has_dense_mask(p)) return run<T, D, Variant::dense>(p, g, call);
    run<T, D, plain_or_dense<D>>(p, g, call);
  });
}

}  // namespace flash::TARGET::hopper
