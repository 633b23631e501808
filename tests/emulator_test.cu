// The emulator itself: it computes what a GPU would, counts rightly, and exposes faulty kernels.
#include <doctest/doctest.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "support/gpu/gpu.cuh"

namespace flash::emulated {
namespace {

constexpr int threads = 2 * warp_size;

struct Shared {
  float values[warp_size * warp_size];
};

struct Outcome {
  Status status;
  Traffic traffic;
  std::vector<float> out = std::vector<float>(size_t{2} * threads);

  bool has_nan() const {
    return std::any_of(out.begin(), out.end(), [](float x) { return std::isnan(x); });
  }
  bool reports(const char* cause) const { return status.message.find(cause) != std::string::npos; }
};

// Runs two blocks of two warps, on the input 0, 1, 2, ...
Outcome run(void (*kernel)(const float*, float*, int), int option) {
  alignas(float4) float in[4 * threads];
  std::iota(std::begin(in), std::end(in), 0.0F);
  Outcome outcome;
  Call call = {.launch = {.traffic = &outcome.traffic}, .planning = false};
  launch(kernel, {2, threads, sizeof(Shared)}, call, +in, outcome.out.data(), option);
  outcome.status = call.status;
  return outcome;
}

int thread_in_grid() { return int(blockIdx.x * blockDim.x + threadIdx.x); }

void exchange(const float* in, float* out, int) {
  float sum = load_global(in + threadIdx.x);
  for (int step = 1; step < warp_size; step *= 2) sum += __shfl_xor_sync(all_lanes, sum, step);
  const unsigned votes = __ballot_sync(all_lanes, lane() % 4 == 2);
  const int neighbour = __shfl_sync(all_lanes, lane(), lane() + 1);
  store_global(out + thread_in_grid(), sum + float(__popc(votes) + __ffs(votes) + neighbour));
}

TEST_CASE("emulator: shuffles and votes stay within a warp, and global bytes are counted") {
  const Outcome outcome = run(exchange, 0);
  REQUIRE(outcome.status);
  CHECK(outcome.out[0] == 496 + 8 + 3 + 1);
  CHECK(outcome.out[2 * threads - 1] == 1520 + 8 + 3 + 0);
  CHECK(outcome.traffic.global_bytes_read == 2 * threads * 4);
  CHECK(outcome.traffic.global_bytes_written == 2 * threads * 4);
}

void strided_store(const float*, float*, int stride) {
  store_shared(&shared_memory<Shared>().values[lane() * stride], 1);
}

void strided_wide_store(const float*, float*, int stride) {
  store_shared(reinterpret_cast<float4*>(&shared_memory<Shared>().values[lane() * stride]), {});
}

TEST_CASE("emulator: bank conflicts") {
  const int warps = 4;
  CHECK(run(strided_store, 1).traffic.shared_accesses == warps);
  CHECK(run(strided_store, 0).traffic.bank_conflicts == 0);
  CHECK(run(strided_store, 1).traffic.bank_conflicts == 0);
  CHECK(run(strided_store, 2).traffic.bank_conflicts == warps);
  CHECK(run(strided_store, 32).traffic.bank_conflicts == warps * 31);
  CHECK(run(strided_store, 33).traffic.bank_conflicts == 0);
  CHECK(run(strided_wide_store, 4).traffic.bank_conflicts == 0);
  CHECK(run(strided_wide_store, 32).traffic.bank_conflicts == warps * 4 * 7);
}

enum Omission { nothing, the_wait, barrier_before_reading, barrier_after_reading };

// Twice over, the first warp alone fetches values, and both warps read them.
void staged_sum(const float* in, float* out, int omitted) {
  float* staged = shared_memory<Shared>().values;
  for (int round = 0; round < 2; ++round) {
    if (warp() == 0) copy_async(staged + 4 * lane(), in + 4 * (round * warp_size + lane()));
    commit_copies();
    if (omitted != the_wait) wait_for_copies();
    if (omitted != barrier_before_reading) __syncthreads();
    out[thread_in_grid()] += load_shared(staged + threadIdx.x);
    if (omitted != barrier_after_reading) __syncthreads();
  }
}

TEST_CASE("emulator: a missing wait or barrier gives a wrong answer") {
  CHECK(run(staged_sum, nothing).out[5] == 5 + 133);
  CHECK(!run(staged_sum, nothing).has_nan());
  CHECK(run(staged_sum, the_wait).has_nan());
  CHECK(run(staged_sum, barrier_before_reading).has_nan());
  CHECK(run(staged_sum, barrier_after_reading).out != run(staged_sum, nothing).out);
}

TEST_CASE("emulator: a wait lands only the older groups, and never another block's copies") {
  const float4 source = {1, 1, 1, 1};
  constexpr int blocks = 200;  // so that each CPU thread runs several
  std::vector<std::string> landed(blocks);
  const auto kernel = [&] {
    auto& chunks = shared_memory<float4[3]>();
    const auto look = [&] {
      for (const float4& chunk : chunks) landed[blockIdx.x] += std::isnan(chunk.x) ? '-' : 'x';
    };
    commit_copies();
    wait_for_copies();
    look();
    for (float4& chunk : chunks) {
      commit_copies();
      copy_async(&chunk, &source);
    }
    wait_for_copies<1>();
    look();
    wait_for_copies();  // the last copy is in no group, and is still in flight at the end
    look();
  };
  REQUIRE(run_grid({blocks, 1, sizeof(float4[3])}, nullptr, kernel));
  CHECK(std::ranges::count(landed, "---x--xx-") == blocks);
}

void early_return(const float*, float*, int staying) {
  if (int(threadIdx.x) >= staying) return;
  __syncthreads();
}

TEST_CASE("emulator: faults are reported") {
  CHECK(run(early_return, threads).status);
  CHECK(run(early_return, warp_size).reports("not all threads reach a barrier"));
  CHECK(run(early_return, 5).reports("not all lanes"));
  CHECK(run(early_return, 5).reports("emulator_test.cu"));
  CHECK(run(strided_store, 64).reports("outside shared memory"));
  CHECK(run(strided_wide_store, 1).reports("misaligned"));
  const auto multiply = [] {
    float c[4] = {};
    mma<bf16>(c, {}, 0, 0);
  };
  CHECK(run_grid({1, warp_size}, nullptr, multiply));
  CHECK(run_grid({1, 31}, nullptr, multiply).message.ends_with("need all 32 lanes of a warp"));
}

TEST_CASE("emulator: grids and blocks have three dimensions, and a last warp may be partial") {
  std::vector<unsigned> seen(size_t{2} * 3 * 2 * 5 * 3 * 3);
  const auto kernel = [&] {
    const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    __syncthreads();
    seen[block * 45 + thread] += __ballot_sync(all_lanes, true);
  };
  REQUIRE(run_grid({{2, 3, 2}, {5, 3, 3}}, nullptr, kernel));
  for (size_t n = 0; n < seen.size(); ++n) REQUIRE(seen[n] == (n % 45 < 32 ? all_lanes : 0x1fff));
  CHECK(!run_grid({1, {32, 33}}, nullptr, [] {}));
  CHECK(!run_grid({{1, 65536}, 32}, nullptr, [] {}));
  CHECK(!run_grid({0, 32}, nullptr, [] {}));
}

TEST_CASE("emulator: shuffles keep to their masks and widths") {
  int first_of_eight[warp_size], from_partner[warp_size], from_outside[warp_size];
  const auto kernel = [&] {
    const unsigned my_half = lane() < 16 ? 0xffff : 0xffff0000;
    for (int n = 0; n < lane() / 16; ++n) __syncwarp(my_half);  // the halves fall out of step
    first_of_eight[lane()] = __shfl_sync(my_half, lane(), 0, 8);
    from_outside[lane()] = __shfl_sync(my_half, lane(), 3);
    from_partner[lane()] = __shfl_xor_sync(all_lanes, lane(), 8, 8);
  };
  REQUIRE(run_grid({1, warp_size}, nullptr, kernel));
  for (int lane = 0; lane < warp_size; ++lane) {
    CHECK(first_of_eight[lane] == lane / 8 * 8);
    CHECK(from_outside[lane] == (lane < 16 ? 3 : -1));
    CHECK(from_partner[lane] == (lane & ~8));
  }
  CHECK(!run_grid({1, warp_size}, nullptr, [] { __syncwarp(0xffff); }));
}

TEST_CASE("emulator: threads that have returned are not waited for, if that is allowed") {
  unsigned votes = 0;
  const auto kernel = [&] {
    if (threadIdx.x >= 5) return;
    __syncthreads();
    votes = __ballot_sync(all_lanes, true);
  };
  const auto shuffle_first = [&] {
    if (threadIdx.x < 3) votes = __ballot_sync(all_lanes, true);
  };
  settings.may_return_early = true;
  CHECK(run_grid({1, threads}, nullptr, kernel));
  CHECK(votes == 0b11111);
  CHECK(run_grid({1, threads}, nullptr, shuffle_first));
  CHECK(votes == 0b111);
  settings.may_return_early = false;
  CHECK(!run_grid({1, threads}, nullptr, shuffle_first));
}

}  // namespace
}  // namespace flash::emulated
