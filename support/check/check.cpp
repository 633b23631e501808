// Chooses rows and keys, compares each with the reference within its limit (error_model.h), and
// describes the ones that are wrong.
#include "support/check/check.h"

#include <atomic>
#include <cfloat>
#include <numeric>
#include <thread>
#include <utility>

#include "support/check/error_model.h"
#include "support/common/numbers.h"

namespace flash {
namespace {

using namespace reference;

// Of two such loops, one inside the other, only one takes the threads.
void in_parallel(int64_t count, auto body, [[maybe_unused]] bool worthwhile = true) {
#pragma omp parallel for schedule(dynamic) if (worthwhile && count > 1)
  for (int64_t n = 0; n < count; n++) body(n);
}

// ---- Comparing ----

struct RowVerdict {
  double error = 0, limit = 0, got = 0, right = 0;
  int column = 0;  // of the worst element, whose two values those are
  Position at;
  double factor = NAN;  // if the row is wrong, but is this multiple of the right one
  bool from_diagonal = false;

  double ratio() const { return error == 0 ? 0 : error / limit; }
};

double inner(const auto& x, const auto& y) {
  return std::inner_product(x.begin(), x.end(), y.begin(), 0.0);
}
bool are_parallel(const auto& x, const auto& y) {  // a few numbers could be so by chance
  return x.size() >= 8 && std::fabs(inner(x, y)) > 0.9 * norm(x) * norm(y);
}

// One result, and what has been found in it so far.
struct Tally {
  const char* name;
  Candidate candidate;
  Dtype precision;
  int columns, heads, rows, other_length;  // the rows of dK and dV are keys
  std::string noun = "row";
  int64_t compared = 0, loose = 0;
  RowVerdict worst;
  std::vector<RowVerdict> wrong;

  Floats read(Position at) const { return read_row(candidate.view, candidate.dtype, at, columns); }

  // NaN is right only where the reference has it, and infinity where the dtype overflows.
  double distance(double got, double right, double limit) const {
    if (std::isnan(right) && got == 0 && limit == 0) return 0;  // hidden, in a row of NaN
    if (std::isnan(right)) return std::isfinite(got) ? INFINITY : 0;
    if (std::isfinite(got)) return std::fabs(got - right);
    const double largest = precision == Dtype::fp16 ? 65504 : FLT_MAX;
    return got * right > 0 && std::fabs(right) + limit > largest ? 0 : INFINITY;
  }

  // `limits` has one for the norm of the row's error, or else one for each element. If the
  // row is a weighted sum, `terms` has the vectors that it sums.
  void add(Position at, const Vector& right, const Vector& limits, const Matrix& terms = {}) {
    if (!candidate.view.data) return;
    const Floats got = read(at);
    RowVerdict row;
    double squares = 0;
    for (int c = 0; c < columns; c++) {
      const double given = limits[limits.size() == 1 ? 0 : c];
      const double limit = std::isfinite(given) ? given : 0;
      const RowVerdict one = {distance(got[c], right[c], given), limit, got[c], right[c], c, at};
      if (c == 0 || one.ratio() > row.ratio()) row = one;
      squares += square(one.error);
    }
    if (limits.size() == 1) row.error = std::sqrt(squares);
    if (row.ratio() > 1) explain(row, got, right, terms);
    const bool zeros_would_pass = columns > 1 && norm(right) > 0 && norm(limits) >= norm(right);
#pragma omp critical
    {
      const bool is_worse = std::pair(row.ratio(), worst.at) > std::pair(worst.ratio(), at);
      if (compared++ == 0 || is_worse) worst = row;
      if (row.ratio() > 1) wrong.push_back(row);
      loose += zeros_would_pass;
    }
  }

  // Looks at the direction of a wrong row's error. A mask that is off by one drops the term on the
  // diagonal, or adds the one past it.
  void explain(RowVerdict& row, const Floats& got, const Vector& right, const Matrix& terms) const {
    Vector error = right;
    add_multiple(error, -1, got);
    if (are_parallel(error, right)) row.factor = inner(got, right) / inner(right, right);
    const auto is_from = [&](int n) {
      if (terms.empty()) return columns > 1 && row.column == n;  // softmax's columns are keys
      return are_parallel(terms[std::clamp(n, 0, other_length - 1)], error);
    };
    const int on = row.at.index + other_length - rows;
    row.from_diagonal = is_from(on) != is_from(noun == "key" ? on - 1 : on + 1);
  }

  // Where the wrong rows lie, and what they have in common.
  std::string pattern() const {
    const auto share = [&](auto test) {
      return double(std::ranges::count_if(wrong, test)) / double(wrong.size());
    };
    const auto [low, high] = std::ranges::minmax(wrong, {}, [](auto& row) { return row.at.index; });
    const int first = low.at.index, last = high.at.index;
    std::string text =
        first == last ? concat(noun, " ", first) : concat(noun, "s ", first, " to ", last);
    int tile = 16;
    while (first / tile != last / tile) tile *= 2;
    if (first < last && tile <= 256 && tile < rows) {
      text += concat(last / tile == (rows - 1) / tile ? ", the last" : ", one", " tile of ", tile);
    }
    if (heads > 1 && share([&](auto& row) { return row.at.head == worst.at.head; }) == 1) {
      text += concat(", only in head ", worst.at.head);
    }
    const auto has_same_factor = [&](const RowVerdict& row) {
      return std::fabs(row.factor - worst.factor) <= 0.1 * std::fabs(1 - worst.factor);
    };
    if (share([](auto& row) { return std::isfinite(row.got); }) == 0) return text + ", not finite";
    if (share([](auto& row) { return row.factor == 0; }) == 1) return text + ", all zero";
    if (share(has_same_factor) == 1) return concat(text, ", all by a factor of ", worst.factor);
    if (share([](auto& row) { return row.from_diagonal; }) <= 0.5) return text;
    return text + ", as if the mask were off by one at the diagonal";
  }

  void conclude(Check& check) const {
    if (!candidate.view.data) return;
    const auto [batch, head, row] = worst.at;
    Comparison result = {name, worst.error, worst.limit, batch, head, row, "not compared"};
    if (compared > 0) result.where = concat("batch ", batch, ", head ", head, ", ", noun, " ", row);
    const std::string of_all = concat(" of the ", compared, " ", noun, "s compared");
    if (!wrong.empty()) {
      result.failure =
          concat(name, " is wrong in ", wrong.size(), of_all, ": ", pattern(), ". The worst, at ",
                 result.where, ", is off by ", worst.error, " with a limit of ", worst.limit,
                 ": column ", worst.column, " is ", formatted("%.7g", worst.got), " but should be ",
                 formatted("%.7g", worst.right));
    }
    check.outputs.push_back(result);
    const bool is_loose = 10 * loose > compared;
    if (is_loose) check.note("Rounding can exceed ", name, " itself in ", loose, of_all, ".");
  }
};

using Results = std::initializer_list<const Tally*>;

// Counts the rows that were compared, and those whose passing shows little.
struct RowCounts {
  std::atomic<int64_t> all, nan, blind, too_large;

  void add(const Row& row, bool has_gradient) {
    all++;
    nan += std::isnan(inner(row.o, row.dq));
    blind += row.stats.max == -INFINITY;
    too_large += row.stats.max != -INFINITY && !has_gradient;
  }

  Check conclude(const auto& p, Results results) const {
    Check check = {.rows = all, .all_rows = int64_t{p.batch} * p.heads * p.seq};
    const auto note = [&](int64_t count, const char* why) {
      if (count > 0) check.note(count, " of the ", check.rows, " rows compared ", why);
    };
    note(nan, "are NaN because of their inputs, which shows nothing else.");
    note(too_large,
         "have |LSE| >= 2^24, where one fp32 LSE cannot give P back, so they must have no "
         "gradient. Scale the inputs down, and hide keys with -inf.");
    note(blind, "see no key, so they only have to be zero.");
    for (const Tally* result : results) result->conclude(check);
    return check;
  }
};

// ---- Sampling ----

constexpr double row_overhead = 32;   // a row costs about this many scores, however short it is
constexpr double most_efforts = 128;  // what a kv head may cost if its keys are to be compared
constexpr double very_odd = 1e12;

using Picks = std::vector<uint8_t>;  // a flag for each row or key

// Faults often leave NaNs, infinities or zeros, and looking for those is cheap.
double oddness(Results results, Position at) {
  double sum = 0;
  for (const Tally* result : results) {
    const Floats row = result->read(at);
    const auto is_fine = [&](float x) { return std::isfinite(x) || (row.size() == 1 && x < 0); };
    if (!std::ranges::all_of(row, is_fine)) sum += very_odd;  // an LSE may be -inf
    if (std::ranges::all_of(row, [](float x) { return x == 0; })) sum += 1;
  }
  return sum;
}

// Of one head: the last row, and in each run of `stride`, the oddest and one at random.
Picks pick(Results results, Position head, int size, double stride) {
  const int run = int(std::min<double>(std::ceil(stride), size));
  Picks picks(size, run == 1);
  if (run == 1) return picks;
  const auto oddness_of = [&](int i) { return oddness(results, {head.batch, head.head, i}); };
  in_parallel((size - 1) / run + 1, [&](int64_t n) {
    const int first = int(n * run), count = std::min(run, size - first);
    std::pair<double, int> oddest;
    for (int i = first; i < first + count; i++) oddest = std::max(oddest, {oddness_of(i), i});
    const uint64_t any = random_bits(uint64_t(head.batch) << 32 | head.head, n);
    picks[oddest.second] = picks[first + any % count] = 1;
  });
  picks.back() = 1;
  return picks;
}

// Every row if `effort` covers them, or else some of each 16, unless even that is far too much.
double stride_for(double cost, double effort) {
  return cost <= effort ? 1 : std::ceil(std::max(16.0, 8 * cost / (most_efforts * effort)));
}

// The widened inputs of one kv head, and a few numbers for each of its rows and keys.
double group_bytes(const Attention& p) {
  return (double(p.heads) / p.kv_heads * p.seq + p.seq_k) * (2.0 * p.dim * sizeof(float) + 160);
}
// Small kv heads get a thread each. Large ones take turns, so only one is widened at a time.
bool has_small_groups(const Attention& p) { return group_bytes(p) < 1e6; }

struct AttentionCheck {
  const Attention& p;
  const Gradients& g;
  std::span<const Candidate> given;
  double effort;

  Tally o = {"O", given[0], p.dtype, p.dim, p.heads, p.seq, p.seq_k};
  Tally lse = {"LSE", given[1], Dtype::fp32, 1, p.heads, p.seq, p.seq_k};
  Tally dq = {"dQ", given[2], p.dtype, p.dim, p.heads, p.seq, p.seq_k};
  Tally dk = {"dK", given[3], p.dtype, p.dim, p.kv_heads, p.seq_k, p.seq, "key"};
  Tally dv = {"dV", given[4], p.dtype, p.dim, p.kv_heads, p.seq_k, p.seq, "key"};
  RowCounts counts;
  std::atomic<int64_t> keys_left_out = 0;
  bool with_keys = dk.candidate.view.data || dv.candidate.view.data;
  int64_t groups = int64_t{p.batch} * p.kv_heads;
  // One kv head's, in scores at d = 64. Apart from its columns, a score costs as much as 32 more.
  double cost = double(p.heads) / p.kv_heads * (p.dim + 32) / (64 + 32) *
                ((p.seq + row_overhead) * (p.seq_k + row_overhead) -
                 (p.causal ? square(std::min(p.seq, p.seq_k)) / 2 : 0));
  double stride = stride_for(cost, effort), efforts = cost / effort;

  Check run() {
    const Picks chosen = choose_groups();
    in_parallel(groups, [&](int64_t n) { check_group(n, chosen[n]); }, has_small_groups(p));
    Check check = counts.conclude(p, {&o, &lse, &dq, &dk, &dv});
    check.keys = std::max(dk.compared, dv.compared);
    check.all_keys = with_keys ? groups * p.seq_k : 0;
    if (!check.sampled()) return check;
    const std::string share = stride == 1 ? "all" : concat("some of every ", int64_t(stride));
    check.note("In ", std::ranges::count(chosen, 1), " of ", groups, " kv heads, the sample has ",
               share, with_keys ? " rows and keys." : " rows.");
    const char* left_out = " of those keys were not compared, because too many rows see them.";
    if (keys_left_out > 0) check.note("But ", keys_left_out.load(), left_out);
    return check;
  }

  double key_oddness(int64_t n) const {
    double sum = 0;
    for (Position at = {int(n / p.kv_heads), int(n % p.kv_heads)}; at.index < p.seq_k; at.index++) {
      sum += oddness({&dk, &dv}, at);
    }
    return sum;
  }

  // A key needs the LSE and δ of every row that sees it, so keys are compared in only some kv
  // heads: the last, as many more as the effort allows, and the oddest.
  Picks choose_groups() const {
    const double fewest = efforts <= 2 ? 2 : 1;
    const auto count = int64_t(std::min(std::max(1 / efforts, fewest), double(groups)));
    Picks chosen(groups, count == groups);
    if (count == groups) return chosen;
    for (int64_t n = 0; n < count - 1; n++) chosen[n * (groups - 1) / (count - 1)] = 1;
    Vector odd(groups);
    in_parallel(groups, [&](int64_t n) { odd[n] = key_oddness(n); });
    chosen.back() = chosen[odd.rend() - std::max_element(odd.rbegin(), odd.rend()) - 1] = 1;
    return chosen;
  }

  // Adds the rows that the keys need. In a head too long for them all, it keeps as many keys as it
  // can afford from the end, since a causal mask shows those to the fewest rows.
  void add_rows_for_keys(int64_t n, const Group& group, Picks& keys, Picks& rows) {
    if (efforts <= most_efforts || key_oddness(n) >= very_odd) return rows.assign(rows.size(), 1);
    double affordable = double(rows.size()) * most_efforts / (8 * efforts);
    for (int j = p.seq_k - 1; j >= 0; j--) {
      for (int64_t i = 0; i < std::ssize(rows) && keys[j] && affordable >= 0; i++) {
        if (!rows[i] && group.sees(group.position(i), j)) rows[i] = --affordable >= 0;
      }
      if (affordable < 0) keys_left_out += std::exchange(keys[j], 0);
    }
  }

  void check_group(int64_t n, bool chosen) {
    const Group group = {p, g, int(n / p.kv_heads), int(n % p.kv_heads)};
    Picks rows, keys;
    while (rows.size() < group.Q.size()) {
      const Picks head = pick({&o, &lse, &dq}, group.position(std::ssize(rows)), p.seq,
                              chosen ? stride : 2 * double(groups) * efforts);
      rows.insert(rows.end(), head.begin(), head.end());
    }
    if (chosen && with_keys) {
      keys = pick({&dk, &dv}, {group.batch, group.kv_head}, p.seq_k, stride);
      add_rows_for_keys(n, group, keys, rows);
    }

    const GroupLimits limits = {group};
    std::vector<RowLimits> row_limits(rows.size());
    std::vector<RowStats> stats(rows.size());
    in_parallel(std::ssize(rows), [&](int64_t i) {
      if (!rows[i]) return;
      const Row row = group.attend(i);
      const RowLimits limit = row_limits[i] = limits.of(i, row);
      stats[i] = row.stats;
      counts.add(row, row.stats.has_gradient());
      o.add(group.position(i), row.o, {limit.o}, group.V);
      lse.add(group.position(i), {row.stats.lse()}, {limit.lse});
      dq.add(group.position(i), row.dq, {limit.dq}, group.K);
    });
    in_parallel(std::ssize(keys), [&](int j) {
      if (!keys[j]) return;
      const Key key = group.key_gradients(j, stats);
      const KeyLimits limit = limits.of(key, stats, row_limits);
      dv.add({group.batch, group.kv_head, j}, key.dv, {limit.dv}, group.dO);
      dk.add({group.batch, group.kv_head, j}, key.dk, {limit.dk}, group.Q);
    });
  }
};

}  // namespace

Check check_outputs(const Attention& p, const Gradients& g, std::span<const Candidate> candidates,
                    const CheckOptions& options) {
  return AttentionCheck{p, g, candidates, options.effort}.run();
}

Check check_outputs(const Softmax& p, const SoftmaxGradients& g,
                    std::span<const Candidate> candidates, const CheckOptions& options) {
  const double effort = options.effort;
  Tally y = {"y", candidates[0], p.dtype, p.seq_k, p.heads, p.seq, p.seq_k};
  Tally dx = {"dx", candidates[1], p.dtype, p.seq_k, p.heads, p.seq, p.seq_k};
  RowCounts counts;
  const int64_t heads = int64_t{p.batch} * p.heads;
  const double stride = stride_for(double(heads) * p.seq * (p.seq_k + row_overhead), effort);
  const auto check_head = [&](int64_t n) {
    const int batch = int(n / p.heads), head = int(n % p.heads);
    const Picks rows = pick({&y, &dx}, {batch, head}, p.seq, stride);
    in_parallel(p.seq, [&](int i) {
      if (!rows[i]) return;
      const Row row = softmax(p, g, {batch, head, i});
      const SoftmaxLimits limits(p, row);
      counts.add(row, true);
      y.add({batch, head, i}, row.o, limits.y);
      dx.add({batch, head, i}, row.dq, limits.dx);
    });
  };
  in_parallel(heads, check_head, heads > p.seq);
  return counts.conclude(p, {&y, &dx});
}

// Each thread holds the scores of one row or one key.
double check_bytes(const Attention& p) {
  const double threads = std::thread::hardware_concurrency();
  const double scores = std::max<double>(p.seq_k, double(p.heads) / p.kv_heads * p.seq);
  return group_bytes(p) * (has_small_groups(p) ? threads : 1) + threads * scores * sizeof(Score);
}

double check_bytes(const Softmax& p) {
  const double rows = double(p.batch) * p.heads * p.seq;
  return std::min<double>(std::thread::hardware_concurrency(), rows) * p.seq_k * 3 * sizeof(Score);
}

}  // namespace flash
