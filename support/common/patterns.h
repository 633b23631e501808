// The named masks of `flash --mask` and of Python's `pattern`. Each is one rule: which rows cannot
// see key j? The answer is the key's FlashMask columns, whose meaning flash.h gives. The rules
// count rows as if seq were seq_k. To add a mask, write its rule and give it a row in `patterns`.
#pragma once
#include "support/common/numbers.h"
#include "support/common/text.h"

namespace flash {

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

namespace rules {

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

}  // namespace rules

struct MaskPattern {
  enum SizedBy : uint8_t { nothing = 0, window = 1, docs = 2, both = 3 };
  std::string_view name;
  bool causal;
  int columns;  // 0 if it needs no ranges
  SizedBy sized_by;
  rules::Columns (*ranges_of)(const PatternKey& key);
};

inline constexpr auto patterns = std::to_array<MaskPattern>({
    {"full", false, 0},
    {"causal", true, 0},
    {"sliding-window", true, 1, MaskPattern::window, rules::sliding_window},
    {"causal-document", true, 1, MaskPattern::docs, rules::document},
    {"document", false, 2, MaskPattern::docs, rules::document},
    {"share-question", true, 1, MaskPattern::docs, rules::share_question},
    {"global-sliding-window", false, 4, MaskPattern::window, rules::global_window},
    {"causal-blockwise", true, 2, MaskPattern::docs, rules::blockwise},
    {"prefix-lm-document", false, 2, MaskPattern::both, rules::prefix_document},
    {"prefix-lm-causal", false, 2, MaskPattern::window, rules::prefix_causal},
    {"qk-sparse", true, 2, MaskPattern::nothing, rules::qk_sparse},
    {"random-eviction", true, 1, MaskPattern::nothing, rules::random_eviction},
});

inline Texts pattern_names() {
  Texts names;
  for (const MaskPattern& pattern : patterns) names.emplace_back(pattern.name);
  return names;
}

inline const MaskPattern& pattern_named(std::string_view name) {
  for (const MaskPattern& pattern : patterns) {
    if (pattern.name == name) return pattern;
  }
  refuse("there is no pattern '", name, "': use one of ", join(pattern_names()));
}

inline void require_docs_fit(const std::vector<int>& docs, int keys) {
  int64_t total = 0;
  for (const int length : docs) total += length;
  if (total > keys)
    refuse("the list of docs adds up to ", total, ", but there are only ", keys, " keys");
}

// Fills [seq_k, pattern.columns] ranges, which every batch and head can share.
inline void write_ranges(const MaskPattern& pattern, const PatternSizes& sizes, int seq, int seq_k,
                         int32_t* ranges) {
  if (pattern.columns == 0) return;
  require_docs_fit(sizes.docs, seq_k);
  PatternKey key = {sizes, seq_k};
  std::vector<int64_t> edges = {0};  // of the documents
  for (const int length : sizes.docs) edges.push_back(edges.back() + length);
  if (sizes.docs.empty()) edges = {0, key.scaled(2538), key.scaled(4280)};
  if (edges.back() < seq_k) edges.push_back(seq_k);
  key.last_start = edges[edges.size() - 2];

  for (; key.j < seq_k; key.j++) {
    while (key.j >= edges[key.document + 1]) key.document++;
    key.start = edges[key.document];
    key.end = edges[key.document + 1];
    const rules::Columns columns = pattern.ranges_of(key);
    for (int c = 0; c < pattern.columns; c++) {
      *ranges++ = int32_t(std::clamp<int64_t>(columns[c] - (seq_k - seq), 0, seq));
    }
  }
}

}  // namespace flash
