// Attention by definition, in float64. It judges every back end, so it shares no arithmetic with
// them: not their mask logic, and not even their way of reading a 16-bit number.
//
//   S = scale Q Kᵀ + bias     dP = dO Vᵀ              dQ = scale dS K
//   P = softmax(S)            δ  = rowsum(P ∘ dP)     dK = scale dSᵀ Q
//   O = P V                   dS = P ∘ (dP - δ)       dV = Pᵀ dO
//
// The definitions come first, and then the masks. support/check/rows.cpp reads the tensors.
#include "support/check/reference.h"

#include <algorithm>

namespace flash::reference {

// ---- The definitions ----

// P = exp(S) / Σ exp(S). Subtracting the largest score changes nothing, but keeps exp finite.
static RowStats softmax(std::vector<Score>& row) {
  double max = -INFINITY, sum = 0;
  for (const Score& x : row) max = std::isnan(x.S) ? x.S : std::max(max, x.S);
  if (max == -INFINITY) return {};  // the row sees nothing, and P stays 0
  for (Score& x : row) x.P = std::exp(x.S - max);
  for (const Score& x : row) sum += x.P;
  for (Score& x : row) x.P /= sum;
  return {.max = max, .log_sum = std::log(sum)};
}

// dS = P ∘ (dP - δ). Returns δ. As ∂LSE/∂S = P, a gradient that arrives at LSE only lowers δ.
static double softmax_gradient(std::vector<Score>& row, double dLSE = 0) {
  double delta = -dLSE;
  for (const Score& x : row) delta += x.P * x.dP;
  for (Score& x : row) x.dS = x.P * (x.dP - delta);
  return delta;
}

// A bias is added in fp32, as in PyTorch, so a huge one such as -1e9 absorbs the score.
Score Group::score(int64_t i, int j, Position row) const {
  const double QK = capped(p.scale * dot(Q[i], K[j])), b = bias(row, j);
  return {.i = i, .j = j, .QK = QK, .S = float(QK + b) == b ? b : QK + b};
}

// Some models cap their scores with a tanh. `slope` is ∂S/∂(Q·K), which is otherwise the scale.
double Group::capped(double x) const { return softcap ? softcap * std::tanh(x / softcap) : x; }
double Group::slope(const Score& x) const {
  return softcap ? p.scale * (1 - std::pow(x.QK / softcap, 2)) : p.scale;
}

// One row of O and of dQ: sums over the keys that the row sees.
Row Group::attend(int64_t i) const {
  const Position at = position(i);
  Row row = {.o = Vector(p.dim), .dq = Vector(p.dim)};
  const Span keys = reach.keys[at.index];
  row.scores.reserve(keys.size());
  for (int j = keys.begin; j < keys.end; j++) {
    if (sees(at, j)) row.scores.push_back(score(i, j, at));
  }
  row.stats = softmax(row.scores);
  for (const Score& x : row.scores) add_multiple(row.o, x.P, V[x.j]);
  if (!g.d_o.data || row.stats.sees_nothing()) return row;

  for (Score& x : row.scores) x.dP = dot(dO[i], V[x.j]);
  row.stats.delta = softmax_gradient(row.scores, dLSE(i));
  for (const Score& x : row.scores) add_multiple(row.dq, slope(x) * x.dS, K[x.j]);
  return row;
}

// One row of dK and of dV: sums over the rows that see the key. Each of those needs only its LSE
// and δ to give P and dS again, which is what FlashAttention's backward pass relies on too.
Key Group::key_gradients(int j, std::span<const RowStats> rows) const {
  Key key = {.dk = Vector(p.dim), .dv = Vector(p.dim)};
  const std::vector<int64_t> seen_by = rows_that_see(j);
  key.scores.reserve(seen_by.size());
  for (const int64_t i : seen_by) {
    if (rows[i].sees_nothing()) continue;
    Score x = score(i, j, position(i));
    x.P = std::exp(x.S - rows[i].max - rows[i].log_sum);
    x.dP = dot(dO[i], V[j]);
    x.dS = x.P * (x.dP - rows[i].delta);
    add_multiple(key.dv, x.P, dO[i]);
    add_multiple(key.dk, slope(x) * x.dS, Q[i]);
    key.scores.push_back(x);
  }
  return key;
}

// Softmax alone: S = scale x, y = P, dP = dy and dx = scale dS.
Row softmax(const Softmax& p, const SoftmaxGradients& g, Position at) {
  const Floats input = read_row(p.x, p.dtype, at, p.seq_k);
  const Floats dy = read_row(g.dy, p.dtype, at, p.seq_k);
  Row row;
  for (int j = 0; j < p.seq_k; j++) {
    row.scores.push_back({.j = j, .S = sees(p, at, j) ? double{p.scale} * input[j] : -INFINITY});
  }
  row.stats = softmax(row.scores);
  for (Score& x : row.scores) x.dP = dy.empty() || x.P == 0 ? 0 : dy[x.j];  // 0 · inf is NaN
  row.stats.delta = softmax_gradient(row.scores);
  for (const Score& x : row.scores) row.o.push_back(x.P);
  for (const Score& x : row.scores) row.dq.push_back(p.scale * x.dS);
  return row;
}

// ---- Who sees what ----

// Causal masks are aligned at the ends: the last row sees every key.
static bool is_future(int i, int j, int rows_end, int keys_end) {
  return keys_end - j < rows_end - i;
}

bool sees(const Softmax& p, Position row, int j) {
  if (p.causal && is_future(row.index, j, p.seq, p.seq_k)) return false;
  return !p.hidden.data || !element<uint8_t>(p.hidden, row, j);
}

bool Group::sees(Position row, int j) const {
  const int i = row.index;
  if (const int32_t* starts = p.cu_seqlens_q) {
    const int64_t next = std::upper_bound(starts, starts + p.sequences + 1, i) - starts;
    if (next == 0 || next > p.sequences) return false;
    if (j < p.cu_seqlens_k[next - 1] || j >= p.cu_seqlens_k[next]) return false;
    return !p.causal || !is_future(i, j, starts[next], p.cu_seqlens_k[next]);
  }
  if (p.causal && is_future(i, j, p.seq, p.seq_k)) return false;
  if (p.hidden.data && bool(element<uint8_t>(p.hidden, row, j)) != p.invert_hidden) return false;
  if (bias(row, j) == -INFINITY) return false;
  if (!p.ranges.data) return true;

  const auto c = [&](int n) { return element<int32_t>(p.ranges, {batch, kv_head, j}, n); };
  if (p.range_columns == 1) return i < c(0);
  if (p.range_columns == 2) return p.causal ? i < c(0) || c(1) <= i : c(1) <= i && i < c(0);
  return (i < c(0) || c(1) <= i) && (i < c(2) || c(3) <= i);
}

std::vector<int64_t> Group::rows_that_see(int j) const {
  std::vector<int64_t> rows;
  for (int64_t first = 0; first < std::ssize(Q); first += p.seq) {  // of each query head
    Position at = position(first);
    for (at.index = reach.rows[j].begin; at.index < reach.rows[j].end; at.index++) {
      if (sees(at, j)) rows.push_back(first + at.index);
    }
  }
  return rows;
}

}  // namespace flash::reference
