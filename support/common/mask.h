// One mechanism for every mask: each key is hidden from at most two ranges of query rows.
//
//             key 0 1 2 3 4 5       A causal window of three keys (# is visible).
//       row 0     # b b b b b       Key 2 is hidden from the rows before it, b = [0, 2),
//           1     # # b b b b       and from those that have moved past it, a = [5, 6).
//           2     # # # b b b
//           3     a # # # b b       That is four numbers a key, never seq × seq. Eight numbers
//           4     a a # # # b       summarise a whole tile of keys, and tell us whether a tile of
//           5     a a a # # #       scores can be skipped, taken whole, or must be masked.
#pragma once
#include <algorithm>
#include <climits>

#include "support/common/numbers.h"

namespace flash {

// Rows [begin, end). The default is the empty range that `hull` leaves no trace of.
struct Range {
  int begin = INT_MAX, end = 0;

  HOST_DEVICE bool contains(int row) const { return begin <= row && row < end; }
  HOST_DEVICE bool covers(Range rows) const { return begin <= rows.begin && rows.end <= end; }
  HOST_DEVICE bool meets(Range rows) const { return begin < rows.end && rows.begin < end; }
};

HOST_DEVICE Range rows_between(int begin, int end) {
  return std::max(begin, 0) < end ? Range{std::max(begin, 0), end} : Range{};
}
HOST_DEVICE Range overlap(Range x, Range y) {
  return {std::max(x.begin, y.begin), std::min(x.end, y.end)};
}
HOST_DEVICE Range hull(Range x, Range y) {
  return {std::min(x.begin, y.begin), std::max(x.end, y.end)};
}

// The rows that cannot see one key.
struct alignas(16) HiddenRows {
  Range a, b;

  HOST_DEVICE bool contains(int row) const { return a.contains(row) || b.contains(row); }
  HOST_DEVICE static HiddenRows all() { return {{0, INT_MAX}, {0, INT_MAX}}; }
};

// What the shape alone hides: the causal triangle, and the padding keys of a ragged last tile.
HOST_DEVICE HiddenRows hidden_by_shape(const Attention& p, int key) {
  if (key >= p.seq_k) return HiddenRows::all();
  return {{}, p.causal ? rows_between(0, key - (p.seq_k - p.seq)) : Range{}};
}

// How the functions below read a mask from memory. The kernels' way is counted by the emulator.
struct PlainRead {
  template <class T>
  HOST_DEVICE T operator()(const T* from) const {
    return *from;
  }
};

// The bias, whichever type it has. Its `data` is null if there is none.
HOST_DEVICE Input any_bias(const Attention& p) {
  return p.bias16.data ? p.bias16 : view_as<const void>(p.bias);
}

template <class Read = PlainRead>
HOST_DEVICE float bias_at(const Attention& p, int batch, int head, int row, int key,
                          Read read = {}) {
  if (p.bias.data) return read(address<float>(p.bias, batch, head, row, key));
  const uint16_t bits = read(address<uint16_t>(p.bias16, batch, head, row, key));
  return p.dtype == Dtype::bf16 ? to_float(bf16{bits}) : to_float(fp16{bits});
}

// Whether an element of the bool mask hides its score.
HOST_DEVICE bool flag_hides(const Attention& p, uint8_t flag) {
  return (flag != 0) != p.invert_hidden;
}

// A bias or a bool mask that depends on the batch and the key alone, as key padding does.
template <class T>
HOST_DEVICE bool is_per_key(const View<T>& view) {
  return view.data && view.head == 0 && view.row == 0;
}
// Any other one. Ranges cannot describe it, so a back end has to look at its values.
template <class T>
HOST_DEVICE bool is_dense(const View<T>& view) {
  return view.data && !is_per_key(view);
}

// Bisects for the last of 0, 1, ... count - 1 that passes a test. 0 is assumed to pass.
template <class Test>
HOST_DEVICE int last_where(int count, Test passes) {
  int last = 0;
  for (int after = count; after - last > 1;) {
    const int middle = last + (after - last) / 2;
    (passes(middle) ? last : after) = middle;
  }
  return last;
}

// Whether packed sequence s starts and ends in that order, among the rows and keys that there are.
template <class Read = PlainRead>
HOST_DEVICE bool is_in_order(const Attention& p, int s, Read read = {}) {
  const auto fits = [&](const int32_t* cu_seqlens, int length) {
    const int begin = read(cu_seqlens + s), end = read(cu_seqlens + s + 1);
    return 0 <= begin && begin <= end && end <= length;
  };
  return fits(p.cu_seqlens_q, p.seq) && fits(p.cu_seqlens_k, p.seq_k);
}

// A key of a packed sequence is hidden from the rows after its sequence, and from those before.
template <class Read>
HOST_DEVICE HiddenRows hidden_by_packing(const Attention& p, int key, Read read) {
  const int s = last_where(p.sequences, [&](int s) { return read(p.cu_seqlens_k + s) <= key; });
  const int key_end = read(p.cu_seqlens_k + s + 1);
  if (key < read(p.cu_seqlens_k + s) || key >= key_end) return HiddenRows::all();
  const int row_begin = read(p.cu_seqlens_q + s);
  const int row_end = std::max(read(p.cu_seqlens_q + s + 1), 0);
  const int first_to_see = p.causal ? std::max(row_begin, row_end - (key_end - key)) : row_begin;
  return {rows_between(row_end, p.seq), rows_between(0, first_to_see)};
}

// Everything that hides a key, except a dense bias or a dense bool mask.
template <class Read = PlainRead>
HOST_DEVICE HiddenRows hidden_rows(const Attention& p, int batch, int kv_head, int key,
                                   Read read = {}) {
  if (key >= p.seq_k) return HiddenRows::all();
  if (p.cu_seqlens_k) return hidden_by_packing(p, key, read);
  if (is_per_key(p.hidden) && flag_hides(p, read(address<uint8_t>(p.hidden, batch, 0, 0, key)))) {
    return HiddenRows::all();
  }
  if (is_per_key(any_bias(p)) && bias_at(p, batch, 0, 0, key, read) == -INFINITY) {
    return HiddenRows::all();
  }
  const HiddenRows by_shape = hidden_by_shape(p, key);
  if (!p.ranges.data) return by_shape;

  const auto c = [&](int column) {
    return read(address<int32_t>(p.ranges, batch, kv_head, key, column));
  };
  if (p.causal) return {rows_between(c(0), p.range_columns == 2 ? c(1) : p.seq), by_shape.b};
  if (p.range_columns == 2) return {rows_between(c(0), p.seq), rows_between(0, c(1))};
  return {rows_between(c(0), c(1)), rows_between(c(2), c(3))};
}

// An additive mask often hides with a finite number: -65504, -1e9 or the lowest float. A key with
// such a bias has a weight of 0 in any row that also sees a key with an ordinary one, so long as
// the row's scores span less than 64,000. A row that sees no such key does attend to these.
inline constexpr float hiding_bias = -65504, lowest_ordinary_bias = -1024;

// Whether the row is sure to see a key with an ordinary bias. Trying its first key and the one on
// its diagonal settles that for causal, windowed and padded masks.
template <class Read = PlainRead>
HOST_DEVICE bool sees_ordinary_key(const Attention& p, int batch, int head, int row,
                                   Read read = {}) {
  const auto sees = [&](int key) {
    const int kv_head = head / (p.heads / p.kv_heads);
    if (hidden_rows(p, batch, kv_head, key, read).contains(row)) return false;
    if (p.hidden.data && flag_hides(p, read(address<uint8_t>(p.hidden, batch, head, row, key)))) {
      return false;
    }
    return bias_at(p, batch, head, row, key, read) >= lowest_ordinary_bias;
  };
  return sees(0) || sees(std::max(row + p.seq_k - p.seq, 0));
}

// In this order, so that the std::min of two masks' answers is the answer for both together.
enum class Visibility : uint8_t { hidden, partial, whole };

// A tile of keys: the rows that are hidden from all of them, and those hidden from any.
struct KeySummary {
  HiddenRows from_all = HiddenRows::all(), from_any = {};

  HOST_DEVICE void add(HiddenRows key) { merge({key, key}); }
  HOST_DEVICE void merge(const KeySummary& other) {
    from_all = {overlap(from_all.a, other.from_all.a), overlap(from_all.b, other.from_all.b)};
    from_any = {hull(from_any.a, other.from_any.a), hull(from_any.b, other.from_any.b)};
  }

  // `rows` must stop at seq. When in doubt the answer is `partial`, which is always safe.
  HOST_DEVICE Visibility seen_from(Range rows) const {
    if (from_all.a.covers(rows) || from_all.b.covers(rows)) return Visibility::hidden;
    if (from_any.a.meets(rows) || from_any.b.meets(rows)) return Visibility::partial;
    return Visibility::whole;
  }
};

}  // namespace flash
