// What only the emulator can show about the GPU kernels: that they fit small cards, meet no bank
// conflicts, and move no more bytes than they should. tests.cpp shows that they need their
// barriers.
#include <sys/mman.h>

#include <cfloat>
#include <cstring>

#include "support/emulator/machine.h"
#include "tests/cases.h"

namespace flash::emulated {
namespace {

struct RestoreSettings {
  Settings before = settings;
  ~RestoreSettings() { settings = before; }
};

using test::Case;
using test::Trial;

// On a machine with a GPU, Trial::failure would send `simple` there.
std::string simple_failure(const Case& c) {
  const Trial t(c, Backend::simple);
  Launch launch = {.backend = Backend::simple};
  std::vector<char> workspace(plan_backward(t.p, t.g, launch).workspace_bytes);
  launch.workspace = workspace.data();
  launch.workspace_bytes = workspace.size();
  Status status = forward(t.p, launch);
  if (status) status = backward(t.p, t.g, launch);
  return status ? t.check().failure() : status.message;
}

TEST_CASE("simple: fails without any one of its barriers") {
  const auto run = [] { return simple_failure({.seq = 40, .dim = 20}); };
  test::leave_out_each_barrier(run, 10);
}

TEST_CASE("simple: every dtype, awkward sizes, and causal or not") {
  for (const Dtype dtype : test::all_dtypes) {
    for (const auto& [seq, dim] : {std::pair{1, 1}, {17, 128}, {50, 33}}) {
      for (const bool causal : {false, true}) {
        const Case c = {
            .batch = 2, .heads = 3, .seq = seq, .dim = dim, .dtype = dtype, .causal = causal};
        CHECK_MESSAGE(simple_failure(c) == "", describe(c));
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

// A program that is not position-independent, as Python often is, has its heap there.
TEST_CASE("emulator: a tensor may lie below 4 GB") {
  Trial t({.seq = 16}, Backend::emulated);
  constexpr size_t bytes = sizeof(bf16) * 16 * 64;
  void* wanted = reinterpret_cast<void*>(0x30000000);
  void* low = mmap(wanted, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(low == wanted);
  t.p.k.data = std::memcpy(low, t.p.k.data, bytes);
  CHECK(t.failure() == "");
  munmap(low, bytes);
}

TEST_CASE("emulator: tiles fit a T4's 64 KB and a gaming card's 99 KB") {
  const RestoreSettings restore;
  for (const size_t kilobytes : {64, 99}) {
    for (const Dtype dtype : {Dtype::fp16, Dtype::fp32}) {
      for (const int dim : {64, 128, 256}) {
        INFO(kilobytes, " KB, ", size_of(dtype), " bytes an element, dim ", dim);
        settings.shared_memory_limit = kilobytes << 10;
        const Case c = {.seq = 131, .seq_k = 140, .dim = dim, .dtype = dtype, .causal = true};
        const std::string why = Trial(c, Backend::emulated).failure();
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
      Trial t({.seq = 64, .dim = dim, .dtype = dtype}, Backend::emulated);
      REQUIRE(t.failure() == "");
      CHECK(t.traffic.shared_accesses > 0);
      // With fp32, laying out the four results for writing takes one extra pass for 32 elements.
      CHECK(t.traffic.bank_conflicts == (dtype == Dtype::fp32 ? 4 * 64 * dim / 32 : 0));
    }
  }
}

TEST_CASE("emulator: the forward reads Q once, and K and V once for each tile that sees them") {
  constexpr int seq = 256, dim = 64, tile_bytes = 128 * dim * sizeof(bf16);
  for (const bool causal : {false, true}) {
    Trial t({.seq = seq, .dim = dim, .causal = causal}, Backend::emulated);
    t.g = {};
    REQUIRE(t.attempt());
    const int visible_tiles = causal ? 3 : 4;
    CHECK(t.traffic.global_bytes_read == (2 + 2 * visible_tiles) * tile_bytes);
    CHECK(t.traffic.global_bytes_written >= 2 * tile_bytes);
    CHECK(t.traffic.global_bytes_written <= 2 * tile_bytes + seq * sizeof(float));  // O and LSE
  }
}

TEST_CASE("emulator: a dense mask costs its visible tiles, and every read of it is counted") {
  constexpr int heads = 2, seq = 512, dim = 64;
  const auto traffic_with = [](auto value_of) {
    Trial t({.heads = heads, .seq = seq, .dim = dim}, Backend::emulated);
    t.g = {};
    t.set_bias(test::by_row_and_key, value_of);
    CHECK(cli::plan(t, Backend::emulated).workspace_bytes < seq * seq / 64);
    CHECK(t.failure() == "");
    return t.traffic;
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
