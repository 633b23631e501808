// What must hold for any problem, tried on seeded random ones. Every run also checks that guard
// bytes and inputs are left alone, and starts from a workspace full of garbage: see Trial::run.
#include "tests/cases.h"

namespace flash::test {
namespace {

using enum Storage;

// Half of all lengths lie within one of a tile's edge.
int random_length(Dice& dice, int longest) {
  const int length = dice.between(1, dice.one_in(4) ? 20 : longest);
  return dice.one_in(2) ? length : std::max(length / 32 * 32 + dice.between(-1, 1), 1);
}

void add_random_mask(Case& c, Dice& dice) {
  c.causal = dice.one_in(2);
  if (dice.one_in(8)) {
    c.sequences = dice.between(1, 9);
    c.batch = 1;
    return;
  }
  if (dice.one_in(3)) {
    c.range_columns = dice.one_of({2, c.causal ? 1 : 4});
  } else if (dice.one_in(3)) {
    c.pattern = patterns[dice.between(0, int(patterns.size()) - 1)].name;
    c.causal = false;
  }
  c.mask_per_head = dice.one_in(2);
  for (Varies* varies : {&c.bias, &c.hidden}) {
    if (dice.one_in(4)) *varies = Varies(dice.between(int(by_key), int(banded)));
  }
  c.bias16 = dice.one_in(2);
  c.invert_hidden = dice.one_in(2);
}

// Most cases keep to what every back end takes.
Case random_case(uint64_t seed, int longest) {
  Dice dice(seed);
  Case c = {.batch = dice.between(1, 2), .kv_heads = dice.between(1, 2), .seed = seed};
  c.heads = c.kv_heads * dice.one_of({1, 1, 2, 3});
  c.seq = random_length(dice, longest);
  c.seq_k = dice.one_in(3) ? c.seq : random_length(dice, longest);
  c.dim = dice.one_of({64, 64, 80, 128, 8 * dice.between(1, 8), 8 * dice.between(1, 32)});
  c.dtype = dice.one_of({Dtype::bf16, Dtype::fp16});
  c.storage = dice.one_of({bshd, bhsd, packed_qkv, gaps});
  if (dice.one_in(3)) {
    c.dim = dice.one_of({c.dim, dice.between(1, 70), dice.between(1, max_dim)});
    c.dtype = dice.one_of({c.dtype, Dtype::fp32});
    c.storage = dice.one_of({c.storage, bhds, odd, shuffled});
    c.deterministic = dice.one_in(3);
  }
  if (dice.one_in(3)) c.scale = dice.one_of({0.F, 0.01F, -0.1F, 0.3F});
  if (dice.one_in(6)) c.mean = 0.5;
  add_random_mask(c, dice);
  c.d_lse = dice.one_in(4);
  return c;
}

std::vector<Case> random_cases(uint64_t first_seed, int count, Backend backend) {
  const bool slow = backend == Backend::emulated;
  std::vector<Case> cases(slow ? count / 3 : count);
  for (Case& c : cases) c = random_case(first_seed++, slow ? 140 : 330);
  return cases;
}

// Hides the flagged keys from every row, in one of the ways that there are.
void hide_keys(Trial& t, const std::vector<uint8_t>& flags, Dice dice) {
  const Attention& p = t.p;
  const Varies form = dice.one_of({by_key, by_row_and_key});
  std::vector<int32_t> ranges;
  for (const uint8_t flag : flags) {
    ranges.insert(ranges.end(), {flag ? 0 : p.seq, p.causal ? p.seq : 0});
  }
  const int way = dice.between(0, 2);
  if (way == 0) t.set_hidden(form, [&](int, int j) { return bool(flags[j]) != p.invert_hidden; });
  if (way == 1) t.set_bias(form, [&](int, int j) { return flags[j] ? -INFINITY : 0; });
  if (way == 2) t.set_ranges(ranges);
}

}  // namespace

TEST_ON_EVERY_BACKEND("random problems agree with the reference") {
  expect_right(random_cases(1000, 120, backend), backend);
}

TEST_ON_EVERY_BACKEND("changing a hidden key's K and V changes nothing") {
  std::vector<Case> cases = random_cases(2000, 36, backend);
  for (Case& c : cases) c.sequences = 0;
  for_each_case(cases, backend, [&](Trial& before) {
    const Case& c = before.shape;
    Dice dice(c.seed);
    std::vector<uint8_t> flags(c.seq_k);
    const int padding = dice.between(c.seq_k / 2, c.seq_k - 1);
    for (int j = 0; j < c.seq_k; j++) flags[j] = j >= padding || dice.one_in(4);
    Trial after(c, backend);
    hide_keys(before, flags, dice);
    hide_keys(after, flags, dice);

    const float huge = c.dtype == Dtype::fp16 ? 65504 : 1e30;
    for (int j = 0; j < c.seq_k; j++) {
      if (!flags[j]) continue;
      fill(rows_of(after.k, j, j + 1), dice.one_of({huge, -huge}));
      fill(rows_of(after.v, j, j + 1), dice.one_of({huge, -huge}));
    }
    before.run();
    after.run();
    expect_same(before, after);
  });
}

TEST_ON_EVERY_BACKEND("how tensors lie in memory changes nothing") {
  for_each_case(random_cases(3000, 18, backend), backend, [&](Trial& first) {
    Case c = first.shape;
    c.storage = c.storage == bshd ? gaps : bshd;
    Trial second(c, backend);
    first.run();
    second.run();
    expect_same(first, second);
  });
}

}  // namespace flash::test
