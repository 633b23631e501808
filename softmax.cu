// Fused scale, mask and softmax, forward and backward.
// Try: ./flash --op softmax --seq 2048 --causal        (with no GPU, add --backend emulated)
//
//   y[j] = exp(s[j] - m) / l,   where s = scale x, or -inf if hidden,
//                                     m = max s,  l = Σ exp(s - m)
//
// Subtracting m changes nothing but keeps exp from overflowing. There is so little arithmetic here
// that only memory traffic counts, so each element is read once and written once. In between, a
// group of threads holds the whole row in its registers, as support/gpu/rows.cuh lays it out.
#include <cfloat>

#include "support/gpu/rows.cuh"

namespace flash::TARGET {
namespace {

// Online softmax: m and l for the scores seen so far, without knowing those still to come.
//
// When a new score raises m, every term already in l was taken against the old m, and is too large
// by the same factor, exp(m_new - m_old). One multiplication rescales them all:
//
//   scores seen     m    l
//   1               1    1
//   1, 3            3    1 · exp(1 - 3) + 1    = 1.135
//   1, 3, 2         3    1.135 + exp(2 - 3)    = 1.503
//
// The same step merges the m and l of different threads. FlashAttention is built on it.
class RunningSoftmax {
 public:
  DEVICE explicit RunningSoftmax(DeferredScale scale) : scale_(scale) {}

  // Updates m and l with more scores. Returns their weights, exp(s - m), under the new m.
  template <size_t N>
  DEVICE Floats<N> absorb(const Floats<N>& s) {
    const float m_old = m_;
    UNROLL for (size_t i = 0; i < N; ++i) m_ = fmaxf(m_, s[i]);
    l_ *= exp_of(m_old - m_);
    const Floats<N> w = weights(s);
    UNROLL for (size_t i = 0; i < N; ++i) l_ += w[i];
    return w;
  }

  template <size_t N>
  DEVICE Floats<N> weights(Floats<N> s) const {
    UNROLL for (size_t i = 0; i < N; ++i) s[i] = exp_of(s[i] - m_);
    return s;
  }

  // Merges the group's m and l. Returns the factor that turns this thread's weights into y.
  // A wholly hidden row has l = 0, and gets zeros. A NaN score makes l, and so its row, NaN.
  DEVICE float merge(Groups groups) const {
    const float rescale = exp_of(m_ - across_group<Reduce::max>(m_, groups));
    const float l = across_group<Reduce::sum>(l_ * rescale, groups);
    return l == 0 ? 0 : rescale / l;
  }

 private:
  // The GPU's own instruction is 2^x, and e^x = 2^(x log2 e).
  DEVICE float exp_of(float difference) const {
    return fast_exp2(scale_.apply(difference, log2_e));
  }

  DeferredScale scale_;
  float m_ = -FLT_MAX;  // not -inf, because a hidden score minus that would be NaN
  float l_ = 0;
};

template <class T, class AnyPart>
DEVICE auto load_scores(const Softmax& p, const ThreadRow<T>& row, AnyPart part,
                        DeferredScale scale) {
  const auto x = row.load(p.x, part);
  const auto hidden = row.load_mask(part, p.hidden);
  Floats<x.size> s;
  UNROLL for (int i = 0; i < x.size; ++i) s[i] = hidden[i] ? -INFINITY : scale.score(x[i]);
  return s;
}

// How many 16-byte chunks of each input a thread holds. As floats, they must fit in the 64
// registers that each thread of the largest group has.
constexpr int forward_chunks = 4, backward_chunks = 2;

// The two loops run only if the row is too long for the largest group to hold. The extra chunks
// then pass through twice, once to count towards m and l and once to be written.
template <class T>
__global__ void __launch_bounds__(largest_group) softmax_forward(Softmax p, Groups groups) {
  const ThreadRow<T> row(p, p.y, groups);
  const Held<forward_chunks> held = {};
  const DeferredScale scale(p.scale);
  RunningSoftmax softmax(scale);

  for (int chunk = forward_chunks; row.has_chunk(chunk); ++chunk) {
    softmax.absorb(load_scores(p, row, Extra{chunk}, scale));
  }
  const auto weights = softmax.absorb(load_scores(p, row, held, scale));

  const float factor = softmax.merge(groups);

  row.store(p.y, held, factor * weights);
  for (int chunk = forward_chunks; row.has_chunk(chunk); ++chunk) {
    const auto s = load_scores(p, row, Extra{chunk}, scale);
    row.store(p.y, Extra{chunk}, factor * softmax.weights(s));
  }
}

// The backward pass. Raising s[j] raises y[j], and lowers every y in proportion to its size:
//
//   dx[j] = scale y[j] (dy[j] - δ),   where δ = Σ y dy
//
// It has the forward's shape: a sum over the row, and then a step for each element.
template <size_t N>
struct Terms {
  Floats<N> y, dy;

  DEVICE float delta() const {
    float sum = 0;
    UNROLL for (size_t i = 0; i < N; ++i) sum += y[i] * dy[i];
    return sum;
  }

  DEVICE Floats<N> dx(float delta, float scale) const {
    Floats<N> result;
    UNROLL for (size_t i = 0; i < N; ++i) result[i] = y[i] * (dy[i] - delta) * scale;
    return result;
  }
};

template <class T, class AnyPart>
DEVICE auto load_terms(const Softmax& p, const Input& gradient, const ThreadRow<T>& row,
                       AnyPart part) {
  const auto y = row.load(p.y, part);
  const auto dy = row.load(gradient, part);
  const auto hidden = row.load_mask(part);
  Terms<y.size> terms;
  UNROLL for (int i = 0; i < y.size; ++i) {
    terms.y[i] = hidden[i] ? 0 : y[i];
    terms.dy[i] = terms.y[i] == 0 ? 0 : dy[i];  // a hidden dy may be infinite, as log(y)'s is
  }
  return terms;
}

template <class T>
__global__ void __launch_bounds__(largest_group)
    softmax_backward(Softmax p, SoftmaxGradients g, Groups groups) {
  const ThreadRow<T> row(p, g.dx, groups);
  const Held<backward_chunks> held = {};
  float delta = 0;

  for (int chunk = backward_chunks; row.has_chunk(chunk); ++chunk) {
    delta += load_terms(p, g.dy, row, Extra{chunk}).delta();
  }
  const auto terms = load_terms(p, g.dy, row, held);
  delta += terms.delta();

  delta = across_group<Reduce::sum>(delta, groups);

  row.store(g.dx, held, terms.dx(delta, p.scale));
  for (int chunk = backward_chunks; row.has_chunk(chunk); ++chunk) {
    row.store(g.dx, Extra{chunk}, load_terms(p, g.dy, row, Extra{chunk}).dx(delta, p.scale));
  }
}

}  // namespace

void forward(const Softmax& p, Call& call) {
  const Groups groups = form_groups(p, p.y, forward_chunks, p.hidden);
  const auto kernel = with_type(p.dtype, [](auto t) { return softmax_forward<decltype(t)>; });
  launch(kernel, grid_of(p, groups), call, p, groups);
}

void backward(const Softmax& p, const SoftmaxGradients& g, Call& call) {
  const Groups groups = form_groups(p, g.dx, backward_chunks);
  const auto kernel = with_type(p.dtype, [](auto t) { return softmax_backward<decltype(t)>; });
  launch(kernel, grid_of(p, groups), call, p, g, groups);
}

}  // namespace flash::TARGET
