// The workloads of four public test suites: scaled down to run anywhere, and at full size for
// `make test-full`.
#include "tests/cases.h"

namespace flash::test {
namespace {

// ---- FlashMask (Paddle) ----

struct MaskShape {
  int batch, seq, seq_k, heads, kv_heads;
};
constexpr std::array<MaskShape, 17> flashmask_shapes = {{
    {2840, 32, 32, 16, 4},
    {1, 300, 300, 16, 16},
    {2, 8192, 8192, 14, 1},
    {2, 16384, 16384, 4, 1},
    {1, 1, 127, 1, 1},
    {1, 128, 127, 1, 1},
    {1, 127, 128, 1, 1},
    {2, 16383, 16384, 4, 1},
    {2, 16384, 16383, 4, 1},
    {2, 1000, 1000, 4, 1},
    {2, 2000, 2000, 4, 1},
    {2, 3000, 3000, 4, 1},
    {1, 4000, 4000, 1, 1},
    {1, 8192, 33792, 2, 1},
    {1, 8192, 17408, 2, 1},
    {2, 8192, 32768, 32, 4},
    {2, 8192, 8192, 32, 4},
}};

// Shapes × patterns × head sizes × mask heads is too many to run. Counting n upwards meets every
// pattern in 12 steps, each with every head size in 48, and with both kinds of mask in 96.
Case flashmask_case(MaskShape shape, int n) {
  constexpr std::array dims = {64, 80, 128, 256};
  const int patterns = int(flash::patterns.size()), lap = n / patterns;
  return {.batch = shape.batch,
          .heads = shape.heads,
          .kv_heads = shape.kv_heads,
          .seq = shape.seq,
          .seq_k = shape.seq_k,
          .dim = dims[(n + lap) % dims.size()],
          .pattern = flash::patterns[n % patterns].name,
          .mask_per_head = (n / 2 + lap / dims.size()) % 2 == 1,
          .seed = uint64_t(n)};
}

// A twin keeps its shape's character: whether it has batches, groups, and lengths that differ by 1.
MaskShape scaled_down(MaskShape shape, int divisor) {
  const auto shorter = [&](int length) {
    if (length <= 128) return length;
    return std::max(length / divisor, 70) + (length % 2 == 1 ? 0 : 1);
  };
  const int kv_heads = std::min(shape.kv_heads, 2), group = shape.heads / shape.kv_heads;
  return {std::min(shape.batch, 2), shorter(shape.seq), shorter(shape.seq_k),
          kv_heads * std::min(group, 2), kv_heads};
}

// ---- Long causal backward (AWS NKI) ----

// That suite allows an error of 1e-2, so a pass here counts only if our limits are tighter.
void long_causal_backward(int heads, int seq, Backend backend) {
  Case c = {.heads = heads, .seq = seq, .dim = 128, .dtype = Dtype::fp32, .causal = true};
  c.storage = Storage::bhds;
  Trial t(c, backend);
  Dice dice(0);
  const auto uniform = [&] { return float(dice.between(-(1 << 20), 1 << 20)) * 0x1p-20F; };
  for (const Tensor& x : t.inputs())
    for_each_element(x, [&](auto... at) { set(x, at..., uniform()); });
  t.run();
  for (const flash::Comparison& output : expect_right(t).outputs) CHECK(output.limit < 1e-2);
}

// ---- The teaching benchmark (FlashAttention.C) ----

void teaching_benchmark(int heads, int seq, Backend backend) {
  Case c = {.heads = heads, .seq = seq, .dtype = Dtype::fp32, .scale = 1, .storage = Storage::bhsd};
  std::vector<Case> cases = {c, c};
  cases.back().causal = true;
  expect_right(cases, backend);
}

// ---- Full size ----

// Without `run`'s guards, which would take longer than the kernels. What the samples leave out is
// compared between two back ends.
void expect_right_at_full_size(Trial& t) {
  CHECK(t.failure({default_effort / 10}) == "");
  const Tensors on_cuda = t;
  add_outputs(t, cli::Layout::bshd);
  t.backend = is_present(Backend::hopper) ? Backend::hopper : Backend::cpu;
  const Status status = t.attempt();
  REQUIRE_MESSAGE(bool(status), status.message);
  const flash::Check check = t.check({default_effort / 10});
  CHECK_MESSAGE(check.passed(), "on the second back end, ", check.failure());
  CHECK(disagreement(on_cuda, tensors_of(t), check) == "");
}

}  // namespace

TEST_ON_EVERY_BACKEND("FlashMask's shapes, scaled down") {
  const bool slow = backend == Backend::emulated;
  std::vector<Case> cases;
  for (int lap = 0; lap < (slow ? 1 : 3); lap++) {
    for (const MaskShape shape : flashmask_shapes) {
      cases.push_back(flashmask_case(scaled_down(shape, slow ? 128 : 32), int(cases.size())));
    }
  }
  expect_right(cases, backend);
}

TEST_ON_EVERY_BACKEND("FlashMask's shapes, scaled down, with random ranges") {
  std::vector<Case> cases;
  for (const MaskShape shape : flashmask_shapes) {
    const int n = int(cases.size());
    Case c = flashmask_case(scaled_down(shape, backend == Backend::emulated ? 256 : 32), n);
    c.pattern = "full";
    c.causal = n % 2 == 0;
    c.range_columns = n % 3 == 0 ? 2 : c.causal ? 1 : 4;
    cases.push_back(c);
  }
  expect_right(cases, backend);
}

TEST_ON_EVERY_BACKEND("FlashMask's twelve patterns") {
  const int seq = backend == Backend::emulated ? 400 : 1000;
  std::vector<Case> cases;
  for (const MaskPattern& mask : patterns) cases.push_back({.seq = seq, .pattern = mask.name});
  expect_right(cases, backend);
}

TEST_EXCEPT_ON_HOPPER("long causal backward, scaled down") {
  long_causal_backward(2, 200, backend);
}

// From DeepSpeed.
TEST_ON_EVERY_BACKEND("inference attention") {
  Case c = {.dtype = Dtype::fp16, .scale = 0.3, .storage = Storage::packed_qkv};
  c.heads = c.kv_heads = backend == Backend::emulated ? 2 : 12;
  c.deviation = 0.5;
  std::vector<Case> cases;
  for (int n = 0; n < 8; n++) {
    c.seq = c.seq_k = n < 4 ? 16 : 128;
    c.dim = n % 4 < 2 ? 64 : 128;
    c.causal = n % 2 == 1;
    cases.push_back(c);
  }
  for_each_case(cases, backend, [&](Trial& t) {
    auto mask = cli::RandomMask::none;
    SUBCASE("no mask") {}
    SUBCASE("key padding") { mask = cli::RandomMask::padding; }
    SUBCASE("a dense mask") { mask = cli::RandomMask::dense; }
    t.p.bias = cli::random_bias(t.memory, mask, cli::scores_of(t.p));
    t.g = {};
    t.run();
    expect_right(t);
  });
}

TEST_EXCEPT_ON_HOPPER("the teaching benchmark, scaled down") {
  teaching_benchmark(2, 256, backend);
}

TEST_SUITE("full" * doctest::skip()) {
  // The smaller a shape, the more of its combinations we can afford.
  TEST_CASE("FlashMask's shapes") {
    std::vector<Case> cases;
    int n = int(&pattern_named("share-question") - patterns.data());  // the first shape gets ranges
    for (const MaskShape shape : flashmask_shapes) {
      const int rows = shape.batch * shape.heads * shape.seq;
      const int count = rows < 10'000 ? 12 : rows < 50'000 ? 6 : rows < 500'000 ? 4 : 2;
      for (int i = 0; i < count; i++) cases.push_back(flashmask_case(shape, n++));
    }
    for_each_case(cases, Backend::cuda, expect_right_at_full_size);
  }

  TEST_CASE("long causal backward") { long_causal_backward(4, 4096, Backend::cuda); }

  TEST_CASE("the teaching benchmark") { teaching_benchmark(8, 8192, Backend::cuda); }

  TEST_CASE("the main workload, ten times its length, and a long one with larger heads") {
    const std::vector<Case> cases = {{.heads = 8, .seq = 8192, .causal = true},
                                     {.heads = 8, .seq = 81920, .causal = true},
                                     {.heads = 4, .seq = 32768, .dim = 128, .causal = true}};
    for_each_case(cases, Backend::cuda, expect_right_at_full_size);
  }
}

}  // namespace flash::test
