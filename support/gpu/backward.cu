// FlashAttention's backward pass on the tensor cores. Read flash.cu first.
//
// The forward kept only O and LSE, so each tile of P is computed again:
//
//   P  = exp(scale Q Kᵀ - LSE)      dS = P ∘ (dP - δ)       dQ = scale dS K
//   dP = dO Vᵀ                      δ  = rowsum(dO ∘ O)     dK = scale dSᵀ Q        dV = Pᵀ dO
//
// dQ sums over the keys, while dK and dV sum over the rows, so there are two kernels, one for each
// direction. Both compute P and dP, which makes seven matmuls where the paper's single pass has
// five. In return each sum stays in one warp's registers from start to finish: there are no atomic
// additions and no fp32 copy of dQ, and the gradients have the same bits on every run.
#include "support/gpu/fragment.cuh"
#include "support/gpu/huge_rows.cuh"
#include "support/gpu/launch.cuh"
#include "support/gpu/mask.cuh"
#include "support/gpu/matmul.cuh"
#include "support/gpu/problem.cuh"
#include "support/gpu/split.cuh"
#include "support/gpu/tile.cuh"

namespace flash::TARGET {
namespace {

// All that the softmax's gradient needs to know of a row. The default gives a padding row P = 0.
struct alignas(8) RowStats {
  float lse2 = INFINITY;  // LSE in base 2
  float delta = 0;

  // For one score of this row, turns S into P and dP into dS.
  DEVICE void differentiate(float& S, float& dP, float scale) const {
    S = fast_exp2(fmaf(S, scale * log2_e, -lse2));
    dP = S * (dP - delta);
  }
};

// Two rows' statistics fill one chunk.
struct alignas(Chunk) TwoRows {
  RowStats rows[2];
};

// What both kernels need besides the problem.
struct Backward : Gradients {
  Input o;
  TwoRows* stats;  // [batch, heads, seq / 2]: the first kernel leaves them for the second
  float2* huge_rows;

  DEVICE TwoRows* stats_of(const Problem& p, const Head& h) const {
    return stats + (int64_t{h.batch} * p.heads + h.head) * ceil_div(p.seq, 2);
  }
};

// ---- dQ: as in the forward, each warp owns some rows, and the block loops over the keys.

// There are two stages, so that the next tile can arrive while this one is in use.
template <class T, int D>
struct QueryShared {
  static constexpr int warp_rows = row_bytes<T, D> <= 256 ? 32 : 16;
  static constexpr int step_size = row_bytes<T, D> <= 128 ? 64 : small_step<T, D>;

  struct {
    Tile<T, step_size, D> K, V;
  } stages[2];
  struct {
    Tile<T, warp_rows, D> Q, dO;
  } per_warp[max_warps];
};

// The statistics of the rows that a lane has a share of.
template <int Rows>
struct LaneStats {
  RowStats rows[Rows / 8];
  bool any_huge = false;  // in the whole warp

  template <int N>
  DEVICE void differentiate(Fragment<Rows, N>& S, Fragment<Rows, N>& dP, float scale) const {
    for_each(S, [&](int r, int c) { rows[r].differentiate(S(r, c), dP(r, c), scale); });
  }
};

// Loads a warp's rows of dO and O, works out their statistics, and leaves a copy in the workspace.
// δ is the diagonal of dO Oᵀ. A gradient that arrives at LSE only changes it to δ - dLSE.
template <class T, int Rows, int D>
DEVICE LaneStats<Rows> find_stats(Tile<T, Rows, D>& dO, Tile<T, Rows, D>& O, const Problem& p,
                                  const Backward& g, const Head& h, int first_row) {
  load_async(dO, query_matrix<T>(g.d_o, p, h), first_row, this_warp());
  load_async(O, query_matrix<T>(g.o, p, h), first_row, this_warp());
  wait_for_all_copies();
  __syncwarp();  // the other lanes' copies have arrived too
  const Fragment<Rows, Rows> dots = multiply_transposed(dO, O);
  done_reading();

  LaneStats<Rows> mine;
  for_each(dots, [&](int r, int c) {
    if (row_of(r) == column_of(c)) mine.rows[r].delta = dots(r, c);
  });
  UNROLL for (int r = 0; r < dots.lane_rows; r++) {
    RowStats& stats = mine.rows[r];
    const int row = first_row + row_of(r);
    const int64_t index = lse_index(p, h.batch, h.head, row);
    stats.delta = quad_sum(stats.delta);
    const float lse = row < p.seq ? load_global(p.lse + index) : -INFINITY;
    stats.lse2 = HugeRows::lse2(p, lse);
    mine.any_huge |= __any_sync(all_lanes, HugeRows::includes(p, lse));
    HugeRows(p, h, g.huge_rows).start(row, lse);
    if (g.d_lse && stats.lse2 != INFINITY) stats.delta -= load_global(g.d_lse + index);
    if (row / 2 < ceil_div(p.seq, 2) && lane() % 4 == 0) {
      store_global(&g.stats_of(p, h)[row / 2].rows[row % 2], stats);
    }
  }
  return mine;
}

template <class T, int D>
__global__ void __launch_bounds__(max_threads)
    query_gradients(const __grid_constant__ Problem p, const __grid_constant__ Backward g) {
  using Shared = QueryShared<T, D>;
  constexpr int rows = Shared::warp_rows, Bc = Shared::step_size;
  Shared& shared = shared_memory<Shared>();
  auto& [Q, dO] = shared.per_warp[warp()];

  const WorkTile work = p.work_tile(blockIdx.x);
  const int row = work.tile * p.Br + warp() * rows;
  const Matrix<const T> keys = key_matrix<T>(p.k, p, work), values = key_matrix<T>(p.v, p, work);
  const auto fetch = [&](auto& stage, Step step) {
    load_async(stage.K, keys, step.tile * Bc, whole_block());
    load_async(stage.V, values, step.tile * Bc, whole_block());
  };

  VisibleTiles visible(p, work);
  Step step = visible.next();
  if (step) fetch(shared.stages[0], step);
  const LaneStats<rows> stats = find_stats(dO, Q, p, g, work, row);  // O borrows Q's tile
  if (step) load_async(Q, query_matrix<T>(p.q, p, work), row, this_warp());

  Fragment<rows, D> dQ = {};
  for (int stage = 0; step; stage ^= 1) {
    wait_for_all_copies();
    __syncthreads();  // this stage has arrived, and every warp is done with the other
    auto& [K, V] = shared.stages[stage];
    const Step next = visible.next();
    if (next) fetch(shared.stages[stage ^ 1], next);

    Fragment<rows, Bc> P = multiply_transposed(Q, K);  // S = Q Kᵀ
    if (step.partial) apply_mask<T>(P, p, work, step, row, step.tile * Bc);
    if (stats.any_huge) HugeRows(p, work, g.huge_rows).absorb(P, dQ, opaque(row));
    Fragment<rows, Bc> dS = multiply_transposed(dO, V);  // dP = dO Vᵀ
    stats.differentiate(P, dS, p.softmax_scale);         // turns S into P, and dP into dS
    multiply_add(dQ, dS, K);                             // dQ += dS K
    step = next;
  }
  if (stats.any_huge) HugeRows(p, work, g.huge_rows).normalize(dQ, row);
  dQ *= p.scale;
  store(query_matrix<T>(g.dq, p, work), row, dQ, /*staging=*/Q);
}

// ---- dK and dV: each warp owns some keys, and the block loops over the rows. All is transposed,
// so that Pᵀ and dSᵀ come out of one matmul in the layout that the next one needs.

template <class T, int D, int Br>
struct KeyShared {
  static constexpr int warp_rows = row_bytes<T, D> <= 128 ? 32 : 16;  // it has two sums to hold
  static constexpr int step_size = Br;

  struct Stage {
    Tile<T, Br, D> Q, dO;
    TwoRows stats[Br / 2];
  } stages[2];
  struct {
    Tile<T, warp_rows, D> K, V;
  } per_warp[max_warps];
};

// Here a query row is a column, and a lane's columns come in pairs.
template <int Keys, int Br>
DEVICE void differentiate(Fragment<Keys, Br>& S, Fragment<Keys, Br>& dP, const TwoRows* stats,
                          float scale) {
  UNROLL for (int c = 0; c < S.lane_columns; c += 2) {
    const TwoRows two = load_shared(stats + column_of(c) / 2);
    UNROLL for (int r = 0; r < S.lane_rows; r++) {
      two.rows[0].differentiate(S(r, c), dP(r, c), scale);
      two.rows[1].differentiate(S(r, c + 1), dP(r, c + 1), scale);
    }
  }
}

// One step of this loop: a tile of rows, of one of the query heads that share these keys.
struct HeadStep : Step {
  Head head;
};

// The same tile of the block's next query head, or else the next visible tile of its first.
DEVICE HeadStep next_step(HeadStep step, VisibleTiles& visible, const Head& first, int heads) {
  if (step && ++step.head.head < first.head + heads) return step;
  return {visible.next(), first};
}

template <class T, class Stage>
DEVICE void fetch_rows(Stage& stage, const Problem& p, const Backward& g, HeadStep step) {
  const int row = step.tile * p.Br;
  load_async(stage.Q, query_matrix<T>(p.q, p, step.head), row, whole_block());
  load_async(stage.dO, query_matrix<T>(g.d_o, p, step.head), row, whole_block());
  if (threadIdx.x >= std::size(stage.stats)) return;
  const int pair = row / 2 + int(threadIdx.x);
  if (2 * pair < p.seq) {
    copy_async(&stage.stats[threadIdx.x], g.stats_of(p, step.head) + pair);
  } else {
    store_shared(&stage.stats[threadIdx.x], TwoRows{});
  }
}

template <class T, int D, int Br>
__global__ void __launch_bounds__(max_threads)
    key_gradients(const __grid_constant__ Problem p, const __grid_constant__ Backward g) {
  using Shared = KeyShared<T, D, Br>;
  constexpr int keys = Shared::warp_rows;
  Shared& shared = shared_memory<Shared>();
  auto& [K, V] = shared.per_warp[warp()];

  const WorkTile work = p.work_tile(blockIdx.x);
  const int key = work.tile * p.Bc + warp() * keys;

  VisibleTiles visible(p, work);
  HeadStep step = next_step({}, visible, work, p.block_heads);
  if (step) {
    load_async(K, key_matrix<T>(p.k, p, work), key, this_warp());
    load_async(V, key_matrix<T>(p.v, p, work), key, this_warp());
    fetch_rows<T>(shared.stages[0], p, g, step);
  }

  Fragment<keys, D> dK = {}, dV = {};
  for (int stage = 0; step; stage ^= 1) {
    wait_for_all_copies();
    __syncthreads();  // this stage has arrived, and every warp is done with the other
    auto& [Q, dO, stats] = shared.stages[stage];
    const HeadStep next = next_step(step, visible, work, p.block_heads);
    if (next) fetch_rows<T>(shared.stages[stage ^ 1], p, g, next);

    const HugeRows huge(p, step.head, g.huge_rows);
    const bool found_huge = huge.lane_finds_one(step.tile * Br, Br);
    Fragment<keys, Br> P = multiply_transposed</*mirrored=*/true>(K, Q);  // Sᵀ = K Qᵀ
    if (step.partial) apply_mask_transposed<T>(P, p, step.head, step, step.tile * Br, key);
    if (__any_sync(all_lanes, found_huge)) huge.subtract_from(P, opaque(step.tile * Br));
    Fragment<keys, Br> dS = multiply_transposed(V, dO);  // dPᵀ = V dOᵀ
    differentiate(P, dS, stats, p.softmax_scale);        // turns Sᵀ into Pᵀ, and dPᵀ into dSᵀ
    multiply_add(dV, P, dO);                             // dV += Pᵀ dO
    multiply_add(dK, dS, Q);                             // dK += dSᵀ Q
    step = next;
  }

  dK *= p.scale;
  if (p.parts > 1) {  // other blocks had other query heads
    store_part(p, work, Result::dK, key, dK);
    store_part(p, work, Result::dV, key, dV);
  } else {
    store(key_matrix<T>(g.dk, p, work), key, dK, /*staging=*/K);
    store(key_matrix<T>(g.dv, p, work), key, dV, /*staging=*/V);
  }
}

template <class T, int D, int Br>
void run_key_gradients(const Attention& attention, const Backward& g, Call& call) {
  const Problem p = launch_tiles<KeyShared<T, D, Br>>(key_gradients<T, D, Br>, {Loop::over_rows},
                                                      attention, call, g);
  merge_parts(p, call, g.dk, g.dv);
}

}  // namespace

void backward(const Attention& attention, const Gradients& gradients, Call& call) {
  with_tile_type(attention, [&]<class T, int D>() {
    const Attention p = with_inputs_in_chunks<T>(attention, call);
    Backward g = {gradients, in_chunks<T>(view_as<const void>(p.o), p, p.heads, p.seq, call),
                  call.take<TwoRows>(size_t(p.batch) * p.heads * ceil_div(p.seq, 2)),
                  call.take<float2>(size_t(p.batch) * p.heads * p.seq)};
    g.d_o = in_chunks<T>(g.d_o, p, p.heads, p.seq, call);
    Tiling whole_rows = {Loop::over_keys};
    whole_rows.may_split = false;
    launch_tiles<QueryShared<T, D>>(query_gradients<T, D>, whole_rows, p, call, g);

    // Br, the rows in a step. A large one pays only where a warp has 16 keys and spare registers.
    constexpr int small = small_step<T, D>;
    constexpr int large = !is_fp32<T> && D > 64 && D <= 128 ? 64 : small;
    if (suits<KeyShared<T, D, large>>(p.seq, call)) {
      run_key_gradients<T, D, large>(p, g, call);
    } else {
      run_key_gradients<T, padded<D>, small>(p, g, call);
    }
  });
}

}  // namespace flash::TARGET
