// Inline PTX under the emulator's monitor: each instruction beside a GPU's, and then the library's
// hopper back end. emulator.mk builds both of those for these tests alone.
#include <cstring>

#include "support/common/backend.h"
#include "support/emulator/monitor.h"
#include "tests/cases.h"
#include "tests/instructions.h"

namespace flash::test {
namespace {

std::string failure_of(const emulated::Monitor& monitor) {
  return monitor.fault ? monitor.fault->what + ". " + monitor.fault->cause : "";
}

#ifdef FLASH_HOPPER
TEST_CASE("emulator: each instruction gives what a GPU's does" *
          doctest::skip(!is_present(Backend::hopper))) {
  const emulated::Monitor monitor;
  const auto real = gpu::run_instructions(4), ours = emulated::run_instructions(4);
  REQUIRE(real.size() == ours.size());
  REQUIRE(!ours.empty());
  for (size_t n = 0; n < ours.size(); ++n) {
    const auto agree = [tolerance = ours[n].tolerance](uint32_t a, uint32_t b) {
      const float x = std::bit_cast<float>(a), y = std::bit_cast<float>(b);
      return a == b || std::fabs(x - y) < tolerance * std::max(std::fabs(x), 0x1p-10F);
    };
    const auto [on_gpu, emulated] = std::ranges::mismatch(real[n].words, ours[n].words, agree);
    if (on_gpu == std::end(real[n].words)) continue;
    FAIL_CHECK("instructions.cu:", ours[n].line, ", result ", n, ", thread ",
               on_gpu - real[n].words, ": a GPU gives ", *on_gpu, ", the emulator ", *emulated);
  }
}
#endif

TEST_CASE("emulator: a missing barrier, fence or wait of Hopper's is named, with its lines") {
  std::string all;
  leave_out_each_barrier(
      [&] {
        const emulated::Monitor monitor;
        emulated::run_instructions(2);
        const std::string failure = failure_of(monitor);
        CHECK((failure.empty() || failure.find("instructions.cu:") != std::string::npos));
        all += failure + "\n";
        return failure;
      },
      16);
  INFO(all);
  for (const char* cause :
       {"A fence.proxy.async is missing", "A wgmma.fence is missing", "the cp.async has not landed",
        "still in flight when its accumulator is used", "the TMA load may not have landed",
        "the TMA store may still be running", "overwritten while it is still being read",
        "A deadlock: warps 0 to 3 wait for an mbarrier", "(called from instructions.cu:"}) {
    CHECK(all.find(cause) != std::string::npos);
  }
}

// The workspace is the monitor's own memory, so that races between blocks show too.
void run_hopper(const Trial& trial, const auto&... gradients) {
  const emulated::Monitor monitor;
  Call call;
  emulated::hopper::run_pass(call, trial.p, gradients...);
  const size_t bytes = call.workspace_used;
  void* workspace = emulated::allocate("the workspace", bytes, 1, false);
  call = {.launch = {.workspace = workspace, .workspace_bytes = bytes}, .planning = false};
  emulated::hopper::run_pass(call, trial.p, gradients...);
  emulated::deallocate(workspace);
  REQUIRE(failure_of(monitor) == "");
  REQUIRE(call.status.message == "");
}

// With few SMs, each block takes many work tiles. With many, the keys are split among blocks.
void expect_hopper_right(int sms, const Trial& trial) {
  const int usual = std::exchange(emulated::settings.multiprocessors, sms);
  run_hopper(trial);
  run_hopper(trial, trial.g);
  emulated::settings.multiprocessors = usual;
  expect_right(trial);
}
void expect_hopper_right(int sms, const std::vector<Case>& cases) {
  for_each_case(cases, Backend::emulated,
                [&](const Trial& trial) { expect_hopper_right(sms, trial); });
}

TEST_CASE("emulated hopper: both head sizes and both masks, with ragged lengths") {
  std::vector<Case> cases;
  for (const int dim : {64, 128}) {
    for (const bool causal : {false, true}) {
      cases.push_back(
          {.heads = 2, .kv_heads = 1, .seq = 141, .seq_k = 267, .dim = dim, .causal = causal});
      // Rows this long take the backward that adds up dQ in global memory.
      cases.push_back({.heads = 2, .seq = 77, .seq_k = 841, .dim = dim, .causal = causal});
    }
  }
  expect_hopper_right(2, cases);
}

TEST_CASE("emulated hopper: split keys, long rows, and each kind of mask") {
  expect_hopper_right(8, {{.seq = 5, .seq_k = 1100}});
  expect_hopper_right(16, {{.heads = 2, .kv_heads = 1, .seq = 460, .seq_k = 390, .dim = 128}});
  expect_hopper_right(2, {{.seq = 135, .seq_k = 2130, .causal = true},
                          {.heads = 7, .seq = 20, .seq_k = 790},
                          {.seq = 150, .range_columns = 2},
                          {.seq = 152, .bias = Varies::everywhere, .bias16 = true},
                          {.seq = 150, .dim = 128, .bias = Varies::by_head_and_key},
                          {.seq = 200, .causal = true, .sequences = 3},
                          {.seq = 780, .causal = true, .sequences = 2}});
}

TEST_CASE("emulated hopper: few rows with grouped heads, and steep scores") {
  const std::vector<Case> cases = {
      {.heads = 8, .kv_heads = 2, .seq = 4, .seq_k = 1100, .causal = true},
      {.heads = 7, .kv_heads = 1, .seq = 19, .seq_k = 140, .dim = 128, .causal = true},
      {.heads = 9, .kv_heads = 3, .seq = 13, .seq_k = 330, .dim = 128, .causal = true},
      {.heads = 3, .kv_heads = 1, .seq = 5, .seq_k = 300, .range_columns = 2, .hidden = by_key},
      {.seq = 70, .seq_k = 600, .causal = true, .rise = 10},
      {.seq = 70, .seq_k = 600, .dim = 128, .rise = -10, .sink = 14}};
  expect_hopper_right(8, cases);
}

// The first rows see only padding, so their LSE is huge. The last case takes the fused backward.
TEST_CASE("emulated hopper: left padding in a float mask") {
  for (const auto& [c, varies] : {std::pair<Case, Varies>{{.seq = 150}, by_row_and_key},
                                  {{.seq = 150, .dim = 128, .causal = true}, by_key},
                                  {{.seq = 70, .seq_k = 450, .causal = true}, by_key}}) {
    Trial trial(c, Backend::emulated);
    const int first_real = trial.p.seq_k - 30, shift = trial.p.seq_k - trial.p.seq;
    const bool dense = varies == by_row_and_key;
    trial.set_bias(varies, [&](int row, int key) {
      return key < first_real || (dense && key > row + shift) ? -1e9F : 0;
    });
    expect_hopper_right(2, trial);
  }
}

}  // namespace
}  // namespace flash::test
