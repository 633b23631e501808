// Each pattern's ranges against its meaning in words: may the query at position i see key j?
#include <doctest/doctest.h>

#include <span>

#include "support/cli/measure.h"
#include "support/common/mask.h"

namespace flash::cli {
namespace {

AttentionWorkload workload_with(std::string_view name, int seq, int seq_k,
                                const PatternSizes& sizes = {}) {
  AttentionWorkload w = {Memory(), {.seq = seq, .seq_k = seq_k}};
  add_pattern(w, pattern_named(name), sizes);
  return w;
}

constexpr int keys = 100, window = 7;
int document_of(int position) { return position < 30 ? 0 : position < 55 ? 1 : 2; }

bool should_see(std::string_view name, int i, int j) {
  const bool past = j <= i, same_document = document_of(i) == document_of(j);
  const auto both_within = [&](int start, int end) { return start <= j && i < end; };
  if (name == "causal") return past;
  if (name == "sliding-window") return past && i - j < window;
  if (name == "causal-document") return past && same_document;
  if (name == "document") return same_document;
  if (name == "share-question") return past && (same_document || document_of(j) == 0);
  if (name == "global-sliding-window") return i < 16 || j < 16 || std::abs(i - j) <= window;
  if (name == "causal-blockwise") return past && (same_document || document_of(i) == 2);
  if (name == "prefix-lm-document")
    return same_document && (past || j < std::array{0, 30, 55}[document_of(j)] + window);
  if (name == "prefix-lm-causal") return past || j < window;
  if (name == "qk-sparse") return past && !both_within(12, 18) && !both_within(28, 48);
  return name == "full";
}

TEST_CASE("patterns: the ranges mean what the names say, and their pairs are counted right") {
  for (size_t n = 0; patterns[n].name != "random-eviction"; n++) {
    for (const int seq : {keys, 61, 1}) {
      INFO(std::string(patterns[n].name), ", seq ", seq);
      const AttentionWorkload w = workload_with(patterns[n].name, seq, keys, {window, {30, 25}});
      int wrong = 0, visible = 0;
      for (int row = 0; row < seq; row++) {
        for (int j = 0; j < keys; j++) {
          const bool sees = !hidden_rows(w.p, 0, 0, j).contains(row);
          wrong += sees != should_see(patterns[n].name, row + keys - seq, j) ? 1 : 0;
          visible += sees ? 1 : 0;
        }
      }
      CHECK(wrong == 0);
      CHECK(visible_pairs(w.p) == visible);
    }
  }
}

TEST_CASE("patterns: the share of visible pairs at their usual sizes") {
  constexpr std::array percent = {100, 50, 12, 18, 37, 40, 12, 43, 22, 51, 48, 40};
  for (size_t n = 0; n < patterns.size(); n++) {
    INFO(std::string(patterns[n].name));
    const AttentionWorkload w = workload_with(patterns[n].name, 8192, 8192);
    CHECK(std::fabs(100 * visible_pairs(w.p) / 8192 / 8192 - percent[n]) < 0.7);
  }
}

TEST_CASE("patterns: about half the keys are evicted, late, and never before their own row") {
  const AttentionWorkload w = workload_with("random-eviction", 1000, 1000);
  int evicted = 0, too_early = 0;
  for (int j = 0; j < 1000; j++) {
    const int row = w.p.ranges.data[j];
    evicted += row < 1000 ? 1 : 0;
    too_early += row < 500 || row <= j ? 1 : 0;
  }
  CHECK(std::abs(evicted - 500) < 50);
  CHECK(too_early == 0);
}

TEST_CASE("patterns: every one gives valid ranges at tiny and unequal lengths") {
  for (size_t n = 0; n < patterns.size(); n++) {
    if (patterns[n].columns == 0) continue;
    for (const auto& [seq, seq_k] : {std::pair{1, 1}, {2, 3}, {40, 2}}) {
      const AttentionWorkload w = workload_with(patterns[n].name, seq, seq_k);
      const std::span ranges(w.p.ranges.data, size_t(seq_k) * w.p.range_columns);
      CHECK(std::ranges::min(ranges) >= 0);
      CHECK(std::ranges::max(ranges) <= seq);
    }
  }
  CHECK_THROWS_AS(workload_with("document", 8, 8, {.docs = {5, 4}}), Failure);
}

}  // namespace
}  // namespace flash::cli
