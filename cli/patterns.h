// Made-up masks: the twelve named patterns, as FlashMask ranges, and random biases and bool masks.
#pragma once
#include <array>
#include <string_view>
#include <vector>

#include "cli/job.h"

namespace flash::cli {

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
inline constexpr std::array<std::string_view, 12> pattern_names = {"full",
                                                                   "causal",
                                                                   "sliding-window",
                                                                   "causal-document",
                                                                   "document",
                                                                   "share-question",
                                                                   "global-sliding-window",
                                                                   "causal-blockwise",
                                                                   "prefix-lm-document",
                                                                   "prefix-lm-causal",
                                                                   "qk-sparse",
                                                                   "random-eviction"};

struct PatternSizes {
  int window = 0;         // 0, or no documents, means in proportion to seq_k
  std::vector<int> docs;  // lengths; the keys left over are one more document
  uint64_t seed = 0;
};

// Sets the job's ranges, shared by every batch and head, and `causal` if the pattern is.
void add_pattern(AttentionJob& job, Pattern pattern, const PatternSizes& sizes = {});

// `padding` is [batch, 1, 1, seq_k] and hides up to a quarter of each batch's keys, at the end.
// `dense` hides a random half: [batch, heads, seq, seq_k] as a bias, [batch, 1, seq, seq_k] as
// bools.
enum class RandomMask : uint8_t { none, padding, dense };
// `scores` is [batch, heads, seq, seq_k]. The bias is 0 or -65504, fp16's lowest value.
View<const float> random_bias(Memory& memory, RandomMask kind, Shape scores, uint64_t seed = 0);
View<const uint8_t> random_hidden(Memory& memory, RandomMask kind, Shape scores, uint64_t seed = 0);

}  // namespace flash::cli
