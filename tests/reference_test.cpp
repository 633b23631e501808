// reference.cpp judges everything else, so it is held to values worked by hand, and its gradients
// to finite differences of its own forward pass.
#include "support/check/reference.h"

#include <numeric>

#include "tests/cases.h"

namespace flash::test {
namespace {

using namespace reference;

TEST_CASE("reference: a row worked by hand, with and without a gradient at LSE") {
  // Scores of 0 and log 3 give P = [1/4, 3/4]. With V = [1, 2] and dO = 4, dS = [-3/4, 3/4].
  Trial t({.seq_k = 2, .dim = 1, .scale = std::log(3.0F)}, Backend::cpu);
  fill(t.q, 1);
  fill(t.d_o, 4);
  set_ramp(t.k, 0);
  set_ramp(t.v, 1);
  for (const float d_lse : {0.F, 2.F}) {  // which adds P dLSE to dS
    t.g.d_lse = &d_lse;
    const Group group = {t.p, t.g, 0, 0};
    const Row row = group.attend(0);
    const Key key = group.key_gradients(0, {&row.stats, 1});
    CHECK(row.o[0] == doctest::Approx(1.75));
    CHECK(row.stats.lse() == doctest::Approx(std::log(4)));
    CHECK(row.dq[0] == doctest::Approx((0.75 + 0.75 * d_lse) * std::log(3)));
    CHECK(key.dk[0] == doctest::Approx((-0.75 + 0.25 * d_lse) * std::log(3)));
    CHECK(key.dv[0] == doctest::Approx(1));
  }
}

TEST_CASE("reference: a 16-bit bias, and a bool mask of either sense") {
  Trial t({.seq_k = 3, .dim = 1, .dtype = Dtype::fp16, .scale = 0}, Backend::cpu);
  const std::array<uint16_t, 3> bias = {0x3c00, 0xfc00, 0x4000};  // 1, -inf and 2
  const std::array<uint8_t, 3> flags = {0, 0, 7};
  const auto lse = [&] { return Group{t.p, t.g, 0, 0}.attend(0).stats.lse(); };
  t.p.bias16 = {bias.data(), 0, 0, 0, 1};
  CHECK(lse() == doctest::Approx(std::log(std::exp(1) + std::exp(2))));
  t.p.hidden = {flags.data(), 0, 0, 0, 1};
  CHECK(lse() == 1);
  t.p.invert_hidden = true;
  CHECK(lse() == 2);
}

TEST_CASE("reference: its own 16-bit numbers agree with the kernels'") {
  std::vector<uint16_t> all(1 << 16);
  for (size_t n = 0; n < all.size(); n++) all[n] = uint16_t(n);
  const auto same = [](float x, float y) { return x == y || (std::isnan(x) && std::isnan(y)); };
  auto read = read_row({all.data(), 0, 0, 0, 1}, Dtype::bf16, {}, int(all.size()));
  CHECK(std::ranges::all_of(all, [&](uint16_t n) { return same(read[n], to_float(bf16{n})); }));
  read = read_row({all.data(), 0, 0, 0, 1}, Dtype::fp16, {}, int(all.size()));
  CHECK(std::ranges::all_of(all, [&](uint16_t n) { return same(read[n], to_float(fp16{n})); }));
}

// Moves each element of `x` a little either way. The change in `loss` must be what `gradient` says.
void expect_gradient(const Tensor& x, const std::function<double()>& loss,
                     const std::function<Vector(Position)>& gradient) {
  double worst = 0, largest = 0;
  for_each_element(x, [&](int batch, int head, int row, int column) {
    const float old = x.get(batch, head, row, column), low = old - 0x1p-12F, high = old + 0x1p-12F;
    const auto loss_at = [&](float value) {
      set(x, batch, head, row, column, value);
      return loss();
    };
    const double slope = (loss_at(high) - loss_at(low)) / (double{high} - low);
    set(x, batch, head, row, column, old);
    const double error = std::fabs(slope - gradient({batch, head, row})[column]);
    worst = std::isnan(error) ? INFINITY : std::max(worst, error);
    largest = std::max(largest, std::fabs(slope));
  });
  CHECK(worst < 1e-6 * largest);
}

double inner(const Vector& x, const Floats& y) {
  return std::inner_product(x.begin(), x.end(), y.begin(), 0.0);
}

// The loss is Σ dO · O + dLSE LSE, whose gradients at O and LSE are dO and dLSE.
void expect_gradients(const Trial& t, double softcap) {
  const int heads = t.p.heads / t.p.kv_heads, rows = heads * t.p.seq;
  const auto group_of = [&](int batch, int head) { return Group{t.p, t.g, batch, head, softcap}; };
  const auto loss = [&] {
    double sum = 0;
    for (int n = 0; n < t.p.batch * t.p.kv_heads; n++) {
      const Group group = group_of(n / t.p.kv_heads, n % t.p.kv_heads);
      for (int i = 0; i < rows; i++) {
        const Row row = group.attend(i);
        if (row.stats.sees_nothing()) continue;
        sum += inner(row.o, group.dO[i]) + group.dLSE(i) * row.stats.lse();
      }
    }
    return sum;
  };
  const auto key_at = [&](Position at) {
    const Group group = group_of(at.batch, at.head);
    std::vector<RowStats> stats(rows);
    for (int i = 0; i < rows; i++) stats[i] = group.attend(i).stats;
    return group.key_gradients(at.index, stats);
  };
  expect_gradient(t.q, loss, [&](Position at) {
    return group_of(at.batch, at.head / heads).attend(at.head % heads * t.p.seq + at.index).dq;
  });
  expect_gradient(t.k, loss, [&](Position at) { return key_at(at).dk; });
  expect_gradient(t.v, loss, [&](Position at) { return key_at(at).dv; });
}

TEST_CASE("reference: attention's gradients agree with finite differences") {
  const std::vector<Case> cases = {
      {.seq = 5},
      {.batch = 2, .heads = 4, .kv_heads = 2, .seq = 3, .seq_k = 5, .causal = true, .d_lse = true},
      {.seq = 6, .seq_k = 4, .causal = true, .scale = -0.7F, .d_lse = true},
      {.heads = 2, .seq = 9, .range_columns = 4, .mask_per_head = true, .d_lse = true},
      {.heads = 2, .kv_heads = 1, .seq = 7, .bias = everywhere, .hidden = by_key, .d_lse = true},
      {.seq = 8, .seq_k = 11, .causal = true, .sequences = 3, .d_lse = true}};
  for (Case c : cases) {
    c.dim = 3;
    c.dtype = Dtype::fp32;
    CAPTURE(describe(c));
    for (const double softcap : {0.0, 1.5}) expect_gradients(Trial(c, Backend::cpu), softcap);
  }
}

TEST_CASE("reference: softmax's gradient agrees with finite differences") {
  const SoftmaxTrial t({.seq = 2, .seq_k = 6, .dtype = Dtype::fp32, .scale = -1.3F, .causal = true},
                       Backend::cpu);
  const auto loss_of = [&](Position at) {
    return inner(softmax(t.p, {}, at).o, read_row(t.g.dy, t.p.dtype, at, t.p.seq_k));
  };
  const auto loss = [&] { return loss_of({0, 0, 0}) + loss_of({0, 0, 1}); };
  expect_gradient(t.x, loss, [&](Position at) { return softmax(t.p, t.g, at).dq; });
}

}  // namespace
}  // namespace flash::test
