// Trials, verdicts, inputs and the right answers: see trials.h.
#include "exercises/grader/trials.h"

#include <cfloat>

namespace exercises {
namespace {

constexpr uint32_t unwritten_bits = 0xffabcdef;  // a signalling NaN: arithmetic would change it
constexpr float smallest_scale = 1e-2F;

float tolerance = 2e-4F;  // as a fraction of the largest right value

// The index of the first wrong element, or -1.
int first_difference(const Tile& got, const Tile& right) {
  float scale = smallest_scale;
  for (const float value : right.values) {
    if (std::isfinite(value)) scale = std::max(scale, std::fabs(value));
  }
  for (int n = 0; n < right.rows * right.columns; ++n) {
    const float is = got.values[n], should_be = right.values[n];
    if (is != should_be && !(std::fabs(is - should_be) <= tolerance * scale)) return n;
  }
  return -1;
}

}  // namespace

void pass(const char* moral) {
  flash_judge::finish_trials();
  std::printf("\nPassed. %s\n", moral);
}

// A right answer may round a score a few times. Each rounding moves its weight by huge × 2^-24.
void allow_for_huge_scores() { tolerance += 8 * huge * 0x1p-24F; }

bool is_equal(const Tile& got, const Tile& right) { return first_difference(got, right) < 0; }

void expect_equal(const char* name, const Tile& got, const Tile& right, const std::string& cause) {
  if (got.values.size() != right.values.size()) fail(concat(name, " has the wrong size"), cause);
  const int n = first_difference(got, right);
  if (n < 0) return;
  std::string place = name;
  if (right.rows > 1) place += concat("[", n / right.columns, "]");
  if (right.columns > 1) place += concat("[", n % right.columns, "]");
  const float is = got.values[n];
  if (is_unwritten(is)) {
    fail(place + " was never written", "a blank is still empty, or a loop misses this element.");
  }
  const std::string shown = std::isnan(is) ? "NaN" : flash::formatted("%g", is);
  fail(concat(place, " is ", shown, flash::formatted(", but should be %g", right.values[n])),
       cause);
}

void expect_within(const char* what, long used, long budget, const char* cause) {
  if (used <= budget) return;
  fail(concat("The values are right, but over budget: ", used, " ", what, ", where ", budget,
              " would do"),
       cause);
}

int random_below(int limit) {
  static uint64_t state = 0;
  state = state * 6364136223846793005U + 1442695040888963407U;  // Knuth's generator
  return int((state >> 33) % limit);
}

Tile random_tile(int rows, int columns) {
  Tile tile(rows, columns);
  for (float& value : tile.values) value = float(random_below(33) - 16) / 8;
  return tile;
}

Tile unwritten(int rows, int columns) {
  Tile tile(rows, columns);
  for (float& value : tile.values) value = std::bit_cast<float>(unwritten_bits);
  return tile;
}

bool is_unwritten(float value) { return std::bit_cast<uint32_t>(value) == unwritten_bits; }

Softmax softmax_of_rows(const Tile& S) {
  Softmax result = {Tile(S.rows, S.columns), Tile(S.rows, 1)};
  for (int i = 0; i < S.rows; ++i) {
    double m = -DBL_MAX, l = 0;
    for (int j = 0; j < S.columns; ++j) m = std::max(m, double{S(i, j)});
    for (int j = 0; j < S.columns; ++j) l += std::exp(S(i, j) - m);
    for (int j = 0; j < S.columns && l != 0; ++j) result.P(i, j) = float(std::exp(S(i, j) - m) / l);
    result.lse(i, 0) = float(m + std::log(l));
  }
  return result;
}

}  // namespace exercises
