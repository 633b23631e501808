// Short ways for a test to make a workload and run it:
//
//   auto w = random_workload(Attention{.heads = 4, .seq = 100, .seq_k = 130, .dim = 64});
//   Status status = run(w, Backend::cuda);
//   Check check = check_outputs(w.p, w.g);
#pragma once
#include "support/check/check.h"
#include "support/cli/staged.h"

namespace flash::cli {

inline double gpu_bytes_free() { return find_gpu().bytes_free(); }
inline Buffer gpu_allocate(size_t bytes) { return find_gpu().allocate(bytes); }
inline void gpu_copy(void* to, const void* from, size_t bytes) {
  find_gpu().copy(static_cast<char*>(to), static_cast<const char*>(from), bytes, nullptr);
}

inline void set(const Tensor& t, int batch, int head, int row, int column, float x) {
  with_type(t.dtype,
            [&]<class T>(T) { *address<T>(t.view, batch, head, row, column) = round_to<T>(x); });
}

template <class T>
View<const T> array_of(Memory& memory, Shape shape, const std::vector<T>& values) {
  return memory.array<T>(shape, [&](T* data) { std::ranges::copy(values, data); });
}

struct AttentionTensors {
  Tensor q, k, v, o, lse, d_o, dq, dk, dv;  // lse has one column
};
struct SoftmaxTensors {
  Tensor x, y, dy, dx;
};
inline AttentionTensors tensors_of(Attention p, Gradients g) {
  const std::vector<Slot> s = slots_of(p, g);  // which lists dO with the inputs
  return {s[0].tensor, s[1].tensor, s[2].tensor, s[4].tensor, s[5].tensor,
          s[3].tensor, s[6].tensor, s[7].tensor, s[8].tensor};
}
inline SoftmaxTensors tensors_of(Softmax p, SoftmaxGradients g) {
  const std::vector<Slot> s = slots_of(p, g);
  return {s[0].tensor, s[2].tensor, s[1].tensor, s[3].tensor};
}

// Judges the outputs that `p` and `g` point to.
Check check_outputs(auto p, auto g, const CheckOptions& options = {}) {
  if (!has_backward(g)) g = {};
  std::vector<Candidate> outputs;
  for (const Slot& slot : slots_of(p, g)) {
    if (slot.is_output()) outputs.push_back({slot.tensor.input(), slot.tensor.dtype});
  }
  return check_outputs(p, g, outputs, options);
}

// The rows of `patterns`. patterns_test.cpp checks that each name means what it says.
enum class Pattern : uint8_t {
  full,
  causal,
  sliding_window,
  causal_document,
  document,
  share_question,
  global_sliding_window,
  causal_blockwise,
  prefix_lm_document,
  prefix_lm_causal,
  qk_sparse,
  random_eviction,
};
inline void add_pattern(AttentionWorkload& w, Pattern pattern, const PatternSizes& sizes = {}) {
  add_pattern(w, patterns[size_t(pattern)], sizes);
}

// The sizes, dtype and flags of `shape`, with normal(0, 1) inputs and outputs full of NaN.
// An unset scale becomes 1 / sqrt(dim).
inline AttentionWorkload random_workload(const Attention& shape, uint64_t seed = 0,
                                         Layout layout = Layout::bshd, Memory memory = Memory()) {
  AttentionWorkload w = {std::move(memory), shape};
  if (std::isnan(w.p.scale)) w.p.scale = float(1 / std::sqrt(w.p.dim));
  add_random_inputs(w, seed, layout);
  add_outputs(w, layout);
  return w;
}
inline SoftmaxWorkload random_workload(const Softmax& shape, uint64_t seed = 0) {
  SoftmaxWorkload w = {.p = shape};
  add_random_inputs(w, seed, Layout::bhsd);
  add_outputs(w, Layout::bhsd);
  return w;
}

// Both passes, each with no more workspace than its own plan asks for. Afterwards the workload's
// host memory holds the results.
template <class AnyWorkload>
Status run(AnyWorkload& w, const Staged<AnyWorkload>& staged) {
  const auto within = [&](const Plan& own) {
    Launch launch = staged.launch;
    launch.workspace_bytes = std::min(launch.workspace_bytes, own.workspace_bytes);
    return launch;
  };
  Status status = forward(staged.p, within(plan_forward(staged.p, staged.launch)));
  if (status && has_backward(staged.g)) {
    Launch launch = staged.launch;
    if constexpr (is_attention<decltype(w.p)>)
      launch = within(plan_backward(staged.p, staged.g, launch));
    status = backward(staged.p, staged.g, launch);
  }
  if (status && staged.launch.on_gpu) w.memory.download();
  return status;
}

template <class AnyWorkload>
Status run(AnyWorkload& w, Backend backend, Traffic* traffic = nullptr) {
  const Plan chosen = plan(w, backend);
  if (!chosen.status) return chosen.status;
  Staged staged(w, chosen);
  staged.launch.traffic = traffic;
  return run(w, staged);
}

}  // namespace flash::cli
