// Generated masks. Each named pattern is one rule: which rows cannot see key j? The answer is the
// key's FlashMask columns, whose meaning flash.h gives. The rules count rows as if seq were seq_k.
#pragma once
#include "support/cli/workload.h"

namespace flash::cli {

struct PatternSizes {
  int window = 0;         // 0, or no documents, means in proportion to seq_k
  std::vector<int> docs;  // lengths; the keys left over are one more document
  uint64_t seed = 0;
};

// What a rule may ask about key j. Its default sizes are for 8192 keys, and scale with seq_k.
struct PatternKey {
  const PatternSizes& sizes;
  int64_t never;  // seq_k, the row after the last
  int64_t j = 0;
  int64_t document = 0, start = 0, end = 0;  // the key's document, and the keys in it
  int64_t last_start = 0;                    // of the last document

  int64_t scaled(int64_t size) const { return size * never / 8192; }
  int64_t window_or(int64_t size) const { return sizes.window > 0 ? sizes.window : scaled(size); }
};

using Columns = std::array<int64_t, 4>;

inline Columns sliding_window(const PatternKey& k) {
  return {k.j + std::max<int64_t>(k.window_or(1024), 1)};
}
inline Columns document(const PatternKey& k) { return {k.end, k.start}; }
inline Columns share_question(const PatternKey& k) { return {k.document == 0 ? k.never : k.end}; }
inline Columns blockwise(const PatternKey& k) {
  return {k.end, k.end < k.never ? k.last_start : k.never};
}
inline Columns prefix_causal(const PatternKey& k) {
  return {k.never, k.j < k.window_or(1024) ? 0 : k.j};
}

inline Columns global_window(const PatternKey& k) {
  const int64_t globals = 16, window = k.window_or(512);
  return {k.j < globals ? k.never : k.j + window + 1, k.never, globals,
          std::max(k.j - window, globals)};
}

inline Columns prefix_document(const PatternKey& k) {
  constexpr std::array prefixes = {1024, 1742, 512};
  const int64_t prefix = k.window_or(prefixes[k.document % prefixes.size()]);
  return {k.end, k.j < k.start + prefix ? k.start : k.j};
}

inline Columns qk_sparse(const PatternKey& k) {
  for (const auto& [first, length] : {std::pair{1024, 538}, {2358, 1700}}) {
    const int64_t start = k.scaled(first), end = start + k.scaled(length);
    if (start <= k.j && k.j < end) return {k.j, end};
  }
  return {k.never, k.never};
}

// A random half of the keys are evicted, each at a random row of the second half.
inline Columns random_eviction(const PatternKey& k) {
  const uint64_t bits = random_bits(k.sizes.seed, k.j);
  if (bits % 2 == 0) return {k.never};
  return {std::max(k.never / 2 + int64_t(bits / 2 % (k.never - k.never / 2)), k.j + 1)};
}

struct MaskPattern {
  enum SizedBy : uint8_t { nothing = 0, window = 1, docs = 2, both = 3 };
  std::string_view name;
  bool causal;
  int columns;
  SizedBy sized_by;
  Columns (*ranges_of)(const PatternKey& key);
};

inline constexpr std::array<MaskPattern, 12> patterns = {{
    {"full", false, 0},
    {"causal", true, 0},
    {"sliding-window", true, 1, MaskPattern::window, sliding_window},
    {"causal-document", true, 1, MaskPattern::docs, document},
    {"document", false, 2, MaskPattern::docs, document},
    {"share-question", true, 1, MaskPattern::docs, share_question},
    {"global-sliding-window", false, 4, MaskPattern::window, global_window},
    {"causal-blockwise", true, 2, MaskPattern::docs, blockwise},
    {"prefix-lm-document", false, 2, MaskPattern::both, prefix_document},
    {"prefix-lm-causal", false, 2, MaskPattern::window, prefix_causal},
    {"qk-sparse", true, 2, MaskPattern::nothing, qk_sparse},
    {"random-eviction", true, 1, MaskPattern::nothing, random_eviction},
}};

// Sets the ranges, which every batch and head shares, and `causal` if the pattern is causal.
inline void add_pattern(AttentionWorkload& w, const MaskPattern& pattern,
                        const PatternSizes& sizes) {
  Attention& p = w.p;
  p.causal = p.causal || pattern.causal;
  p.range_columns = pattern.columns;
  if (pattern.columns == 0) return;

  PatternKey key = {sizes, p.seq_k};
  std::vector<int64_t> edges = {0};  // of the documents
  for (const int length : sizes.docs) edges.push_back(edges.back() + length);
  if (edges.back() > p.seq_k) {
    refuse("--docs adds up to ", edges.back(), ", but there are only ", p.seq_k, " keys");
  }
  if (sizes.docs.empty()) edges = {0, key.scaled(2538), key.scaled(4280)};
  if (edges.back() < p.seq_k) edges.push_back(p.seq_k);
  key.last_start = edges[edges.size() - 2];

  p.ranges = w.memory.array<int32_t>({1, 1, p.seq_k, pattern.columns}, [&](int32_t* next) {
    for (; key.j < p.seq_k; key.j++) {
      while (key.j >= edges[key.document + 1]) key.document++;
      key.start = edges[key.document];
      key.end = edges[key.document + 1];
      const Columns columns = pattern.ranges_of(key);
      for (int c = 0; c < pattern.columns; c++) {
        *next++ = int32_t(std::clamp<int64_t>(columns[c] - (p.seq_k - p.seq), 0, p.seq));
      }
    }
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
