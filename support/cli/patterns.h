// Generated masks, in a workload's memory.
#pragma once
#include "support/cli/workload.h"
#include "support/common/patterns.h"

namespace flash::cli {

using flash::patterns;

// Sets the ranges, which every batch and head shares, and `causal` if the pattern is causal.
inline void add_pattern(AttentionWorkload& w, const MaskPattern& pattern,
                        const PatternSizes& sizes) {
  Attention& p = w.p;
  p.causal = p.causal || pattern.causal;
  p.range_columns = pattern.columns;
  if (pattern.columns == 0) return;
  p.ranges = w.memory.array<int32_t>({1, 1, p.seq_k, pattern.columns}, [&](int32_t* ranges) {
    write_ranges(pattern, sizes, p.seq, p.seq_k, ranges);
  });
}

// `padding` is [batch, 1, 1, seq_k], and hides up to a quarter of each batch's keys, at the end.
// `dense` hides a random half. As a bias it has the shape of `scores`; as bools, one head.
enum class RandomMask : uint8_t { none, padding, dense };
inline constexpr float lowest_fp16 = -65504;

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

// The first key is spared, so that every row of a causal problem has one key without the penalty.
inline View<const float> random_bias(Memory& memory, RandomMask kind, Shape scores,
                                     uint64_t seed = 0, float penalty = lowest_fp16) {
  return random_mask(memory, kind, scores, seed, penalty, /*spared_keys=*/1);
}

inline View<const uint8_t> random_hidden(Memory& memory, RandomMask kind, Shape scores,
                                         uint64_t seed) {
  scores[1] = 1;
  return random_mask<uint8_t>(memory, kind, scores, ~seed, 1, /*spared_keys=*/0);
}

}  // namespace flash::cli
