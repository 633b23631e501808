// The timer. Each function runs `work` and returns the milliseconds of each run, shortest first.
// Unless `runs` is given, there are enough of them for a steady median.
#pragma once
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <thread>

#include "support/common/text.h"

#ifdef FLASH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace flash {

inline double median(const std::vector<double>& sorted) {
  return (sorted[(sorted.size() - 1) / 2] + sorted[sorted.size() / 2]) / 2;
}

inline constexpr int fewest_host_runs = 3;

inline std::vector<double> host_times(const std::function<void()>& work,
                                      std::optional<int> runs = {}) {
  constexpr double enough_ms = 250;
  constexpr int most_runs = 1000;
  using Clock = std::chrono::steady_clock;
  std::vector<double> times;
  double total_ms = 0;
  while (std::ssize(times) < runs.value_or(total_ms < enough_ms ? most_runs : fewest_host_runs)) {
    const Clock::time_point start = Clock::now();
    work();
    times.push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
    total_ms += times.back();
  }
  std::ranges::sort(times);
  return times;
}

#ifdef FLASH_CUDA
inline void must(cudaError_t error, const char* doing) {
  if (error) give_up("the GPU failed while ", doing, ": ", cudaGetErrorString(error));
}

inline constexpr size_t flush_bytes = 256 << 20;  // several times the size of L2

// Before each run, zeroing `flush` evicts the inputs from L2. It also takes the GPU longer than the
// host needs to enqueue a run, so the GPU never waits for us.
inline std::vector<double> flushed_runs(const std::function<void()>& work, void* flush, int runs) {
  std::vector<cudaEvent_t> events(size_t{2} * runs);  // each run's start and stop
  for (cudaEvent_t& event : events) must(cudaEventCreate(&event), "making an event");
  for (size_t n = 0; n < events.size(); n += 2) {
    constexpr size_t ahead =
        6;  // events: with only a few runs queued, `work` is called at their pace
    if (n >= ahead) must(cudaEventSynchronize(events[n - ahead]), "timing");
    must(cudaMemsetAsync(flush, 0, flush_bytes), "flushing L2");
    must(cudaEventRecord(events[n]), "timing");
    work();
    must(cudaEventRecord(events[n + 1]), "timing");
  }
  must(cudaDeviceSynchronize(), "timing");
  std::vector<double> times;
  for (size_t n = 0; n < events.size(); n += 2) {
    float ms = 0;
    must(cudaEventElapsedTime(&ms, events[n], events[n + 1]), "timing");
    times.push_back(ms);
  }
  std::ranges::for_each(events, cudaEventDestroy);
  std::ranges::sort(times);
  return times;
}

// `work` enqueues on the default stream, or on streams that the default one waits for. A busy GPU
// reaches its power limit and slows down, so it idles first, and is timed briefly.
inline std::vector<double> gpu_times(const std::function<void()>& work,
                                     std::optional<int> runs = {}) {
  constexpr auto rest = std::chrono::milliseconds(100);
  constexpr double warm_up_ms = 5, measured_ms = 40;
  constexpr double flush_ms = 0.1;  // roughly; it keeps the shortest kernels to some hundred runs
  static std::chrono::steady_clock::time_point rested;

  void* flush = nullptr;
  must(cudaMalloc(&flush, flush_bytes), "allocating memory");
  const std::shared_ptr<void> owner(flush, cudaFree);
  std::this_thread::sleep_until(rested);
  std::vector<double> times = flushed_runs(work, flush, 1);
  const auto runs_in = [&](double ms) { return std::max(int(ms / (times[0] + flush_ms)), 1); };
  if (runs || times[0] < measured_ms) {
    times = flushed_runs(work, flush, runs_in(warm_up_ms));
    times = flushed_runs(work, flush, runs.value_or(runs_in(measured_ms)));
  }
  rested = std::chrono::steady_clock::now() + rest;
  return times;
}
#endif

}  // namespace flash
