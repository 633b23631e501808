// The masks that a case can ask for: patterns, random ranges, biases, bool masks and packing.
#include <climits>

#include "tests/cases.h"

namespace flash::test {
namespace {

using cli::Shape;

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
void append_pattern(std::vector<int32_t>& ranges, const Attention& p, Pattern pattern, Dice& dice) {
  AttentionJob scratch = {cli::Memory(), p};
  const int third = std::max(p.seq_k / 3, 1);
  cli::add_pattern(scratch, pattern,
                   {dice.between(1, third), {dice.between(1, third)}, dice.bits()});
  const int32_t* first = scratch.p.ranges.data;
  ranges.insert(ranges.end(), first, first + int64_t{p.seq_k} * p.range_columns);
}

void add_ranges(AttentionJob& job, const Case& c, Dice& dice) {
  Attention& p = job.p;
  cli::add_pattern(job, c.pattern, {.seed = c.seed});
  if (c.range_columns) p.range_columns = c.range_columns;
  if (!c.range_columns && !(c.mask_per_head && p.range_columns)) return;

  Shape shape = {1, 1, p.seq_k, p.range_columns};
  if (c.mask_per_head) shape = {p.batch, p.kv_heads, p.seq_k, p.range_columns};
  std::vector<int32_t> ranges;
  for (int64_t table = 0; table < shape[0] * shape[1]; table++) {
    if (c.range_columns) {
      append_random_ranges(ranges, p, dice);
    } else {
      append_pattern(ranges, p, c.pattern, dice);
    }
  }
  p.ranges = job.memory.array(shape, ranges);
}

Shape shape_of(Varies varies, const Attention& p) {
  if (varies == Varies::by_key) return {p.batch, 1, 1, p.seq_k};
  if (varies == Varies::by_head_and_key) return {1, p.heads, 1, p.seq_k};
  if (varies == Varies::by_row_and_key) return {1, 1, p.seq, p.seq_k};
  if (varies == Varies::by_row) return {p.batch, 1, p.seq, 1};
  return {p.batch, p.heads, p.seq, p.seq_k};
}

// Hides a scattering of each row, and often a long stretch at one end, as padding does.
template <class T, class Shown>
View<const T> random_mask(AttentionJob& job, Varies varies, Dice& dice, T hidden, Shown shown) {
  if (varies == Varies::absent) return {};
  const Shape shape = shape_of(varies, job.p);
  const int keys = int(shape[3]);
  std::vector<T> values;
  for (int64_t row = 0; row < shape[0] * shape[1] * shape[2]; row++) {
    const int begin = dice.one_in(3) ? dice.between(0, keys / 2) : 0;
    const int end = dice.one_in(2) ? dice.between(keys / 2, keys) : keys;
    const bool scattered = dice.one_in(2);
    for (int key = 0; key < keys; key++) {
      const bool hide = key < begin || key >= end || (scattered && dice.one_in(5));
      values.push_back(hide ? hidden : shown());
    }
  }
  return job.memory.array(shape, values);
}

// Cutting at random places leaves some sequences empty.
const int32_t* random_cuts(AttentionJob& job, int length, Dice& dice) {
  std::vector<int32_t> cuts = {0, length};
  while (std::ssize(cuts) <= job.p.sequences) {
    cuts.push_back(dice.one_in(5) ? cuts.back() : dice.between(0, length));
  }
  std::ranges::sort(cuts);
  return job.memory.array({1, 1, 1, std::ssize(cuts)}, cuts).data;
}

}  // namespace

void add_masks(AttentionJob& job, const Case& c) {
  Attention& p = job.p;
  Dice dice(cli::random_bits(c.seed, 0));
  add_ranges(job, c, dice);
  const auto some_bias = [&] { return float(dice.between(-3000, 3000)) / 1000; };
  p.bias = random_mask<float>(job, c.bias, dice, -INFINITY, some_bias);
  const auto any_nonzero = dice.one_of<uint8_t>({1, 2, 255});
  p.hidden = random_mask(job, c.hidden, dice, any_nonzero, [] { return uint8_t{0}; });
  if (c.sequences == 0) return;
  p.sequences = c.sequences;
  p.cu_seqlens_q = random_cuts(job, p.seq, dice);
  p.cu_seqlens_k = p.seq == p.seq_k ? p.cu_seqlens_q : random_cuts(job, p.seq_k, dice);
}

}  // namespace flash::test
