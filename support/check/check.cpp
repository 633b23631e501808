// Chooses rows and keys, and hands each to its result's tally with the reference's value and the
// error model's limit.
#include "support/check/check.h"

#include <atomic>
#include <thread>

#include "support/check/tally.h"
#include "support/common/numbers.h"

namespace flash {
namespace {

using namespace reference;

using Results = std::initializer_list<Tally*>;
using Picks = std::vector<uint8_t>;  // a flag for each row or key

// Of two such loops, one inside the other, only one takes the threads.
void in_parallel(int64_t count, auto body, [[maybe_unused]] bool worthwhile = true) {
#pragma omp parallel for schedule(dynamic) if (worthwhile && count > 1)
  for (int64_t n = 0; n < count; n++) body(n);
}

struct Progress {
  const CheckOptions& options;
  double share;  // of the whole, for each call of `work`
  double done = 0;

  // Runs body(n) in parallel for each n that is picked. cost(n) says how long that will take.
  void work(const Picks& picks, auto cost, auto body) {
    std::vector<int64_t> picked;
    double total = 0;
    for (int64_t n = 0; n < std::ssize(picks); n++) {
      if (picks[n]) picked.push_back(n);
      if (picks[n]) total += cost(n);
    }
    in_parallel(std::ssize(picked), [&](int64_t n) {
      body(picked[n]);
      if (!options.progress) return;
#pragma omp critical
      {
        done += share * cost(picked[n]) / total;
        options.progress(std::min(done, 1.0));
      }
    });
  }
};

// Counts the rows that were compared, and those whose passing shows little.
struct RowCounts {
  std::atomic<int64_t> all, nan, blind, overflow;

  void add(const Row& row) {
    all++;
    nan += std::isnan(inner(row.o, row.dq));
    blind += row.stats.sees_nothing();
    overflow += std::isfinite(row.stats.max) && std::fabs(row.stats.max) > FLT_MAX;
  }

  Check conclude(const auto& p, Results results) const {
    Check check = {.rows = all, .all_rows = int64_t{p.batch} * p.heads * p.seq};
    const auto note = [&](int64_t count, const char* why) {
      if (count > 0) check.note(count, " of the ", check.rows, " rows compared ", why);
    };
    note(nan, "are NaN because of their inputs, which shows nothing else.");
    note(blind, "see no key, so they only have to be zero.");
    note(overflow, "have scores too large for one fp32 LSE. Scale the inputs down.");
    for (Tally* result : results) result->conclude(check);
    return check;
  }
};

// ---- Sampling ----

constexpr double overhead = 16;         // a row or key costs this many scores, however few it has
constexpr int widest_key_stride = 127;  // so that a sample meets every tile of 128 keys

// A stride is odd, so that its picks fall on every lane and warp of a tile in turn.
int stride_for(double cost, double effort) {
  return int(std::min<double>(std::ceil(cost / effort), max_length)) | 1;
}

// Faults often leave NaNs, infinities or zeros, and looking for those is cheap.
int oddness(Results results, Position at) {
  int sum = 0;
  for (const Tally* result : results) {
    const Floats row = result->read(at);
    const auto is_fine = [&](float x) { return std::isfinite(x) || (row.size() == 1 && x < 0); };
    if (!std::ranges::all_of(row, is_fine)) sum += int(results.size());  // an LSE may be -inf
    if (!row.empty() && std::ranges::all_of(row, [](float x) { return x == 0; })) sum += 1;
  }
  return sum;
}

// Of one head: every stride-th row from a random start, the last, and the oddest in each run.
Picks pick(Results results, Position head, int size, int stride) {
  Picks picks(size, stride == 1);
  if (stride == 1) return picks;
  const int run = std::min(stride, size);
  const int start = int(random_bits(head.batch, head.head) % run);
  in_parallel((size - 1) / run + 1, [&](int64_t n) {
    const int first = int(n * run), end = std::min(first + run, size);
    std::pair<int, int> oddest;
    for (int i = first; i < end; i++) {
      oddest = std::max(oddest, {oddness(results, {head.batch, head.head, i}), i});
    }
    if (oddest.first > 0) picks[oddest.second] = 1;
    picks[std::min(first + start, end - 1)] = 1;
  });
  picks.back() = 1;
  return picks;
}

// ---- Attention ----

// The widened inputs of one kv head, and a few numbers for each of its rows and keys.
double group_bytes(const Attention& p) {
  return (double(p.heads) / p.kv_heads * p.seq + p.seq_k) * (2.0 * p.dim * sizeof(float) + 200);
}
// Small kv heads get a thread each. Large ones take turns, so only one is widened at a time.
bool has_small_groups(const Attention& p) { return group_bytes(p) < 1e6; }

// In scores at d = 64. Apart from its columns, a score costs as much as 32 more.
double cost_of(const Group& group) {
  double scores = overhead * group.p.seq_k;
  for (const Span keys : group.reach.keys) scores += group.heads * (keys.size() + overhead);
  return scores * (group.p.dim + 32) / (64 + 32);
}

struct AttentionCheck {
  const Attention& p;
  const Gradients& g;
  std::span<const Candidate> given;
  const CheckOptions& options;

  Tally o = {"O", given[0], p.dtype, p.dim, p.heads, p.seq, p.seq_k};
  Tally lse = {"LSE", given[1], Dtype::fp32, 1, p.heads, p.seq, p.seq_k};
  Tally dq = {"dQ", given[2], p.dtype, p.dim, p.heads, p.seq, p.seq_k};
  Tally dk = {"dK", given[3], p.dtype, p.dim, p.kv_heads, p.seq_k, p.seq, "key"};
  Tally dv = {"dV", given[4], p.dtype, p.dim, p.kv_heads, p.seq_k, p.seq, "key"};
  RowCounts counts;
  bool with_keys = dk.candidate.view.data || dv.candidate.view.data;
  int64_t groups = int64_t{p.batch} * p.kv_heads;
  Progress progress = {options, (with_keys ? 0.5 : 1) / double(groups)};

  Check run() {
    in_parallel(groups, [&](int64_t n) { check_group(n); }, has_small_groups(p));
    Check check = counts.conclude(p, {&o, &lse, &dq, &dk, &dv});
    check.keys = std::max(dk.compared, dv.compared);
    check.all_keys = with_keys ? groups * p.seq_k : 0;
    if (with_keys && check.rows < check.all_rows && o.wrong.size() + lse.wrong.size() > 0) {
      check.note("A sample judges dK and dV from the given O and LSE, so mend those first.");
    }
    return check;
  }

  // A key needs the LSE and δ of every row that sees it. Outside the sample they come from the
  // given LSE and O, which the sample vouches for. False if those cannot serve.
  bool take_as_given(const GroupLimits& model, int64_t i, RowStats& stats,
                     RowLimits& limits) const {
    const Group& group = model.group;
    const Floats its_o = o.read(group.position(i)), its_lse = lse.read(group.position(i));
    if (its_o.empty() || its_lse.empty() || is_huge(its_lse[0])) return false;
    stats = {.max = its_lse[0], .delta = dot(group.dO[i], its_o) - group.dLSE(i)};
    limits = model.estimate(i, its_lse[0], its_o);
    return std::isfinite(stats.max + stats.delta);
  }

  void check_group(int64_t n) {
    const Group group = {p, g, int(n / p.kv_heads), int(n % p.kv_heads), options.softcap};
    const GroupLimits model = {group, rounding_for(p.dtype, options.loose)};
    const int stride = stride_for(cost_of(group), options.effort / double(groups));
    Picks rows;
    while (rows.size() < group.Q.size()) {
      const Picks head = pick({&o, &lse, &dq}, group.position(std::ssize(rows)), p.seq, stride);
      rows.insert(rows.end(), head.begin(), head.end());
    }
    std::vector<RowStats> stats(rows.size());
    std::vector<RowLimits> limits(rows.size());
    for (int64_t i = 0; i < std::ssize(rows) && with_keys; i++) {
      rows[i] = rows[i] || !take_as_given(model, i, stats[i], limits[i]);
    }

    const auto row_cost = [&](int64_t i) { return group.reach.keys[i % p.seq].size() + overhead; };
    progress.work(rows, row_cost, [&](int64_t i) {
      const Row row = group.attend(i);
      stats[i] = row.stats;
      limits[i] = model.of(i, row);
      counts.add(row);
      o.add_sum(group.position(i), row.o, limits[i].o, group.V);
      lse.add(group.position(i), {row.stats.lse()}, {limits[i].lse});
      dq.add_sum(group.position(i), row.dq, limits[i].dq, group.K);
    });
    if (!with_keys) return;

    const Picks keys = pick({&dk, &dv}, {group.batch, group.kv_head}, p.seq_k,
                            std::min(stride, widest_key_stride));
    const auto key_cost = [&](int64_t j) { return group.reach.rows[j].size() + overhead; };
    progress.work(keys, key_cost, [&](int j) {
      const Key key = group.key_gradients(j, stats);
      const KeyLimits limit = model.of(key, stats, limits);
      dv.add_sum({group.batch, group.kv_head, j}, key.dv, limit.dv, group.dO);
      dk.add_sum({group.batch, group.kv_head, j}, key.dk, limit.dk, group.Q);
    });
  }
};

}  // namespace

Check check_outputs(const Attention& p, const Gradients& g, std::span<const Candidate> candidates,
                    const CheckOptions& options) {
  return AttentionCheck{p, g, candidates, options}.run();
}

Check check_outputs(const Softmax& p, const SoftmaxGradients& g,
                    std::span<const Candidate> candidates, const CheckOptions& options) {
  Tally y = {"y", candidates[0], p.dtype, p.seq_k, p.heads, p.seq, p.seq_k};
  Tally dx = {"dx", candidates[1], p.dtype, p.seq_k, p.heads, p.seq, p.seq_k};
  RowCounts counts;
  const int64_t heads = int64_t{p.batch} * p.heads;
  const int stride = stride_for(double(heads) * p.seq * (p.seq_k + overhead), options.effort);
  Progress progress = {options, 1 / double(heads)};
  const auto row_cost = [](int64_t) { return 1.0; };
  const auto check_head = [&](int64_t n) {
    const int batch = int(n / p.heads), head = int(n % p.heads);
    progress.work(pick({&y, &dx}, {batch, head}, p.seq, stride), row_cost, [&](int i) {
      const Row row = softmax(p, g, {batch, head, i});
      const SoftmaxLimits limits(p, row);
      counts.add(row);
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
