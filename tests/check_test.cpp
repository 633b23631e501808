// The check on trial: planted faults fail and are described, and correct results pass, however hard
// the data.
#include <cfloat>
#include <cstdio>
#include <map>

#include "support/check/reference.h"
#include "tests/cases.h"

namespace flash::test {
namespace {

using doctest::Contains;
using flash::Check;
using enum Backend;

constexpr std::array<const char*, 5> names = {"O", "LSE", "dQ", "dK", "dV"};
enum Which : uint8_t { O, LSE, dQ, dK, dV };

// Sets each element to value(old value, head, row, column).
void change(const Tensor& t, auto value) {
  for_each_element(t, [&](int b, int h, int i, int c) {
    set(t, b, h, i, c, float(value(t.get(b, h, i, c), h, i, c)));
  });
}
void multiply(const Tensor& t, double factor) {
  change(t, [&](float x, auto...) { return factor * x; });
}

// The names of the results that fail, run together.
std::string failed(const Check& check) {
  std::string text;
  for (const flash::Comparison& output : check.outputs) text += output.passed() ? "" : output.name;
  return text;
}
std::string failed(const auto& t, double effort = INFINITY) { return failed(t.check({effort})); }
doctest::String failure(const Check& check) { return check.failure().c_str(); }
doctest::String failure(const auto& t) { return failure(t.check()); }
doctest::String notes(const Check& check) { return flash::join(check.notes).c_str(); }

// Judges one result, with no other in sight.
Check check_alone(const Trial& t, Which which, const Tensor& result, double effort = INFINITY) {
  std::array<flash::Candidate, names.size()> c;
  c[which] = {result.input(), result.dtype};
  Attention p = t.p;
  p.o = {};
  p.lse = nullptr;
  return check_outputs(p, {.d_o = t.g.d_o, .d_lse = t.g.d_lse}, c, {effort});
}

// An fp32 copy of a result, in another layout.
Tensor copy_of(Trial& t, const Tensor& result) {
  const Tensor copy = t.memory.tensor(result.shape, Dtype::fp32, cli::Layout::bhds);
  for_each_element(copy, [&](auto... at) { set(copy, at..., result.get(at...)); });
  return copy;
}

// ---- Planted faults ----

// dQ without the terms of keys 128 to 159.
void leave_keys_out(const Trial& t, const Tensor& dq) {
  const reference::Group group = {t.p, t.g, 0, 0};
  for (int i = 0; i < t.p.seq; i++) {
    reference::Row row = group.attend(i);
    for (const reference::Score& x : row.scores) {
      if (x.j / 32 == 4) reference::add_multiple(row.dq, -t.p.scale * x.dS, group.K[x.j]);
    }
    for (int c = 0; c < t.p.dim; c++) set(dq, 0, 0, i, c, float(row.dq[c]));
  }
}

void expect_planted_faults_fail(Trial& t) {
  t.run();
  REQUIRE(failure(t) == "");
  const int size = t.p.seq;
  const auto fails = [&](Which which, auto plant) {
    const Tensor result = copy_of(t, t.outputs()[which]);
    plant(result);
    return !check_alone(t, which, result).passed();
  };
  for (const Which which : {O, LSE, dQ, dK, dV}) {
    INFO(std::string(names[which]));
    CHECK(fails(which, [&](const Tensor& x) { fill(rows_of(x, 101, 102), 0); }));
    CHECK(fails(which, [&](const Tensor& x) { multiply(rows_of(x, 112, 128), 1.1); }));
  }
  CHECK(fails(dQ, [&](const Tensor& x) { leave_keys_out(t, x); }));
  for (const Which which : {dK, dV}) {
    CHECK(fails(which, [&](const Tensor& x) { fill(rows_of(x, size - 3, size), 0); }));
  }
}

TEST_CASE("check: planted faults fail in every dtype, with or without causal, a sink or a bias") {
  for (const Dtype dtype : all_dtypes) {
    for (int variant = 0; variant < 6; variant++) {
      INFO("dtype ", int(dtype), ", variant ", variant);
      Trial t({.seq = 160, .dim = 32, .dtype = dtype, .causal = variant % 2 == 1}, cpu);
      if (variant / 2 == 1) t.set_bias(by_key, [](int, int j) { return j == 0 ? 7 : 0; });
      if (variant / 2 == 2)
        t.set_bias(by_row_and_key, [](int i, int j) { return -0.5 * abs(i - j); });
      expect_planted_faults_fail(t);
    }
  }
}

TEST_CASE("check: a row whose weights underflow even in float64 still has a limit") {
  Trial t({.seq = 1, .seq_k = 2, .dim = 8, .scale = 1}, cpu);
  t.set_bias(by_key, [](int, int j) { return -735 * j; });
  t.run();
  const Tensor dq = copy_of(t, t.dq);
  fill(dq, 1e-6F);
  CHECK(failure(check_alone(t, dQ, dq)) == "");
  fill(dq, 1);
  CHECK_FALSE(check_alone(t, dQ, dq).passed());
}

TEST_CASE("check: TF32 does not pass for fp32") {
  for (const int dim : {16, 64, 256}) {
    const Case c = {.seq = 8, .seq_k = 1024, .dim = dim, .dtype = Dtype::fp32};
    Trial exact(c, cpu), tf32(c, cpu);
    for (const Tensor& input : tf32.inputs()) {
      change(input, [](float x, auto...) { return to_float(round_to<fp16>(x)); });  // ten bits too
    }
    tf32.run();
    for (const Which which : {O, dQ, dK, dV}) {
      CHECK(failed(check_alone(exact, which, tf32.outputs()[which])) == names[which]);
    }
  }
}

TEST_CASE("check: the last keys of a long causal head must have their gradients") {
  Trial t({.seq = 8192, .dim = 8, .causal = true}, cpu);
  t.run();
  fill(rows_of(t.dk, 6144, 8192), 0);
  fill(rows_of(t.dv, 6144, 8192), 0);
  const Check check = t.check({1e5});
  CHECK(failed(check) == "dKdV");
  CHECK(check.outputs[dK].row >= 6144);
  CHECK(failure(check) == Contains("all zero. The worst, at batch 0, head 0, key "));
}

TEST_CASE("check: the later half of a long causal head may not be 10% too large") {
  Trial t({.seq = 4096, .dim = 16, .causal = true}, cpu);
  t.run();
  multiply(rows_of(t.o, 2048, 4096), 1.1);
  multiply(rows_of(t.dq, 2048, 4096), 1.1);
  CHECK(failed(t, 2e4) == "OdQ");
}

TEST_CASE("check: keys beside a sink must have their dV") {
  Trial t({.seq = 128}, cpu);
  t.set_bias(by_key, [](int, int j) { return j == 0 ? 20 : 0; });
  t.run();
  CHECK(failed(t) == "");
  fill(rows_of(t.dv, 1, 128), 0);
  CHECK(failure(t) == Contains("dV is wrong in 127 of the 128 keys compared: keys 1 to 127"));
}

TEST_CASE("check: zeros do not pass under a steep bias") {
  Trial t({.seq = 2048, .dim = 16, .causal = true}, cpu);
  t.set_bias(by_key, [](int, int j) { return 0.5 * j; });
  t.run();
  CHECK(failed(t, 1e4) == "");
  for (const Which which : {O, dQ, dK, dV}) fill(t.outputs()[which], 0);
  CHECK(failed(t, 1e4) == "OdQdKdV");
}

TEST_CASE("check: rows whose only keys carry -65504 pass, and do not excuse a halved O") {
  for (const Dtype dtype : all_dtypes) {
    Trial t({.seq = 200, .dtype = dtype, .pattern = "causal-document"}, cpu);
    Dice dice(0);
    t.set_bias(by_row_and_key, [&](int, int) { return dice.one_in(2) ? -65504 : 0; });
    t.run();
    CHECK(failed(t) == "");
    multiply(t.o, 0.5);
    CHECK(failure(t) == Contains("O is wrong in 200 of the 200 rows"));
  }
}

TEST_CASE("check: a row wholly biased by the lowest float leaves the others their limits") {
  Trial t({.seq = 40}, cpu);
  t.set_bias(by_row_and_key, [](int i, int) { return i == 3 ? -FLT_MAX : 0; });
  t.run();
  CHECK(failure(t) == "");
  set(t.lse, 0, 0, 20, 0, t.lse.get(0, 0, 20, 0) + 1e-3F);
  multiply(rows_of(t.dq, 3, 4), 1.1);
  multiply(rows_of(t.dv, 7, 8), 1.05);
  CHECK(failed(t) == "LSEdQdV");
}

// The bias absorbs the scores, so the right results are those of scores that are all 0.
TEST_CASE("check: rows with a huge bias must have their gradients") {
  for (const float huge : {-1e9F, -FLT_MAX}) {
    Trial t({.seq = 1, .seq_k = 2, .dim = 1}, cpu);
    t.set_bias(by_key, [&](int, int) { return huge; });
    set_ramp(t.k, 0);
    change(t.v, [](float, int, int j, int) { return 4 * j; });
    change(t.dk, [](float, int, int j, int) { return j == 0 ? -3 : 3; });
    fill(t.q, 3);
    fill(t.d_o, 1);
    fill(t.o, 2);
    fill(t.lse, huge);
    fill(t.dq, 1);
    fill(t.dv, 0.5);
    CHECK(failure(t) == "");
    for (const Tensor& gradient : {t.dq, t.dk, t.dv}) fill(gradient, 0);
    CHECK(failed(t) == "dQdKdV");
    fill(t.o, 3.8F);  // as if the scores counted
    CHECK(failed(t) == "OdQdKdV");
  }
}

TEST_CASE("check: a result, or one head of it, may not be 2% too large or too small") {
  Trial t({.heads = 3, .seq = 128, .causal = true}, cpu);
  t.run();
  for (const Which which : {O, dQ, dK, dV}) {
    const Tensor result = copy_of(t, t.outputs()[which]);
    change(result, [](float x, int head, int, int) { return head == 1 ? 0.982 * x : x; });
    CHECK(failure(check_alone(t, which, result)) == Contains("too small over batch 0, head 1"));
    change(result, [](float x, int head, int, int) { return (head == 1 ? 1.04 : 1.02) * x; });
    CHECK(failed(check_alone(t, which, result)) == names[which]);
  }
}

TEST_CASE("check: only a loose precision passes scores that were rounded to 16 bits") {
  Trial t({.seq = 64, .dtype = Dtype::fp16, .deviation = 4}, cpu);
  const reference::Group group = {t.p, t.g, 0, 0};
  t.set_bias(by_row_and_key, [&](int i, int j) {
    const double S = group.score(i, j, {}).S;
    return to_float(round_to<fp16>(float(S))) - S;
  });
  t.run();
  t.p.bias = {};
  CHECK(failed(t).starts_with("OLSE"));
  CHECK(t.check({.loose = true}).failure() == "");
  fill(rows_of(t.o, 7, 8), 0);
  CHECK(failed(t.check({.loose = true})) == "O");
}

TEST_CASE("check: no result's verdict depends on another result") {
  Trial t({.heads = 2, .kv_heads = 1, .seq = 200, .dim = 16}, cpu);
  t.run();
  for (const double effort : {double(INFINITY), 1e3}) {
    CHECK(check_alone(t, dK, copy_of(t, t.dk), effort).outputs.size() == 1);
    CHECK(check_alone(t, dK, copy_of(t, t.dk), effort).passed());
  }
  change(t.lse, [](float lse, auto...) { return lse + 0.2; });
  fill(t.o, NAN);
  CHECK(failed(t, 1e3) == "OLSE");
  multiply(t.dv, std::exp(-0.2));  // as a backward pass that believed that LSE would make it
  CHECK(failed(t, 1e3) == "OLSEdV");
}

TEST_CASE("check: NaN and infinity are right only where the inputs call for them") {
  Trial t({.seq = 2, .dim = 8, .dtype = Dtype::fp16, .scale = 0}, cpu);
  SUBCASE("a NaN") {
    set(t.q, 0, 0, 0, 0, NAN);
    t.run();
    CHECK(failed(t) == "");
    CHECK(notes(t.check()) == Contains("1 of the 2 rows compared are NaN"));
    set(t.o, 0, 0, 0, 3, 0);
    CHECK(failure(t) == Contains("column 3 is 0 but should be nan"));
  }
  SUBCASE("an overflow") {
    fill(t.v, 0);
    fill(t.d_o, 6e4);
    t.set_bias(by_key, [](int, int j) { return j == 0 ? 0 : -2; });
    t.run();
    CHECK(t.dv.get(0, 0, 0, 0) == INFINITY);
    CHECK(failed(t) == "");
    set(t.dv, 0, 0, 1, 0, INFINITY);
    CHECK(failed(t) == "dV");
  }
}

// ---- What it says ----

TEST_CASE("check: a failure names its pattern") {
  Trial t({.heads = 3, .seq = 150, .dim = 32, .causal = true}, cpu);
  t.run();
  SUBCASE("the last tile") {
    fill(rows_of(t.o, 128, 150), NAN);
    CHECK(failure(t) == Contains("rows 128 to 149, the last tile of 32, not finite"));
  }
  SUBCASE("another tile") {
    fill(rows_of(t.dv, 64, 128), 0);
    CHECK(failure(t) == Contains("keys 64 to 127, one tile of 64, all zero"));
  }
  SUBCASE("one head, by one factor") {
    change(t.dq, [](float x, int head, int, int) { return head == 1 ? 2 * x : x; });
    CHECK(failure(t) == Contains("only in head 1, all by a factor of 2"));
  }
  SUBCASE("the diagonal") {
    for (const int reach : {-1, 1}) {
      t.p.causal = false;
      t.set_bias(by_row_and_key, [&](int i, int j) { return j <= i + reach ? 0 : -INFINITY; });
      t.run();
      t.p.causal = true;
      t.p.bias = {};
      CHECK(failure(t) == Contains("off by one at the diagonal"));
    }
  }
  SUBCASE("none") {
    t.o.fill_normal(1);
    CHECK(failure(t) == Contains("450 of the 450 rows compared: rows 0 to 149. The worst"));
  }
}

TEST_CASE("check: it says when a pass shows little") {
  Trial t({.seq = 20, .dim = 8}, cpu);
  t.run();
  CHECK(notes(t.check()) == "");
  change(t.v, [](float x, auto...) { return x + 1000; });
  t.run();
  CHECK(notes(t.check()) == Contains("Rounding can exceed dQ itself"));
  t.set_bias(by_key, [](int, int) { return -INFINITY; });
  t.run();
  CHECK(notes(t.check()) == Contains("20 of the 20 rows compared see no key"));
}

// ---- Sampling ----

TEST_CASE("check: with no limit on its effort, it finds any one row or key that is negated") {
  Trial t({.batch = 2, .heads = 4, .kv_heads = 2, .seq = 24, .dim = 16, .causal = true}, cpu);
  t.run();
  Dice dice(0);
  for (int n = 0; n < 40; n++) {
    const auto which = Which(n % names.size());
    const Tensor result = copy_of(t, t.outputs()[which]);
    const int head = dice.between(0, int(result.shape[1]) - 1), row = dice.between(1, 23);
    change(result, [&](float x, int h, int i, int) { return h == head && i == row ? -x : x; });
    const Check check = check_alone(t, which, result);
    CHECK_FALSE(check.sampled());
    CHECK_FALSE(check.passed());
    CHECK((check.outputs[0].head == head && check.outputs[0].row == row));
  }
}

// Checks with one result of one batch changed, and then puts it back.
Check check_changed(Trial& t, Which which, int batch, double effort, auto value) {
  const Tensor result = t.outputs()[which], old = copy_of(t, result);
  for_each_element(result, [&](int b, int h, int i, int c) {
    if (b == batch) set(result, b, h, i, c, value(old.get(b, h, i, c), i, c));
  });
  const Check check = t.check({effort});
  for_each_element(result, [&](auto... at) { set(result, at..., old.get(at...)); });
  return check;
}

TEST_CASE("check: a sample meets every tile, and any NaN or row of zeros, in every head") {
  constexpr double effort = 2300;  // one row and key of each 15
  Trial t({.batch = 4, .seq = 112, .dim = 16, .dtype = Dtype::fp16}, cpu);
  t.run();
  const Check check = t.check({effort});
  CHECK(check.passed());
  CHECK(check.sampled());
  CHECK(check.keys <= 4 * 9);
  for (const Which which : {O, LSE, dQ, dK, dV}) {
    INFO(std::string(names[which]));
    for (int tile = 0; tile < 7; tile++) {
      const auto larger = [&](float x, int i, int) { return i / 16 == tile ? 1.1F * x : x; };
      CHECK_FALSE(check_changed(t, which, tile % 4, effort, larger).outputs[which].passed());
    }
    for (const float odd : {NAN, INFINITY, 0.F}) {
      const auto put = [&](float x, int i, int c) { return i == 37 && (!c || !odd) ? odd : x; };
      CHECK(check_changed(t, which, 1, effort, put).outputs[which].row == 37);
    }
  }
}

TEST_CASE("check: the thinnest sample still meets any 128 keys of any head, and a NaN") {
  for (const bool causal : {false, true}) {
    Trial t({.batch = 3, .seq = 700, .dim = 8, .causal = causal}, cpu);
    t.run();
    const Check check = t.check({.effort = 1});
    CHECK(check.passed());
    CHECK(check.rows + check.keys < 40);
    for (int first = 0; first < 600; first += 50) {
      const auto negated = [&](float x, int j, int) {
        return j >= first && j < first + 128 ? -x : x;
      };
      CHECK(failed(check_changed(t, dK, first % 3, 1, negated)) == "dK");
      CHECK(failed(check_changed(t, dV, first % 3, 1, negated)) == "dV");
    }
    const auto negated = [](float x, int, int) { return -x; };
    CHECK(failed(check_changed(t, dQ, 1, 1, negated)) == "dQ");
    CHECK(notes(check_changed(t, O, 1, 1, negated)) == Contains("mend those first"));
    set(t.dk, 0, 0, 5, 0, NAN);
    CHECK(failed(t, 1) == "dK");
  }
}

TEST_CASE("check: its effort counts only visible scores, and its progress ends at 1") {
  Trial t({.seq = 16'000, .dim = 8}, cpu);
  std::vector<int32_t> starts, ranges;
  for (int i = 0; i <= 16'000; i += 16) starts.push_back(i);
  for (int j = 0; j < 16'000; j++) ranges.insert(ranges.end(), {j / 16 * 16 + 16, j / 16 * 16});
  SUBCASE("packed") { t.set_sequences(starts, starts); }
  SUBCASE("by ranges") { t.set_ranges(ranges); }
  t.run();
  std::vector<double> shares;
  const auto note = [&](double share) { shares.push_back(share); };
  const Check check = t.check({.effort = 1e6, .progress = note});
  CHECK(check.passed());
  CHECK_FALSE(check.sampled());
  CHECK(std::ranges::is_sorted(shares));
  CHECK(shares.at(shares.size() / 2) == doctest::Approx(0.5).epsilon(0.01));
  CHECK(shares.back() == doctest::Approx(1));
}

// ---- Softmax ----

TEST_CASE("check: softmax passes short, peaked rows, where dy - y · dy cancels") {
  for (int seed = 0; seed < 300; seed++) {
    const Softmax p = {
        .seq = 1, .seq_k = 2 + seed % 4, .dtype = all_dtypes[seed % 3], .scale = 7.3F};
    SoftmaxTrial t(p, cpu, seed);
    t.run();
    CHECK(failure(t) == "");
  }
}

TEST_CASE("check: softmax fails one element that is 10% off, and a NaN outside its sample") {
  for (const Dtype dtype : all_dtypes) {
    for (const std::string name : {"y", "dx"}) {
      SoftmaxTrial t({.heads = 2, .seq = 40, .seq_k = 500, .dtype = dtype}, cpu);
      t.run();
      const Tensor result = name == "y" ? t.y : t.dx;
      CHECK(failed(t) == "");
      set(result, 0, 1, 7, 9, 1.1F * result.get(0, 1, 7, 9));
      CHECK(failed(t) == name);
      set(result, 0, 1, 7, 9, NAN);
      CHECK(failed(t, 100) == name);
    }
  }
}

TEST_CASE("check: softmax's hidden elements must be zero, unless their row is NaN") {
  SoftmaxTrial t({.seq = 30, .seq_k = 30, .causal = true}, cpu);
  set(t.x, 0, 0, 29, 0, NAN);
  set(t.x, 0, 0, 5, 0, NAN);
  t.run();
  CHECK(failure(t) == "");
  set(t.y, 0, 0, 20, 21, 1e-30F);
  CHECK(failure(t) == Contains("row 20, as if the mask were off by one at the diagonal"));
}

// ---- Correct results pass ----

enum class Data : uint8_t {
  normal,
  peaked,
  flat,
  means,
  outliers,
  sink,
  alibi,
  huge_bias,
  small_d_o,
  uniform,
  constant,
  repeated,
  count
};

void make_data(Trial& t, Data data, Dice& dice) {
  const std::array inputs = t.inputs();
  if (data == Data::peaked) multiply(t.q, dice.one_of({4, 8, 30}));
  if (data == Data::flat) multiply(t.q, dice.one_of({1e-2, 1e-3, 1e-4}));
  if (data == Data::small_d_o) multiply(t.d_o, dice.one_of({1e-3, 1e-4, 1e-6}));
  for (size_t n = 0; n < inputs.size(); n++) {
    const int mean = dice.between(-3, 3), period = dice.between(1, 7);
    const std::vector<float> old = values_of(inputs[n]);
    change(inputs[n], [&](float x, int, int i, int c) -> double {
      if (data == Data::means) return x + float(mean);
      if (data == Data::outliers && n < 3 && c % 32 == 3) return 30 * x;
      if (data == Data::uniform) return dice.between(0, 1 << 20) * 0x1p-20;
      if (data == Data::constant) return n == 2 ? i % period + 1 : mean * 0.3;
      return data == Data::repeated ? old[i % period * t.p.dim + c] : x;
    });
  }
  if (t.p.sequences > 0) return;
  const double sink = dice.between(4, 20), huge = dice.one_of({-1e4, -65504.0, -1e6, -1e9});
  const auto padded = [&](int i, int j) { return i % 7 == 3 || (i + j) % 3 == 0 ? huge : 0; };
  if (data == Data::sink) t.set_bias(by_key, [&](int, int j) { return j == 0 ? sink : 0; });
  if (data == Data::alibi) t.set_bias(by_key, [](int, int j) { return 0.5 * j; });
  if (data == Data::huge_bias) t.set_bias(by_row_and_key, padded);
}

Case random_case(Dice& dice, Backend backend) {
  const auto length = [&] { return dice.between(1, dice.one_of({4, 40, 40, 150})); };
  Case c = {.heads = dice.one_of({1, 1, 2}), .kv_heads = 1, .seq = length(), .seed = dice.bits()};
  c.seq_k = dice.one_in(2) ? c.seq : length();
  if (dice.one_in(10)) {
    c.seq = dice.between(1, 8);
    c.seq_k = dice.between(300, backend != emulated && dice.one_in(5) ? 20'000 : 1500);
    if (dice.one_in(2)) std::swap(c.seq, c.seq_k);
  }
  if (dice.one_in(100) && backend != emulated) c.seq = c.seq_k = dice.between(300, 700);
  c.dim = dice.one_of({8, 16, 32, 64, 64, 80, 128, dice.between(1, 8), dice.between(1, max_dim)});
  c.dtype = all_dtypes[dice.between(0, backend == hopper ? 1 : 2)];
  if (backend == hopper) c.dim = (c.dim + 7) / 8 * 8;
  c.causal = dice.one_in(2);
  if (dice.one_in(5)) c.scale = dice.one_of({0.01F, -0.1F, 0.3F, 1.F});
  const int mask = dice.between(0, 7);
  if (mask == 0) c.range_columns = 2;
  if (mask == 1) c.bias = everywhere;
  if (mask == 2) c.hidden = dice.one_of({by_key, by_row_and_key});
  if (mask == 3) c.sequences = dice.between(1, 4);
  c.d_lse = dice.one_in(8);
  return c;
}

// Returns each result's largest ratio of error to limit.
std::map<std::string, double> expect_random_problems_pass(Backend backend, int first, int count) {
  std::map<std::string, double> worst;
  const auto expect_pass = [&](const Check& check) {
    CHECK(check.failure() == "");
    for (const flash::Comparison& x : check.outputs) {
      worst[x.name] = std::max(worst[x.name], x.error == 0 ? 0 : x.error / x.limit);
    }
  };
  for (int seed = first; seed < first + count; seed++) {
    Dice dice(seed);
    const Case c = random_case(dice, backend);
    if (may_refuse(c, backend)) continue;
    const auto data = Data(seed % int(Data::count));
    INFO("problem ", seed, ", data ", int(data), ": ", describe(c));
    Trial t(c, backend);
    make_data(t, data, dice);
    t.run();
    expect_pass(t.check());
    expect_pass(t.check({c.seq * c.seq_k / 8.0}));  // a sample has limits of its own
    if (backend == hopper) continue;

    SoftmaxTrial s({.seq = 2, .seq_k = c.seq_k, .dtype = c.dtype, .scale = t.p.scale}, backend);
    s.x.fill_normal(dice.bits(), dice.one_of({0.F, 1.F, 8.F, 100.F}), dice.one_of({0.F, 300.F}));
    s.dy.fill_normal(dice.bits(), dice.one_of({0.F, 1e-4F, 1.F}), dice.one_of({0.F, 3.F}));
    s.run();
    expect_pass(s.check());
  }
  CHECK_FALSE(worst.empty());
  return worst;
}

TEST_ON_EVERY_BACKEND("hard data passes the check") {
  expect_random_problems_pass(backend, 0, is_slow(backend) ? 12 : 120);
}

// FLASH_PROBLEMS="FIRST COUNT" runs a share of them, so that processes can divide the work.
TEST_CASE("5000 random problems pass the check" * doctest::test_suite("full") * doctest::skip()) {
  const char* share = std::getenv("FLASH_PROBLEMS");
  char* rest = nullptr;
  const auto first = int(std::strtol(share ? share : "0 5000", &rest, 10));
  const auto count = int(std::strtol(rest, nullptr, 10));
  REQUIRE(count > 0);
  for (const auto& [backend, backend_name] :
       {std::pair(cpu, "cpu"), {emulated, "emulated"}, {cuda, "cuda"}, {hopper, "hopper"}}) {
    if (!is_present(backend)) {
      std::printf("%s: skipped\n", backend_name);
      continue;
    }
    SUBCASE(backend_name) {
      for (const auto& [name, ratio] : expect_random_problems_pass(backend, first, count)) {
        std::printf("worst error / limit: %s %s %.3f\n", backend_name, name.c_str(), ratio);
      }
    }
  }
}

}  // namespace
}  // namespace flash::test
