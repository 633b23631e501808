// What a back end is given, and what it must provide. It sees only problems that are valid.
#pragma once
#include <string>
#include <utility>

#include "flash.h"
#include "support/common/numbers.h"

namespace flash {

// A back end runs twice for each call. The first time it only plans: it takes its workspace, which
// is just counted, and may refuse. So the size that we ask for cannot drift from the size we use.
// The same code serves both runs, because the GPU's `launch` and the CPU's `parallel_for` do
// nothing unless the call is running.
struct Call {
  static constexpr size_t alignment = 256;

  Launch launch;
  bool planning = true;
  size_t workspace_used = 0;
  Status status = {};

  bool running() const { return !planning && status; }

  // Keeps the first failure; kernels launched after it do nothing.
  void fail(Status::Code code, std::string message) {
    if (status) status = {code, std::move(message)};
  }

  // Uninitialised room for `count` Ts, or null if the call is not running.
  template <class T>
  T* take(size_t count) {
    const size_t offset = workspace_used;
    workspace_used += ceil_div(count * sizeof(T), alignment) * alignment;
    if (!planning && workspace_used > launch.workspace_bytes) {
      fail(Status::device_error, "a back end took more workspace than it planned: this is a bug");
    }
    if (!running()) return nullptr;
    return reinterpret_cast<T*>(static_cast<char*>(launch.workspace) + offset);
  }
};

// `gpu` is support/gpu/ and softmax.cu as nvcc compiles them, which is the cuda back end.
// `emulated` is the same files as the C++ compiler does. `hopper` and `simple` have only attention.
// `run_pass` gives both passes one name: the backward is the one that has gradients.
// `check_sequences` follows a pass in a kernel, and makes its results NaN if cu_seqlens are wrong.
#define DECLARE_BACK_END(name)                                                      \
  namespace name {                                                                  \
  void forward(const Attention& p, Call& call);                                     \
  void backward(const Attention& p, const Gradients& g, Call& call);                \
  void forward(const Softmax& p, Call& call);                                       \
  void backward(const Softmax& p, const SoftmaxGradients& g, Call& call);           \
  void check_sequences(const Attention& p, Call& call, const Gradients& g = {});    \
  void run_pass(Call& call, const auto& p) { forward(p, call); }                    \
  void run_pass(Call& call, const auto& p, const auto& g) { backward(p, g, call); } \
  }
DECLARE_BACK_END(cpu)
DECLARE_BACK_END(gpu)
DECLARE_BACK_END(emulated)
DECLARE_BACK_END(gpu::hopper)
DECLARE_BACK_END(emulated::hopper)
DECLARE_BACK_END(gpu::simple)
DECLARE_BACK_END(emulated::simple)

}  // namespace flash
