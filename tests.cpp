// The tests worth reading: answers that you can work out by hand, and the mistakes that they catch.
// `make test` runs them with the exhaustive ones in tests/. ARGS="-tc='cpu: causal*'" picks some.
//
// Most start from "the ramp", in which Q = K = 0, every element of V's row j is j + 1, and dO = 1.
// All scores are then equal, so a row's O is the mean of j + 1 over the keys that it sees, and its
// LSE is the log of their number. A key's dV is the sum of the weights that the rows give it.
//
// A test runs on each back end that this machine has, and one with a ramp in each of their dtypes
// too. `run` runs both passes.
#include <mutex>
#include <set>

#include "support/emulator/monitor.h"
#include "tests/cases.h"

namespace flash::test {

// ---- Attention, worked by hand ----

// Two rows over five keys see 4 and 5 of them. Of five rows over two keys, three see nothing.
TEST_WITH_RAMP("causal is aligned bottom right") {
  Trial wide = ramp({.seq = 2, .seq_k = 5, .causal = true});
  Trial tall = ramp({.seq = 5, .seq_k = 2, .causal = true});
  wide.run();
  tall.run();
  CHECK_ROWS(wide.o, {2.5, 3});
  CHECK_ROWS(tall.o, {0, 0, 0, 1, 1.5});
  CHECK_ROWS(tall.dv, {1.5, 0.5});
}

// Key 0 has all of row 0's weight and half of row 1's.
TEST_WITH_RAMP("the backward heeds the causal flag") {
  Trial t = ramp({.seq = 2});
  t.run();
  CHECK_ROWS(t.dv, {1, 1});
  t.p.causal = true;
  t.run();
  CHECK_ROWS(t.dv, {1.5, 0.5});
}

// Here m = -inf and l = 0, so a careless exp(S - m) or O / l gives NaN.
TEST_WITH_RAMP("a row that sees nothing") {
  Trial t = ramp({.seq = 2});
  SUBCASE("by ranges") { t.set_ranges({1, 0, 1, 0}); }
  SUBCASE("by a bias") {
    t.set_bias(by_row, [](int i, int) { return i == 1 ? -INFINITY : 0; });
  }
  SUBCASE("by bools") {
    t.set_hidden(by_row, [](int i, int) { return i == 1; });
  }
  t.run();
  CHECK_ROWS(t.o, {1.5, 0});
  CHECK_ROWS(t.lse, {std::log(2), -INFINITY});
  CHECK_ROWS(t.dv, {0.5, 0.5});
  CHECK_ROWS(t.dq, {0});
  CHECK_ROWS(t.dk, {0});
}

// The guard for such a row must not hide a NaN that the caller needs to see.
TEST_WITH_RAMP("a real NaN is not swallowed") {
  Trial t = ramp({.seq = 2});
  SUBCASE("in Q") { set(t.q, 0, 0, 0, 5, NAN); }
  SUBCASE("in the bias") { t.p.bias = array_of<float>(t.memory, {1, 1, 2, 2}, {0, NAN, 0, 0}); }
  t.run();
  CHECK_ROWS(t.o, {NAN, 1.5});
  CHECK_ROWS(t.lse, {NAN, std::log(2)});
  CHECK_ROWS(t.dq, {NAN, 0});
}

// Row 0's largest score comes in its last tile, so all that it has summed must be rescaled to 0.
// Row 1's comes first, and nothing after it may count. Both are 256, and e^256 overflows a float.
TEST_WITH_RAMP("one key far above the rest, early or late") {
  Trial t = ramp({.seq = 2, .seq_k = 250});
  fill(rows_of(t.q, 0, 1), 8);
  fill(rows_of(t.q, 1, 2), -8);
  fill(rows_of(t.k, 249, 250), 4);
  fill(rows_of(t.k, 0, 1), -4);
  t.run();
  CHECK_ROWS(t.o, {250, 1});
}

// Rows 0 to 3 have only keys with a bias of -1e9. Floats there are 64 apart, so LSE = m + log 32 is
// just m, and P = exp(S - LSE) would be 1 for each key, not 1/32.
TEST_WITH_RAMP("a row with only hugely biased keys has the gradient of its mean") {
  constexpr int seq = 32, padding = 4;
  std::vector<double> dv(seq, double{padding} / seq);
  for (int i = padding; i < seq; i++) {
    for (int j = padding; j <= i; j++) dv[j] += 1.0 / (i + 1 - padding);
  }
  Trial t = ramp({.seq = seq});
  fill(rows_of(t.k, 31, 32), 8);  // which changes no score, but makes dQ the last key's dS
  t.set_bias(by_row_and_key, [](int i, int j) { return padding <= j && j <= i ? 0 : -1e9; });
  t.run();
  CHECK_ROWS(rows_of(t.o, 0, padding), {16.5});
  CHECK_ROWS(rows_of(t.dq, 0, padding), {64 * (32 - 16.5) / seq});  // P (dP - δ), at dim 64
  CHECK_ROWS(t.dv, dv);
}

// ---- Awkward lengths ----

// A tile is padded with keys of 0. Unless they are hidden, they score 0 like the rest, and count.
TEST_WITH_RAMP("padding keys count for nothing") {
  for (const int keys : {1, 31, 33, 129}) {
    Trial t = ramp({.seq_k = keys});
    t.run();
    CHECK_ROWS(t.o, {(keys + 1) / 2.0});
    CHECK_ROWS(t.dv, {1.0 / keys});
  }
}

// Random inputs, beside reference.cpp. Mistakes gather one row or key from the edge of a tile.
TEST_ON_EVERY_BACKEND("lengths on and off the tile") {
  const std::pair<int, int> lengths[] = {{1, 1},    {1, 127},   {127, 1},   {7, 9},
                                         {32, 32},  {65, 63},   {128, 128}, {127, 128},
                                         {129, 33}, {193, 257}, {385, 130}};
  std::vector<Case> cases;
  for (const auto& [seq, seq_k] : lengths) {
    cases.push_back({.seq = seq, .seq_k = seq_k, .dim = 64});
    cases.push_back({.seq = seq, .seq_k = seq_k, .dim = 64, .dtype = Dtype::fp16, .causal = true});
    cases.push_back({.seq = seq, .seq_k = seq_k, .dim = 128, .causal = true});
  }
  expect_right(cases, backend);
}

// ---- Softmax ----

using Numbers = std::vector<float>;

static Numbers softmax_of(const Numbers& x, float scale, Dtype dtype, Backend backend) {
  SoftmaxTrial t({.seq = 1, .seq_k = int(x.size()), .dtype = dtype, .scale = scale}, backend);
  for (int j = 0; j < t.p.seq_k; j++) set(t.x, 0, 0, 0, j, x[j]);
  t.run();
  return values_of(t.y);
}

// The example in softmax.cu, in which m = 3 and l = 1.503.
TEST_SOFTMAX("of 1, 3, 2 is the same after adding 1000") {
  for (const float shift : {0.F, 1000.F, -1000.F}) {
    const Numbers y = softmax_of({1 + shift, 3 + shift, 2 + shift}, 1, Dtype::fp32, backend);
    CHECK(y[0] == doctest::Approx(0.0900306));
    CHECK(y[1] == doctest::Approx(0.6652410));
    CHECK(y[2] == doctest::Approx(0.2447285));
  }
}

// Each of the first three overflows if x is scaled before m is subtracted.
TEST_SOFTMAX("with any finite scale and scores") {
  constexpr float huge = 0x1p127F, hidden = -INFINITY;
  for (const Dtype dtype : {Dtype::bf16, Dtype::fp32}) {
    CHECK((softmax_of({huge, -huge, huge}, 2, dtype, backend) == Numbers{0.5, 0, 0.5}));
    CHECK((softmax_of({huge, -huge, huge}, -huge, dtype, backend) == Numbers{0, 1, 0}));
    CHECK((softmax_of({-huge, -huge}, 3, dtype, backend) == Numbers{0.5, 0.5}));
    CHECK((softmax_of({huge, 3, -huge, 1}, 0, dtype, backend) == Numbers{0.25, 0.25, 0.25, 0.25}));
    CHECK((softmax_of({hidden, -500, hidden, -500}, 1, dtype, backend) == Numbers{0, 0.5, 0, 0.5}));
    // The scaled scores are 2 and -2, although the difference of the two x overflows.
    CHECK(softmax_of({huge, -huge}, 0x1p-126F, dtype, backend)[1] ==
          doctest::Approx(1 / (1 + std::exp(4))).epsilon(rounding_of(dtype)).scale(0));
  }
}

// ---- The dropped barrier ----
//
// On a GPU, a kernel that lacks a barrier is usually right anyway. The emulator must always catch
// it. So we note each barrier and wait that a kernel reaches, and then run it without each in turn.
// If it still passes, either that barrier is needless or the emulator has a blind spot.

void leave_out_each_barrier(const std::function<std::string()>& failure, size_t at_least) {
  using SourceLine = std::pair<std::string, int>;
  static std::mutex mutex;
  static std::set<SourceLine> reached;
  static SourceLine left_out;
  auto& leave_out = emulated::settings.leave_out;  // which is asked at every barrier and wait
  const auto usual = leave_out;

  reached.clear();
  leave_out = [](emulated::Site site) {
    const std::scoped_lock lock(mutex);
    reached.emplace(site.file, site.line);
    return false;
  };
  CHECK(failure() == "");
  CHECK(reached.size() >= at_least);

  leave_out = [](emulated::Site site) {
    return site.line == left_out.second && site.file == left_out.first;
  };
  for (const SourceLine& line : reached) {
    left_out = line;
    CHECK_MESSAGE(failure() != "", "passes without ", line.first, ":", line.second);
  }
  leave_out = usual;
}

static std::string failure_of(auto trial) {
  const emulated::Monitor monitor;  // some barriers are needed only by CUDA's memory model
  return trial.failure();
}

TEST_CASE("emulator: attention fails without any one of its barriers and waits") {
  const auto first_failure = [] {
    for (const Case& c : {Case{.seq = 150}, {.seq = 70, .seq_k = 390, .dim = 128}}) {
      if (std::string why = failure_of(Trial(c, Backend::emulated)); !why.empty()) return why;
    }
    return failure_of(Trial({.seq = 70, .seq_k = 200}, Backend::emulated));
  };
  leave_out_each_barrier(first_failure, 14);
}

TEST_CASE("emulator: softmax fails without its barrier") {
  const Softmax long_rows = {.seq = 2, .seq_k = 8192};
  leave_out_each_barrier([&] { return failure_of(SoftmaxTrial(long_rows, Backend::emulated)); }, 1);
}

}  // namespace flash::test
