// FlashAttention with no GPU in sight: Algorithms 1 and 2 of the FlashAttention-2 paper.
//
// The scores S = scale Q Kᵀ are never stored whole. Both passes make one small tile of them, use it
// while it is still in the cache, and throw it away. Try: ./flash --backend cpu --seq 2048 --causal
#include "support/cpu/mask.h"
#include "support/cpu/tiles.h"

namespace flash::cpu {
namespace {

// ---- Algorithm 1: the forward pass ----

// For each row, m is the largest score so far, and l is the sum so far of exp(score - m).
struct OnlineSoftmax {
  float m[tile_rows], l[tile_rows] = {};

  OnlineSoftmax() { std::fill_n(m, tile_rows, -INFINITY); }
};

// What to subtract from a row's scores. In a row that has seen no key, -inf - -inf would be NaN.
float shift_for(float m) { return m == -INFINITY ? 0 : m; }

// Takes in a tile of scores: updates m and l, rescales O to match, and turns S into P.
void absorb(OnlineSoftmax& softmax, Scores& S, const FloatView& O) {
  float *m = softmax.m, *l = softmax.l;
  const int rows = ceil_div(S.rows, 8) * 8;  // whole vectors, which may reach into the padding
  float m_old[tile_rows], shift[tile_rows], rescale[tile_rows], sum[tile_rows] = {};

  // m = max(m, rowmax(S))
  std::copy_n(m, rows, m_old);
  for (int j = 0; j < S.columns; ++j) {
    const float* s = S.column(j);
#pragma omp simd
    for (int i = 0; i < rows; ++i) m[i] = s[i] > m[i] ? s[i] : m[i];
  }
  std::transform(m, m + rows, shift, shift_for);

  // P = exp(S - m)
  for (int j = 0; j < S.columns; ++j) {
    float* s = S.column(j);
#pragma omp simd
    for (int i = 0; i < rows; ++i) {
      s[i] = simd_exp(s[i] - shift[i]);
      sum[i] += s[i];
    }
  }

  // What was summed under the old m is too large by a factor of exp(m - m_old).
#pragma omp simd
  for (int i = 0; i < rows; ++i) {
    rescale[i] = simd_exp(m_old[i] - shift[i]);
    l[i] = rescale[i] * l[i] + sum[i];
  }
  for (int i = 0; i < O.rows; ++i) {
    if (rescale[i] != 1) scale_row(O, i, rescale[i]);
  }
}

// The inner loop, for one tile of rows. It leaves O not yet divided by l.
OnlineSoftmax forward_tile(const Attention& p, Span rows, const KeyTiles& visible, FloatView O) {
  const TileBuffer Q(p, p.q, rows, Stored::by_columns);
  OnlineSoftmax softmax;
  clear(O);
  for (const KeyTile& keys : visible) {
    const TileBuffer K(p, p.k, keys), V(p, p.v, keys);
    Scores S(rows, keys);
    multiply(S, Q, K.transposed(), p.scale);  // S = scale Q Kᵀ
    apply_mask(p, S, rows, keys);
    vectorised<absorb>(softmax, S, O);  // S becomes P
    multiply_add(O, S, V);              // O += P V
  }
  return softmax;
}

// O /= l, and lse = m + log l. A row that saw no key has l = 0, and gets O = 0.
void finish(const Attention& p, Span rows, const OnlineSoftmax& softmax, const FloatView& O) {
  const auto& [m, l] = softmax;
  float* lse = p.lse + lse_index(p, rows.batch, rows.head, rows.begin);
  for (int i = 0; i < O.rows; ++i) {
    if (l[i] == 0) std::fill_n(&O(i, 0), p.dim, 0.F);
    if (l[i] != 0) scale_row(O, i, 1 / l[i]);
    lse[i] = m[i] + std::log(l[i]);
  }
  store(p.o, O, p.dtype, rows);
}

// Adds in what the same rows got from other keys, after rescaling both to the larger m.
void merge(OnlineSoftmax& x, const FloatView& O, const OnlineSoftmax& y, const FloatView& O_y) {
  for (int i = 0; i < O.rows; ++i) {
    const float m = std::max(x.m[i], y.m[i]);
    const float a = simd_exp(x.m[i] - shift_for(m)), b = simd_exp(y.m[i] - shift_for(m));
    x.m[i] = m;
    x.l[i] = a * x.l[i] + b * y.l[i];
    for (int j = 0; j < O.columns; ++j) O(i, j) = a * O(i, j) + b * O_y(i, j);
  }
}

// How many parts to split the keys into, so that there is work for every core of a large processor.
// This depends on the shape alone, so any number of threads gives the same bits.
int count_key_parts(const Attention& p, int64_t tasks_without) {
  constexpr int enough_tasks = 64, keys_worth_a_task = 512;
  const int wanted = int(ceil_div<int64_t>(enough_tasks, tasks_without));
  return std::min(wanted, ceil_div(p.seq_k, keys_worth_a_task));
}

// With few rows, as in decoding, each task takes one of n parts of the keys. We then merge them.
void forward_in_parts(const Attention& p, const TileMask& mask, int n, Call& call) {
  const Tiling tiles = row_tiles(p);
  const int width = padded(p.dim), size = p.seq * width;
  auto* softmax = call.take<OnlineSoftmax>(tiles.count() * n);
  auto* sums = call.take<float>(tiles.count() * n * size);
  const auto O = [&](int64_t t) { return FloatView{sums + t * size, p.seq, p.dim, width, 1}; };
  parallel_for(tiles.count() * n, call, [&](int64_t task) {
    const Span rows = tiles[task / n];
    softmax[task] = forward_tile(p, rows, mask.visible_tiles(rows, int(task % n), n), O(task));
  });
  parallel_for(tiles.count(), call, [&](int64_t tile) {
    const int64_t t = tile * n;
    for (int part = 1; part < n; ++part) merge(softmax[t], O(t), softmax[t + part], O(t + part));
    finish(p, tiles[tile], softmax[t], O(t));
  });
}

// ---- Algorithm 2: the backward pass ----

// What the backward pass keeps between tiles.
struct BackwardState {
  TileMask mask;
  GradientSum dQ, dK, dV;
  float *m, *log_l, *delta;  // for each row
};

// P = exp(S - m - log l), and LSE normally stands for both terms. But a float has no room for log l
// beside a huge m, as when all of a row's keys have a bias of -1e9. Such a row finds them again.
void find_m_and_l(const Attention& p, const BackwardState& b, Span rows) {
  const int64_t first = lse_index(p, rows.batch, rows.head, rows.begin);
  const auto is_huge = [&](float lse) { return is_huge_lse(lse, p.dtype); };
  OnlineSoftmax again;
  if (std::any_of(p.lse + first, p.lse + first + rows.count, is_huge)) {
    again = forward_tile(p, rows, b.mask.visible_tiles(rows), TileBuffer(rows.count, p.dim));
  }
  for (int i = 0; i < rows.count; ++i) {
    const float lse = p.lse[first + i];
    b.m[first + i] = is_huge(lse) ? shift_for(again.m[i]) : lse_for_backward(lse);
    b.log_l[first + i] = is_huge(lse) ? log_l_under(lse, again.m[i], again.l[i]) : 0;
  }
}

// δ = rowsum(dO ∘ O). That equals rowsum(dP ∘ P), which no single tile of keys could give us.
// A gradient that arrives at LSE adds P ∘ dLSE to dS, which is the same as taking it from δ.
void find_delta(const Attention& p, const Gradients& g, float* delta, Span rows) {
  const TileBuffer O(p, view_as<const void>(p.o), rows), dO(p, g.d_o, rows);
  for (int i = 0; i < rows.count; ++i) {
    const float *o = &O(i, 0), *d_o = &dO(i, 0);
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int j = 0; j < p.dim; ++j) sum += d_o[j] * o[j];
    const int64_t row = lse_index(p, rows.batch, rows.head, rows.begin + i);
    delta[row] = g.d_lse ? sum - g.d_lse[row] : sum;
  }
}

// S becomes P, and dP becomes dS = P ∘ (dP - δ).
void softmax_gradient(Scores& S, Scores& dP, const BackwardState& b, int64_t first_row) {
  const int rows = S.rows;
  const float *m = b.m + first_row, *log_l = b.log_l + first_row, *delta = b.delta + first_row;
  for (int j = 0; j < S.columns; ++j) {
    float *s = S.column(j), *dp = dP.column(j);
#pragma omp simd
    for (int i = 0; i < rows; ++i) {
      s[i] = simd_exp(s[i] - m[i] - log_l[i]);
      dp[i] = zero_unless(s[i] != 0, s[i] * (dp[i] - delta[i]));  // a hidden dP may have overflowed
    }
  }
}

// The inner loop, for one tile of rows. The matmuls need Q and dO stored both ways, so those cost
// more to load than K and V. That is why rows are the outer loop here, where the paper has keys.
void backward_tile(const Attention& p, const Gradients& g, const BackwardState& b, Span rows,
                   const KeyTiles& visible) {
  const TileBuffer Q(p, p.q, rows), Q_by_columns(p, p.q, rows, Stored::by_columns);
  const TileBuffer dO(p, g.d_o, rows), dO_by_columns(p, g.d_o, rows, Stored::by_columns);
  const int64_t first_row = lse_index(p, rows.batch, rows.head, rows.begin);

  for (const KeyTile& keys : visible) {
    const TileBuffer K(p, p.k, keys), V(p, p.v, keys);
    Scores P(rows, keys), dS(rows, keys);                // which first hold S and dP
    multiply(P, Q_by_columns, K.transposed(), p.scale);  // S = scale Q Kᵀ, recomputed
    apply_mask(p, P, rows, keys);
    multiply(dS, dO_by_columns, V.transposed());  // dP = dO Vᵀ
    vectorised<softmax_gradient>(P, dS, b, first_row);
    multiply_add(b.dV[keys], P.transposed(), dO);           // dV += Pᵀ dO
    multiply_add(b.dK[keys], dS.transposed(), Q, p.scale);  // dK += scale dSᵀ Q
    multiply_add(b.dQ[rows], dS, K, p.scale);               // dQ += scale dS K
  }
}

// The outer loop. A tile of scores adds to its rows' dQ and to its keys' dK and dV, so two threads
// must share neither rows nor keys. We split each kv head's keys into n parts, and its row tiles
// into n interleaved sets. The pairs run in n rounds, and those of one round share nothing:
//
//            key part 0 1 2
//          row set 0  0 1 2       The round in which each pair runs.
//                  1  2 0 1
//                  2  1 2 0
void backward_rounds(const Attention& p, const Gradients& g, const BackwardState& b, Call& call) {
  const int64_t kv_heads = int64_t{p.batch} * p.kv_heads, tiles = row_tiles(p).count() / kv_heads;
  const int n = int(std::min<int64_t>(count_key_parts(p, kv_heads), tiles));
  for (int round = 0; round < n; ++round) {
    parallel_for(kv_heads * n, call, [&](int64_t task) {
      const int row_set = int(task % n);
      for (int64_t tile = row_set; tile < tiles; tile += n) {
        const Span rows = real_rows(p, row_tiles(p)[task / n * tiles + tile]);
        const KeyTiles visible = b.mask.visible_tiles(rows, (row_set + round) % n, n);
        if (!visible.empty()) backward_tile(p, g, b, rows, visible);
      }
    });
  }
}

}  // namespace

void forward(const Attention& p, Call& call) {
  const TileMask mask = TileMask::summarise(p, call);
  const Tiling tiles = row_tiles(p);
  const int parts = tiles.per_head() == 1 ? count_key_parts(p, tiles.count()) : 1;
  if (parts > 1) return forward_in_parts(p, mask, parts, call);
  parallel_for(tiles.count(), call, [&](int64_t task) {
    const Span rows = tiles[tiles.count() - 1 - task];  // under a causal mask, the longest first
    const TileBuffer O(rows.count, p.dim);
    finish(p, rows, forward_tile(p, rows, mask.visible_tiles(rows), O), O);
  });
}

void backward(const Attention& p, const Gradients& g, Call& call) {
  const Tiling rows = row_tiles(p), keys = key_tiles(p);
  const size_t all_rows = size_t(p.batch) * p.heads * p.seq;
  const BackwardState b = {.mask = TileMask::summarise(p, call),
                           .dQ = GradientSum::zeros(p, g.dq, rows, call),
                           .dK = GradientSum::zeros(p, g.dk, keys, call),
                           .dV = GradientSum::zeros(p, g.dv, keys, call),
                           .m = call.take<float>(all_rows),
                           .log_l = call.take<float>(all_rows),
                           .delta = call.take<float>(all_rows)};
  parallel_for(rows.count(), call, [&](int64_t tile) {
    find_m_and_l(p, b, real_rows(p, rows[tile]));
    find_delta(p, g, b.delta, rows[tile]);
  });
  backward_rounds(p, g, b, call);
  for (const GradientSum& sum : {b.dQ, b.dK, b.dV}) sum.write_back(call);
}

}  // namespace flash::cpu
