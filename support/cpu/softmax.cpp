// Fused scale, mask and softmax on the CPU, a row at a time. A row is read whole, as floats, before
// any of it is written, so y may be x. What the causal mask hides is never read.
#include <cfloat>
#include <vector>

#include "support/common/progress.h"
#include "support/cpu/parallel.h"
#include "support/cpu/tiles.h"

namespace flash::cpu {
namespace {

FloatView as_row(float* x, int length) { return {x, 1, length, length, 1}; }

// y = exp(s - m) / l, where m is the row's largest score and l is the sum of the exponentials.
void forward_row(const Softmax& p, Span row, int visible, float* x) {
  const DeferredScale scale(p.scale);
  load(as_row(x, visible), p.x, p.dtype, row);
#pragma omp simd
  for (int j = 0; j < visible; ++j) x[j] = scale.score(x[j]);
  const auto hide = [](float& score, uint8_t flag) { score = flag ? -INFINITY : score; };
  if (p.hidden.data) zip<uint8_t>(as_row(x, visible), p.hidden, row, 0, hide);

  float m = -FLT_MAX;  // finite, so that -inf - m is never NaN
#pragma omp simd reduction(max : m)
  for (int j = 0; j < visible; ++j) m = x[j] > m ? x[j] : m;
  double l = 0;
#pragma omp simd reduction(+ : l)
  for (int j = 0; j < visible; ++j) {
    x[j] = simd_exp(scale.apply(x[j] - m));
    l += x[j];
  }

  std::fill(x + visible, x + p.seq_k, 0.F);
  scale_row(as_row(x, p.seq_k), 0, l == 0 ? 0 : float(1 / l));  // one NaN spoils the whole row
  store(p.y, as_row(x, p.seq_k), p.dtype, row);
}

// dx = scale y ∘ (dy - δ), where δ = Σ y dy. Where y is 0, dy is ignored: log y makes it infinite.
void backward_row(const Softmax& p, const SoftmaxGradients& g, Span row, int visible, float* y) {
  float* dy = y + p.seq_k;
  load(as_row(y, visible), view_as<const void>(p.y), p.dtype, row);
  load(as_row(dy, visible), g.dy, p.dtype, row);
  double delta = 0;
#pragma omp simd reduction(+ : delta)
  for (int j = 0; j < visible; ++j) {
    dy[j] = zero_unless(y[j] != 0, dy[j]);
    delta += y[j] * dy[j];
  }
#pragma omp simd
  for (int j = 0; j < visible; ++j) dy[j] = p.scale * (y[j] * (dy[j] - float(delta)));
  std::fill(dy + visible, dy + p.seq_k, 0.F);
  store(g.dx, as_row(dy, p.seq_k), p.dtype, row);
}

// Calls row_function(problem..., a row, its visible columns, room for `inputs` rows of floats).
template <auto row_function>
void for_each_row(int inputs, const Call& call, const Softmax& p, const auto&... gradients) {
  constexpr int elements_per_task = 8192;
  const Tiling tiles = {p.batch, p.heads, p.seq, ceil_div(elements_per_task, p.seq_k)};
  parallel_for(tiles.count(), call, [&](int64_t tile) {
    report_progress(double(tile) / double(tiles.count()));
    std::vector<float> room(size_t(inputs) * p.seq_k);
    const auto [batch, head, begin, count] = tiles[tile];
    for (int i = begin; i < begin + count; ++i) {
      const int visible = p.causal ? std::max(i + 1 + (p.seq_k - p.seq), 0) : p.seq_k;
      vectorised<row_function>(p, gradients..., Span{batch, head, i, 1}, visible, room.data());
    }
  });
}

}  // namespace

void forward(const Softmax& p, Call& call) { for_each_row<forward_row>(1, call, p); }

void backward(const Softmax& p, const SoftmaxGradients& g, Call& call) {
  for_each_row<backward_row>(2, call, p, g);
}

}  // namespace flash::cpu
