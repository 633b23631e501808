// The backward pass in one sweep, with the copies, five products and the exponentials overlapping.
//
// A job is a tile of keys; tiles of rows stream past it. Scores are computed transposed, keys down
// and rows across, so that Pᵀ and dSᵀ go from registers straight into the next products. A block
// has four warpgroups, and rings of buffers between them:
//
//     producer ── Q, dO ──▶ two consumers ─── dSᵀ ───▶ dQ warpgroup ──▶ sums in global memory
//     (one warp;            Sᵀ  = K Qᵀ     dV += Pᵀ dO   dQ += dS K
//     three more do         dPᵀ = V dOᵀ    dK += dSᵀ Q
//     sums.cuh's chores)
#include "hopper/host.cuh"
#include "hopper/prepare.cuh"

namespace flash::gpu::hopper {
namespace {

// One of RowStats's arrays, for element i of a lane's fragment. The first few are read at once, so
// that they arrive while a product is still running. There are no registers for the rest.
struct LaneStats {
  static constexpr int few = 8;
  const float* first;
  float early[few];  // one for each of the lane's first columns: its two keys share them

  DEVICE explicit LaneStats(const float* first) : first(first) {
    UNROLL for (int j = 0; j < few; j++) early[j] = first[column_from_first(j / 2 * 4 + j % 2)];
  }
  DEVICE float operator[](int i) const {
    const int j = i / 4 * 2 + i % 2;
    return j < few ? early[j] : first[column_from_first(i)];
  }
};

// A block's shared memory, and what its warps do.
template <class T, int D>
struct Backward {
  static constexpr int threads = 4 * warpgroup_size, consumers = 2;

  // Each consumer keeps the dK and dV of 64 keys in registers. At head size 256 they do not fit, so
  // the two share 64 keys: each takes half of the rows for S and dP, and half of dK's and dV's
  // columns, and they swap P and dS through shared memory.
  static constexpr bool share_keys = D == 256;
  static constexpr int Br = D == 64 ? 128 : 64, Bc = share_keys ? 64 : 128;
  static constexpr int my_rows = share_keys ? Br / 2 : Br, my_columns = share_keys ? D / 2 : D;
  static constexpr int dq_columns = D == 80 ? 80 : 64;  // dQ is made 64 rows of these at a time
  static constexpr int stages = 2;
  using Problem = BackwardProblem<D, Br>;

  struct Visit {
    Note note;
    int head;  // the query head, which changes within a job if heads are grouped
    int slot;  // of that head's dQ sum
  };

  Tile<T, Bc, D> K, V;
  Tile<T, Br, D> Q[stages], dO[stages];
  Tile<T, Bc, Br> dS[share_keys ? 4 : 2];  // transposed; the third and fourth hold P
  [[no_unique_address]] Outbox<T, D, 4 * consumers> outbox;
  SumOutbox<share_keys ? 0 : dq_columns> dq_outbox;
  RowStats<Br> stats[stages];
  Ring<1> kv;      // turns once a job
  Ring<stages> q;  // these two once a tile
  Ring<2> ds;
  Job jobs[backlog];
  Visit visits[backlog];

  DEVICE static int flat_head(const Problem& p, const Job& job) {
    return job.batch * p.schedule.heads + job.head;
  }

  DEVICE void load_rows(const Problem& p, Place from, unsigned turn) {
    q.wait_empty(turn);
    if (!elected()) return;
    const int64_t head = int64_t{from.batch} * p.mask.p.heads + from.head;
    Barrier& landed = q.full(turn);
    landed.arrive_expecting(2 * sizeof Q[0] + sizeof stats[0]);
    Q[turn % stages].load(p.q, from, landed);
    dO[turn % stages].load(p.d_o, from, landed);
    load_bytes(stats[turn % stages], p.stats + head * p.mask.row_tiles + from.row / Br, landed);
  }

  DEVICE static Place keys_of(const Job& job) { return {job.batch, job.kv_head, job.tile * Bc}; }

  // K and V have no second buffer, so they come as far as L2 while the job before finishes.
  DEVICE void prefetch_keys(const Problem& p, const Job& job) {
    if (!elected()) return;
    K.prefetch(p.k, keys_of(job));
    V.prefetch(p.v, keys_of(job));
  }

  DEVICE void load_keys(const Problem& p, const Job& job, unsigned n) {
    p.dq_sums.wait_for_slot(flat_head(p, job));  // the job must not start without one
    kv.wait_empty(n);
    if (!elected()) return;
    kv.full(n).arrive_expecting(2 * sizeof K);
    K.load(p.k, keys_of(job), kv.full(n));
    V.load(p.v, keys_of(job), kv.full(n));
  }

  // Even the first job comes by ticket, so no block waits for one that has yet to be started.
  DEVICE void produce(const Problem& p) {
    const int group = p.dq_sums.group;
    unsigned turn = 0;
    int index = take_ticket(p.dq_sums.jobs_taken());
    for (unsigned n = 0; index < p.schedule.jobs; n++) {
      const Job job = p.schedule.job(p.mask, index);
      jobs[n % backlog] = job;
      prefetch_keys(p, job);
      const unsigned first_turn = turn;
      for (int i = 0; i < group; i++) {
        const int head = job.head * group + i, slot = p.dq_sums.first_slot(flat_head(p, job)) + i;
        VisibleTiles tiles(p.mask, p.schedule, job);
        for (Step step = first_step(tiles), next; step; step = next, turn++) {
          next = tiles.next();
          const bool last = !next && i + 1 == group;
          if (last) index = take_ticket(p.dq_sums.jobs_taken());
          visits[turn % backlog] = {Note::of(step, last), head, slot};
          load_rows(p, {job.batch, head, step.tile * Br}, turn);
          if (turn == first_turn) load_keys(p, job, n);
        }
      }
    }
    visits[turn % backlog].note = Note::no_more_jobs();
    q.wait_empty(turn);
    if (elected()) q.full(turn).arrive();
  }

  // A consumer's part of a job: where its keys, rows and columns start, and its dK and dV.
  struct Share {
    int key, row, column;
    int first_stat;             // of this lane's, in a tile's RowStats
    Baton<consumers> exp_unit;  // the right to compute exponentials
    Fragment<my_columns> dK = {}, dV = {};

    DEVICE int warp_key() const { return key + 16 * (warp() % 4); }
  };

  // Pᵀ = exp(Sᵀ - lse). It is rounded at once: there are no registers for both S and dP.
  DEVICE Rounded<T, my_rows> recompute_P(const Share& my, const Mask& mask, const Job& job,
                                         unsigned turn) {
    const Visit& visit = visits[turn % backlog];
    Fragment<my_rows> S;
    start_multiply_transposed<D>(S, K.from(my.key), Q[turn % stages].from(my.row));  // Sᵀ = K Qᵀ
    const Note note = visit.note.read();
    const LaneStats lse(stats[turn % stages].lse + my.first_stat);
    wait_for<0>(S);
    if (note.partial()) {
      const Head head{job.batch, visit.head, job.kv_head, job.table};
      mask.apply_transposed(S, head, note.tile() * Br + my.row, job.tile * Bc + my.warp_key());
    }
    my.exp_unit.take();  // in turn, so that the other consumer keeps the tensor cores busy
    UNROLL for (int i = 0; i < S.size; i++) {
      S[i] = fast_exp2(fmaf(S[i], mask.scale * log2_e, -lse[i]));
    }
    Rounded<T, my_rows> P(S);
    P.pin();
    ds.wait_empty(turn);  // here, it stops ptxas from starting dP early and spilling registers
    my.exp_unit.pass();
    return P;
  }

  // dSᵀ = Pᵀ ∘ (dPᵀ - delta), once dP is ready. `younger` products were started after it.
  template <int younger>
  DEVICE Rounded<T, my_rows> differentiate(const Share& my, const Rounded<T, my_rows>& P,
                                           Fragment<my_rows>& dP, unsigned turn) {
    const LaneStats delta(stats[turn % stages].delta + my.first_stat);
    wait_for<younger>(dP);
    UNROLL for (int i = 0; i < dP.size; i++) dP[i] = P[i] * (dP[i] - delta[i]);
    return Rounded<T, my_rows>(dP);
  }

  DEVICE void pass_on(const Share& my, const Rounded<T, my_rows>& my_dS, unsigned turn) {
    dS[turn % 2].put(my_dS, my.warp_key(), my.row);
    ds.publish(turn);
  }

  // One tile of rows passes one consumer's keys. Returns whether it was the job's last.
  DEVICE bool step(Share& my, const Mask& mask, const Job& job, unsigned turn) {
    const auto &Q_tile = Q[turn % stages], &dO_tile = dO[turn % stages];
    Fragment<my_rows> dP;
    q.wait_full(turn);
    if constexpr (share_keys) {
      start_multiply_transposed<D>(dP, V.from(), dO_tile.from(my.row));
      const auto P = recompute_P(my, mask, job, turn);
      dS[2 + turn % 2].put(P, my.warp_key(), my.row);
      pass_on(my, differentiate<0>(my, P, dP, turn), turn);
      ds.wait_full(turn);  // the other consumer's half
      start_multiply_add<Br>(my.dV, dS[2 + turn % 2].from(), dO_tile.from(0, my.column));
      start_multiply_add<Br>(my.dK, dS[turn % 2].from(), Q_tile.from(0, my.column));
    } else {
      const auto P = recompute_P(my, mask, job, turn);
      start_multiply_transposed<D>(dP, V.from(my.key), dO_tile.from());  // dPᵀ = V dOᵀ
      start_multiply_add<Br>(my.dV, P, dO_tile.from());                  // dV += Pᵀ dO
      const auto my_dS = differentiate<1>(my, P, dP, turn);
      pass_on(my, my_dS, turn);
      start_multiply_add<Br>(my.dK, my_dS, Q_tile.from());  // dK += dSᵀ Q
    }
    const Note note = visits[turn % backlog].note.read();
    wait_for<0>(my.dK);
    pin(my.dV.x);
    q.release(turn);
    if (share_keys) ds.release(turn);
    return note.last();
  }

  DEVICE void write(Share& my, const Problem& p, const Job& job) {
    UNROLL for (int i = 0; i < my.dK.size; i++) my.dK[i] *= p.mask.p.scale;
    const int key = job.tile * Bc + my.warp_key();
    if (p.dk_sum.data) {
      const int head = job.batch * p.mask.p.kv_heads + job.kv_head;
      add_to_sum(p.dv_sum.at(head, key / 16, my.column), my.dV);
      add_to_sum(p.dk_sum.at(head, key / 16, my.column), my.dK);
    } else {
      outbox.write(my.dV, p.dv, {job.batch, job.kv_head, key}, my.column);
      outbox.write(my.dK, p.dk, {job.batch, job.kv_head, key}, my.column);
    }
  }

  // `n` counts this block's jobs, and `turn` its tiles.
  DEVICE void consume(const Problem& p, int me) {
    const Baton<consumers> exp_unit(me);
    const int key = share_keys ? 0 : me * warpgroup_rows;
    const int row = share_keys ? me * my_rows : 0, column = share_keys ? me * my_columns : 0;
    // The shuffle changes nothing, but without it ptxas would work this out afresh at every step.
    const int first_stat = row + (__shfl_xor_sync(all_lanes, column_of(0), 4) & 6);
    unsigned turn = 0;
    for (unsigned n = 0;; n++) {
      q.wait_full(turn);
      if (!visits[turn % backlog].note.read()) break;
      const Job& job = jobs[n % backlog];
      Share my{key, row, column, first_stat, exp_unit};
      kv.wait_full(n);
      for (bool last = false; !last; turn++) last = step(my, p.mask, job, turn);
      kv.release(n);
      write(my, p, job);
    }
    ds.wait_empty(turn);
    ds.publish(turn);  // wakes the dQ warpgroup, to read that it is over
  }

  DEVICE void add_up_dQ(const Problem& p) {
    constexpr int across = D / dq_columns, pieces = Br / warpgroup_rows * across;
    for (unsigned turn = 0, n = 0;; turn++) {
      ds.wait_full(turn);
      const Note note = visits[turn % backlog].note.read();
      if (!note) break;
      ROLLED for (int i = 0; i < pieces; i++) {
        const int row = i / across * warpgroup_rows, column = i % across * dq_columns;
        Fragment<dq_columns> dQ;
        start_transposed_multiply<Bc>(dQ, dS[turn % 2].from(0, row),
                                      K.from(0, column));  // dQ = dS K
        wait_for<0>(dQ);
        if (i + 1 == pieces) ds.release(turn);
        if (i + 1 == pieces && note.last()) kv.release(n);
        const int band = (note.tile() * Br + row) / 16 + warp() % 4;
        dq_outbox.add(p.dq_sums.sum.at(visits[turn % backlog].slot, band, column), dQ,
                      turn * pieces + i);
      }
      if (note.last()) p.dq_sums.added(flat_head(p, jobs[n++ % backlog]));
    }
  }
};

template <class T, int D>
__global__ __launch_bounds__(4 * warpgroup_size,
                             1) void backward_kernel(const __grid_constant__
                                                     typename Backward<T, D>::Problem p) {
  using Block = Backward<T, D>;
  Block& block = shared_memory<Block>();
  if (threadIdx.x == 0) {
    block.kv.init(Block::consumers + 1);  // the dQ warpgroup reads K too
    block.q.init(Block::consumers);
    block.ds.init(Block::share_keys ? Block::consumers + 1 : 1, 4 * Block::consumers);
    publish_shared_stores();
  }
  __syncthreads();
  constexpr bool tight = D == 128;  // either way, the four shares add up to 512
  if (const int role = warpgroup(); role == 0) {
    shrink_registers<tight ? 32 : 40>();
    if (uniform(warp()) == 0) block.produce(p);
    p.dq_sums.template do_chores<T, 32>(p.mask.p, p.dq);
  } else if (role == 1) {
    shrink_registers<tight ? 64 : 72>();
    block.add_up_dQ(p);
  } else {
    grow_registers<tight ? 208 : 200>();
    block.consume(p, role - 2);
    p.dq_sums.template do_chores<T, D>(p.mask.p, p.dq);
    wait_until_sent();
  }
}

// One job can take all the query heads of its keys, and keep their dK and dV in registers. But
// that needs enough jobs to go round, and those heads' Q, dO and dQ to fit in L2 together.
bool split_groups(const Mask& mask, Call& call) {
  constexpr int64_t cache_bytes = 16 << 20, bytes_an_element = 2 + 2 + 4;
  const Attention& p = mask.p;
  const int64_t group = p.heads / p.kv_heads, jobs = int64_t{p.batch} * p.kv_heads * mask.key_tiles;
  const bool fits = group * p.seq * p.dim * bytes_an_element <= cache_bytes;
  return group > 1 && (jobs < 2 * multiprocessors(call) || !fits);
}

template <int D>
RollingSums<D> take_dq_sums(const Mask& mask, const Schedule& schedule, Call& call) {
  RollingSums<D> sums{.heads = mask.p.batch * schedule.heads,
                      .group = mask.p.heads / schedule.heads,
                      .additions = schedule.strips * 4};
  // Room for the heads that are being added to, and for twice as many that are being rounded.
  const int in_progress = ceil_div(multiprocessors(call), schedule.strips) + 1;
  sums.window = std::min(std::max(3 * in_progress, schedule.mixed_heads + in_progress), sums.heads);
  sums.sum.bands = mask.row_tiles * mask.Br / 16;
  sums.sum.data = call.take<float>(size_t(sums.window) * sums.group * sums.sum.bands * 16 * D);
  sums.counters = call.take<int>(sums.counters_needed());
  return sums;
}

template <class T, int D>
void run(const Attention& p, const Gradients& g, Call& call) {
  using Block = Backward<T, D>;
  constexpr int enough_jobs = 512;
  const Mask mask = prepare_mask(p, Block::Br, Block::Bc, call);
  const bool split = split_groups(mask, call);
  const Schedule schedule =
      prepare_schedule(mask, Walk::down_rows, split ? p.heads : p.kv_heads, enough_jobs, call);
  const int64_t row_tiles = int64_t{p.batch} * p.heads * mask.row_tiles;
  const int bands_in_k = mask.key_tiles * Block::Bc / 16;
  const int64_t q_bands = row_tiles * Block::Br / 16;
  const int64_t k_bands = split ? int64_t{p.batch} * p.kv_heads * bands_in_k : 0;
  if (std::max(q_bands, k_bands) > max_length)
    call.fail(Status::bad_input, "over 2^34 rows: split the batch");
  const auto take_k_sum = [&] {
    return Sum<D>{split ? call.take<float>(k_bands * 16 * D) : nullptr, bands_in_k};
  };
  const typename Block::Problem problem{.q = tensor_map(p.q, like_q(p), Block::Br, call),
                                        .k = tensor_map(p.k, like_k(p), Block::Bc, call),
                                        .v = tensor_map(p.v, like_k(p), Block::Bc, call),
                                        .d_o = tensor_map(g.d_o, like_q(p), Block::Br, call),
                                        .dq = destination(g.dq, like_q(p), call),
                                        .dk = destination(g.dk, like_k(p), call),
                                        .dv = destination(g.dv, like_k(p), call),
                                        .d_o_view = g.d_o,
                                        .mask = mask,
                                        .schedule = schedule,
                                        .stats = call.take<RowStats<Block::Br>>(row_tiles),
                                        .dq_sums = take_dq_sums<D>(mask, schedule, call),
                                        .dk_sum = take_k_sum(),
                                        .dv_sum = take_k_sum()};
  const auto one_warp_each = [](int64_t bands) {
    return Grid{bands / bands_in_block, bands_in_block * warp_size};
  };
  launch(prepare<T, D, Block::Br>, one_warp_each(std::max(q_bands, k_bands)), call, problem);
  launch(backward_kernel<T, D>, {multiprocessors(call), Block::threads, sizeof(Block)}, call,
         problem);
  if (split) launch(write_dK_and_dV<T, D, Block::Br>, one_warp_each(k_bands), call, problem);
}

}  // namespace

void backward(const Attention& p, const Gradients& g, Call& call) {
  require_supported(p, call);
  if (g.deterministic) {
    call.fail(Status::bad_input, "hopper adds up dQ in no fixed order; cuda is deterministic");
  }
  require_aligned(g.d_o, like_q(p), call);
  require_aligned(g.dq, like_q(p), call);
  require_aligned(g.dk, like_k(p), call);
  require_aligned(g.dv, like_k(p), call);
  if (call.status) with_type_and_size(p, [&]<class T, int D>() { run<T, D>(p, g, call); });
}

}  // namespace flash::gpu::hopper
