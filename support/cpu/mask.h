// Which tiles of keys cpu.cpp visits, and how it masks their scores.
// support/common/mask.h says what a mask means.
#pragma once
#include <atomic>
#include <vector>

#include "support/common/mask.h"
#include "support/common/progress.h"
#include "support/cpu/tiles.h"

namespace flash::cpu {

// A tile of keys that some rows can see, and which kinds of mask its scores still need.
struct KeyTile : Span {
  bool needs_values, needs_ranges;
};
using KeyTiles = std::vector<KeyTile>;

// Leaves out the tokens that belong to no packed sequence, which may hold anything.
inline Span without_padding(Span span, const int32_t* cu_seqlens, int sequences) {
  if (!cu_seqlens) return span;
  const int end = span.begin + span.count, begin = std::clamp(cu_seqlens[0], span.begin, end);
  return {span.batch, span.head, begin, std::clamp(cu_seqlens[sequences], begin, end) - begin};
}
inline Span real_rows(const Attention& p, Span rows) {
  return without_padding(rows, p.cu_seqlens_q, p.sequences);
}

// Reads a tile of the bias, with -inf wherever the bool mask hides a score.
inline void load_bias(const FloatView& B, const Attention& p, Span rows, Span keys) {
  const Input bias = any_bias(p);
  if (bias.data) load(B, bias, p.bias.data ? Dtype::fp32 : p.dtype, rows, keys.begin);
  if (!bias.data) clear(B);
  const auto hide = [p](float& b, uint8_t flag) { b = flag_hides(p, flag) ? -INFINITY : b; };
  if (is_dense(p.hidden)) vectorised<zip<uint8_t>>(B, p.hidden, rows, keys.begin, hide);
}

// A bias of -inf hides a score whatever it is, even an overflow to +inf.
inline void add_bias(const Attention& p, FloatView S, Span rows, Span keys) {
  const TileBuffer B(rows.count, keys.count);
  load_bias(B, p, rows, keys);
  for (int j = 0; j < S.columns; ++j) {
    float* s = &S(0, j);
#pragma omp simd
    for (int i = 0; i < S.rows; ++i) s[i] = zero_unless(B(i, j) != -INFINITY, s[i]) + B(i, j);
  }
}

// Adds a tile's bias, and sets its hidden scores to -inf.
inline void apply_mask(const Attention& p, const Scores& S, Span rows, KeyTile keys) {
  if (keys.needs_values) vectorised<add_bias>(p, S, rows, keys);
  for (int j = 0; keys.needs_ranges && j < keys.count; ++j) {
    const auto [a, b] = hidden_rows(p, keys.batch, keys.head, keys.begin + j);
    for (const Range hidden : {a, b}) {
      const auto [begin, end] = overlap(hidden, {rows.begin, rows.begin + rows.count});
      for (int row = begin; row < end; ++row) S(row - rows.begin, j) = -INFINITY;
    }
  }
}

// With no mask but the causal triangle, whose edge is straight, the first and last keys are enough.
inline KeySummary summary_of(const Attention& p, Span keys) {
  const bool has_arrays = p.ranges.data || p.cu_seqlens_k || any_bias(p).data || p.hidden.data;
  KeySummary summary;
  for (int j = 0; j < keys.count; j += has_arrays ? 1 : std::max(keys.count - 1, 1)) {
    summary.add(hidden_rows(p, keys.batch, keys.head, keys.begin + j));
  }
  return summary;
}

// By its values, a tile is hidden if no bias in it is above `hiding`, and whole if every one is 0.
inline Visibility classify(const Attention& p, Span rows, Span keys, float hiding) {
  const TileBuffer B(rows.count, keys.count);
  load_bias(B, p, rows, keys);
  int hidden = 0, zeros = 0;
  for (int i = 0; i < rows.count; ++i) {
    const float* b = &B(i, 0);
#pragma omp simd reduction(+ : hidden, zeros)
    for (int j = 0; j < keys.count; ++j) {
      hidden += b[j] <= hiding;
      zeros += b[j] == 0;
    }
  }
  if (hidden == rows.count * keys.count) return Visibility::hidden;
  return zeros == rows.count * keys.count ? Visibility::whole : Visibility::partial;
}

// Classifies each tile of these rows. A tile's first row is often enough to show it partial.
inline void classify_tiles(const Attention& p, Span rows, Visibility* result) {
  float hiding = any_bias(p).data ? hiding_bias : -INFINITY;
  for (int i = 0; i < rows.count && hiding != -INFINITY; ++i) {
    if (!sees_ordinary_key(p, rows.batch, rows.head, rows.begin + i)) hiding = -INFINITY;
  }
  for (int t = 0; t < key_tiles(p).per_head(); ++t) {
    const Span first_row = {rows.batch, rows.head, rows.begin, 1}, keys = key_tiles(p)[t];
    result[t] = vectorised<classify>(p, first_row, keys, hiding);
    if (result[t] != Visibility::partial) result[t] = vectorised<classify>(p, rows, keys, hiding);
  }
}

// What one pass over the mask tells us about its tiles.
struct TileMask {
  // A tile of keys, its kv head's tiles up to it, and those from it onwards.
  struct Summaries {
    KeySummary own, up_to, onwards;
  };
  const Attention& p;
  Summaries* summaries;
  Visibility* by_values;  // for each tile of scores, if the bias or the bool mask is dense
  Tiling classified;      // the rows that `by_values` has, since heads often share a mask
  mutable int64_t tasks_begun = 0;  // each task of a pass asks once for its visible tiles

  static TileMask summarise(const Attention& p, Call& call) {
    const int n = key_tiles(p).per_head();
    TileMask mask = {p, call.take<Summaries>(key_tiles(p).count()), nullptr, row_tiles(p)};
    parallel_for<32>(key_tiles(p).count(), call, [&](int64_t tile) {
      const KeySummary own = summary_of(p, key_tiles(p)[tile]);
      mask.summaries[tile] = {own, own, own};
    });
    parallel_for(key_tiles(p).count() / n, call, [&](int64_t head) {
      Summaries* tile = mask.summaries + head * n;
      for (int t = 1; t < n; ++t) tile[t].up_to.merge(tile[t - 1].up_to);
      for (int t = n - 2; t >= 0; --t) tile[t].onwards.merge(tile[t + 1].onwards);
    });

    const auto is_a_matrix = [](auto view) { return view.data && view.row && view.column; };
    if (!is_a_matrix(any_bias(p)) && !is_a_matrix(p.hidden)) return mask;
    if (!any_bias(p).head && !p.hidden.head && !p.ranges.head) mask.classified.heads = 1;
    mask.by_values = call.take<Visibility>(mask.classified.count() * n);
    parallel_for(mask.classified.count(), call, [&](int64_t tile) {
      classify_tiles(p, mask.classified[tile], mask.by_values + tile * n);
    });
    return mask;
  }

  // The tiles of keys that these rows can see any of, within one of `parts` equal parts.
  KeyTiles visible_tiles(Span rows, int part = 0, int parts = 1) const {
    using enum Visibility;
    const auto tasks = double(row_tiles(p).count() * parts);
    report_progress(double(std::atomic_ref(tasks_begun)++) / tasks);
    const int64_t n = key_tiles(p).per_head();
    const int64_t start = key_tiles(p).number({rows.batch, rows.head / (p.heads / p.kv_heads)});
    const Visibility* values = by_values ? by_values + classified.number(rows) * n : nullptr;
    const Visibility unclassified = any_bias(p).data || is_dense(p.hidden) ? partial : whole;
    const Range range = {rows.begin, rows.begin + rows.count};

    // Bisection passes over the hidden tiles at the start, and `onwards` stops us before those at
    // the end. With short packed sequences, looking at each would take longer than attention.
    const Summaries *tiles = summaries + start, *end = tiles + n * (part + 1) / parts;
    const auto is_before = [&](const Summaries& t) { return t.up_to.seen_from(range) == hidden; };
    int64_t t = std::partition_point(tiles + n * part / parts, end, is_before) - tiles;
    KeyTiles visible;
    for (; tiles + t < end && tiles[t].onwards.seen_from(range) != hidden; ++t) {
      const Visibility by_range = tiles[t].own.seen_from(range);
      const Visibility by_value = values ? values[t] : unclassified;
      if (by_range == hidden || by_value == hidden) continue;
      const Span keys = without_padding(key_tiles(p)[start + t], p.cu_seqlens_k, p.sequences);
      visible.push_back({keys, by_value == partial, by_range == partial});
    }
    return visible;
  }
};

}  // namespace flash::cpu
