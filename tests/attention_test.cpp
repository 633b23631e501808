// Fixed cases, each checked against the reference. The first tables are small enough to emulate.
#include "tests/cases.h"

namespace flash::test {

using enum Dtype;
using enum Storage;

TEST_ON_EVERY_BACKEND("head sizes") {
  std::vector<Case> cases;
  for (const int dim : {1, 3, 8, 16, 24, 32, 33, 64, 72, 80, 96, 100, 128, 136, 192, 255, 256}) {
    for (const Dtype dtype : all_dtypes) {
      const bool causal = cases.size() % 2 == 0;
      cases.push_back({.seq = 70, .seq_k = 131, .dim = dim, .dtype = dtype, .causal = causal});
    }
  }
  expect_right(cases, backend);
}

TEST_ON_EVERY_BACKEND("grouped heads") {
  expect_right({{.batch = 2, .heads = 2, .seq = 70},
                {.batch = 2, .heads = 4, .kv_heads = 2, .seq = 33, .seq_k = 70, .causal = true},
                {.heads = 3, .kv_heads = 1, .seq = 130, .dim = 128, .dtype = fp16},
                {.heads = 7, .kv_heads = 1, .seq = 20, .dim = 80, .causal = true},
                {.heads = 15, .kv_heads = 3, .seq = 1, .seq_k = 40, .dim = 32},
                {.heads = 6, .kv_heads = 2, .seq = 40, .dim = 256},
                {.heads = 6, .kv_heads = 2, .seq = 40, .dim = 20, .dtype = fp32},
                {.heads = 6, .kv_heads = 2, .seq = 70, .causal = true, .deterministic = true}},
               backend);
}

TEST_ON_EVERY_BACKEND("strides") {
  std::vector<Case> cases;
  for (const Storage storage : {bhsd, packed_qkv, gaps, bhds, odd, shuffled}) {
    for (const Dtype dtype : all_dtypes) {
      Case c = {.batch = 2, .heads = 2, .kv_heads = 1, .seq = 37, .seq_k = 67, .dtype = dtype};
      c.dim = dtype == fp16 ? 40 : 64;
      c.storage = storage;
      c.seed = cases.size();
      cases.push_back(c);
    }
  }
  expect_right(cases, backend);
}

TEST_ON_EVERY_BACKEND("ranges in all four forms") {
  const std::pair<bool, int> forms[] = {{true, 1}, {true, 2}, {false, 2}, {false, 4}};
  std::vector<Case> cases;
  for (const auto& [causal, columns] : forms) {
    for (Case c : {Case{.seq = 330, .seq_k = 400},
                   Case{.batch = 2, .heads = 4, .kv_heads = 2, .seq = 70, .mask_per_head = true},
                   Case{.seq = 260, .seq_k = 140, .dim = 128, .dtype = fp16}}) {
      c.causal = causal;
      c.range_columns = columns;
      c.seed = cases.size();
      cases.push_back(c);
    }
  }
  expect_right(cases, backend);
}

TEST_ON_EVERY_BACKEND("biases and bool masks") {
  std::vector<Case> cases;
  for (const Varies varies : {by_key, by_head_and_key, by_row_and_key, by_row, everywhere}) {
    Case c = {.batch = 2, .heads = 2, .kv_heads = 1, .seq = 40, .seq_k = 135, .bias = varies};
    cases.push_back(c);
    std::swap(c.bias, c.hidden);
    c.dtype = fp16;
    cases.push_back(c);
    cases.push_back({.seq = 150, .dim = 128, .causal = true, .bias = varies, .hidden = by_key});
    cases.push_back({.seq = 90, .dim = 32, .dtype = fp32, .range_columns = 4, .bias = varies});
  }
  expect_right(cases, backend);
}

TEST_ON_EVERY_BACKEND("16-bit biases, and bool masks in which a zero hides") {
  std::vector<Case> cases;
  for (const Varies varies : {by_key, by_head_and_key, by_row_and_key, by_row, everywhere}) {
    Case c = {.batch = 2, .heads = 2, .kv_heads = 1, .seq = 40, .seq_k = 135, .bias = varies};
    c.bias16 = true;
    cases.push_back(c);
    cases.push_back({.seq = 136, .dtype = fp16, .bias = varies, .hidden = by_key, .bias16 = true});
    cases.back().invert_hidden = true;
    cases.push_back({.batch = 2, .seq = 40, .seq_k = 135, .hidden = varies, .invert_hidden = true});
  }
  expect_right(cases, backend);
}

TEST_ON_EVERY_BACKEND("dense masks whose tiles are hidden, whole and partial") {
  const int seq = backend == Backend::emulated ? 400 : 900;
  expect_right({{.batch = 2, .heads = 2, .seq = seq, .dim = 16, .hidden = banded},
                {.seq = seq, .seq_k = seq + 77, .hidden = banded, .invert_hidden = true},
                {.seq = seq + 9, .seq_k = seq, .dim = 32, .bias = banded, .hidden = by_key},
                {.seq = seq, .dtype = fp16, .causal = true, .bias = banded, .bias16 = true},
                {.heads = 2, .seq = seq, .dim = 16, .bias = by_head_and_key, .hidden = banded}},
               backend);
}

// hopper reads a 16-bit bias through shared memory if seq_k is a multiple of 8. When the batches
// share a bias, all GPU kernels take them in another order.
TEST_ON_EVERY_BACKEND("a bias for each head, row and key, which the batches share") {
  const bool small = backend == Backend::emulated;
  std::vector<Case> cases;
  for (const int dim : {24, 64, 96, 128, 256}) {
    Case c = {.batch = 3, .heads = 4, .kv_heads = 2, .seq = small ? 20 : 901, .dim = dim};
    c.seq_k = small ? 40 : 1096;
    c.dtype = cases.size() % 2 ? fp16 : bf16;
    c.causal = dim == 24 || dim == 128;
    c.range_columns = dim == 96 ? 2 : 0;
    c.bias = everywhere;
    c.bias16 = true;
    cases.push_back(c);
  }
  for_each_case(cases, backend, [&](Trial& t) {
    t.p.bias16.batch = 0;
    t.run();
    expect_right(t);
  });
}

TEST_ON_EVERY_BACKEND("a gradient that arrives at LSE") {
  expect_right({{.batch = 2, .heads = 4, .kv_heads = 2, .seq = 70, .d_lse = true},
                {.seq = 150, .seq_k = 90, .dim = 128, .dtype = fp16, .causal = true, .d_lse = true},
                {.seq = 40, .dim = 20, .dtype = fp32, .bias = everywhere, .d_lse = true},
                {.heads = 2, .seq = 140, .sequences = 4, .d_lse = true}},
               backend);
}

// The keys are split into parts, and one row of grouped heads becomes the rows of one head.
TEST_ON_EVERY_BACKEND("few rows over many keys") {
  const Case one_row = {.batch = 2, .heads = 6, .kv_heads = 2, .seq_k = 1100, .dim = 16};
  std::vector<Case> cases(6, one_row);
  cases[0].causal = true;
  cases[1].bias = everywhere;
  cases[2].bias = by_head_and_key;
  cases[2].bias16 = true;
  cases[3].hidden = by_key;
  cases[3].storage = bhsd;
  cases[4].hidden = everywhere;
  cases[4].storage = gaps;
  cases[5].range_columns = 2;
  cases.push_back(
      {.heads = 2, .kv_heads = 1, .seq = 7, .seq_k = 1500, .dtype = fp16, .causal = true});
  cases.push_back({.seq = 100, .seq_k = 1300, .dim = 24, .causal = true, .sequences = 5});
  expect_right(cases, backend);
}

// As in speculative decoding. A group's heads and rows may share one tile of rows.
TEST_ON_EVERY_BACKEND("few rows with grouped heads") {
  std::vector<Case> cases;
  Dice dice(0);
  for (const int seq : {1, 2, 3, 4, 5, 7, 8, 16, 17, 33, 64}) {
    for (const int group : {2, 3, 4, 7, 8, 32}) {
      Case c = {.batch = dice.between(1, 2), .kv_heads = dice.between(1, 2), .seq = seq};
      c.heads = group * c.kv_heads;
      c.seq_k = dice.one_of({dice.between(1, 2 * seq), dice.between(100, 400), 1100, 2049});
      c.dim = dice.one_of({24, 64, 64, 128, 128, 256});
      c.dtype = dice.one_of({bf16, fp16});
      c.causal = !dice.one_in(3);
      c.storage = dice.one_of({bshd, bhsd, packed_qkv, gaps});
      c.seed = dice.bits() % 1000;
      const int mask = dice.between(0, 7);
      if (mask == 0) c.range_columns = dice.one_of({2, c.causal ? 1 : 4});
      if (mask == 1) c.hidden = by_key;
      if (mask == 2) c.bias = by_key;
      if (mask == 3) c.bias = dice.one_of({by_head_and_key, by_row_and_key, everywhere});
      c.mask_per_head = mask == 0;
      const double work = double(c.batch) * c.heads * c.seq_k * c.dim;
      if (backend == Backend::emulated ? work < 4e5 : work * seq < 1e8) cases.push_back(c);
    }
  }
  expect_right(cases, backend);
}

// As in a trained model's heads. A maximum that is taken early goes stale at every tile, or never.
TEST_ON_EVERY_BACKEND("scores that rise or fall steeply along the keys, and a sink") {
  const std::pair<float, float> tilts[] = {{10, 0}, {-10, 0}, {2, 0}, {100, 0}, {0, 14}, {10, 40}};
  std::vector<Case> shapes = {{.seq = 40, .seq_k = 400, .causal = true}};
  if (backend != Backend::emulated) {
    shapes = {{.seq = 700, .dim = 128, .causal = true},
              {.seq = 200, .seq_k = 2300, .causal = true},
              {.seq = 150, .seq_k = 1200, .dim = 128},
              {.seq = 400, .hidden = by_key},
              {.heads = 4, .kv_heads = 1, .seq = 4, .seq_k = 3000, .causal = true}};
  }
  std::vector<Case> cases;
  for (Case c : shapes) {
    for (const auto& tilt : tilts) {
      for (const Dtype dtype : {bf16, fp16}) {
        std::tie(c.rise, c.sink) = tilt;
        c.dtype = dtype;
        cases.push_back(c);
      }
    }
  }
  expect_right(cases, backend);
}

// Several blocks add to each row of dQ, and several heads to each key of dK and dV.
TEST_ON_EVERY_BACKEND("the backward at every head size, deterministic or not") {
  const int seq = backend == Backend::emulated ? 35 : 333;
  std::vector<Case> cases;
  for (const int dim : {16, 32, 40, 64, 80, 96, 128, 160, 192, 256}) {
    for (const bool deterministic : {false, true}) {
      Case c = {.heads = 2, .kv_heads = 1, .seq = seq, .seq_k = seq + 110, .dim = dim};
      c.dtype = cases.size() % 3 == 0 ? fp16 : bf16;
      c.causal = cases.size() % 4 < 2;
      c.deterministic = deterministic;
      cases.push_back(c);
    }
  }
  for_each_case(cases, backend, [&](Trial& t) {
    t.run();
    expect_right(t);
    if (!cli::is_gpu(backend)) return;
    Trial again(t.shape, backend);
    again.run();
    expect_same(t, again);
  });
}

// How a group's heads are split among blocks depends on how many work tiles there are for each SM.
TEST_ON_GPUS("the backward of grouped heads, with ragged lengths") {
  std::vector<Case> cases;
  Dice dice(0);
  for (const int group : {2, 3, 4, 7, 14}) {
    for (const int kv_heads : {1, 3, 28 / group}) {
      Case c = {.heads = group * kv_heads, .kv_heads = kv_heads, .seq = dice.between(129, 700)};
      c.seq_k = dice.one_of({c.seq, dice.between(800, 2100)});
      c.dim = dice.one_of({64, 128});
      c.causal = !dice.one_in(3);
      c.sequences = dice.one_of({0, 0, 0, 3});
      c.deterministic = dice.one_in(4);
      cases.push_back(c);
    }
  }
  expect_right(cases, backend);
}

TEST_ON_EVERY_BACKEND("packed sequences") {
  expect_right({{.seq = 100, .sequences = 1},
                {.heads = 2, .seq = 300, .sequences = 4},
                {.heads = 2, .kv_heads = 1, .seq = 300, .causal = true, .sequences = 7, .seed = 1},
                {.seq = 150, .seq_k = 400, .dim = 128, .causal = true, .sequences = 5},
                {.seq = 270, .seq_k = 90, .dtype = fp16, .sequences = 6},
                {.seq = 20, .seq_k = 30, .dtype = fp32, .causal = true, .sequences = 60}},
               backend);
}

// hopper's forward gives each packed sequence tiles of its own, if they are long on average.
TEST_ON_GPUS("long packed sequences") {
  std::vector<Case> cases;
  for (const int dim : {40, 64, 104, 128}) {
    const Dtype dtype = dim % 64 == 0 ? bf16 : fp16;
    for (const int seq_k : {700, 2000, 5000}) {
      cases.push_back({.heads = 2, .seq = 2000, .seq_k = seq_k, .dim = dim, .dtype = dtype});
      cases.back().sequences = 5;
      cases.back().seed = cases.size();
      cases.push_back(cases.back());
      cases.back().causal = true;
    }
  }
  cases.push_back({.heads = 12, .kv_heads = 3, .seq = 4000, .causal = true, .sequences = 10});
  cases.push_back({.heads = 12, .seq = 3500, .dim = 128, .storage = gaps, .sequences = 9});
  cases.push_back({.seq = 900, .causal = true, .scale = -0.1F, .sequences = 2});
  cases.push_back({.seq = 400, .seq_k = 9000, .causal = true, .sequences = 1});
  expect_right(cases, backend);
}

TEST_ON_GPUS("packed sequences that end at or beside the edge of a tile") {
  std::vector<int32_t> starts = {200};
  for (const int n : {0, 1, 15, 16, 17, 127, 128, 129, 0, 191, 192, 193, 384, 385, 3600}) {
    starts.push_back(starts.back() + n);
  }
  const int seq = starts.back() + 300;
  const std::vector<Case> cases = {{.heads = 2, .seq = seq},
                                   {.heads = 2, .seq = seq, .dtype = fp16, .causal = true},
                                   {.heads = 2, .seq = seq, .dim = 128, .dtype = fp16},
                                   {.heads = 2, .seq = seq, .dim = 128, .causal = true}};
  for_each_case(cases, backend, [&](Trial& t) {
    t.set_sequences(starts, starts);
    t.run();
    expect_right(t);
  });
}

TEST_ON_EVERY_BACKEND("scales, and inputs that are not centred") {
  std::vector<Case> cases;
  for (const float scale : {0.F, -0.F, -0.125F, 1.F, -2.F, 1e-6F, 1e-17F, 1e-30F, -1e-42F}) {
    cases.push_back({.seq = 40, .seq_k = 133, .causal = true, .scale = scale});
    cases.push_back({.seq = 70, .dim = 32, .dtype = fp32, .scale = scale, .range_columns = 4});
    cases.push_back({.seq = 33, .seq_k = 70, .scale = scale, .bias = by_key});
    cases.push_back({.seq = 33, .seq_k = 70, .scale = scale, .bias = everywhere});
  }
  for (const Dtype dtype : all_dtypes) {
    cases.push_back({.seq = 70, .seq_k = 140, .dtype = dtype, .mean = 1});
    cases.push_back({.seq = 70, .dtype = dtype, .causal = true, .deviation = 4});
    cases.push_back({.seq = 70, .dtype = dtype, .scale = 1000, .deviation = 0.01F});
  }
  expect_right(cases, backend);
}

TEST_ON_REAL_BACKENDS("long sequences") {
  expect_right({{.heads = 2, .seq = 2048, .causal = true},
                {.seq = 1500, .seq_k = 2500, .dim = 128, .dtype = fp16},
                {.heads = 6, .kv_heads = 2, .seq = 900, .seq_k = 700, .dim = 80, .causal = true},
                {.seq = 1025, .dim = 256, .causal = true},
                {.seq = 1100, .dtype = fp32, .causal = true, .storage = bhds},
                {.heads = 2, .seq = 3, .seq_k = 20000},
                {.seq = 20000, .seq_k = 3, .dtype = fp16},
                {.seq = 9000, .dim = 16, .pattern = "global-sliding-window"},
                {.seq = 5000, .dim = 32, .causal = true, .sequences = 40}},
               backend);
}

// hopper's backward adds to dQ's sums only if the rows are long, and its forward may then have a
// third consumer. So each head size and each kind of mask is tried with long rows too.
TEST_ON_GPUS("long rows, with every head size and mask") {
  std::vector<Case> cases;
  for (const int dim : {24, 64, 72, 96, 120, 168}) {
    cases.push_back(
        {.heads = 2, .seq = 333, .seq_k = 2200, .dim = dim, .causal = true, .d_lse = true});
    Case c = {
        .heads = 4, .kv_heads = 2, .seq = 601, .seq_k = 900, .dtype = fp16, .range_columns = 4};
    c.dim = c.seed = dim;
    c.mask_per_head = true;
    cases.push_back(c);
  }
  for (const Varies varies : {by_key, by_head_and_key}) {
    cases.push_back({.heads = 4, .kv_heads = 2, .seq = 400, .seq_k = 2100, .bias = varies});
    cases.push_back(
        {.heads = 2, .seq = 1700, .dim = 128, .causal = true, .bias = varies, .bias16 = true});
  }
  cases.push_back({.batch = 2, .seq = 200, .seq_k = 1000, .scale = -0.1F, .hidden = by_key});
  cases.push_back({.heads = 2, .seq = 900, .seq_k = 4500, .storage = gaps, .sequences = 2});
  cases.push_back({.seq = 4000, .seq_k = 1800, .dim = 128, .causal = true});
  expect_right(cases, backend);
}

// With one kv head, the blocks that make dK and dV each take some of the query heads.
TEST_ON_EVERY_BACKEND("query heads that are split among blocks") {
  Case awkward = {.heads = 3, .kv_heads = 1, .seq = 520, .seq_k = 20, .dim = 7, .dtype = fp32};
  awkward.storage = odd;
  expect_right({{.heads = 4, .kv_heads = 1, .seq = 260, .seq_k = 40, .dim = 16}, awkward}, backend);
}

// The hopper kernels are persistent. With far more tiles than a card has SMs, each block takes one
// work tile after another, and its pipeline must carry over between them.
TEST_ON_GPUS("many more tiles than SMs") {
  std::vector<Case> cases;
  for (const int dim : {8, 32, 64, 80, 96, 128, 192, 256}) {
    const Dtype dtype = cases.size() % 4 == 0 ? bf16 : fp16;
    cases.push_back({.heads = 16, .seq = 1700, .dim = dim, .causal = true});
    cases.push_back({.batch = 75, .heads = 4, .seq = 70, .seq_k = 90, .dim = dim, .dtype = dtype});
  }
  expect_right(cases, backend);
}

// Under a causal mask hopper deals out its work tiles ahead of time, by a rule that depends on
// their number. With three consumers, as at head sizes 32 and 96, the ragged tile of rows comes
// first.
TEST_ON_GPUS("causal problems with one to six work tiles for each SM") {
  std::vector<Case> cases;
  for (const int heads : {21, 22, 23, 43, 44, 45, 70, 88, 89, 130}) {
    const int seq = 961 + 19 * int(cases.size());  // six tiles of 192 rows
    cases.push_back({.heads = heads, .seq = seq, .dim = 16, .causal = true});
  }
  for (const int dim : {32, 64, 96, 128}) {
    cases.push_back({.heads = 36, .kv_heads = 3, .seq = 1530, .seq_k = 2900, .dim = dim});
    cases.back().causal = true;
    cases.push_back(cases.back());
    cases.back().bias = by_head_and_key;  // which has a kernel of its own
  }
  for (const int seq : {100, 250}) {  // one or two tiles a head, and too many heads for L2
    cases.push_back({.batch = 7, .heads = 51, .seq = seq, .dim = 128, .causal = true});
  }
  expect_right(cases, backend);
}

TEST_ON_GPUS("many tiles, with grouped heads") {
  expect_right({{.heads = 14, .kv_heads = 1, .seq = 2000, .dim = 128, .causal = true},
                {.heads = 32, .kv_heads = 1, .seq = 600, .seq_k = 100},
                {.batch = 9, .heads = 12, .kv_heads = 4, .seq = 520, .causal = true},
                {.batch = 2, .heads = 6, .kv_heads = 2, .seq = 1500, .dim = 256, .dtype = fp16},
                {.batch = 300, .heads = 8, .kv_heads = 2, .seq = 32, .dim = 128, .causal = true},
                {.batch = 40, .heads = 8, .kv_heads = 2, .seq = 1, .seq_k = 700, .dim = 80},
                {.batch = 3, .heads = 8, .kv_heads = 2, .seq = 1000, .dtype = fp32}},
               backend);
}

// Only the last heads' strips are sorted by length, and this has more heads than those.
// Only the last heads' strips are sorted by length, and this has more heads than those.
TEST_ON_EVERY_BACKEND("ranges that differ among many heads") {
  Case c = {.batch = 3, .heads = 190, .seq = 130, .dim = 8, .causal = true};
  c.range_columns = 1;
  c.mask_per_head = true;
  Trial t(c, backend);
  if (backend == Backend::emulated) t.g = {};  // the backward is slow here, and is sorted alike
  t.run();
  expect_right(t);
}

TEST_ON_GPUS("many tiles, some with nothing to do") {
  const Case many = {.batch = 4, .heads = 8, .kv_heads = 4, .seq = 1200, .mask_per_head = true};
  std::vector<Case> cases = {
      {.batch = 4, .heads = 8, .seq = 1500, .seq_k = 300, .causal = true},
      {.batch = 4, .heads = 8, .seq = 1000, .dim = 128, .bias = by_key},
      {.batch = 4, .heads = 8, .seq = 1000, .causal = true, .hidden = by_key},
      {.batch = 4, .heads = 8, .seq = 700, .dim = 80, .bias = by_row_and_key},
      {.heads = 8, .kv_heads = 2, .seq = 5000, .seq_k = 6000, .causal = true, .sequences = 30}};
  for (const int dim : {64, 80, 128, 192, 256}) {
    Case c = many;
    c.dim = c.seed = dim;
    c.causal = dim == 64 || dim == 256;
    c.range_columns = dim == 64 ? 1 : dim == 80 ? 4 : 2;
    cases.push_back(c);
  }
  expect_right(cases, backend);
}

}  // namespace flash::test
