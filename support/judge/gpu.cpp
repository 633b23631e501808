// The judge's device when there is a GPU: guard bytes around each array, and timing beside ours.
#ifdef FLASH_CUDA
#include <map>

#include "support/common/numbers.h"
#include "support/common/timer.h"
#include "support/judge/job.h"

namespace flash_judge {
namespace {

// Guard bytes are NaN in every dtype, so a stray read spoils the result and a stray write shows.
constexpr size_t guard_bytes = 256 << 10;
constexpr char guard_byte = char(0xff);

std::map<std::string, std::span<char>> arrays;  // the newest of each name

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

void check_guards() {
  for (const auto& [name, array] : arrays) {
    std::vector<char> guards(2 * guard_bytes);
    copy(guards.data(), array.data() - guard_bytes, guard_bytes);
    copy(guards.data() + guard_bytes, array.data() + array.size(), guard_bytes);
    if (guards == std::vector(guards.size(), guard_byte)) continue;
    fail("It wrote outside " + name,
         "The last tile is not guarded. No row past seq may be stored.");
  }
}

// Events time only the default stream. Calls made back to back, with a wait for the whole device
// after them, are otherwise no slower, so they show any work that goes to other streams.
double time_ms(const std::function<void()>& call) try {
  constexpr int calls = 8;
  const auto work = [&] {
    set_watchdog(1);
    call();
  };
  const double on_default_stream = flash::median(flash::gpu_times(work));
  const auto back_to_back = [&] {
    for (int n = 0; n < calls; ++n) work();
    must(cudaDeviceSynchronize());
  };
  return std::max(on_default_stream, flash::host_times(back_to_back, 2)[0] / calls);
} catch (const flash::Failure& failure) {
  must(cudaGetLastError());
  fail(failure.what(), "The GPU is full, or in use.");
}

// Ours reads the same inputs, and has outputs of its own.
double our_ms(bool backward, const Arguments& a) {
  const int64_t head = int64_t{a.seq} * a.dim;
  const auto dtype = flash::Dtype(kernel.dtype);
  const auto in = [&](void* data) { return flash::Input{data, 0, head, a.dim, 1}; };
  const auto out = [&] {
    return flash::Output{gpu_bytes(a.heads * head * size_of(dtype)), 0, head, a.dim, 1};
  };
  flash::Attention p = {1,     a.heads, a.heads, a.seq,   a.seq,   a.dim, a.dim,
                        dtype, a.scale, in(a.q), in(a.k), in(a.v), out()};
  p.lse = reinterpret_cast<float*>(gpu_bytes(sizeof(float) * a.heads * a.seq));
  p.causal = a.causal;
  const flash::Gradients g =
      backward ? flash::Gradients{in(a.d_o), out(), out(), out()} : flash::Gradients{};
  flash::Launch launch = {.on_gpu = true};
  launch.workspace_bytes = std::max(plan_forward(p, launch).workspace_bytes,
                                    backward ? plan_backward(p, g, launch).workspace_bytes : 0);
  launch.workspace = gpu_bytes(launch.workspace_bytes + 1);
  const auto call = [&](bool is_backward) {
    const flash::Status status = is_backward ? flash::backward(p, g, launch) : forward(p, launch);
    if (!status) fail("Our own kernel did not run: " + status.message, "This is not your fault.");
  };
  call(false);
  return time_ms([&] { call(backward); });
}

}  // namespace

void* allocate(const char* name, size_t elements, int element_bytes, bool /*is_input*/) {
  const size_t bytes = elements * element_bytes;
  arrays[name] = {gpu_bytes(guard_bytes + bytes + guard_bytes) + guard_bytes, bytes};
  return arrays[name].data();
}

void copy(void* to, const void* from, size_t bytes) {
  must(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
  must(cudaDeviceSynchronize());
}

std::string run(bool backward, const Arguments& arguments, Measures* measures) {
  const auto call = [&] { (backward ? kernel.backward : kernel.forward)(arguments); };
  if (measures) measures->ms = time_ms(call);
  if (!measures) call();
  must(cudaGetLastError());
  must(cudaDeviceSynchronize());
  check_guards();
  if (measures) measures->our_ms = our_ms(backward, arguments);
  return "";
}

}  // namespace flash_judge
#endif
