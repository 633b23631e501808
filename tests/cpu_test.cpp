// What only the cpu back end has: its own exp and matmul, and threads.
#include <pthread.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "support/cpu/mask.h"
#include "support/cpu/parallel.h"
#include "support/cpu/tiles.h"
#include "tests/cases.h"

namespace flash::test {
namespace {

using cpu::Stored;
using Small = cpu::TileBuffer;

// Small integers, whose products and sums are exact. The padding is NaN.
void fill_integers(Small& matrix, Dice& dice) {
  std::fill(matrix.data, &matrix(matrix.rows - 1, matrix.columns - 1) + cpu::padded(1), NAN);
  for (int i = 0; i < matrix.rows; i++) {
    for (int j = 0; j < matrix.columns; j++) matrix(i, j) = float(dice.between(-9, 9));
  }
}

int wrong_elements(const Small& C, const Small& A, const Small& B, float factor) {
  int wrong = 0;
  for (int i = 0; i < C.rows; i++) {
    for (int j = 0; j < C.columns; j++) {
      float sum = 0;
      for (int k = 0; k < A.columns; k++) sum += A(i, k) * B(k, j);
      wrong += C(i, j) != factor * sum;
    }
  }
  return wrong;
}

}  // namespace

TEST_CASE("simd_exp is accurate, and right at the edges") {
  double worst = 0;
  for (int n = -80'000; n < 88'000; n++) {
    const float x = float(n) / 1000;
    const double error = std::fabs(cpu::simd_exp(x) / std::exp(double{x}) - 1);
    if (!(error <= worst)) worst = std::isnan(error) ? INFINITY : error;
  }
  CHECK(worst < 3e-7);
  CHECK(cpu::simd_exp(0) == 1);
  CHECK(std::isnan(cpu::simd_exp(NAN)));
  for (const float x : {-81.F, -1e4F, -3e38F, -INFINITY}) CHECK(cpu::simd_exp(x) == 0);
}

TEST_CASE("the small matmul is exact for any sizes, and padding never mixes in") {
  Dice dice(0);
  for (int n = 0; n < 100; n++) {
    const int rows = dice.between(1, 128), columns = dice.between(1, 128), k = dice.between(1, 9);
    const Stored order = dice.one_of({Stored::by_rows, Stored::by_columns});
    const Stored either = dice.one_of({Stored::by_rows, Stored::by_columns});
    Small C(rows, columns, order);
    Small A(rows, k, order == Stored::by_columns ? order : either);
    Small B(k, columns, order == Stored::by_rows ? order : either);
    for (Small* matrix : {&A, &B, &C}) fill_integers(*matrix, dice);
    CAPTURE(n);
    multiply(C, A, B, 2);
    CHECK(wrong_elements(C, A, B, 2) == 0);
    multiply_add(C, A, B);
    CHECK(wrong_elements(C, A, B, 3) == 0);
  }
}

#ifdef _OPENMP
TEST_CASE("cpu: the same bits with any number of threads") {
  const int usual = omp_get_max_threads();
  for (Case c : {Case{.heads = 2, .kv_heads = 1, .seq = 500, .seq_k = 1300},
                 Case{.heads = 6, .kv_heads = 2, .seq = 1, .seq_k = 3000},
                 Case{.seq = 300, .seq_k = 1100, .bias = banded, .d_lse = true}}) {
    c.dim = 16;
    c.dtype = Dtype::fp32;
    c.deterministic = true;
    Trial expected(c, Backend::cpu), t(c, Backend::cpu);
    expected.run();
    for (const int threads : {1, 3, 7}) {
      omp_set_num_threads(threads);
      t.run();
      expect_same(expected, t);
    }
  }
  omp_set_num_threads(usual);
}
#endif

TEST_CASE("cpu: the tall tiles of a large problem") {
  const Case large = {.heads = 8, .kv_heads = 2, .seq = 2100, .seq_k = 150, .dim = 8};
  REQUIRE(cpu::row_tiles(problem_of(large)).tile_size == cpu::tile_rows);
  std::vector<Case> cases(3, large);
  cases[0].causal = true;
  cases[1].bias = by_row_and_key;
  cases[2] = {.heads = 8, .seq = 2050, .seq_k = 70, .dim = max_dim};
  expect_right(cases, Backend::cpu);
}

TEST_CASE("cpu: few rows over many keys in fp32, in any layout") {
  using enum Storage;
  std::vector<Case> cases;
  for (const Storage storage : {bshd, bhsd, gaps, bhds, odd, shuffled}) {
    for (const int seq : {1, 3, 16}) {
      cases.push_back({.heads = 6, .kv_heads = 2, .seq = seq, .seq_k = 577, .dim = 48});
      cases.back().dtype = Dtype::fp32;
      cases.back().causal = true;
      cases.back().storage = storage;
    }
  }
  expect_right(cases, Backend::cpu);
}

TEST_CASE("cpu: a small stack is enough") {
  Trial t({.seq = 128, .dim = max_dim, .bias = everywhere}, Backend::cpu);
  const auto run = [](void* t) { return static_cast<Trial*>(t)->attempt() ? t : nullptr; };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  REQUIRE(pthread_attr_setstacksize(&attributes, 128 << 10) == 0);
  pthread_t thread;
  REQUIRE(pthread_create(&thread, &attributes, run, &t) == 0);
  void* result = nullptr;
  pthread_join(thread, &result);
  pthread_attr_destroy(&attributes);
  REQUIRE(result != nullptr);
  expect_right(t);
}

// A tile that was computed and then masked would bring in 0 × NaN.
TEST_CASE("cpu: the tiles that a dense mask hides are never read") {
  in_each_dtype(Backend::cpu, [](Ramp ramp) {
    constexpr int seen = cpu::tile_rows / 2, seq = 3 * seen;
    Trial t = ramp({.heads = 2, .seq = seq, .dim = 8});
    const auto causal = [](float hides) { return [=](int i, int j) { return j > i ? hides : 0; }; };
    SUBCASE("by bools") { t.set_hidden(by_row_and_key, causal(1)); }
    SUBCASE("by -inf") { t.set_bias(by_row_and_key, causal(-INFINITY)); }
    SUBCASE("by a finite bias") { t.set_bias(by_row_and_key, causal(hiding_bias)); }
    fill(rows_of(t.v, seen, seq), NAN);
    t.run();
    CHECK_ROWS(rows_of(t.o, seen - 2, seen + 1), {seen / 2.0, (seen + 1) / 2.0, NAN});
    CHECK(all_finite(rows_of(t.dq, 0, seen)));
  });
}

TEST_CASE("cpu: a hidden key may even overflow") {
  Trial t({.seq = 9, .seq_k = 3, .dtype = Dtype::fp32}, Backend::cpu);
  t.set_bias(by_key, [](int, int j) { return j < 2 ? 0 : -INFINITY; });
  fill(rows_of(t.k, 2, 3), 3e38F);
  fill(rows_of(t.v, 2, 3), 3e38F);
  t.run();
  expect_right(t);
}

}  // namespace flash::test
