// What the library refuses: with a message that names the cause, and without writing anything.
#include "support/common/backend.h"
#include "support/emulator/machine.h"
#include "tests/cases.h"

namespace flash::test {
namespace {

constexpr Case small = {.batch = 2, .heads = 4, .kv_heads = 2, .seq = 3, .seq_k = 5, .dim = 8};

// A valid call on the cpu back end, for a test to spoil.
struct Spoilable : Trial {
  Spoilable() : Trial(small, Backend::cpu) {}

  std::vector<char> workspace = std::vector<char>(1 << 16);
  Launch launch = {.workspace = workspace.data(), .workspace_bytes = workspace.size()};
  std::array<int32_t, 32> integers = {};
  std::array<float, 2> floats = {};
};

struct Refusal {
  const char* cause;  // part of the message
  void (*spoil)(Spoilable& call);
};

void expect_refusal(const Status& status, const std::string& cause) {
  INFO(status.message);
  CHECK(status.code == Status::bad_input);
  CHECK(status.message.find(cause) != std::string::npos);
  CHECK(status.message.find('\n') == std::string::npos);
}

void expect_unwritten(const Tensor& output) {
  CHECK(std::ranges::all_of(values_of(output), [](float x) { return std::isnan(x); }));
}

void expect_nothing_written(const Tensors& t) {
  for (const Tensor& output : t.outputs()) expect_unwritten(output);
}

void pack(Spoilable& call) {
  call.p.batch = call.p.sequences = 1;
  call.p.cu_seqlens_q = call.p.cu_seqlens_k = call.integers.data();
}

void add_ranges(Spoilable& call, int columns, bool causal) {
  call.p.ranges = {call.integers.data()};
  call.p.range_columns = columns;
  call.p.causal = causal;
}

Attention& add_bias16(Spoilable& call) {
  call.p.bias16 = {call.floats.data()};
  return call.p;
}

constexpr Refusal bad_problems[] = {
    {"batch is 0", [](Spoilable& c) { c.p.batch = 0; }},
    {"heads is -4", [](Spoilable& c) { c.p.heads = -4; }},
    {"kv_heads is 0", [](Spoilable& c) { c.p.kv_heads = 0; }},
    {"multiple of kv_heads", [](Spoilable& c) { c.p.kv_heads = 3; }},
    {"seq is 0", [](Spoilable& c) { c.p.seq = 0; }},
    {"seq_k is", [](Spoilable& c) { c.p.seq_k = max_length + 1; }},
    {"dim is 0", [](Spoilable& c) { c.p.dim = 0; }},
    {"dim is 257", [](Spoilable& c) { c.p.dim = max_dim + 1; }},
    {"split the batch", [](Spoilable& c) { c.p.batch = c.p.heads = 1 << 16; }},
    {"split the batch", [](Spoilable& c) { c.p.batch = c.p.seq = 1 << 28; }},
    {"scale", [](Spoilable& c) { c.p.scale = NAN; }},
    {"scale", [](Spoilable& c) { c.p.scale = -INFINITY; }},
    {"dtype", [](Spoilable& c) { c.p.dtype = Dtype{7}; }},
    {"k is null", [](Spoilable& c) { c.p.k.data = nullptr; }},
    {"lse is null", [](Spoilable& c) { c.p.lse = nullptr; }},
    {"q must start", [](Spoilable& c) { c.p.q.data = c.workspace.data() + 1; }},
    {"o is an output", [](Spoilable& c) { c.p.o.row = 0; }},
    {"bias16 must start", [](Spoilable& c) { c.p.bias16 = {c.workspace.data() + 1}; }},
    {"not both", [](Spoilable& c) { add_bias16(c).bias = {c.floats.data()}; }},
    {"16-bit dtype", [](Spoilable& c) { add_bias16(c).dtype = Dtype::fp32; }},
    {"0 columns", [](Spoilable& c) { add_ranges(c, 0, true); }},
    {"1 columns", [](Spoilable& c) { add_ranges(c, 1, false); }},
    {"3 columns", [](Spoilable& c) { add_ranges(c, 3, false); }},
    {"4 columns", [](Spoilable& c) { add_ranges(c, 4, true); }},
    {"workspace", [](Spoilable& c) { c.launch.workspace_bytes = 1; }},
    {"workspace", [](Spoilable& c) { c.launch.workspace = nullptr; }},
};

// Each is applied to a valid pack.
constexpr Refusal bad_packs[] = {
    {"both", [](Spoilable& c) { c.p.cu_seqlens_k = nullptr; }},
    {"packed sequences is 0", [](Spoilable& c) { c.p.sequences = 0; }},
    {"batch = 1", [](Spoilable& c) { c.p.batch = 2; }},
    {"cannot be combined", [](Spoilable& c) { add_ranges(c, 2, false); }},
    {"cannot be combined", [](Spoilable& c) { c.p.bias = {c.floats.data()}; }},
    {"cannot be combined", [](Spoilable& c) { add_bias16(c); }},
};

constexpr Refusal bad_gradients[] = {
    {"d_o is null", [](Spoilable& c) { c.g.d_o.data = nullptr; }},
    {"d_lse must start",
     [](Spoilable& c) { c.g.d_lse = reinterpret_cast<float*>(c.workspace.data() + 2); }},
    {"dv is null", [](Spoilable& c) { c.g.dv.data = nullptr; }},
    {"dk is an output", [](Spoilable& c) { c.g.dk.head = 0; }},
    {"dq must start", [](Spoilable& c) { c.g.dq.data = c.workspace.data() + 1; }},
};

void expect_both_passes_refuse(Spoilable& call, const char* cause) {
  INFO(std::string(cause));
  expect_refusal(forward(call.p, call.launch), cause);
  expect_refusal(backward(call.p, call.g, call.launch), cause);
  expect_nothing_written(call);
}

}  // namespace

TEST_CASE("the call that the refusals start from is valid") {
  Spoilable call;
  SUBCASE("as it is") {}
  SUBCASE("packed") { pack(call); }
  SUBCASE("with a 16-bit bias") { add_bias16(call); }
  SUBCASE("with dim_v spelt out") { call.p.dim_v = call.p.dim; }
  CHECK(bool(forward(call.p, call.launch)));
  CHECK(bool(backward(call.p, call.g, call.launch)));
}

TEST_CASE("bad problems and bad packs are refused") {
  using Refusals = std::span<const Refusal>;
  for (const bool packed : {false, true}) {
    for (const Refusal& refusal : packed ? Refusals(bad_packs) : Refusals(bad_problems)) {
      Spoilable call;
      if (packed) pack(call);
      refusal.spoil(call);
      expect_both_passes_refuse(call, refusal.cause);
    }
  }
}

TEST_CASE("bad gradients are refused") {
  for (const Refusal& refusal : bad_gradients) {
    Spoilable call;
    refusal.spoil(call);
    expect_refusal(backward(call.p, call.g, call.launch), refusal.cause);
    expect_nothing_written(call);
  }
}

TEST_CASE("V with another head size is refused, packed or not") {
  for (const int dim : {192, 256}) {
    Spoilable call;
    call.p.dim = dim;
    call.p.dim_v = 128;
    expect_both_passes_refuse(call, "headdim != headdim_v");
    pack(call);
    expect_both_passes_refuse(call, "headdim != headdim_v");
  }
}

TEST_CASE("bad softmax calls are refused") {
  struct Spoilt : SoftmaxTrial {
    Launch launch;
  };
  enum Passes : uint8_t { forward_only, backward_only, both };
  struct BadCall {
    const char* cause;
    Passes passes;
    void (*spoil)(Spoilt& call);
  };
  const BadCall rows[] = {
      {"batch is 0", both, [](Spoilt& c) { c.p.batch = 0; }},
      {"seq_k is -1", both, [](Spoilt& c) { c.p.seq_k = -1; }},
      {"split the batch", both, [](Spoilt& c) { c.p.seq = c.p.seq_k = max_length; }},
      {"scale", both, [](Spoilt& c) { c.p.scale = INFINITY; }},
      {"dtype", both, [](Spoilt& c) { c.p.dtype = Dtype{7}; }},
      {"y is null", both, [](Spoilt& c) { c.p.y.data = nullptr; }},
      {"no hopper back end", both, [](Spoilt& c) { c.launch.backend = Backend::hopper; }},
      {"on the host", both, [](Spoilt& c) { c.launch = {true, Backend::cpu}; }},
      {"x is null", forward_only, [](Spoilt& c) { c.p.x.data = nullptr; }},
      {"x must start", forward_only,
       [](Spoilt& c) { c.p.x.data = static_cast<char*>(c.p.y.data) + 1; }},
      {"y is an output", forward_only, [](Spoilt& c) { c.p.y.column = 0; }},
      {"dy is null", backward_only, [](Spoilt& c) { c.g.dy.data = nullptr; }},
      {"dx is an output", backward_only, [](Spoilt& c) { c.g.dx.row = 0; }},
  };
  for (const auto& [cause, passes, spoil] : rows) {
    Spoilt call = {{{.seq = 3, .seq_k = 5}, Backend::cpu}};
    spoil(call);
    if (passes != backward_only) expect_refusal(forward(call.p, call.launch), cause);
    if (passes != forward_only) expect_refusal(backward(call.p, call.g, call.launch), cause);
    expect_unwritten(call.y);
    expect_unwritten(call.dx);
  }
}

TEST_CASE("a named back end refuses tensors that are in the wrong place") {
  Spoilable call;
  for (const Backend backend : {Backend::cpu, Backend::emulated, Backend::cuda, Backend::hopper}) {
    call.launch.backend = backend;
    call.launch.on_gpu = !cli::is_gpu(backend);
    const Status status = forward(call.p, call.launch);
    CHECK_FALSE(bool(status));
    CHECK_FALSE(status.message.empty());
    expect_nothing_written(call);
  }
}

// In each case another back end could run the problem.
TEST_CASE("a named back end never falls back") {
  Spoilable call;
  SUBCASE("simple has no shared kv heads") {
    call.launch.backend = Backend::simple;
    expect_both_passes_refuse(call, "kv heads");
  }
  SUBCASE("the emulated card has too little shared memory") {
    call.launch.backend = Backend::emulated;
    const size_t usual = std::exchange(emulated::settings.shared_memory_limit, 1 << 10);
    expect_both_passes_refuse(call, "shared memory");
    emulated::settings.shared_memory_limit = usual;
  }
  SUBCASE("hopper is missing, or else lacks this head size") {
    call.p.dim = 7;
    call.launch.backend = Backend::hopper;
    call.launch.on_gpu = true;
    const auto code = is_present(Backend::hopper) ? Status::bad_input : Status::no_device;
    CHECK(plan_forward(call.p, call.launch).backend == Backend::hopper);
    CHECK(forward(call.p, call.launch).code == code);
    expect_nothing_written(call);
  }
}

TEST_CASE("a back end cannot take more workspace than it was given") {
  alignas(Call::alignment) char workspace[2 * Call::alignment];
  Call call = {.launch = {.workspace = workspace, .workspace_bytes = sizeof workspace},
               .planning = false};
  CHECK(call.take<char>(Call::alignment + 1) != nullptr);
  CHECK(call.running());
  CHECK(call.take<char>(1) == nullptr);
  CHECK_FALSE(call.running());
}

TEST_CASE("planning needs no tensors, and asks for memory in proportion to the length") {
  for (const Backend backend : {Backend::cpu, Backend::emulated}) {
    const auto bytes_at = [&](int seq) {
      const Plan plan = plan_backward(problem_of({.seq = seq}), {}, {.backend = backend});
      REQUIRE_MESSAGE(bool(plan.status), plan.status.message);
      return plan.workspace_bytes;
    };
    CHECK(bytes_at(1 << 12) > 0);
    CHECK(bytes_at(max_length) <= bytes_at(1 << 12) * (max_length >> 12));
  }
}

TEST_CASE("auto takes hopper if it can, and otherwise cuda, with the reason" *
          doctest::skip(!is_present(Backend::hopper))) {
  const auto plan_for = [](const Case& c, Backend on) { return plan(Trial(c, on), on); };
  CHECK(plan_for({.seq = 100}, Backend::automatic).backend == Backend::hopper);
  CHECK(plan_for({.seq = 32}, Backend::automatic).backend == Backend::cuda);
  for (const Case& c : {Case{.seq = 100, .dtype = Dtype::fp32}, Case{.seq = 100, .dim = 33},
                        Case{.seq = 100, .storage = Storage::odd}}) {
    CAPTURE(describe(c));
    const Plan hopper = plan_for(c, Backend::hopper), chosen = plan_for(c, Backend::automatic);
    CHECK(hopper.status.code == Status::bad_input);
    CHECK(chosen.backend == Backend::cuda);
    CHECK(chosen.reason == hopper.status.message);
  }
}

}  // namespace flash::test
