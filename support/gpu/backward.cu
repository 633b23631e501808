// The `cuda` backward: the lesson backward.cu, for every dtype, head size and mask.
//
//   P  = exp(scale Q Kᵀ - LSE)      dS = P ∘ (dP - δ)       dQ = scale dS K
//   dP = dO Vᵀ                      δ  = rowsum(dO ∘ O)     dK = scale dSᵀ Q        dV = Pᵀ dO
//
// As in the lesson, dQ can have a kernel of its own, which makes seven matmuls and gives the same
// bits on every run. The fused form has five: the kernel for dK and dV also multiplies dS by K, and
// adds that atomically to sums in fp32. The first kernel then only prepares the rows.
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
  HugeTable huge_rows;
  float* sums;  // of dQ, in the fused form

  // Each band of 16 rows is kept as it lies in a warp's registers, so every access is contiguous.
  HOST_DEVICE static int bands(const Attention& p) { return ceil_div(p.seq, 128) * 8; }
  template <int D>
  DEVICE float* sum_at(const Problem& p, const Head& h, int row, int column = 0) const {
    const int64_t band = (int64_t{h.batch} * p.heads + h.head) * bands(p) + row / 16;
    return sums + band * 16 * D + 16 * column + lane();
  }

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
  float lse[Rows / 8];
  for_each(dots, [&](int r, int c) {
    if (row_of(r) == column_of(c)) mine.rows[r].delta = dots(r, c);
  });
  UNROLL for (int r = 0; r < dots.lane_rows; r++) {
    RowStats& stats = mine.rows[r];
    const int row = first_row + row_of(r);
    const int64_t index = lse_index(p, h.batch, h.head, row);
    stats.delta = quad_sum(stats.delta);
    lse[r] = row < p.seq ? load_global(p.lse + index) : -INFINITY;
    stats.lse2 = HugeRows::lse2(p, lse[r]);
    if (g.d_lse && stats.lse2 != INFINITY) stats.delta -= load_global(g.d_lse + index);
    if (row / 2 < ceil_div(p.seq, 2) && lane() % 4 == 0) {
      store_global(&g.stats_of(p, h)[row / 2].rows[row % 2], stats);
    }
  }
  mine.any_huge = HugeRows(p, h, g.huge_rows).start(first_row, lse);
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
  if (g.sums) {  // in the fused form, the loop runs only to find the m and l of huge rows
    float* sum = g.sum_at<D>(p, work, row);
    for (int i = 0; i < rows * D && row < p.seq; i += warp_size) store_global(sum + i, 0);
    if (!__syncthreads_or(stats.any_huge)) return;
  }
  if (step) load_async(Q, query_matrix<T>(p.q, p, work), row, this_warp());

  Fragment<rows, D> dQ = {};
  for (int stage = 0; step; stage ^= 1) {
    wait_for_all_copies();
    __syncthreads();  // this stage has arrived, and every warp is done with the other
    auto& [K, V] = shared.stages[stage];
    const Step next = visible.next();
    if (next) fetch(shared.stages[stage ^ 1], next);

    Fragment<rows, Bc> P = multiply_transposed(Q, K);  // S = Q Kᵀ
    if (step.partial | stats.any_huge) {
      apply_mask<T>(P, p, work, step, row, step.tile * Bc);
      if (stats.any_huge) HugeRows(p, work, g.huge_rows).absorb(P, dQ, opaque(row));
    }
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

// In the fused form, from head size 128, a team of two warps owns the same keys. Each works out Pᵀ
// and dSᵀ for half of a step's rows, and adds up half of the columns of dK and dV.
template <class T, int D, int Br, bool fused>
struct KeyShared {
  static constexpr int team = fused && D >= 128 ? 2 : 1;
  static constexpr int warp_rows = row_bytes<T, D> <= 128 * team ? 32 : 16;  // it holds two sums
  static constexpr int step_size = Br, stage_count = !fused || D == 128 ? 2 : 1;

  struct Stage {
    Tile<T, Br, D> Q, dO;
    TwoRows stats[Br / 2];
  } stages[stage_count];
  struct {
    Tile<T, warp_rows, D> K, V;
    std::conditional_t<fused, Tile<T, warp_rows, Br * team>, Chunk> handed;  // dSᵀ, and then Pᵀ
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
DEVICE HeadStep next_step(HeadStep step, VisibleTiles& visible, const Problem& p, const Backward& g,
                          const Head& first) {
  if (step && ++step.head.head < first.head + p.block_heads) return step;
  const auto has_huge_rows = [&](int tile) {
    return HugeRows(p, first, g.huge_rows).any_near(tile * p.Br, p.block_heads);
  };
  return {visible.next(has_huge_rows), first};
}

template <class T, int team, class Stage>
DEVICE void fetch_rows(Stage& stage, const Problem& p, const Backward& g, HeadStep step) {
  const int row = step.tile * p.Br;
  UNROLL for (int n = 0; n < 2; n += team) {  // a load has work for only four warps
    const bool is_Q = (team == 1 ? n : warp() / max_warps) == 0;
    load_async(is_Q ? stage.Q : stage.dO, query_matrix<T>(is_Q ? p.q : g.d_o, p, step.head), row,
               team == 1 ? whole_block() : Loaders{warp() % max_warps, max_warps});
  }
  if (threadIdx.x >= std::size(stage.stats)) return;
  const int pair = row / 2 + int(threadIdx.x);
  if (2 * pair < p.seq) {
    copy_async(&stage.stats[threadIdx.x], g.stats_of(p, step.head) + pair);
  } else {
    store_shared(&stage.stats[threadIdx.x], TwoRows());  // g++ 16 crashes on braces here
  }
}

// Each warp adds 32 rows and some columns of dS K, over all of the block's keys, to dQ's sums.
template <int D, class Shared>
DEVICE void add_to_dQ(Shared& shared, const Problem& p, const Backward& g, HeadStep step) {
  constexpr int across = max_warps * Shared::team * 32 / Shared::step_size, columns = D / across;
  const int row = warp() / across * 32, column = warp() % across * columns;
  Fragment<32, columns> dQ = {};
  UNROLL for (auto& [K, V, handed] : shared.per_warp) {
    multiply_add_tiles</*transposed=*/true>(dQ, handed, row, K, column);
  }
  float* sum = g.sum_at<D>(p, step.head, step.tile * Shared::step_size + row, column);
  UNROLL for (int i = 0; i < columns; i++) {
    add_global(sum + i / (columns / 2) * 16 * D + i % (columns / 2) * warp_size, dQ.x[i]);
  }
}

template <class T, int D, int Br, bool fused>
__global__ void __launch_bounds__((max_threads * KeyShared<T, D, Br, fused>::team))
    key_gradients(const __grid_constant__ Problem p, const __grid_constant__ Backward g) {
  using Shared = KeyShared<T, D, Br, fused>;
  constexpr int keys = Shared::warp_rows, team = Shared::team, stages = Shared::stage_count;
  constexpr int rows = keys == 32 ? std::min(Br, 32) : Br / team;  // at a time, in the registers
  constexpr int columns = D / team;
  constexpr Masks masks = fused ? Masks::no_dense : Masks::all;
  Shared& shared = shared_memory<Shared>();
  auto& [K, V, handed] = shared.per_warp[warp() / team];
  const int half = warp() % team;

  const WorkTile work = p.work_tile(blockIdx.x);
  const int key = work.tile * p.Bc + warp() / team * keys;

  VisibleTiles visible(p, work);
  HeadStep step = next_step({}, visible, p, g, work);
  if (step) {
    if (half == 0) load_async(K, key_matrix<T>(p.k, p, work), key, this_warp());
    if (half == team - 1) load_async(V, key_matrix<T>(p.v, p, work), key, this_warp());
    fetch_rows<T, team>(shared.stages[0], p, g, step);
  }

  Fragment<keys, columns> dK = {}, dV = {};
  for (int stage = 0; step; stage ^= stages - 1) {
    wait_for_all_copies();
    __syncthreads();  // this stage has arrived, and every warp is done with the last step
    auto& [Q, dO, stats] = shared.stages[stage];
    const HeadStep next = next_step(step, visible, p, g, work);
    if (stages == 2 && next) fetch_rows<T, team>(shared.stages[stage ^ 1], p, g, next);

    ROLLED for (int n = 0; n < Br / rows; n += team) {
      const int piece = n + half, row = step.tile * Br + piece * rows;
      auto &my_Q = Q.template piece<rows>(piece), &my_dO = dO.template piece<rows>(piece);
      auto P = multiply_transposed</*mirrored=*/true>(K, my_Q);  // Sᵀ = K Qᵀ
      if (step.partial) {
        apply_mask_transposed<T, masks>(P, p, step.head, step, row, key);
        if (step.huge) HugeRows(p, step.head, g.huge_rows).subtract_from(P, opaque(row));
      }
      auto dS = multiply_transposed(V, my_dO);                          // dPᵀ = V dOᵀ
      differentiate(P, dS, stats + piece * rows / 2, p.softmax_scale);  // those become Pᵀ and dSᵀ
      if constexpr (fused) put(handed, dS, piece * rows);
      if constexpr (team == 1) {
        multiply_add(dV, P, my_dO);  // dV += Pᵀ dO
        multiply_add(dK, dS, my_Q);  // dK += dSᵀ Q
      } else {
        put(handed, P, Br + piece * rows);
      }
    }
    if constexpr (team == 2) {
      __syncthreads();  // all that is handed over is there
      multiply_add_tiles</*transposed=*/false>(dV, handed, Br, dO, half * columns);
      multiply_add_tiles</*transposed=*/false>(dK, handed, 0, Q, half * columns);
    }
    if constexpr (fused) {
      if (team == 1 || stages == 1) __syncthreads();  // dSᵀ is there, and Q and dO are free
      if (stages == 1 && next) fetch_rows<T, team>(shared.stages[0], p, g, next);
      add_to_dQ<D>(shared, p, g, step);
    }
    step = next;
  }

  dK *= p.scale;
  if (p.parts > 1) {  // other blocks had other query heads
    store_part<keys>(p, work, Result::dK, key, dK, nullptr, half * columns);
    store_part<keys>(p, work, Result::dV, key, dV, nullptr, half * columns);
    return;
  }
  if (fused) __syncthreads();  // every warp is done with this warp's K and V
  auto& staging = reinterpret_cast<Tile<T, keys, columns>*>(&K)[half];
  store(key_matrix<T>(g.dk, p, work).from_column(half * columns), key, dK, staging);
  store(key_matrix<T>(g.dv, p, work).from_column(half * columns), key, dV, staging);
}

// The fused form ends with this. Each warp scales and rounds one band of the sums.
template <class T, int D>
__global__ void round_sums(const __grid_constant__ Problem p, const __grid_constant__ Backward g) {
  const int band = int(blockIdx.x) * max_warps + warp(), head = band / g.bands(p);
  const Head h = {head / p.heads, head % p.heads};
  const int row = band % g.bands(p) * 16;
  const float* sum = g.sum_at<D>(p, h, row);
  Fragment<16, D> dQ;
  UNROLL for (int i = 0; i < D / 2; i++) dQ.x[i] = p.scale * load_global(sum + i * warp_size);
  store(query_matrix<T>(g.dq, p, h), row, dQ, shared_memory<Tile<T, 16, D>[max_warps]>()[warp()]);
}

template <class T, int D, int Br, bool fused>
void run(const Attention& attention, Backward g, Call& call) {
  using Shared = KeyShared<T, D, Br, fused>;
  const int64_t bands = int64_t{attention.batch} * attention.heads * g.bands(attention);
  if (fused) g.sums = call.take<float>(bands * 16 * D);
  const Tiling whole_rows = {.loop = Loop::over_keys, .may_split = false};
  launch_tiles<QueryShared<T, D>>(query_gradients<T, D>, whole_rows, attention, call, g);
  const Tiling tiling = {.loop = Loop::over_rows, .team = Shared::team};
  const Problem p =
      launch_tiles<Shared>(key_gradients<T, D, Br, fused>, tiling, attention, call, g);
  if constexpr (fused) {
    const Grid grid = {bands / max_warps, max_threads, max_warps * sizeof(Tile<T, 16, D>)};
    launch(round_sums<T, D>, grid, call, p, g);
  }
  merge_parts(p, call, g.dk, g.dv);
}

}  // namespace

void backward(const Attention& attention, const Gradients& gradients, Call& call) {
  with_tile_type(attention, [&]<class T, int D>() {
    const Attention p = with_inputs_in_chunks<T>(attention, call);
    Backward g = {gradients, in_chunks<T>(view_as<const void>(p.o), p, p.heads, p.seq, call),
                  call.take<TwoRows>(size_t(p.batch) * p.heads * ceil_div(p.seq, 2)),
                  HugeTable::take(p, call)};
    g.d_o = in_chunks<T>(g.d_o, p, p.heads, p.seq, call);
    if constexpr (!is_fp32<T>) {
      const bool fits = sizeof(KeyShared<T, D, 64, true>) <= shared_memory_limit(call);
      const bool wanted =
          !g.deterministic && !has_dense_mask(p) && keys_per_row(p) >= (D == 128 ? 384 : 192);
      if (wanted && fits) return run<T, D, 64, true>(p, g, call);
    }
    // Br, the rows in a step. A large one pays only where a warp has 16 keys and spare registers.
    constexpr int small = small_step<T, D>;
    constexpr int large = !is_fp32<T> && D > 64 && D <= 128 ? 64 : small;
    if (suits<KeyShared<T, D, large, false>>(p.seq, call))
      return run<T, D, large, false>(p, g, call);
    run<T, padded<D>, small, false>(p, g, call);
  });
}

}  // namespace flash::TARGET
