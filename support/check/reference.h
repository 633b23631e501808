// Attention, its gradients and softmax, by definition, in float64. reference.cpp works on one row
// or one key at a time, so that a check can sample them.
#pragma once
#include <compare>
#include <span>
#include <vector>

#include "support/check/reach.h"

namespace flash::reference {

using Vector = std::vector<double>;
using Floats = std::vector<float>;  // a row of a tensor, since widening to float loses nothing
using Matrix = std::vector<Floats>;

// A query row, or a key (whose head is a kv head).
struct Position {
  int batch = 0, head = 0, index = 0;
  auto operator<=>(const Position&) const = default;
};

// What passes between row i and a key j that it sees. QK is S without its bias.
struct Score {
  int64_t i = 0, j = 0;
  double QK = 0, S = 0, P = 0, dP = 0, dS = 0;
};

// All that one score needs to know about the rest of its row.
struct RowStats {
  double max = -INFINITY, log_sum = 0;  // LSE is their sum, but a huge max would swallow log_sum
  double delta = 0;                     // Σⱼ Pⱼ dPⱼ - dLSE

  double lse() const { return max + log_sum; }
  bool sees_nothing() const { return max == -INFINITY; }
};

struct Row {
  std::vector<Score> scores;
  RowStats stats;
  Vector o, dq;  // for softmax, y and dx
};
struct Key {
  std::vector<Score> scores;
  Vector dk, dv;
};

// One kv head of one batch, with the query heads that share it: a problem complete in itself.
// Its rows are numbered through all of those heads. Without dO, it has no gradients.
struct Group {
  const Attention& p;
  const Gradients& g;
  int batch, kv_head;
  double softcap = 0;
  int heads = p.heads / p.kv_heads;
  Reach reach = {p, batch, kv_head};
  Matrix Q = read(p.q, heads, p.seq), dO = read(g.d_o, heads, p.seq);
  Matrix K = read(p.k, 1, p.seq_k), V = read(p.v, 1, p.seq_k);

  Row attend(int64_t i) const;
  // `rows` must hold the stats of every row that sees key j.
  Key key_gradients(int j, std::span<const RowStats> rows) const;

  Score score(int64_t i, int j, Position row) const;
  double capped(double x) const;
  double slope(const Score& x) const;
  bool sees(Position row, int j) const;
  std::vector<int64_t> rows_that_see(int j) const;
  double bias(Position row, int j) const;
  double dLSE(int64_t i) const;
  Matrix read(Input view, int its_heads, int length) const;
  Position position(int64_t i) const {
    return {batch, kv_head * heads + int(i / p.seq), int(i % p.seq)};
  }
};

Row softmax(const Softmax& p, const SoftmaxGradients& g, Position at);
bool sees(const Softmax& p, Position row, int j);

template <class T>
T element(const auto& view, Position at, int column) {
  const T* head = static_cast<const T*>(view.data) + at.batch * view.batch + at.head * view.head;
  return head[at.index * view.row + column * view.column];
}

Floats read_row(Input view, Dtype dtype, Position at, int columns);  // empty if the view is null
double dot(const Floats& x, const Floats& y);
void add_multiple(Vector& sum, double factor, const Floats& x);  // sum += factor x

}  // namespace flash::reference
