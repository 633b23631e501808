// The masks that a case can ask for: patterns, random ranges, biases, bool masks and packing.
#include <climits>

#include "tests/cases.h"

namespace flash::test {
namespace {

// A row to start or end a range at: often a tile's edge, and sometimes far past the last row.
int random_row(Dice& dice, int seq) {
  if (dice.one_in(10)) return dice.one_of({0, seq, seq + 1, INT_MAX});
  const int row = dice.between(0, seq);
  return dice.one_in(3) ? std::max(row / 64 * 64 + dice.between(-1, 1), 0) : row;
}

// Runs of keys share their ranges, so that whole tiles are hidden, as well as parts of them.
void append_random_ranges(std::vector<int32_t>& ranges, const Attention& p, Dice& dice) {
  const int longest_run = dice.one_of({1, 20, 300});
  std::vector<int32_t> columns(p.range_columns);
  for (int key = 0, run = 0; key < p.seq_k; key++, run--) {
    if (run == 0) {
      run = dice.between(1, longest_run);
      for (int32_t& column : columns) column = random_row(dice, p.seq);
    }
    ranges.insert(ranges.end(), columns.begin(), columns.end());
  }
}

// A pattern's own ranges, with documents, a window and evictions that differ for each table.
void append_pattern(std::vector<int32_t>& ranges, const Attention& p, const MaskPattern& pattern,
                    Dice& dice) {
  const int third = std::max(p.seq_k / 3, 1), size = p.seq_k * pattern.columns;
  const PatternSizes sizes = {dice.between(1, third), {dice.between(1, third)}, dice.bits()};
  ranges.resize(ranges.size() + size);
  write_ranges(pattern, sizes, p.seq, p.seq_k, &ranges[ranges.size() - size]);
}

void add_ranges(Trial& w, const Case& c, Dice& dice) {
  Attention& p = w.p;
  add_pattern(w, pattern_named(c.pattern), {.seed = c.seed});
  if (c.range_columns) p.range_columns = c.range_columns;
  if (!c.range_columns && !(c.mask_per_head && p.range_columns)) return;

  Shape shape = {1, 1, p.seq_k, p.range_columns};
  if (c.mask_per_head) shape = {p.batch, p.kv_heads, p.seq_k, p.range_columns};
  std::vector<int32_t> ranges;
  for (int64_t table = 0; table < shape[0] * shape[1]; table++) {
    if (c.range_columns) append_random_ranges(ranges, p, dice);
    if (!c.range_columns) append_pattern(ranges, p, pattern_named(c.pattern), dice);
  }
  p.ranges = array_of(w.memory, shape, ranges);
}

Shape shape_of(Varies varies, const Attention& p) {
  if (varies == Varies::by_key) return {p.batch, 1, 1, p.seq_k};
  if (varies == Varies::by_head_and_key) return {1, p.heads, 1, p.seq_k};
  if (varies == Varies::by_row_and_key) return {1, 1, p.seq, p.seq_k};
  if (varies == Varies::by_row) return {p.batch, 1, p.seq, 1};
  if (varies == Varies::banded) return {p.batch, 1, p.seq, p.seq_k};
  return {p.batch, p.heads, p.seq, p.seq_k};
}

// Each batch has its own window, and its own number of padding keys at the end.
std::vector<bool> band(const Attention& p, Dice& dice) {
  std::vector<bool> hidden;
  for (int batch = 0; batch < p.batch; batch++) {
    const int window = dice.between(p.seq_k / 2, p.seq_k),
              length = dice.between(p.seq_k * 3 / 4, p.seq_k);
    for (int row = 0; row < p.seq; row++) {
      const int diagonal = row + p.seq_k - p.seq;
      for (int key = 0; key < p.seq_k; key++)
        hidden.push_back(key > diagonal || key < diagonal - window || key >= length);
    }
  }
  return hidden;
}

// Hides a scattering of each row, and often a long stretch at one end, as padding does.
std::vector<bool> scattering(Shape shape, Dice& dice) {
  const int keys = int(shape[3]);
  std::vector<bool> hidden;
  for (int64_t row = 0; row < shape[0] * shape[1] * shape[2]; row++) {
    const int begin = dice.one_in(3) ? dice.between(0, keys / 2) : 0;
    const int end = dice.one_in(2) ? dice.between(keys / 2, keys) : keys;
    const bool scattered = dice.one_in(2);
    for (int key = 0; key < keys; key++)
      hidden.push_back(key < begin || key >= end || (scattered && dice.one_in(5)));
  }
  return hidden;
}

// `element` turns whether a score is hidden into what the array holds for it.
template <class T>
View<const T> random_mask(Trial& w, Varies varies, Dice& dice, auto element) {
  if (varies == Varies::absent) return {};
  const Shape shape = shape_of(varies, w.p);
  std::vector<T> values;
  for (const bool hidden : varies == Varies::banded ? band(w.p, dice) : scattering(shape, dice)) {
    values.push_back(element(hidden));
  }
  return array_of(w.memory, shape, values);
}

void add_bias(Trial& w, const Case& c, Dice& dice) {
  const auto bias = [&](bool hidden) {
    if (hidden) return -INFINITY;
    return c.bias == Varies::banded ? 0 : float(dice.between(-3000, 3000)) / 1000;
  };
  if (!c.bias16 || c.dtype == Dtype::fp32) {
    w.p.bias = random_mask<float>(w, c.bias, dice, bias);
    return;
  }
  const auto rounded = [&](bool hidden) {
    const float x = bias(hidden);
    return c.dtype == Dtype::bf16 ? round_to<bf16>(x).bits : round_to<fp16>(x).bits;
  };
  w.p.bias16 = view_as<const void>(random_mask<uint16_t>(w, c.bias, dice, rounded));
}

// Cutting at random places leaves some sequences empty.
std::vector<int32_t> random_cuts(int sequences, int length, Dice& dice) {
  std::vector<int32_t> cuts = {0, length};
  while (std::ssize(cuts) <= sequences) {
    cuts.push_back(dice.one_in(5) ? cuts.back() : dice.between(0, length));
  }
  std::ranges::sort(cuts);
  return cuts;
}

template <class T>
View<const T> given_mask(Trial& t, Varies varies, const auto& value) {
  const Shape shape = shape_of(varies, t.p);
  std::vector<T> values;
  for_each_element({.shape = shape},
                   [&](int, int, int i, int j) { values.push_back(value(i, j)); });
  return array_of(t.memory, shape, values);
}

}  // namespace

void Trial::add_masks() {
  Dice dice(random_bits(shape.seed, 0));
  add_ranges(*this, shape, dice);
  add_bias(*this, shape, dice);
  const auto any_nonzero = dice.one_of<uint8_t>({1, 2, 255});
  const auto flag = [&](bool hidden) { return hidden != shape.invert_hidden ? any_nonzero : 0; };
  p.hidden = random_mask<uint8_t>(*this, shape.hidden, dice, flag);
  p.invert_hidden = shape.invert_hidden;
  if (shape.sequences == 0) return;
  const std::vector<int32_t> rows = random_cuts(shape.sequences, p.seq, dice);
  set_sequences(rows, p.seq == p.seq_k ? rows : random_cuts(shape.sequences, p.seq_k, dice));
  if (p.seq == p.seq_k) p.cu_seqlens_k = p.cu_seqlens_q;  // as callers pass one table twice
}

void Trial::set_bias(Varies varies, const std::function<double(int, int)>& value) {
  p.bias = given_mask<float>(*this, varies, value);
  p.bias16 = {};
}

void Trial::set_hidden(Varies varies, const std::function<bool(int, int)>& value) {
  p.hidden = given_mask<uint8_t>(*this, varies, value);
}

void Trial::set_ranges(const std::vector<int32_t>& columns) {
  p.range_columns = int(columns.size()) / p.seq_k;
  p.ranges = array_of(memory, {1, 1, p.seq_k, p.range_columns}, columns);
}

void Trial::set_sequences(const std::vector<int32_t>& rows, const std::vector<int32_t>& keys) {
  p.sequences = int(rows.size()) - 1;
  p.cu_seqlens_q = array_of(memory, {1, 1, 1, p.sequences + 1}, rows).data;
  p.cu_seqlens_k = array_of(memory, {1, 1, 1, p.sequences + 1}, keys).data;
}

}  // namespace flash::test
