// A workload is a problem in host memory, together with that memory. It runs on any back end:
//
//   AttentionWorkload w = {.p = {.seq = 100, .seq_k = 130, .dim = 64, .scale = 0.125}};
//   add_random_inputs(w, seed, Layout::bshd);
//   add_outputs(w, Layout::bshd);
//   Staged staged(w, plan(w, Backend::cuda));   // from staged.h
//   require(forward(staged.p, staged.launch));
//
// Any view may be replaced or given other strides, so long as it points into `memory`.
#pragma once
#include "support/cli/tensor.h"
#include "support/common/patterns.h"

namespace flash::cli {

template <class Problem>
concept is_attention = std::same_as<Problem, Attention>;

Shape scores_of(const auto& p) { return {p.batch, p.heads, p.seq, p.seq_k}; }
inline bool has_backward(const Gradients& g) { return g.d_o.data != nullptr; }
inline bool has_backward(const SoftmaxGradients& g) { return g.dy.data != nullptr; }

// Each operation lists its tensors in one table, which making, loading and saving all follow.
struct Slot {
  enum Role : uint8_t { input, output, backward_output };
  std::string file;
  Role role;
  Tensor tensor;                              // its data is null until the slot is assigned
  std::function<void(const Tensor&)> assign;  // points the problem's own view at a tensor

  bool is_output() const { return role != input; }
  bool is_lse() const { return file == "lse.npy"; }
  Layout layout_given(Layout usual) const { return is_lse() ? Layout::bhsd : usual; }
};

std::vector<Slot> slots_of(Attention& p, Gradients& g);
std::vector<Slot> slots_of(Softmax& p, SoftmaxGradients& g);

template <class Problem, class ProblemGradients>
struct Workload {
  Memory memory{};
  Problem p;
  ProblemGradients g;  // without dO (or dy), only the forward pass runs

  std::vector<Slot> slots() { return slots_of(p, g); }
};
using AttentionWorkload = Workload<Attention, Gradients>;
using SoftmaxWorkload = Workload<Softmax, SoftmaxGradients>;

// Normal(0, 1). Each input has its own stream of random numbers.
void add_random_inputs(auto& w, uint64_t seed, Layout layout) {
  for (uint64_t stream = 0; const Slot& slot : w.slots()) {
    if (slot.is_output()) continue;
    const Tensor input = w.memory.tensor(slot.tensor.shape, w.p.dtype, layout);
    if (!w.memory.dry()) input.fill_normal(random_bits(seed, stream++));
    slot.assign(input);
  }
}

// They start as NaN.
void add_outputs(auto& w, Layout layout) {
  for (const Slot& slot : w.slots()) {
    if (!slot.is_output() || (slot.role == Slot::backward_output && !has_backward(w.g))) continue;
    slot.assign(w.memory.tensor(slot.tensor.shape, slot.tensor.dtype, slot.layout_given(layout)));
  }
}

// Sets the ranges, which every batch and head shares, and `causal` if the pattern is causal.
void add_pattern(AttentionWorkload& w, const MaskPattern& pattern, const PatternSizes& sizes);

// `padding` is [batch, 1, 1, seq_k], and hides up to a quarter of each batch's keys, at the end.
// `dense` hides a random half. As a bias it has the shape of `scores`; as bools, one head.
enum class RandomMask : uint8_t { none, padding, dense };
inline constexpr float lowest_fp16 = -65504;

// The first key is spared, so that every row of a causal problem has one key without the penalty.
View<const float> random_bias(Memory& memory, RandomMask kind, Shape scores, uint64_t seed = 0);
View<const uint8_t> random_hidden(Memory& memory, RandomMask kind, Shape scores, uint64_t seed);

}  // namespace flash::cli
