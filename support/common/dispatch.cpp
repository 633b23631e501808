// flash.h's functions: choose a back end for a valid problem, and run it.
#include "support/common/backend.h"
#include "support/common/mask.h"
#include "support/common/validate.h"

#ifdef FLASH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace flash {
namespace {

using std::to_string;

Status find_gpu() {
#ifdef FLASH_CUDA
  int device = 0, major = 0, minor = 0;
  if (const cudaError_t error = cudaGetDevice(&device); error != cudaSuccess) {
    return {Status::no_device, std::string("no usable GPU: ") + cudaGetErrorString(error)};
  }
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  const int sm = 10 * major + minor;
  if (sm >= 75) return {};
  return {Status::no_device, "the kernels need sm_75, and this GPU is sm_" + to_string(sm) +
                                 ": only the CPU can be used"};
#else
  return {Status::no_device, "flash was built without nvcc: use the cpu back end, or rebuild"};
#endif
}

// With one row a head, as in decoding, the query heads that share a kv head become the rows of one
// head. K and V are then read once for them all. LSE's layout is the same either way.
Attention heads_as_rows(Attention p) {
  const int group = p.heads / p.kv_heads;
  if (p.seq > 1 || group == 1 || p.ranges.data || p.cu_seqlens_q) return p;
  const auto fold = [&](auto&... view) { ((view.row = view.head, view.head *= group), ...); };
  fold(p.q, p.o, p.bias, p.bias16, p.hidden);
  p.heads = p.kv_heads;
  p.seq = group;
  p.causal = false;  // the last row sees every key
  return p;
}

// Plans or runs one pass on one back end.
template <class Problem>
void run_on(Backend backend, Call& call, Problem p, const auto&... g) {
  constexpr bool is_attention = std::is_same_v<Problem, Attention>;
  if constexpr (is_attention && sizeof...(g) == 0) p = heads_as_rows(p);
  if (backend == Backend::cpu) return cpu::run_pass(call, p, g...);
  if (backend == Backend::emulated) return emulated::run_pass(call, p, g...);
#ifdef FLASH_CUDA
  if (backend == Backend::cuda) return gpu::run_pass(call, p, g...);
#endif
  if constexpr (is_attention) {
    const bool simple = backend == Backend::simple;
    if (simple && !call.launch.on_gpu) return emulated::simple::run_pass(call, p, g...);
#ifdef FLASH_CUDA
    if (simple) return gpu::simple::run_pass(call, p, g...);
#endif
#ifdef FLASH_HOPPER
    if (backend == Backend::hopper) return gpu::hopper::run_pass(call, p, g...);
#endif
  }
  call.fail(Status::no_device, "hopper is not in this build: make ARCH=90a");
}

// Wrong cu_seqlens are refused where the host can read them. On a GPU that would mean waiting, so a
// kernel after the pass makes its results NaN instead.
void run_checking_sequences(Backend backend, Call& call, const Attention& p, const auto&... g) {
  for (int s = 0; p.cu_seqlens_q && backend == Backend::cpu && s < p.sequences; s++) {
    if (is_in_order(p, s)) continue;
    return call.fail(Status::bad_input, "cu_seqlens are wrong at sequence " + to_string(s) +
                                            ": they must rise, from 0 to at most seq or seq_k");
  }
  run_on(backend, call, p, g...);
  if (p.cu_seqlens_q && backend == Backend::emulated) emulated::check_sequences(p, call, g...);
#ifdef FLASH_CUDA
  if (p.cu_seqlens_q && call.launch.on_gpu) gpu::check_sequences(p, call, g...);
#endif
}
void run_checking_sequences(Backend backend, Call& call, const Softmax& p, const auto&... g) {
  run_on(backend, call, p, g...);
}

// Asks one back end whether it takes the problem, and how much workspace it wants.
template <class Problem>
Plan ask(Backend backend, std::string why, Call call, const Problem& p, const auto&... g) {
  const bool simple = backend == Backend::simple, hopper = backend == Backend::hopper;
  if (std::is_same_v<Problem, Softmax> && (simple || hopper)) {
    const std::string name = simple ? "simple" : "hopper";
    return {{Status::bad_input, "softmax has no " + name + " back end: use cuda"}};
  }
  const bool needs_gpu = backend == Backend::cuda || hopper || (simple && call.launch.on_gpu);
  if (needs_gpu) call.status = find_gpu();
  if (needs_gpu != call.launch.on_gpu) {
    call.fail(Status::bad_input, needs_gpu ? "cuda and hopper need their tensors on the GPU"
                                           : "cpu and emulated need their tensors on the host");
  }
  if (call.status) run_on(backend, call, p, g...);
  const size_t room_to_align = call.workspace_used ? Call::alignment : 0;
  return {call.status, backend, std::move(why), call.workspace_used + room_to_align};
}

template <class Problem>
Plan choose(const Launch& launch, bool only_planning, const Problem& p, const auto&... g) {
  Validator check{p.dtype, only_planning};
  check.problem(p, g...);
  if (!check.status) return {check.status};
  const Call call{launch};
  if (launch.backend != Backend::automatic) return ask(launch.backend, "asked for", call, p, g...);
  if (!launch.on_gpu) return ask(Backend::cpu, "the tensors are on the host", call, p, g...);
#ifdef FLASH_HOPPER
  if constexpr (std::is_same_v<Problem, Attention>) {
    Plan best = ask(Backend::hopper, "the fastest back end", call, p, g...);
    if (!best.status) return ask(Backend::cuda, best.status.message, call, p, g...);
    if (p.seq > 32 || p.seq_k > 32) return best;  // hopper's tiles are at least 64 × 64
    return ask(Backend::cuda, "its tiles suit short sequences", call, p, g...);
  }
#endif
  return ask(Backend::cuda, "the only GPU back end for this call", call, p, g...);
}

Status run(const Launch& launch, const auto&... problem) {
  const Plan chosen = choose(launch, /*only_planning=*/false, problem...);
  if (!chosen.status) return chosen.status;
  if (chosen.workspace_bytes > (launch.workspace ? launch.workspace_bytes : 0)) {
    return {Status::bad_input, "the workspace is too small: this call needs " +
                                   to_string(chosen.workspace_bytes) + " bytes"};
  }
  Call call{launch, false};
  call.workspace_used = -reinterpret_cast<uintptr_t>(launch.workspace) % Call::alignment;
  run_checking_sequences(chosen.backend, call, problem...);
  return call.status;
}

}  // namespace

Plan plan_forward(const Attention& p, const Launch& launch) { return choose(launch, true, p); }
Plan plan_forward(const Softmax& p, const Launch& launch) { return choose(launch, true, p); }
Plan plan_backward(const Attention& p, const Gradients& g, const Launch& launch) {
  return choose(launch, true, p, g);
}

Status forward(const Attention& p, const Launch& launch) { return run(launch, p); }
Status forward(const Softmax& p, const Launch& launch) { return run(launch, p); }
Status backward(const Attention& p, const Gradients& g, const Launch& launch) {
  return run(launch, p, g);
}
Status backward(const Softmax& p, const SoftmaxGradients& g, const Launch& launch) {
  return run(launch, p, g);
}

}  // namespace flash
