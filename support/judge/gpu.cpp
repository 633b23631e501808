// The judge's device when there is a GPU: guard bytes around each array, and timing beside ours.
#ifdef FLASH_CUDA
#include <cuda_runtime_api.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "support/judge/judge.h"
#include "flash.h"

namespace flash_judge {
namespace {

// Guard bytes are NaN in every dtype, so a stray read spoils the result and a stray write shows.
constexpr size_t guard_bytes = 256 << 10;
constexpr char guard_byte = char(0xff);

struct Allocation {
  std::string name;
  char* data;
  size_t bytes;
  bool is_input;
};
std::vector<Allocation> allocations;  // the newest of each name

void must(cudaError_t error) {
  if (error == cudaSuccess) return;
  const char* cause =
      "A launch or a call of the runtime was refused: see the limits on threads, "
      "registers and shared memory. Over 48 KB needs cudaFuncSetAttribute.";
  if (error == cudaErrorIllegalAddress) cause = "An index is far out of range.";
  if (error == cudaErrorMisalignedAddress) cause = "A vector access is not aligned to its size.";
  if (error == cudaErrorAssert) cause = "An assert failed. Its message is above.";
  if (error == cudaErrorMemoryAllocation) cause = "The GPU is full. Lower --seq or --heads.";
  if (error == cudaErrorNoDevice || error == cudaErrorInsufficientDriver) {
    cause = "The GPU cannot be used, through no fault of the kernel. --emulator does without it.";
  }
  fail(std::string("CUDA reports: ") + cudaGetErrorString(error), cause);
}

char* gpu_bytes(size_t bytes) {
  void* data = nullptr;
  must(cudaMalloc(&data, bytes));
  must(cudaMemset(data, guard_byte, bytes));
  return static_cast<char*>(data);
}

std::vector<char> download(const char* from, size_t bytes) {
  std::vector<char> host(bytes);
  copy(host.data(), from, bytes);
  return host;
}

std::vector<char> contents_if_input(const Allocation& array) {
  return download(array.data, array.is_input ? array.bytes : 0);
}

void check_guards(const Allocation& array) {
  for (const char* guard : {array.data - guard_bytes, array.data + array.bytes}) {
    if (download(guard, guard_bytes) == std::vector<char>(guard_bytes, guard_byte)) continue;
    fail("It wrote outside " + array.name,
         "The last tile is not guarded. A row at or past seq must not be stored.");
  }
}

// The median time of `work` on the default stream. Clearing a large buffer first empties L2, and
// keeps the GPU busy while the host launches.
double median_ms(auto work) {
  constexpr size_t flush_bytes = 256 << 20, most_runs = 21;
  constexpr float enough_ms = 300;
  static char* const flush = gpu_bytes(flush_bytes);
  cudaEvent_t start = nullptr, stop = nullptr;
  must(cudaEventCreate(&start));
  must(cudaEventCreate(&stop));
  std::vector<float> times;
  while (times.size() < most_runs && std::reduce(times.begin(), times.end()) < enough_ms) {
    start_watchdog();
    must(cudaMemsetAsync(flush, 0, flush_bytes));
    must(cudaEventRecord(start));
    work();
    must(cudaEventRecord(stop));
    must(cudaDeviceSynchronize());
    must(cudaEventElapsedTime(&times.emplace_back(), start, stop));
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

double our_ms(bool backward, const Arguments& a) {
  const int64_t head = int64_t{a.seq} * a.dim;
  const auto in = [&](void* data) { return flash::Input{data, 0, head, a.dim, 1}; };
  const auto out = [&](void* data) { return flash::Output{data, 0, head, a.dim, 1}; };
  flash::Attention p = {1, a.heads, a.heads, a.seq, a.seq, a.dim, a.dim};
  p.dtype = flash::Dtype(kernel.dtype);
  p.scale = a.scale;
  p.q = in(a.q);
  p.k = in(a.k);
  p.v = in(a.v);
  p.o = out(a.o);
  p.lse = static_cast<float*>(a.lse);
  p.causal = a.causal;
  const flash::Gradients g = {in(a.d_o), out(a.dq), out(a.dk), out(a.dv)};
  flash::Launch launch = {.on_gpu = true};
  const flash::Plan plan = backward ? plan_backward(p, g, launch) : plan_forward(p, launch);
  launch.workspace_bytes = plan.workspace_bytes;
  launch.workspace = gpu_bytes(plan.workspace_bytes + 1);
  return median_ms([&] {
    const flash::Status status = backward ? flash::backward(p, g, launch) : forward(p, launch);
    if (!status) fail("Our own kernel did not run: " + status.message, "This is not your fault.");
  });
}

}  // namespace

const bool is_gpu = true;

void* allocate(const char* name, size_t elements, int element_bytes, bool is_input) {
  std::erase_if(allocations, [&](const Allocation& old) { return old.name == name; });
  const size_t bytes = elements * element_bytes;
  char* data = gpu_bytes(guard_bytes + bytes + guard_bytes) + guard_bytes;
  allocations.push_back({name, data, bytes, is_input});
  return data;
}

void copy(void* to, const void* from, size_t bytes) {
  must(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
  must(cudaDeviceSynchronize());
}

std::string run(bool backward, const Arguments& arguments, Measures* measures) {
  const Pass pass = backward ? kernel.backward : kernel.forward;
  std::vector<std::vector<char>> before;
  before.reserve(allocations.size());
  for (const Allocation& array : allocations) before.push_back(contents_if_input(array));
  pass(arguments);
  must(cudaGetLastError());
  must(cudaDeviceSynchronize());
  for (size_t i = 0; i < allocations.size(); ++i) {
    check_guards(allocations[i]);
    if (contents_if_input(allocations[i]) == before[i]) continue;
    fail("It changed " + allocations[i].name, "Inputs must be left as they are.");
  }
  if (!measures) return "";

  // Timing overwrites the outputs, so those of the run above are put back to be judged.
  for (size_t i = 0; i < allocations.size(); ++i) {
    if (!allocations[i].is_input) before[i] = download(allocations[i].data, allocations[i].bytes);
  }
  measures->ms = median_ms([&] { pass(arguments); });
  measures->our_ms = our_ms(backward, arguments);
  for (size_t i = 0; i < allocations.size(); ++i) {
    copy(allocations[i].data, before[i].data(), before[i].size());
  }
  return "";
}

}  // namespace flash_judge
#endif
