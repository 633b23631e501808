// What a partial tile of scores goes through: its bias is added, and hidden scores become -inf.
// support/common/mask.h says what a mask means. This file applies it to a fragment.
#pragma once
#include "support/gpu/fragment.cuh"
#include "support/gpu/problem.cuh"

namespace flash::TARGET {

// Where a fragment lies among the scores. In a transposed one, keys run down and rows across.
template <bool transposed>
struct Corner {
  int row, key;

  DEVICE int down() const { return transposed ? key : row; }
  DEVICE int across() const { return transposed ? row : key; }
};

struct CountedRead {
  template <class T>
  DEVICE T operator()(const T* from) const {
    return load_global(from);
  }
};

// ---- Ranges, and a bias for each key

DEVICE const HiddenRows* ranges_at(const Problem& p, const Head& h, int key) {
  return p.tables.ranges + (int64_t{h.table} * p.key_tiles * p.Bc + key);
}

// Bit i is set if row `first_row + i` is in one of the key's two ranges of hidden rows, a and b.
DEVICE uint32_t hidden_bits(HiddenRows key, int first_row) {
  const auto from = [&](int row) {
    return uint32_t(~uint64_t{0} << std::max(std::min(row - first_row, 32), 0));
  };
  return (from(key.a.begin) & ~from(key.a.end)) | (from(key.b.begin) & ~from(key.b.end));
}

// With no table of ranges, each row sees the keys up to some last one. The shape is the problem's,
// or that of one packed sequence.
DEVICE int last_key(const auto& shape, int row) {
  return shape.seq_k - 1 - (shape.causal ? std::max(shape.seq - 1 - row, 0) : 0);
}

template <int Rows, int N>
DEVICE void hide_by_shape(Fragment<Rows, N>& S, const auto& shape, Corner<false> at) {
  if (last_key(shape, at.row & shape.row_mask) >= at.key + N - 1) return;
  UNROLL for (int r = 0; r < S.lane_rows; r++) {
    const int last = last_key(shape, (at.row + row_of(r)) & shape.row_mask) - at.key - column_of(0);
    UNROLL for (int c = 0; c < S.lane_columns; c++) {
      if (column_offset(c) > last) S(r, c) = -INFINITY;
    }
  }
}

// Bit i of a byte in quad j's word changes places with bit j of that byte in quad i's. This is an
// 8 × 8 transpose, done by swapping single bits, then pairs, and then groups of four.
DEVICE uint32_t transpose_bits(uint32_t word) {
  const int quad = opaque(lane()) / 4;
  UNROLL for (int distance = 1; distance < 8; distance *= 2) {
    const uint32_t lower = UINT_MAX / ((1 << distance) + 1);  // 0x5555..., 0x3333..., 0x0f0f...
    const bool upper = quad & distance;
    const uint32_t kept = upper ? ~lower : lower;
    const uint32_t other = __shfl_xor_sync(all_lanes, word, 4 * distance);
    word = (word & kept) | (std::rotl(other, upper ? -distance : distance) & ~kept);
  }
  return word;
}

// Of every 64 keys, lane n takes keys 2 n and 2 n + 1, and makes a word with a bit for each of 16
// rows of both. So a word's four bytes are two halves of the rows for each of two keys, and within
// a byte a bit is a row. After the transpose a bit is a group of 8 keys, and all 32 are this
// lane's.
template <int Rows, int N>
DEVICE void hide(Fragment<Rows, N>& S, const Problem& p, const Head& h, Corner<false> at) {
  if (!p.tables.ranges) return hide_by_shape(S, p, at);
  constexpr int across = ceil_div(N, 64), words = Rows / 16 * across;
  uint32_t bits[words];
  UNROLL for (int n = 0; n < words; n++) {
    const int row = (at.row + n / across * 16) & p.row_mask;
    const int key = std::min(n % across * 64 + 2 * lane(), N - 2);
    const HiddenRows* keys = ranges_at(p, h, at.key) + key;
    const uint32_t word = (hidden_bits(load_global(keys), row) & 0xffff) |
                          hidden_bits(load_global(keys + 1), row) << 16;
    // Where 16 rows hold several folded heads, the first head's bits are copied to the others.
    bits[n] = transpose_bits((word & p.fold_bits) * p.fold_copies);
  }
  UNROLL for (int n = 0; n < words; n++) {
    if (!__any_sync(all_lanes, bits[n])) continue;
    UNROLL for (int i = 0; i < 32; i++) {
      const int r = n / across * 2 + i / 8 % 2, c = n % across * 16 + i % 8 * 2 + i / 16;
      if (c < S.lane_columns && bits[n] & 1U << i) S(r, c) = -INFINITY;
    }
  }
}

// Transposed, each of a lane's rows is one key, so the lane needs nothing from the others.
template <int Rows, int N>
DEVICE void hide(Fragment<Rows, N>& S, const Problem& p, const Head& h, Corner<true> at) {
  if (!p.tables.ranges && !hidden_by_shape(p, at.key + Rows - 1).contains(at.row)) return;
  UNROLL for (int r = 0; r < S.lane_rows; r++) {
    const HiddenRows key = p.tables.ranges ? load_global(ranges_at(p, h, at.key) + row_of(r))
                                           : hidden_by_shape(p, at.key + row_of(r));
    UNROLL for (int c = 0; c < S.lane_columns; c++) {
      const uint32_t bits = hidden_bits(key, at.row + column_of(c / 8 * 8));
      if (bits & 1U << column_offset(c % 8)) S(r, c) = -INFINITY;
    }
  }
}

// Where a head's biases start in their table.
DEVICE int64_t bias_entry(const Problem& p, const Head& h) {
  const int heads = p.tables.bias_heads, head = heads > 1 ? h.head - h.kv_head * heads : 0;
  return int64_t{h.table * heads + head} * p.key_tiles * p.Bc;
}

template <bool transposed, int Rows, int N>
DEVICE void add_key_bias(Fragment<Rows, N>& S, const float* bias) {
  UNROLL for (int n = 0; n < (transposed ? S.lane_rows : S.lane_columns); n += 2) {
    const float2 two =
        transposed ? float2{load_global(bias + row_of(n)), load_global(bias + row_of(n + 1))}
                   : load_global(reinterpret_cast<const float2*>(bias + column_of(n)));
    UNROLL for (int k = 0; k < (transposed ? S.lane_columns : S.lane_rows); k++) {
      (transposed ? S(n, k) : S(k, n)) += two.x;
      (transposed ? S(n + 1, k) : S(k, n + 1)) += two.y;
    }
  }
}

// ---- Dense masks and biases, which have an element for each score

template <class Element>
struct alignas(2 * sizeof(Element)) Pair {
  Element first, second;
};

// S = update(S, element), with the elements loaded straight into registers. It does nothing, and
// returns false, at the scores' ragged edge and for awkward strides.
template <class Element, bool transposed, int Rows, int N>
DEVICE bool apply_directly(Fragment<Rows, N>& S, const auto& view, const Problem& p, const Head& h,
                           Corner<transposed> at, auto update) {
  const Element* head = address<Element>(view, h.batch, h.head, 0);
  const bool aligned = (reinterpret_cast<uintptr_t>(head) / sizeof(Element) | view.row) % 2 == 0;
  const int height = transposed ? p.seq_k : p.seq, width = transposed ? p.seq : p.seq_k;
  if (view.column != 1 || at.across() + N > width || !(transposed || aligned)) return false;

  const int64_t down = transposed ? 1 : view.row, across = transposed ? view.row : 1;
  UNROLL for (int r = 0; r < S.lane_rows; r++) {
    const Element* line = head + std::min(at.down() + row_of(r), height - 1) * down +
                          (at.across() + column_of(0)) * across;
    UNROLL for (int c = 0; c < S.lane_columns; c += 2) {
      const Element* first = line + column_offset(c) * across;
      const auto two = transposed ? Pair<Element>{load_global(first), load_global(first + across)}
                                  : load_global(reinterpret_cast<const Pair<Element>*>(first));
      S(r, c) = update(S(r, c), two.first);
      S(r, c + 1) = update(S(r, c + 1), two.second);
    }
  }
  return true;
}

// The same for any position and strides. This loop is left rolled up, at the cost of a trip through
// local memory, because its addresses would take registers that the main loop needs.
template <bool transposed, int Rows, int N>
DEVICE void apply_one_by_one(Fragment<Rows, N>& S, const Problem& p, const Head& h,
                             Corner<transposed> at, bool bias, bool flags) {
  Fragment<Rows, N> terms;
  ROLLED for (int c = 0; c < S.lane_columns; c++) {
    UNROLL for (int r = 0; r < S.lane_rows; r++) {
      // Padding rows and keys read the last real one's element.
      const int row = std::min(at.row + (transposed ? column_of(c) : row_of(r)), p.seq - 1);
      const int key = std::min(at.key + (transposed ? row_of(r) : column_of(c)), p.seq_k - 1);
      const auto* flag = address<uint8_t>(p.hidden, h.batch, h.head, row, key);
      const float term = bias ? bias_at(p, h.batch, h.head, row, key, CountedRead{}) : 0;
      terms(r, c) = flags && flag_hides(p, load_global(flag)) ? -INFINITY : term;
    }
  }
  for_each(S, [&](int r, int c) { S(r, c) = fmaf(S(r, c), bias ? p.scale : 1, terms(r, c)); });
}

template <class T, bool transposed, int Rows, int N>
DEVICE void apply_dense(Fragment<Rows, N>& S, const Problem& p, const Head& h,
                        Corner<transposed> at) {
  const auto add = [&](float score, auto bias) { return fmaf(score, p.scale, to_float(bias)); };
  const auto hide = [&](float score, uint8_t flag) {
    return flag_hides(p, flag) ? -INFINITY : score;
  };
  bool bias = p.dense_bias, flags = p.dense_flags;  // whether each is still to be applied
  if (bias && !is_fp32<T> && p.bias16.data) bias = !apply_directly<T>(S, p.bias16, p, h, at, add);
  if (bias && p.bias.data) bias = !apply_directly<float>(S, p.bias, p, h, at, add);
  if (flags && !bias) flags = !apply_directly<uint8_t>(S, p.hidden, p, h, at, hide);
  if (bias || flags) apply_one_by_one(S, p, h, at, bias, flags);
}

// ---- All of them together

// A kernel that is never given a dense mask leaves that code out, to save its registers.
enum class Masks { all, no_dense };

// Masks a warp's S, whose first element is the score of this row and key. T is the problem's type.
template <class T, Masks masks = Masks::all, bool transposed = false, int Rows, int N>
DEVICE void apply_mask(Fragment<Rows, N>& S, const Problem& p, const Head& head, Step step, int row,
                       int key) {
  // `opaque` returns its argument, but keeps what depends on it out of the main loop's registers.
  const Head h = {head.batch, opaque(head.head), head.kv_head, opaque(head.table)};
  const Corner<transposed> at = {opaque(row), opaque(key)};
  const bool dense = masks == Masks::all && step.dense;
  if (p.mask_scales && !(dense && p.dense_bias)) S *= p.scale;
  if (dense) apply_dense<T>(S, p, h, at);
  if (p.tables.key_bias) add_key_bias<transposed>(S, p.tables.key_bias + bias_entry(p, h) + at.key);
  hide(S, p, h, at);
}

// The same for Sᵀ.
template <class T, Masks masks = Masks::all, int Keys, int N>
DEVICE void apply_mask_transposed(Fragment<Keys, N>& S, const Problem& p, const Head& h, Step step,
                                  int row, int key) {
  apply_mask<T, masks, true>(S, p, h, step, row, key);
}

}  // namespace flash::TARGET
