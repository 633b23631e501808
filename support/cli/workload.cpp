#include "support/cli/workload.h"

namespace flash::cli {
namespace {

template <class T>
Slot slot(const char* file, Slot::Role role, Shape shape, Dtype dtype, View<T>& view) {
  const auto assign = [&view](const Tensor& t) { view = view_as<T>(t.view); };
  return {file, role, {view_as<void>(view), shape, dtype}, assign};
}

template <class T>
View<const T> random_mask(Memory& memory, RandomMask kind, Shape shape, uint64_t seed, T hidden,
                          int spared_keys) {
  if (kind == RandomMask::none) return {};
  const bool padding = kind == RandomMask::padding;
  const int64_t keys = shape[3];
  if (padding) shape = {shape[0], 1, 1, keys};
  return memory.array<T>(shape, [&](T* data) {
    for_each_row(shape, [&](int64_t n, int, int, int) {
      const uint64_t row_seed = random_bits(seed, n);
      const int64_t kept = keys - int64_t(row_seed % (keys / 4 + 1));
      for (int64_t j = 0; j < keys; j++) {
        const bool hide = padding ? j >= kept : random_bits(row_seed, j) % 2 == 1;
        data[n * keys + j] = hide && j >= spared_keys ? hidden : 0;
      }
    });
  });
}

}  // namespace

std::vector<Slot> slots_of(Attention& p, Gradients& g) {
  const Shape rows = {p.batch, p.heads, p.seq, p.dim}, keys = {p.batch, p.kv_heads, p.seq_k, p.dim};
  const Tensor lse = {{p.lse, int64_t{p.heads} * p.seq, p.seq, 1, 1}, {p.batch, p.heads, p.seq, 1}};
  const auto assign_lse = [&p](const Tensor& t) { p.lse = static_cast<float*>(t.view.data); };
  return {slot("q.npy", Slot::input, rows, p.dtype, p.q),
          slot("k.npy", Slot::input, keys, p.dtype, p.k),
          slot("v.npy", Slot::input, keys, p.dtype, p.v),
          slot("do.npy", Slot::input, rows, p.dtype, g.d_o),
          slot("o.npy", Slot::output, rows, p.dtype, p.o),
          Slot{"lse.npy", Slot::output, lse, assign_lse},
          slot("dq.npy", Slot::backward_output, rows, p.dtype, g.dq),
          slot("dk.npy", Slot::backward_output, keys, p.dtype, g.dk),
          slot("dv.npy", Slot::backward_output, keys, p.dtype, g.dv)};
}

std::vector<Slot> slots_of(Softmax& p, SoftmaxGradients& g) {
  return {slot("x.npy", Slot::input, scores_of(p), p.dtype, p.x),
          slot("dy.npy", Slot::input, scores_of(p), p.dtype, g.dy),
          slot("y.npy", Slot::output, scores_of(p), p.dtype, p.y),
          slot("dx.npy", Slot::backward_output, scores_of(p), p.dtype, g.dx)};
}

void add_pattern(AttentionWorkload& w, const MaskPattern& pattern, const PatternSizes& sizes) {
  Attention& p = w.p;
  p.causal = p.causal || pattern.causal;
  p.range_columns = pattern.columns;
  if (pattern.columns == 0) return;
  p.ranges = w.memory.array<int32_t>({1, 1, p.seq_k, pattern.columns}, [&](int32_t* ranges) {
    write_ranges(pattern, sizes, p.seq, p.seq_k, ranges);
  });
}

View<const float> random_bias(Memory& memory, RandomMask kind, Shape scores, uint64_t seed) {
  return random_mask(memory, kind, scores, seed, lowest_fp16, /*spared_keys=*/1);
}

View<const uint8_t> random_hidden(Memory& memory, RandomMask kind, Shape scores, uint64_t seed) {
  scores[1] = 1;
  return random_mask<uint8_t>(memory, kind, scores, ~seed, 1, /*spared_keys=*/0);
}

}  // namespace flash::cli
