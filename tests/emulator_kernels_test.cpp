// What only the emulator can show about the GPU kernels: that they fit small cards, meet no bank
// conflicts, and move no more bytes than they should. tests.cpp shows that they need their
// barriers.
#include <cfloat>

#include "support/emulator/machine.h"
#include "tests/cases.h"

namespace flash::emulated {
namespace {

struct RestoreSettings {
  Settings before = settings;
  ~RestoreSettings() { settings = before; }
};

// Why the emulated kernels fail on random inputs of this shape, or nothing if they pass.
template <class Problem>
std::string failure(const Problem& shape, Traffic* traffic = nullptr) {
  auto w = cli::random_workload(shape);
  const Status status = cli::run(w, Backend::emulated, traffic);
  return status ? cli::check_outputs(w.p, w.g).failure() : status.message;
}

// On a machine with a GPU, cli::run would send `simple` there.
std::string simple_failure(const Attention& shape) {
  auto w = cli::random_workload(shape);
  Launch launch = {.backend = Backend::simple};
  std::vector<char> workspace(plan_backward(w.p, w.g, launch).workspace_bytes);
  launch.workspace = workspace.data();
  launch.workspace_bytes = workspace.size();
  Status status = forward(w.p, launch);
  if (status) status = backward(w.p, w.g, launch);
  return status ? cli::check_outputs(w.p, w.g).failure() : status.message;
}

TEST_CASE("simple: fails without any one of its barriers") {
  const auto run = [] { return simple_failure({.seq = 40, .seq_k = 40, .dim = 20}); };
  test::leave_out_each_barrier(run, 10);
}

TEST_CASE("simple: every dtype, awkward sizes, and causal or not") {
  for (const Dtype dtype : {Dtype::bf16, Dtype::fp16, Dtype::fp32}) {
    for (const auto& [seq, dim] : {std::pair{1, 1}, {17, 128}, {50, 33}}) {
      for (const bool causal : {false, true}) {
        INFO(int(dtype), " seq ", seq, " dim ", dim, " causal ", causal);
        Attention p = {.batch = 2, .heads = 3, .kv_heads = 3, .seq = seq, .seq_k = seq, .dim = dim};
        p.dtype = dtype;
        p.causal = causal;
        CHECK(simple_failure(p) == "");
      }
    }
  }
}

TEST_CASE("simple: refuses what it lacks, by name") {
  const auto refuses = [](Attention p, const char* what) {
    p.scale = 1;
    const Status status = plan_forward(p, {.backend = Backend::simple}).status;
    return status.code == Status::bad_input && status.message.find(what) != std::string::npos;
  };
  const float bias = 0;
  const uint8_t hidden = 0;
  CHECK(refuses({.seq = 8, .seq_k = 9, .dim = 8}, "seq_k"));
  CHECK(refuses({.seq = 8, .seq_k = 8, .dim = 129}, "head size over 128"));
  CHECK(refuses({.heads = 2, .seq = 8, .seq_k = 8, .dim = 8}, "kv heads"));
  CHECK(refuses({.batch = 65536, .seq = 8, .seq_k = 8, .dim = 8}, "65535"));
  CHECK(refuses({.seq = 8, .seq_k = 8, .dim = 8, .bias = {&bias}}, "bias"));
  CHECK(refuses({.seq = 8, .seq_k = 8, .dim = 8, .hidden = {&hidden}}, "mask"));
  CHECK(plan_forward(Softmax{.seq = 1, .seq_k = 1}, {.backend = Backend::simple}).status.message ==
        "softmax has no simple back end: use cuda");
}

TEST_CASE("emulator: tiles fit a T4's 64 KB and a gaming card's 99 KB") {
  const RestoreSettings restore;
  for (const size_t kilobytes : {64, 99}) {
    for (const Dtype dtype : {Dtype::fp16, Dtype::fp32}) {
      for (const int dim : {64, 128, 256}) {
        INFO(kilobytes, " KB, ", size_of(dtype), " bytes an element, dim ", dim);
        settings.shared_memory_limit = kilobytes << 10;
        const std::string why = failure(
            Attention{.seq = 131, .seq_k = 140, .dim = dim, .dtype = dtype, .causal = true});
        if (kilobytes == 64 && dtype == Dtype::fp32 && dim == 256) {
          CHECK(why.find("needs more shared memory") != std::string::npos);
        } else {
          CHECK(why == "");
        }
      }
    }
  }
}

TEST_CASE("emulator: the swizzle leaves attention's loops no bank conflicts") {
  for (const Dtype dtype : {Dtype::bf16, Dtype::fp32}) {
    for (const int dim : {64, 128, 256}) {
      INFO(size_of(dtype), " bytes an element, dim ", dim);
      Traffic traffic;
      REQUIRE(failure(Attention{.seq = 64, .seq_k = 64, .dim = dim, .dtype = dtype}, &traffic) ==
              "");
      CHECK(traffic.shared_accesses > 0);
      // With fp32, laying out the four results for writing takes one extra pass for 32 elements.
      CHECK(traffic.bank_conflicts == (dtype == Dtype::fp32 ? 4 * 64 * dim / 32 : 0));
    }
  }
}

TEST_CASE("emulator: the forward reads Q once, and K and V once for each tile that sees them") {
  constexpr int seq = 256, dim = 64, tile_bytes = 128 * dim * sizeof(bf16);
  for (const bool causal : {false, true}) {
    auto w =
        cli::random_workload(Attention{.seq = seq, .seq_k = seq, .dim = dim, .causal = causal});
    w.g = {};
    Traffic traffic;
    REQUIRE(cli::run(w, Backend::emulated, &traffic));
    const int visible_tiles = causal ? 3 : 4;
    CHECK(traffic.global_bytes_read == (2 + 2 * visible_tiles) * tile_bytes);
    CHECK(traffic.global_bytes_written >= 2 * tile_bytes);
    CHECK(traffic.global_bytes_written <= 2 * tile_bytes + seq * sizeof(float));  // O and LSE
  }
}

TEST_CASE("emulator: a dense mask costs its visible tiles, and every read of it is counted") {
  constexpr int heads = 2, seq = 512, dim = 64;
  const auto traffic_with = [](auto value_of) {
    auto w = cli::random_workload(
        Attention{.heads = heads, .kv_heads = heads, .seq = seq, .seq_k = seq, .dim = dim});
    w.g = {};
    std::vector<float> bias(size_t{seq} * seq);
    for (int n = 0; n < seq * seq; n++) bias[n] = value_of(n / seq, n % seq);
    w.p.bias = array_of<float>(w.memory, {1, 1, seq, seq}, bias);
    CHECK(cli::plan(w, Backend::emulated).workspace_bytes < seq * seq / 64);
    Traffic traffic;
    REQUIRE(cli::run(w, Backend::emulated, &traffic));
    CHECK(cli::check_outputs(w.p, w.g).failure() == "");
    return traffic;
  };
  const Traffic zeros = traffic_with([](int, int) { return 0.F; });
  const Traffic varied = traffic_with([](int row, int key) { return float((row + key) % 3); });
  // Zeros are read once, to classify them. Each head has to read the other.
  CHECK(varied.global_bytes_read - zeros.global_bytes_read > (heads - 1) * seq * seq * 4);
  for (const float hiding : {-INFINITY, -FLT_MAX, -65504.F}) {
    const Traffic causal = traffic_with([&](int row, int key) { return key > row ? hiding : 0; });
    CHECK(causal.shared_accesses < 0.7 * zeros.shared_accesses);  // 10 of 16 tiles of 128 × 128
  }
}

}  // namespace
}  // namespace flash::emulated
