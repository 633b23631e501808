// The first rung: attention, its gradients and softmax, by definition, in float64.
// It works on one row or one key at a time, so that a check can sample them.
#pragma once
#include <compare>
#include <span>
#include <vector>

#include "flash.h"

namespace flash::reference {

using Vector = std::vector<double>;

// A query row, or a key (whose head is a kv head).
struct Position {
  int batch = 0, head = 0, index = 0;
  auto operator<=>(const Position&) const = default;
};

// `plain` rounds S, P, dP, dS and the outputs to the problem's dtype, as unfused attention would.
enum class Precision : uint8_t { exact, plain };

// All that a key's gradients need to know about the rest of a row.
struct RowSums {
  double max = -INFINITY, log_sum = 0;  // LSE is their sum, but a huge max would swallow log_sum
  double delta = 0;                     // Σⱼ Pⱼ dPⱼ, which equals dO · O
  double delta_spread = 0;              // ‖dO ∘ O‖₂: rounding O moves delta by about u times this
  bool borrowed = false;                // from a kernel's forward pass, which never rounded S
};

struct Row {
  RowSums sums;
  Vector o, dq, mean_key;  // mean_key is P K. Without dO, only o is filled in
};
Row attend(const Attention& p, const Gradients& g, Position row, Precision precision);

// The sums that the forward's own O and LSE imply, at a tiny part of the cost of `attend`.
RowSums borrow_sums(const Attention& p, const Gradients& g, Position row);

struct Key {
  Vector dk, dv, dk_variance;  // dk_variance is Σᵢ (Pᵢ delta_spreadᵢ Qᵢ)²
};
// `rows` is [heads / kv_heads, seq]: every row that shares this key.
Key key_gradients(const Attention& p, const Gradients& g, Position key,
                  std::span<const RowSums> rows, Precision precision);

struct SoftmaxRow {
  Vector y, dx;
};
SoftmaxRow softmax(const Softmax& p, const SoftmaxGradients& g, Position row, Precision precision);

}  // namespace flash::reference
