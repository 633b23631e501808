// Compares a back end's outputs with the reference. An output passes if
//
//   its largest error  <=  2 × plain attention's largest error  +  2u × its largest value,
//
// where u is the dtype's unit of rounding. dQ and dK get one more term. Flash takes
// δ = rowsum(dO ∘ O) from the rounded O, so δᵢ is off by about eᵢ = u ‖dOᵢ ∘ Oᵢ‖₂, where plain
// attention's error cancels. As dS = P ∘ (dP - δ), that moves dQᵢ by scale eᵢ (PK)ᵢ, and dKⱼ by a
// sum of independent errors whose size is scale √Σᵢ (Pᵢⱼ eᵢ Qᵢ)². We allow twice those.
#include "cli/check.h"

#include <algorithm>
#include <map>
#include <set>

#include "cli/failure.h"
#include "cli/host.h"
#include "cli/job.h"
#include "common/numbers.h"
#include "reference.h"

namespace flash::cli {
namespace {

using reference::Position;
using reference::Precision;
using reference::RowSums;
using reference::Vector;

double unit_of(Dtype dtype) {
  if (dtype == Dtype::fp32) return 1e-5;  // far finer than TF32, which must not pass for fp32
  return dtype == Dtype::bf16 ? 0x1p-8 : 0x1p-11;
}

double distance(double x, double y) {
  if (x == y || (std::isnan(x) && std::isnan(y))) return 0;
  return std::isfinite(x) && std::isfinite(y) ? std::fabs(x - y) : INFINITY;
}

// A NaN or an infinity must never raise a limit.
void raise_to(double& largest, double x) {
  if (std::isfinite(x)) largest = std::max(largest, std::fabs(x));
}

// ---- Keeping score ----

// The largest of everything that the rule speaks of, for one output.
struct Tally {
  struct Worst {
    double error = 0, got = 0, expected = 0;
    Position at;
    int column = 0;
  } worst;
  double plain_error = 0, value = 0, from_delta = 0;  // from_delta is in units of u

  // Takes in one row. Threads may call it at the same time.
  void add(const Tensor& output, Position at, const Vector& exact, const Vector& plain,
           double delta_effect = 0) {
    Tally row;
    for (int c = 0; c < std::ssize(exact); c++) {
      const double got = output.get(at.batch, at.head, at.index, c),
                   error = distance(got, exact[c]);
      if (error > row.worst.error) row.worst = {error, got, exact[c], at, c};
      raise_to(row.plain_error, plain[c] - exact[c]);
      raise_to(row.value, exact[c]);
    }
#pragma omp critical
    {
      if (row.worst.error > worst.error) worst = row.worst;
      raise_to(plain_error, row.plain_error);
      raise_to(value, row.value);
      raise_to(from_delta, delta_effect);
    }
  }

  Comparison verdict(const char* name, Dtype dtype) const {
    const auto& [error, got, expected, at, column] = worst;
    return {name, error, 2 * plain_error + 2 * unit_of(dtype) * (value + from_delta),
            concat("batch ", at.batch, ", head ", at.head, ", row ", at.index, ", column ", column,
                   " is ", got, " but should be ", expected)};
  }
};

double largest(const Vector& values) {
  double result = 0;
  for (const double x : values) raise_to(result, x);
  return result;
}

// ---- Sampling ----

constexpr int fewest_picks = 16;  // rows, or keys, of each head that is looked at
constexpr int row_overhead = 16;  // a row costs about this many scores, however short it is

// `count` of [0, size), or all: the first, the last, both sides of some tile edges, and any others.
std::set<int64_t> pick(int64_t size, double count, uint64_t seed) {
  constexpr int64_t tile = 64;
  std::set<int64_t> picks;
  if (count >= double(size)) {
    for (int64_t n = 0; n < size; n++) picks.insert(picks.end(), n);
    return picks;
  }
  picks = {0, size - 1};
  for (uint64_t draw = 0; double(picks.size()) < count; draw++) {
    const auto any = int64_t(random_bits(seed, draw) % size), edge = any / tile * tile;
    picks.insert(any);
    if (draw % 2 == 0 && edge > 0) picks.insert({edge - 1, edge});
  }
  return picks;
}

// Adds a `share` of one head's rows, or keys, to a sample.
void sample_head(std::set<Position>& sample, int batch, int head, int length, double share) {
  const double count = std::max<double>(share * length, fewest_picks);
  for (const int64_t index : pick(length, count, random_bits(batch, head))) {
    sample.insert({batch, head, int(index)});
  }
}

// A sample would miss a lone NaN, but looking for one is cheap. Adds the first row that has any.
void sample_first_nan(std::set<Position>& sample, const Tensor& output,
                      bool minus_inf_is_fine = false) {
  if (!output.view.data) return;
  std::set<Position> first;
  with_type(output.dtype, [&]<class T>(T) {
    for_each_row(output.shape, [&](int64_t, int batch, int head, int row) {
      bool fine = true;
      for (int c = 0; c < output.shape[3]; c++) {
        const float x = to_float(*address<T>(output.view, batch, head, row, c));
        fine &= std::isfinite(x) || (minus_inf_is_fine && x == -INFINITY);
      }
      if (fine) return;
#pragma omp critical
      first = {first.empty() ? Position{batch, head, row}
                             : std::min(*first.begin(), {batch, head, row})};
    });
  });
  sample.merge(first);
}

struct Sample {
  std::set<Position> rows, keys;
};

// Spends the effort on as many kv heads as it can, and then on more of each.
Sample choose_sample(const Attention& p, const Gradients& g, double effort) {
  const int group = p.heads / p.kv_heads;
  const int64_t groups = int64_t{p.batch} * p.kv_heads;
  const double scores = effort * (64 + 32) / (p.dim + 32);  // an exp costs as much as 32 columns
  const double whole_group = double(group) * (p.seq + row_overhead) * (p.seq_k + row_overhead);
  const double least_of_group =
      std::min(whole_group, double(group) * fewest_picks * std::max(p.seq, p.seq_k));
  const std::set<int64_t> chosen = pick(groups, std::max(scores / least_of_group, 2.0), 0);
  const double share = scores / (whole_group * double(chosen.size()));

  Sample sample;
  for (const int64_t n : chosen) {
    const int batch = int(n / p.kv_heads), kv_head = int(n % p.kv_heads);
    for (int h = 0; h < group; h++)
      sample_head(sample.rows, batch, kv_head * group + h, p.seq, share);
    if (has_backward(g)) sample_head(sample.keys, batch, kv_head, p.seq_k, share);
  }
  const AttentionTensors t = tensors_of(p, g);
  sample_first_nan(sample.rows, t.o);
  sample_first_nan(sample.rows, t.lse, true);
  if (!has_backward(g)) return sample;
  sample_first_nan(sample.rows, t.dq);
  sample_first_nan(sample.keys, t.dk);
  sample_first_nan(sample.keys, t.dv);
  return sample;
}

template <class Body>
void for_each_of(const std::set<Position>& sample, Body body) {
  const std::vector<Position> positions(sample.begin(), sample.end());
#pragma omp parallel for schedule(dynamic)
  for (size_t n = 0; n < positions.size(); n++) body(positions[n]);
}

// Each sampled row has a Position and two RowSums, and each thread a few numbers for every key.
double bytes_to_sample(double all_rows, double fewest_rows, int keys) {
  constexpr double bytes_a_row = 160, bytes_a_key = 64;
  const double rows = std::min(all_rows, fewest_rows + default_effort / row_overhead);
  return rows * bytes_a_row + std::min<double>(rows, host_threads()) * keys * bytes_a_key;
}

// ---- Attention ----

class AttentionCheck {
 public:
  AttentionCheck(const Attention& p, const Gradients& g) : p_(p), g_(g), t_(tensors_of(p, g)) {}

  // A key needs the sums of every row. They start as the kernel's, and the rows that we check
  // replace them, so that a check which samples nothing trusts nothing.
  void borrow_sums(Position key) {
    Sums& sums = sums_[{key.batch, key.head}];
    if (!sums.exact.empty()) return;
    sums.exact.resize(size_t(group()) * p_.seq);
    for_each_row({1, group(), p_.seq, p_.dim}, [&](int64_t n, int, int head, int row) {
      sums.exact[n] = reference::borrow_sums(p_, g_, {key.batch, key.head * group() + head, row});
    });
    sums.plain = sums.exact;
  }

  void check_row(Position at) {
    const reference::Row exact = attend(p_, g_, at, Precision::exact);
    const reference::Row plain = attend(p_, g_, at, Precision::plain);
    const double lse = exact.sums.max + exact.sums.log_sum;
    o_.add(t_.o, at, exact.o, plain.o);
    lse_.add(t_.lse, at, {lse}, {float(lse)});
    if (!has_backward(g_)) return;
    dq_.add(t_.dq, at, exact.dq, plain.dq,
            p_.scale * exact.sums.delta_spread * largest(exact.mean_key));

    const auto sums = sums_.find({at.batch, at.head / group()});
    if (sums == sums_.end()) return;
    const size_t n = size_t(at.head % group()) * p_.seq + at.index;
    sums->second.exact[n] = exact.sums;
    sums->second.plain[n] = plain.sums;
  }

  void check_key(Position at) {
    const Sums& sums = sums_.at({at.batch, at.head});
    const reference::Key exact = key_gradients(p_, g_, at, sums.exact, Precision::exact);
    const reference::Key plain = key_gradients(p_, g_, at, sums.plain, Precision::plain);
    dk_.add(t_.dk, at, exact.dk, plain.dk, p_.scale * std::sqrt(largest(exact.dk_variance)));
    dv_.add(t_.dv, at, exact.dv, plain.dv);
  }

  void conclude(Check& check) const {
    check.outputs = {o_.verdict("O", p_.dtype), lse_.verdict("LSE", Dtype::fp32)};
    if (!has_backward(g_)) return;
    const bool forward_passed = check.passed();
    check.outputs.push_back(dq_.verdict("dQ", p_.dtype));
    check.outputs.push_back(dk_.verdict("dK", p_.dtype));
    check.outputs.push_back(dv_.verdict("dV", p_.dtype));

    // P = exp(S - LSE), so LSE's absolute error is P's relative error.
    constexpr double fp32_spacing = 0x1p-23;
    if (forward_passed && !check.passed() && lse_.value * fp32_spacing > unit_of(p_.dtype)) {
      check.cause = concat("a known limit: scores reach ", lse_.value,
                           ", where one fp32 LSE is too coarse for the backward to recover P; "
                           "scale the inputs down, and hide keys with -inf");
    }
  }

 private:
  struct Sums {
    std::vector<RowSums> exact, plain;
  };
  int group() const { return p_.heads / p_.kv_heads; }

  const Attention& p_;
  const Gradients& g_;
  AttentionTensors t_;
  std::map<std::pair<int, int>, Sums> sums_;  // by batch and kv head
  Tally o_, dq_, dk_, dv_;
  Tally lse_ = {.value = 1};  // a sum's relative error is its log's absolute error, even near 0
};

}  // namespace

std::string Check::failure() const {
  for (const Comparison& output : outputs) {
    if (output.passed()) continue;
    return concat(output.name, " is off by ", output.error, ", over its limit of ", output.limit,
                  ": ", output.worst, cause.empty() ? "" : ". This is ", cause);
  }
  return "";
}

Check check_outputs(const Attention& p, const Gradients& g, double effort) {
  const Sample sample = choose_sample(p, g, effort);
  AttentionCheck checker(p, g);
  for (const Position key : sample.keys) checker.borrow_sums(key);
  for_each_of(sample.rows, [&](Position row) { checker.check_row(row); });
  for_each_of(sample.keys, [&](Position key) { checker.check_key(key); });

  Check check = {.rows = std::ssize(sample.rows),
                 .all_rows = int64_t{p.batch} * p.heads * p.seq,
                 .keys = std::ssize(sample.keys),
                 .all_keys = has_backward(g) ? int64_t{p.batch} * p.kv_heads * p.seq_k : 0};
  checker.conclude(check);
  return check;
}

Check check_outputs(const Softmax& p, const SoftmaxGradients& g, double effort) {
  const SoftmaxTensors t = tensors_of(p, g);
  const int64_t all_rows = int64_t{p.batch} * p.heads * p.seq;
  std::set<Position> rows;
  for (const int64_t n : pick(all_rows, std::max(effort / (p.seq_k + row_overhead), 2.0), 0)) {
    rows.insert({int(n / p.seq / p.heads), int(n / p.seq % p.heads), int(n % p.seq)});
  }
  sample_first_nan(rows, t.y);
  if (has_backward(g)) sample_first_nan(rows, t.dx);

  Tally y, dx;
  for_each_of(rows, [&](Position at) {
    const reference::SoftmaxRow exact = softmax(p, g, at, Precision::exact);
    const reference::SoftmaxRow plain = softmax(p, g, at, Precision::plain);
    y.add(t.y, at, exact.y, plain.y);
    if (has_backward(g)) dx.add(t.dx, at, exact.dx, plain.dx);
  });
  Check check = {{y.verdict("y", p.dtype)}, std::ssize(rows), all_rows};
  if (has_backward(g)) check.outputs.push_back(dx.verdict("dx", p.dtype));
  return check;
}

double check_bytes(const Attention& p) {
  constexpr double most_heads_sampled = 5;  // kv heads, once each is too large for the effort
  const double rows_and_keys = double(p.heads) / p.kv_heads * p.seq + p.seq_k;
  return bytes_to_sample(rows_and_keys * p.batch * p.kv_heads, rows_and_keys * most_heads_sampled,
                         p.seq_k);
}

double check_bytes(const Softmax& p) {
  return bytes_to_sample(double(p.batch) * p.heads * p.seq, 0, p.seq_k);
}

}  // namespace flash::cli
