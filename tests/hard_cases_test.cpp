// Small inputs of the kinds that have broken other attention kernels, with answers worked by hand.
// Most start from "the ramp", which tests.cpp explains.
#include <cfloat>
#include <climits>

#include "tests/cases.h"

namespace flash::test {
namespace {

bool has_finite_gradients(const Trial& t) {
  return all_finite(t.dq) && all_finite(t.dk) && all_finite(t.dv);
}

// Calls `body` for each value of a bias. Kernels treat key padding specially, so it comes both in
// that form and with every row spelt out.
void for_each_bias(const std::vector<float>& values,
                   const std::function<void(float, Varies)>& body) {
  for (const float value : values) {
    SUBCASE(concat("by key ", value).c_str()) { body(value, by_key); }
    SUBCASE(concat("dense ", value).c_str()) { body(value, by_row_and_key); }
  }
}

}  // namespace

TEST_WITH_RAMP("no row sees anything") {
  Trial t = ramp({.seq = 130, .seq_k = 3});
  const auto bias = [](int, int) { return -INFINITY; };
  SUBCASE("by ranges") { t.set_ranges({0, 0, INT_MAX, INT_MAX, 65, 65}); }
  SUBCASE("by key padding") { t.set_bias(by_key, bias); }
  SUBCASE("by a dense bias") { t.set_bias(by_row_and_key, bias); }
  t.run();
  CHECK_ROWS(t.lse, {-INFINITY});
  for (const Tensor& output : {t.o, t.dq, t.dk, t.dv}) CHECK_ROWS(output, {0});
}

TEST_WITH_RAMP("the first tile that a row visits is all hidden") {
  Trial t = ramp({.seq = 600});
  add_pattern(t, pattern_named("sliding-window"), {.window = 10});
  set_ramp(t.v, -589);
  t.run();
  CHECK_ROWS(rows_of(t.o, 599, 600), {5.5});
  CHECK_ROWS(rows_of(t.lse, 9, 600), {std::log(10)});
  CHECK_ROWS(rows_of(t.dv, 9, 590), {1});
}

TEST_WITH_RAMP("a NaN in a key reaches only the rows that see it") {
  Trial t = ramp({.seq = 3, .causal = true});
  set(t.k, 0, 0, 2, 7, NAN);
  t.run();
  CHECK_ROWS(t.o, {1, 1.5, NAN});
}

TEST_WITH_RAMP("NaN beside a tensor does not leak in") {
  for (const int dim : {40, 64}) {
    Trial t = ramp({.batch = 2, .heads = 2, .seq = 5, .dim = dim, .storage = Storage::gaps});
    t.run();
    CHECK_ROWS(t.o, {3});
    CHECK(has_finite_gradients(t));
  }
}

TEST_WITH_RAMP("a NaN stays in its own batch") {
  Trial t = ramp({.batch = 2, .seq = 5, .storage = Storage::bhsd});
  for (const Tensor& input : t.inputs()) set(input, 1, 0, 0, 0, NAN);
  t.run();
  for (Tensor* output : {&t.o, &t.dq, &t.dk, &t.dv}) output->shape[0] = 1;
  CHECK_ROWS(t.o, {3});
  CHECK(has_finite_gradients(t));
}

TEST_WITH_RAMP("keys that no row sees still get their gradients written") {
  constexpr int seen = 4, keys = 400;
  Trial t = ramp({.seq = 2, .seq_k = keys});
  std::vector<int32_t> ranges(2 * keys, 0);
  for (int j = 0; j < seen; j++) ranges[2 * j] = 2;
  const auto bias = [](int, int j) { return j < seen ? 0 : -INFINITY; };
  SUBCASE("by ranges") { t.set_ranges(ranges); }
  SUBCASE("by key padding") { t.set_bias(by_key, bias); }
  SUBCASE("by a dense bias") { t.set_bias(by_row_and_key, bias); }
  t.run();
  CHECK_ROWS(rows_of(t.dv, 0, seen), {0.5});
  CHECK_ROWS(rows_of(t.dv, seen, keys), {0});
  CHECK_ROWS(rows_of(t.dk, seen, keys), {0});
}

TEST_ON_EVERY_BACKEND("scores too large for LSE to hold log l") {
  Trial t = Ramp{backend, Dtype::bf16}({.seq_k = 2});
  fill(t.q, 3008);
  fill(t.k, 3008);
  t.run();
  CHECK_ROWS(t.o, {1.5});
  CHECK_ROWS(t.dv, {0.5});
  CHECK(has_finite_gradients(t));
  expect_right(t);
}

// Each row's weight is all on one key, so dV sums to dO only if every kernel finds the same scores.
TEST_WITH_RAMP("huge random scores") {
  const int longest = is_slow(ramp.backend) ? 130 : 2000;  // hopper fuses its backward
  for (const auto& [seq, dim] : {std::pair{70, 200}, {longest, 64}, {longest, 128}}) {
    Trial t = ramp({.seq = seq, .dim = dim, .causal = true, .scale = 1e9});
    if (may_refuse(t.shape, t.backend)) continue;
    t.q.fill_normal(1);
    t.k.fill_normal(2);
    fill(t.v, 0);
    t.run();
    double rows = 0;
    for (int key = 0; key < seq; key++) rows += t.dv.get(0, 0, key, 0);
    CHECK(std::fabs(rows - seq) < 0.25);
  }
}

// Padding lanes hold a score of 0, which would swamp real ones of -128; and e^128 overflows.
TEST_WITH_RAMP("scores far from zero") {
  for (const float score : {-0x1p19F, -128.F, 128.F, 0x1p19F}) {
    const float size = std::sqrt(std::fabs(score) / 128);
    Trial t = ramp({.seq = 3, .seq_k = 33, .scale = 2, .mean = std::copysign(size, score)});
    fill(t.q, size);
    fill(t.k, std::copysign(size, score));
    t.run();
    CHECK_ROWS(t.o, {17});
    CHECK_ROWS(t.lse, {score + std::log(33)});
    CHECK(has_finite_gradients(t));
    if (std::fabs(score) > 128 || t.dv.dtype != Dtype::fp32) CHECK_ROWS(t.dv, {3.0 / 33});
  }
}

TEST_WITH_RAMP("any finite scale") {
  for (const float scale : {0.F, 1e-45F, -1.F, FLT_MAX, -FLT_MAX}) {
    Trial t = ramp({.seq = 3, .causal = true, .scale = scale});
    t.run();
    CHECK_ROWS(t.o, {1, 1.5, 2});
    CHECK_ROWS(t.dv, {11.0 / 6, 5.0 / 6, 2.0 / 6});
    CHECK_ROWS(t.dq, {0});
  }
}

TEST_WITH_RAMP("a negative scale favours the lowest score, but not a hidden one") {
  Trial t = ramp({.seq = 3, .causal = true, .scale = -4});
  fill(t.q, -1);
  set_ramp(t.k, 0);
  t.run();
  CHECK_ROWS(t.o, {1, 2, 3});
}

TEST_WITH_RAMP("a huge bias on both of two keys") {
  for_each_bias({-65504, -1e9, -FLT_MAX}, [&](float huge, Varies form) {
    Trial t = ramp({.seq = 2, .dim = 8, .scale = 1});
    set_ramp(t.k, 0);
    set_ramp(t.v, 0);
    fill(t.d_o, 0.5);  // so dP is 0 and 4
    t.set_bias(form, [&](int, int) { return huge; });
    t.run();
    CHECK_ROWS(t.dq, {1});
    CHECK_ROWS(t.dv, {0.5});
  });
}

// As in ring attention, the backward is given an LSE that was merged over these keys and others.
TEST_WITH_RAMP("keys have only their share of a huge LSE") {
  const int keys = ramp.backend == Backend::emulated ? 70 : 2000;  // for hopper's fused backward
  for_each_bias({-65504, -1e6}, [&](float huge, Varies form) {
    Trial t = ramp({.seq = 2, .seq_k = keys});
    t.set_bias(form, [&](int, int) { return huge; });
    fill(rows_of(t.k, 0, 1), 8);  // which makes dQ the first key's dS
    fill(t.v, 1);
    fill(t.o, 0);
    fill(t.lse, huge + 9);
    const cli::Staged<cli::AttentionWorkload> staged(t, plan(t, t.backend));
    REQUIRE(bool(backward(staged.p, staged.g, staged.launch)));
    if (staged.launch.on_gpu) t.memory.download();
    CHECK_ROWS(t.dq, {64 * std::exp(-9)});
    CHECK_ROWS(t.dv, {2 * std::exp(-9)});
  });
}

// Rows 0 to 149 see only padding, and all of it. Their tiles are shared with ordinary rows.
TEST_WITH_RAMP("left padding under a causal mask, in one of two heads") {
  constexpr int padding = 150;
  const int seq = is_slow(ramp.backend) ? 200 : 1700;  // for hopper's fused backward
  for_each_bias({-65504, -1e9, -FLT_MAX}, [&](float huge, Varies form) {
    Trial t = ramp({.heads = 2, .kv_heads = 1, .seq = seq, .causal = true});
    const int rows = form == by_key ? 1 : seq;
    std::vector<float> bias(2 * rows * seq);
    for (int i = 0; i < rows; i++) std::fill_n(&bias[(rows + i) * seq], padding, huge);
    t.p.bias = array_of(t.memory, {1, 2, rows, seq}, bias);
    t.run();
    std::vector<double> dv(seq);
    for (int i = 0; i < seq; i++) {
      const int first = i < padding ? 0 : padding;
      for (int j = 0; j <= i; j++) dv[j] += 1.0 / (i + 1) + (j >= first) / (i + 1.0 - first);
    }
    CHECK_ROWS(t.dv, dv);
  });
}

// A finite bias hides nothing, though LSE cannot hold log 69 beside it.
TEST_WITH_RAMP("a huge bias on a whole row") {
  const std::vector<float> biases = {-65504, -1e6, -1e9, -1e37, -1e38, -FLT_MAX, 1e9, FLT_MAX};
  for_each_bias(biases, [&](float huge, Varies form) {
    Trial t = ramp({.seq = 3, .seq_k = 70});
    t.set_bias(form, [&](int, int j) { return j < 69 ? huge : -INFINITY; });
    t.run();
    CHECK_ROWS(t.o, {35});
    CHECK_ROWS(t.lse, {huge + std::log(69)});
    CHECK_ROWS(rows_of(t.dv, 0, 69), {3.0 / 69});
    CHECK(has_finite_gradients(t));

    t.q.fill_normal(1);
    t.k.fill_normal(2);
    t.run();
    CHECK(all_finite(t.o));
    CHECK(has_finite_gradients(t));
  });
}

TEST_WITH_RAMP("of two huge biases, the higher one wins") {
  for_each_bias({-9e37, -3e38}, [&](float huge, Varies form) {
    Trial t = ramp({.seq = 3, .seq_k = 2, .scale = 0.125F});
    t.set_bias(form, [&](int, int j) { return j == 0 ? huge : huge / 3; });
    t.run();
    CHECK_ROWS(t.o, {2});
  });
}

TEST_WITH_RAMP("decoding from a cache whose unused tiles hold NaN") {
  constexpr int keys = 8192, used = 100;
  Trial t = ramp({.seq = 1, .seq_k = keys});
  t.set_hidden(by_key, [](int, int j) { return j >= used; });
  fill(rows_of(t.v, 512, keys), NAN);
  t.run();
  CHECK_ROWS(t.o, {(used + 1) / 2.0});
}

TEST_ON_EVERY_BACKEND("a huge bias on whole tiles of a row") {
  const std::vector<Case> cases = {{.seq = 5, .seq_k = 300},
                                   {.seq = 5, .seq_k = 300, .dtype = Dtype::fp32}};
  for_each_bias({-65504, -1e9, -FLT_MAX}, [&](float huge, Varies form) {
    for_each_case(cases, backend, [&](Trial& t) {
      t.set_bias(form, [&](int, int j) { return j >= 140 && j < 160 ? 0 : huge; });
      t.run();
      expect_right(t);
    });
  });
}

// hopper makes P under the maximum that a row already has, and must notice when that overflows.
// With 2,300 keys it has three consumers, and with 700 it has two.
TEST_WITH_RAMP("scores that jump in a late tile") {
  for (const float jump : {10.F, 100.F, 1e30F}) {
    for (const int keys : {700, 2300}) {
      if (is_slow(ramp.backend) && keys > 700) continue;
      const bool huge = jump > 100;  // fp16 cannot hold it, so it goes in the scale
      const Case shape = {.seq = keys > 700 ? 300 : 100, .seq_k = keys, .scale = huge ? jump : 1};
      CAPTURE(jump);
      Trial t = ramp(shape);
      const int late = keys - 200;  // only the odd rows' score for this key is not 0
      for (int row = 1; row < shape.seq; row += 2) set(t.q, 0, 0, row, 0, 1);
      set(t.k, 0, 0, late, 0, huge ? 1 : jump);
      fill(t.v, 1);
      fill(rows_of(t.v, late, late + 1), 3);
      t.run();
      const double others = (keys - 1) * std::exp(-double(jump));  // beside that key's 1
      CHECK_ROWS(rows_of(t.o, 0, 1), {(keys + 2.0) / keys});
      CHECK_ROWS(rows_of(t.o, 1, 2), {(3 + others) / (1 + others)});
      CHECK_ROWS(rows_of(t.lse, 1, 2), {jump + std::log1p(others)});
      if (!huge) expect_right(t);
    }
  }
}

TEST_WITH_RAMP("empty sequences in a pack") {
  // The sequences are 0 × 0, 2 × 3, 1 × 0, 0 × 2, 2 × 1 and 0 × 0 (rows × keys).
  for (const bool causal : {false, true}) {
    Trial t = ramp({.seq = 5, .seq_k = 6, .causal = causal});
    t.set_sequences({0, 0, 2, 3, 3, 5, 5}, {0, 0, 3, 3, 5, 6, 6});
    t.run();
    CHECK_ROWS(t.o, {causal ? 1.5 : 2, 2, 0, causal ? 0.0 : 6, 6});
    CHECK_ROWS(rows_of(t.dv, 3, 6), {0, 0, causal ? 1.0 : 2});
  }
}

TEST_ON_EVERY_BACKEND("tokens after the last packed sequence may hold anything") {
  const int longer = is_slow(backend) ? 70 : 3300;  // for hopper's fused backward
  for (const auto& [first, end] : {std::pair{0, 70}, std::pair{3, longer}, std::pair{0, 0}}) {
    for (const bool causal : {false, true}) {
      const int seq = end + 5;
      const Case c = {.heads = 2, .seq = seq, .causal = causal, .d_lse = true};
      Trial clean(c, backend), t(c, backend);
      const std::vector<int32_t> starts = {first, std::min(20, end), end};
      for (Trial* trial : {&clean, &t}) trial->set_sequences(starts, starts);
      for (const Tensor& input : t.inputs()) {
        if (backend == Backend::cpu) fill(rows_of(input, 0, first), NAN);  // see docs/library.md
        fill(rows_of(input, end, seq), NAN);
      }
      clean.run();
      t.run();
      expect_right(clean);
      expect_same(clean, t);
      for (const Tensor& output : {t.o, t.dq, t.dk, t.dv})
        CHECK_ROWS(rows_of(output, end, seq), {0});
      CHECK_ROWS(rows_of(t.lse, end, seq), {-INFINITY});
    }
  }
}

// `run` checks the guard bytes around every output, and that no input has changed.
TEST_ON_EVERY_BACKEND("wrong cu_seqlens are refused or give NaN, and write nothing out of bounds") {
  const int seq = backend == Backend::emulated ? 70 : 1300;
  const std::vector<int32_t> tables[] = {{0, 20, 40, seq},          {0, seq, 9, seq},
                                         {0, 3, 9, seq + 1},        {-7, 5, 9, seq},
                                         {-7, 5, seq + 1, 9 * seq}, {INT_MAX, 0, INT_MIN, 50}};
  for (const auto& rows : tables) {
    for (const auto& keys : tables) {
      Trial t({.seq = seq, .causal = true}, backend);
      t.set_sequences(rows, keys);
      const bool right = rows == tables[0] && keys == tables[0];
      if (!right && backend == Backend::cpu) {
        CHECK(t.attempt().message.starts_with("cu_seqlens are wrong at sequence"));
        continue;
      }
      t.run();
      for (const Tensor& output : t.outputs()) {
        const auto is_as_it_should_be = [&](float x) { return std::isnan(x) != right; };
        CHECK(std::ranges::all_of(values_of(output), is_as_it_should_be));
      }
    }
  }
}

// With dO = 0, dS = P ∘ dLSE, and so dQ is scale · dLSE times the mean of the keys that a row sees.
TEST_WITH_RAMP("dLSE alone") {
  Trial t = ramp({.seq = 3, .seq_k = 2, .causal = true, .scale = 0.5});
  set_ramp(t.k, 1);
  fill(t.d_o, 0);
  t.g.d_lse = array_of<float>(t.memory, {1, 1, 3, 1}, {8, 2, -4}).data;
  t.run();
  CHECK_ROWS(t.dq, {0, 1, -3});
  CHECK_ROWS(t.dv, {0});
}

TEST_WITH_RAMP("a tile that is hidden in one head and whole in the other") {
  constexpr int seq = 2, keys = 300;
  std::vector<uint8_t> hidden(2 * seq * keys);
  for (int n = 0; n < 2 * seq * keys; n++) hidden[n] = (n % keys < 256) == (n < seq * keys);
  Trial t = ramp({.heads = 2, .seq = seq, .seq_k = keys});
  t.p.hidden = array_of(t.memory, {1, 2, seq, keys}, hidden);
  t.run();
  CHECK(t.lse.get(0, 0, 1, 0) == doctest::Approx(std::log(44)));
  CHECK(t.lse.get(0, 1, 1, 0) == doctest::Approx(std::log(256)));
}

// A tile of -65504 may be skipped only if each of its rows has something better to attend to.
TEST_WITH_RAMP("one row that has only finitely hidden keys still sees them all") {
  constexpr int lonely = 5;
  Trial t = ramp({.seq = 200});
  t.set_bias(by_row_and_key, [](int i, int j) { return i == lonely || j > i ? -65504 : 0; });
  t.run();
  CHECK_ROWS(rows_of(t.o, lonely - 1, lonely + 2), {3, 100.5, 4});
}

// LSE cannot carry the parts' sums beside such a bias, so they must be merged by m and l.
TEST_WITH_RAMP("a huge bias on a row whose keys are split") {
  Trial t = ramp({.seq_k = 1100, .dim = 8});
  t.set_bias(by_key, [](int, int j) { return j < 300 ? -INFINITY : -1e9; });
  t.run();
  CHECK_ROWS(t.o, {700.5});
}

TEST_WITH_RAMP("head ratios that are not powers of two") {
  for (const int ratio : {3, 7}) {
    Trial t = ramp({.heads = 2 * ratio, .kv_heads = 2});
    set(t.v, 0, 1, 0, 0, 2);
    t.run();
    for (int head = 0; head < 2 * ratio; head++) {
      CHECK(t.o.get(0, head, 0, 0) == (head < ratio ? 1 : 2));
    }
    CHECK_ROWS(t.dv, {double(ratio)});
  }
}

TEST_WITH_RAMP("a mask's edge beside a ragged last tile") {
  Trial t = ramp({.seq = 130});
  add_pattern(t, pattern_named("document"), {.docs = {127, 2, 1}});
  t.run();
  CHECK_ROWS(rows_of(t.o, 126, 130), {64, 128.5, 128.5, 130});
  CHECK_ROWS(t.dv, {1});
}

TEST_WITH_ODD_VIEWS("dO with strides of its own") {
  const Case c = {.batch = 2, .heads = 2, .seq = 40, .causal = true};
  Trial plain(c, backend), strided(c, backend);
  const Tensor contiguous = plain.d_o;
  Tensor d_o = strided.memory.tensor(contiguous.shape, c.dtype, cli::Layout::bhds);
  SUBCASE("transposed") {}
  SUBCASE("broadcast from a sum") { d_o.view = {d_o.view.data}; }
  SUBCASE("with heads and rows swapped") {
    d_o = strided.memory.tensor(contiguous.shape, c.dtype, cli::Layout::bhsd);
  }
  for_each_element(d_o, [&](auto... at) { set(d_o, at..., contiguous.get(at...)); });
  for_each_element(d_o, [&](auto... at) { set(contiguous, at..., d_o.get(at...)); });
  strided.g.d_o = d_o.input();

  plain.backend = plan(strided, backend).backend;  // the same one for both, to get the same bits
  strided.backend = plain.backend;
  plain.run();
  strided.run();
  expect_right(strided);
  expect_same(plain, strided);
}

// One tensor at a time, since a kernel may check the alignment of some and trust the others.
TEST_WITH_ODD_VIEWS("a view that starts two bytes into its buffer") {
  for (const int n : {0, 1, 2, 3, 4, 6, 7, 8}) {  // every slot but LSE's
    Trial t({.seq = 20, .seq_k = 40, .storage = Storage::gaps}, backend);
    cli::Slot slot = t.slots()[n];
    CAPTURE(slot.file);
    slot.tensor.view.data = static_cast<char*>(slot.tensor.view.data) + 2;
    slot.tensor.fill_normal(n);
    slot.assign(slot.tensor);
    t.run();
    expect_right(t);
  }
}

TEST_WITH_ODD_VIEWS("K and V shared by every batch, through a stride of 0") {
  Trial t({.batch = 3, .heads = 2, .seq = 40}, backend);
  t.p.k.batch = t.p.v.batch = 0;
  t.run();
  expect_right(t);
}

TEST_ON_EVERY_BACKEND("deterministic gradients have the same bits on every run") {
  Case c = {.heads = 4, .kv_heads = 2, .seq = 700, .causal = true, .deterministic = true};
  if (is_slow(backend)) {
    c = {.seq = 20, .seq_k = 260, .dim = 16, .deterministic = true};
  }
  Trial first(c, backend), again(c, backend);
  first.run();
  expect_right(first);
  for (int run = 1; run < 20; run++) {
    again.run();
    expect_same(first, again);
  }
}

// A grid's y and z stop at 65,535. Emulating that many blocks would take minutes.
TEST_ON_REAL_BACKENDS("more batches or heads than a grid has rows") {
  constexpr int many = 65536;
  expect_right({{.batch = many, .seq = 2, .dim = 8, .causal = true},
                {.heads = many, .seq_k = 2, .dim = 8},
                {.heads = many, .kv_heads = 16, .seq_k = 2, .dim = 8},
                {.batch = many, .seq = 2, .dim = 8, .range_columns = 2, .mask_per_head = true}},
               backend);
}

}  // namespace flash::test
