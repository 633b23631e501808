// The trials of exercises 1 to 7, which are plain C++.
#include <string>

#include "exercises/grader/trials.h"

namespace exercises {
namespace {

constexpr int dim = 12;
constexpr float scale = 0.25F, far = 256;  // exp(±far) is beyond a float's range
constexpr long few_tiles = 32 << 10;       // bytes
constexpr int many_keys = 2003;            // so that even one tile of rows × seq_k is far more

Tile column_of(std::vector<float> values) {
  Tile column(int(values.size()), 1);
  column.values = std::move(values);
  return column;
}

// ---- Exercises 1 and 2

using SoftmaxAnswer = void (*)(const Tensor&, Tensor&);

struct Cost {
  long bytes_read, memory;
};

Cost try_softmax(SoftmaxAnswer answer, const char* name, const Tile& scores, const char* cause) {
  begin_trial(name);
  const Tensor x("x", scores);
  Tensor y("y", unwritten(scores.rows, 1));
  watch_memory();
  answer(x, y);
  const long memory = peak_memory();
  expect_equal("y", Inspect::contents(y), transposed(softmax_of_rows(transposed(scores)).P), cause);
  return {Inspect::bytes_read(x) + Inspect::bytes_read(y), memory};
}

void try_extreme_scores(SoftmaxAnswer answer) {
  try_softmax(answer, "x = [500, 502, 501]", column_of({500, 502, 501}), overflow);
  try_softmax(answer, "x = [-500, -502, -501]", column_of({-500, -502, -501}), underflow);
  try_softmax(answer, "x = [-300, 0, 300, 299, -300]", column_of({-300, 0, 300, 299, -300}),
              "what you subtract is not the maximum of all the scores.");
  try_softmax(answer, "x = [-inf, -inf, 1, -inf, 2]",
              column_of({-INFINITY, -INFINITY, 1, -INFINITY, 2}),
              "-inf minus -inf is NaN. What happens while the maximum is still -inf?");
}

void try_huge_scores(SoftmaxAnswer answer) {
  allow_for_huge_scores();
  try_softmax(answer, "x = [0, 16384, 16383]", column_of({0, huge, huge - 1}), wider_type);
  try_softmax(answer, "x = [-16384, -16383]", column_of({-huge, 1 - huge}), wider_type);
  try_softmax(answer, "x = [-4e37, -4e37]", column_of({lowest, lowest}), finite_start);
}

// ---- Exercises 3 to 6

struct Problem {
  Tile q, k, v;

  Problem(int seq, int seq_k)
      : q(random_tile(seq, dim)), k(random_tile(seq_k, dim)), v(random_tile(seq_k, dim)) {}

  // Adds `first` to the scores of the first tile of keys, and `rest` to the others.
  Problem& raised(float first, float rest) {
    for (int i = 0; i < q.rows; ++i) q(i, 0) = 1 / scale;
    for (int j = 0; j < k.rows; ++j) k(j, 0) = j < tile_size ? first : rest;
    return *this;
  }

  Inputs inputs() const { return {{"q", q}, {"k", k}, {"v", v}, scale}; }
  bool sees(int row, int key, bool causal) const { return !causal || key <= row + k.rows - q.rows; }

  Softmax softmax(bool causal = false) const {
    Tile S = multiply(q, transposed(k), scale);
    for (int i = 0; i < S.rows; ++i) {
      for (int j = 0; j < S.columns; ++j) {
        if (!sees(i, j, causal)) S(i, j) = -INFINITY;
      }
    }
    return softmax_of_rows(S);
  }

  void begin(const char* name) const {
    begin_trial(concat(name, ": seq ", q.rows, ", seq_k ", k.rows));
  }

  // The bytes of K, or of V, if each tile of rows reads the tiles of keys that its last row sees.
  long bytes_needed(bool causal) const {
    long keys = 0;
    for (int first_row = 0; first_row < q.rows; first_row += tile_size) {
      const int last_row = std::min(first_row + tile_size, q.rows) - 1;
      for (int j = 0; j < k.rows; ++j) keys += sees(last_row, j - j % tile_size, causal);
    }
    return keys * dim * long{sizeof(float)};
  }

  void expect_few_reads(const Inputs& in, bool causal, const char* cause) const {
    expect_within("bytes of K and V read", Inspect::bytes_read(in.k) + Inspect::bytes_read(in.v),
                  2 * bytes_needed(causal), cause);
  }

  void expect_within_budgets(const Inputs& in, long memory) const {
    expect_few_reads(in, false, "you pass over the keys twice, or load them for each row.");
    expect_within(
        "bytes of memory held", memory, few_tiles,
        "you keep the seq × seq_k scores, or whole rows of them. Keep one tile at a time.");
  }
};

using ForwardAnswer = void (*)(const Inputs&, Tensor&, Tensor&);

// The likely cause of a wrong o, of a wrong lse, and of both. Those left out are the same as `o`.
struct ForwardCauses {
  const char *o, *lse = o, *both = o;
};

void try_forward(ForwardAnswer answer, const char* name, const Problem& p, ForwardCauses causes) {
  p.begin(name);
  const Inputs in = p.inputs();
  Tensor o("o", unwritten(p.q.rows, dim)), lse("lse", unwritten(p.q.rows, 1));
  watch_memory();
  answer(in, o, lse);
  const long memory = peak_memory();
  if (made_running_output) {
    fail("You use RunningOutput", "it is for exercise 4. Here you update m, l and O yourself.");
  }
  const Softmax right = p.softmax();
  const Tile& got_lse = Inspect::contents(lse);
  if (p.k.rows == tile_size && !std::isfinite(got_lse(0, 0)) && !is_unwritten(got_lse(0, 0))) {
    const char* unstored =
        "m is still -inf, or l is still 0. Store each row's new values in m[i] and l[i].";
    const char* reversed =
        "the rescale is upside down. In the first tile m_old is -inf, so exp(m_new - m_old) is "
        "inf, "
        "and inf × 0 is NaN. It must be exp(m_old - m_new). Or else the new m is never stored.";
    causes = {std::isnan(got_lse(0, 0)) && !multiplied_infinity ? reversed : unstored};
  }
  expect_equal("o", Inspect::contents(o), multiply(right.P, p.v),
               is_equal(got_lse, right.lse) ? causes.o : causes.both);
  expect_equal("lse", got_lse, right.lse, causes.lse);
  p.expect_within_budgets(in, memory);
}

using CausalAnswer = void (*)(const Inputs&, bool, Tensor&);

constexpr const char* shifted =
    "the diagonal ends at the bottom right, so key_end and the mask are shifted by seq_k - seq.";

void try_causal(CausalAnswer answer, const char* name, const Problem& p, bool causal,
                const char* cause) {
  p.begin(name);
  const Inputs in = p.inputs();
  Tensor o("o", unwritten(p.q.rows, dim));
  answer(in, causal, o);
  if (Inspect::bytes_read(in.k) < p.bytes_needed(causal)) {
    cause = "key_end stops too early. It must be one past the last key that the last row sees.";
    if (p.q.rows != p.k.rows) cause = shifted;
    if (!causal) cause = "key_end ignores `causal`. Without it, every tile of keys is needed.";
  }
  expect_equal("o", Inspect::contents(o), multiply(p.softmax(causal).P, p.v), cause);
  p.expect_few_reads(in, causal,
                     "key_end is too large: it lets in tiles that none of the rows can see.");
}

using BackwardAnswer = void (*)(const Inputs&, const Saved&, Gradients&);

struct BackwardCauses {
  const char *dv, *dq, *dk;
};

// dS by its definition, from whole rows of P and dP.
Tile score_gradients(const Tile& P, const Tile& dP) {
  Tile dS(P.rows, P.columns);
  for (int i = 0; i < P.rows; ++i) {
    double delta = 0;
    for (int j = 0; j < P.columns; ++j) delta += double{P(i, j)} * dP(i, j);
    for (int j = 0; j < P.columns; ++j) dS(i, j) = float(P(i, j) * (dP(i, j) - delta));
  }
  return dS;
}

void try_backward(BackwardAnswer answer, const char* name, const Problem& p, BackwardCauses cause) {
  p.begin(name);
  const auto [P, lse] = p.softmax();
  const Tile dO = random_tile(p.q.rows, dim);
  const Inputs in = p.inputs();
  const Saved saved = {{"o", multiply(P, p.v)}, {"lse", lse}, {"d_o", dO}};
  Gradients out = {{"dq", {p.q.rows, dim}}, {"dk", {p.k.rows, dim}}, {"dv", {p.k.rows, dim}}};
  watch_memory();
  answer(in, saved, out);
  const long memory = peak_memory();
  const Tile dS = score_gradients(P, multiply(dO, transposed(p.v)));
  expect_equal("dv", Inspect::contents(out.dv), multiply(transposed(P), dO), cause.dv);
  expect_equal("dq", Inspect::contents(out.dq), multiply(dS, p.k, scale), cause.dq);
  expect_equal("dk", Inspect::contents(out.dk), multiply(transposed(dS), p.q, scale), cause.dk);
  p.expect_within_budgets(in, memory);
}

using MergeAnswer = Partial (*)(const Partial&, const Partial&);

// One row's attention over keys [begin, end) alone.
Partial attend(Tile S, const Tile& V, int begin, int end) {
  for (int j = 0; j < S.columns; ++j) {
    if (j < begin || j >= end) S(0, j) = -INFINITY;
  }
  const Softmax softmax = softmax_of_rows(S);
  return {multiply(softmax.P, V).values, softmax.lse(0, 0)};
}

// Cuts the keys before each of `ends`, and merges the parts from left to right.
void try_merge(MergeAnswer answer, const char* name, const std::vector<int>& ends, float level,
               const char* cause) {
  begin_trial(name);
  Tile S = random_tile(1, ends.back());
  for (float& score : S.values) score += level;
  const Tile V = random_tile(S.columns, dim);
  Partial got = attend(S, V, 0, ends[0]);
  for (size_t n = 1; n < ends.size(); ++n) got = answer(got, attend(S, V, ends[n - 1], ends[n]));
  const Partial right = attend(S, V, 0, S.columns);
  const char* wrong_sum = "the sums add up, so lse = log(exp(a.lse) + exp(b.lse)).";
  const bool is_first_trial = level == 0 && ends.size() == 2 && ends[0] > 0;
  expect_equal("lse", column_of({got.lse}), column_of({right.lse}),
               is_first_trial ? wrong_sum : cause);
  expect_equal("O", column_of(got.O), column_of(right.O), cause);
}

// ---- Exercise 7

struct Classifier {
  Summary (*summarise)(const std::vector<Range>&);
  Visibility (*classify)(Summary, Range);
};

bool is_empty(Range range) { return range.end <= range.begin; }

bool has_same_rows(Range a, Range b) {
  return is_empty(a) ? is_empty(b) : a.begin == b.begin && a.end == b.end;
}

// Why `summary` is not the summary of `keys`, or null if it is.
const char* fault_in(Summary summary, const std::vector<Range>& keys) {
  Range intersection = {0, INT_MAX}, hull = {INT_MAX, 0};  // of the ranges that are not empty
  for (const Range key : keys) {
    if (is_empty(key)) continue;
    intersection = {std::max(intersection.begin, key.begin), std::min(intersection.end, key.end)};
    hull = {std::min(hull.begin, key.begin), std::max(hull.end, key.end)};
  }
  const bool has_empty = std::ranges::any_of(keys, is_empty);
  if (!has_same_rows(summary.from_all, has_empty ? Range{} : intersection)) {
    return has_empty && has_same_rows(summary.from_all, intersection)
               ? "from_all skips empty ranges. A key that hides no row must make from_all empty."
               : "from_all must be the intersection: the largest begin and the smallest end.";
  }
  if (has_same_rows(summary.from_any, hull)) return nullptr;
  return has_empty && summary.from_any.begin <= hull.begin && summary.from_any.end >= hull.end
             ? "an empty range stretched from_any. It hides nothing, so leave it out."
             : "from_any must span all the ranges: the smallest begin and the largest end.";
}

void try_tile(Classifier answer, const std::vector<Range>& keys, int first_key, Range rows) {
  int hidden = 0;
  bool above = false, below = false;
  for (const Range key : keys) {
    hidden += std::max(0, std::min(key.end, rows.end) - std::max(key.begin, rows.begin));
    above |= key.begin < key.end && key.begin < rows.begin;
    below |= key.begin < key.end && key.end > rows.end;
  }
  const int scores = int(keys.size()) * (rows.end - rows.begin);
  const Summary summary = answer.summarise(keys);
  const Visibility said = answer.classify(summary, rows);
  const auto wrong = [&](const char* verdict, const char* cause) {
    if (const char* in_summary = fault_in(summary, keys)) cause = in_summary;
    fail(concat("You call rows [", rows.begin, ", ", rows.end, ") × keys [", first_key, ", ",
                first_key + int(keys.size()), ") ", verdict, ", but ", hidden, " of its ", scores,
                " scores are hidden"),
         cause);
  };
  if (said == Visibility::hidden && hidden < scores) {
    wrong("hidden", "a tile is hidden only if from_all covers ALL of its rows.");
  }
  if (said == Visibility::whole && hidden > 0) {
    wrong("whole", "a tile is whole only if from_any touches NONE of its rows.");
  }
  if (said == Visibility::partial && hidden == scores) {
    wrong("partial", "from_all covers these rows, so the tile can be skipped. Check < against <=.");
  }
  if (said == Visibility::partial && hidden == 0 && !(above && below)) {
    wrong("partial", "the test for `whole` is missing, or off by one.");
  }
}

constexpr int mask_size = 101;

void try_mask(Classifier answer, const char* name, Range (*hidden_rows)(int key)) {
  begin_trial(name);
  for (int first_key = 0; first_key < mask_size; first_key += tile_size) {
    std::vector<Range> keys;
    for (int key = first_key; key < std::min(first_key + tile_size, mask_size); ++key) {
      keys.push_back(hidden_rows(key));
    }
    for (int row = 0; row < mask_size; ++row) {
      try_tile(answer, keys, first_key, {row, std::min(row + tile_size, mask_size)});
    }
  }
}

}  // namespace

void grade_safe_softmax(SoftmaxAnswer answer) {
  const char* formula = "each exp must be divided by the sum of all of them.";
  try_softmax(answer, "x = [1, 3, 2]", column_of({1, 3, 2}), formula);
  try_softmax(answer, "a single score", column_of({-7}), formula);
  try_softmax(answer, "1001 scores", random_tile(1001, 1), formula);
  try_extreme_scores(answer);
  try_huge_scores(answer);
  pass("That took three passes over x. Exercise 2 saves one of them.");
}

void grade_online_softmax(SoftmaxAnswer answer) {
  count_global_objects();
  constexpr int length = 10007;
  constexpr long few_numbers = 2 << 10;  // bytes, with room for the calls' own stack frames
  const char* rescale = "l was summed under the old maximum. Rescale it when the maximum rises.";
  try_softmax(answer, "x = [3, 2, 1]", column_of({3, 2, 1}),
              "after your pass, m should be the maximum and l the sum of exp(x[j] - m).");
  try_softmax(answer, "x = [1, 2, 3]", column_of({1, 2, 3}), rescale);
  try_extreme_scores(answer);
  const Tile x = random_tile(length, 1);
  const Cost cost = try_softmax(answer, "10007 scores, on a budget", x, rescale);
  expect_within("bytes read", cost.bytes_read, 2 * bytes_of(x),
                "you read a score twice. Call x.read(j) once, in one loop.");
  expect_within("bytes of memory held", cost.memory, few_numbers,
                "you keep a copy of the row. m and l are all that you need.");
  try_huge_scores(answer);
  pass("A row can now arrive in pieces, and that is what makes tiling possible.");
}

void grade_tiled_forward(ForwardAnswer answer) {
  count_global_objects();
  const char* ragged = "only the keys and rows that exist may count, in the last tile too.";
  const char* l_not_rescaled =
      "l is not rescaled, or its factor is upside down. When m rises, multiply both l and O by "
      "exp(m_old - m_new), which is at most 1.";
  try_forward(answer, "one tile", {16, 16},
              {"O should be exp(S - m) V / l. Are the scale and the division there?",
               "l is a sum of exp(S - m), so m must be added back: lse = m + log l."});
  try_forward(answer, "the maximum is in the first tile", Problem(16, 48).raised(6, 0),
              {"each tile must add to l and O, and m must never fall."});
  try_forward(answer, "the maximum rises", Problem(16, 48).raised(0, 2),
              {"O is not rescaled. When m rises, multiply both l and O by exp(m_old - m_new).",
               l_not_rescaled, l_not_rescaled});
  try_forward(answer, "several tiles of rows", {48, 32}, {"row i of a tile is row first_row + i."});
  try_forward(answer, "ragged tiles", {37, 53}, {ragged});
  try_forward(answer, "a single key", {1, 1}, {ragged});
  try_forward(answer, "large scores", Problem(19, 45).raised(far, far), {overflow});
  try_forward(answer, "very negative scores", Problem(19, 45).raised(-far, -far), {underflow});
  try_forward(answer, "scores that fall steeply", Problem(19, 45).raised(far, -far),
              {"m must be the maximum over all the tiles so far, not over this one alone."});
  try_forward(answer, "a long row, on a budget", {35, many_keys}, {ragged});
  allow_for_huge_scores();
  try_forward(answer, "scores that leap", Problem(19, 45).raised(0, huge), {wider_type});
  try_forward(answer, "hugely negative scores", Problem(19, 45).raised(-huge, -huge), {wider_type});
  try_forward(answer, "the lowest scores", Problem(19, 45).raised(lowest, lowest), {finite_start});
  pass("You have written FlashAttention. Compare yours with the forward pass in cpu.cpp.");
}

void grade_causal_tiles(CausalAnswer answer) {
  const char* padding = "a padding key got some weight. Its score must become -inf, not 0.";
  const char* finite =
      "a hidden score must be -inf. A finite one, such as -1e9, gets weight when no visible score "
      "in its row is far above it.";
  const char* tiles = "the mask must compare first_key + j with first_row + i.";
  try_causal(answer, "not causal", {16, 32}, false,
             "the mask ignores `causal`, or hides a real key. Without `causal`, they all count.");
  try_causal(answer, "not causal, ragged", {21, 37}, false, padding);
  try_causal(answer, "causal, one tile", {16, 16}, true,
             "row i sees keys 0 to i, itself included, and the other scores must become -inf.");
  try_causal(answer, "causal, several tiles", {64, 64}, true, tiles);
  try_causal(answer, "causal, ragged", {37, 37}, true, padding);
  try_causal(answer, "causal, one key into a tile", {17, 17}, true, tiles);
  try_causal(answer, "causal, more keys than rows", {21, 70}, true, shifted);
  try_causal(answer, "causal, one key more than rows", {32, 33}, true, shifted);
  try_causal(answer, "causal, fewer keys than rows", {35, 19}, true, shifted);
  try_causal(answer, "causal, some rows see nothing", {50, 19}, true, finite);
  try_causal(answer, "causal, large scores", Problem(33, 49).raised(far, far), true, padding);
  try_causal(answer, "very negative scores", Problem(5, 17).raised(-far, -far), false, finite);
  try_causal(answer, "the lowest scores", Problem(5, 17).raised(lowest, lowest), false, finite);
  pass("Half of the tiles were never loaded, so causal attention takes half the time.");
}

void grade_backward(BackwardAnswer answer) {
  count_global_objects();
  const char* rows =
      "dQ belongs to first_row and dK and dV to first_key; each tile ADDS its share.";
  const char* large = "exp(S) overflowed. Subtract lse before you take it.";
  try_backward(answer, "one tile", {16, 16},
               {"dV = Pᵀ dO, where P = exp(S - lse) and S includes the scale.",
                "dV is right, so P is. Check δ, dS = P ∘ (dP - δ), and the scale in dQ.",
                "dQ is right, so dS is. dK = scale dSᵀ Q."});
  try_backward(answer, "several tiles of keys", {16, 48},
               {rows, "δ is a sum over ALL the keys, and each tile ADDS its share to dQ.", rows});
  try_backward(answer, "ragged tiles", {37, 53}, {rows, rows, rows});
  Problem large_scores(19, 45);
  for (int i = 0; i < large_scores.q.rows; ++i) large_scores.q(i, 0) = 2 * far;
  for (int j = 0; j < large_scores.k.rows; ++j) large_scores.k(j, 0) = 1;
  try_backward(answer, "large scores", large_scores, {large, large, large});
  try_backward(answer, "a long row, on a budget", {35, many_keys}, {rows, rows, rows});
  allow_for_huge_scores();
  try_backward(answer, "huge scores", Problem(19, 45).raised(huge, huge), {large, large, large});
  pass("One number for each row, lse, replaced the whole of P. Compare yours with cpu.cpp.");
}

void grade_merge(MergeAnswer answer) {
  const char* weights = "each part's O counts in proportion to its share of the total, exp(lse).";
  const char* empty = "-inf minus -inf is NaN. Deal with two empty parts first.";
  try_merge(answer, "3 keys and 20", {3, 23}, 0, weights);
  try_merge(answer, "five parts", {1, 18, 19, 52, 101}, 0, weights);
  try_merge(answer, "large scores", {7, 23}, far, overflow);
  try_merge(answer, "very negative scores", {7, 23}, -far,
            "exp(lse) came to 0. Subtract the larger lse before you take it.");
  try_merge(answer, "empty parts", {0, 9, 9}, 0, "a part whose lse is -inf must get no weight.");
  try_merge(answer, "two empty parts", {0, 0}, 0, empty);
  allow_for_huge_scores();
  try_merge(answer, "huge scores", {7, 23}, huge, wider_type);
  try_merge(answer, "hugely negative scores", {7, 23}, -huge, wider_type);
  pass("The order of the merges does not matter, so the parts can run anywhere, at any time.");
}

void grade_mask_tiles(Summary (*summarise)(const std::vector<Range>&),
                      Visibility (*classify)(Summary, Range)) {
  const Classifier answer = {summarise, classify};
  try_mask(answer, "causal", [](int key) { return Range{0, key}; });
  try_mask(answer, "keys expire after 30 rows", [](int key) { return Range{key + 30, INT_MAX}; });
  try_mask(answer, "a band is dropped", [](int key) { return Range{20 + key / 8, 60 + key / 4}; });
  try_mask(answer, "empty ranges", [](int key) { return key % 3 ? Range{5, 20} : Range{90, 90}; });
  try_mask(answer, "backward ranges",
           [](int key) { return key % 2 ? Range{70, 99} : Range{9, 2}; });
  try_mask(answer, "random ranges", [](int) { return Range{random_below(50), random_below(99)}; });
  pass("support/common/mask.h does the same, with two ranges for each key.");
}

}  // namespace exercises
