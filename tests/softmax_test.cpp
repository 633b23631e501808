// The fused softmax, on every back end, compared with float64 element by element.
#include "support/check/reference.h"
#include "tests/cases.h"

namespace flash::test {
namespace {

using reference::Position;

enum class Mask : uint8_t { none, bools, causal, both };
constexpr std::array all_masks = {Mask::none, Mask::bools, Mask::causal, Mask::both};

SoftmaxTrial trial_of(Softmax p, Mask mask, Backend backend) {
  p.causal = mask == Mask::causal || mask == Mask::both;
  SoftmaxTrial t(p, backend, p.seq_k);
  if (mask == Mask::bools || mask == Mask::both) {
    t.p.hidden = cli::random_hidden(t.memory, cli::RandomMask::dense, t.x.shape, p.seq_k);
  }
  return t;
}

// Each y, however small, may be off by about one rounding, and so may dx, given the y that was
// stored. That is stricter than the self-check, and than PyTorch's assert_close.
std::string first_fault(const SoftmaxTrial& t, Position at) {
  const Softmax& p = t.p;
  const auto read = [&](auto x) { return read_row(view_as<const void>(x), p.dtype, at, p.seq_k); };
  const reference::Floats its_y = read(p.y), dy = read(t.g.dy), dx = read(t.g.dx);
  const double relative = p.dtype == Dtype::fp32 ? 1e-5 : 2 * rounding_of(p.dtype);
  const double tiniest = p.dtype == Dtype::fp16 ? 0x1p-24 : 1e-30;
  const auto fault = [&](const char* name, int j, double got, double right, double slack) {
    const bool close = std::fabs(got - right) <= relative * std::fabs(right) + slack + tiniest;
    if (right == 0 && slack == 0 ? got == 0 : close) return std::string();
    return concat(name, "[", at.batch, ", ", at.head, ", ", at.index, ", ", j, "] is ",
                  doctest::toString(got).c_str(), ", not ", doctest::toString(right).c_str());
  };

  const reference::Vector y = reference::softmax(p, {}, at).o;
  double delta = 0, delta_error = 0;
  for (int j = 0; j < p.seq_k; j++) {
    if (auto wrong = fault("y", j, its_y[j], y[j], 0); !wrong.empty()) return wrong;
    const double term = its_y[j] == 0 ? 0 : double{its_y[j]} * dy[j];
    delta += term;
    delta_error += rounding_of(Dtype::fp32) * std::fabs(term);
  }
  for (int j = 0; j < p.seq_k; j++) {
    const double factor = double{p.scale} * its_y[j];
    const double right = factor == 0 ? 0 : factor * (dy[j] - delta);
    auto wrong = fault("dx", j, dx[j], right, std::fabs(factor) * delta_error);
    if (!wrong.empty()) return wrong;
  }
  return {};
}

Position position_of(const Softmax& p, int64_t row) {
  return {int(row / p.seq / p.heads), int(row / p.seq % p.heads), int(row % p.seq)};
}

std::string label(const Softmax& p) {
  return concat("(", p.batch, ", ", p.heads, ", ", p.seq, ", ", p.seq_k, ") dtype ", int(p.dtype),
                p.causal ? " causal" : "", p.hidden.data ? " masked" : "");
}

void run_and_check(SoftmaxTrial& t) {
  t.run();
  std::string fault;
  for (int64_t row = 0; row < int64_t{t.p.batch} * t.p.heads * t.p.seq && fault.empty();) {
    fault = first_fault(t, position_of(t.p, row++));
  }
  CHECK_MESSAGE(fault.empty(), label(t.p), ": ", fault);
}

void run_and_check(const Softmax& p, Mask mask, Backend backend) {
  SoftmaxTrial t = trial_of(p, mask, backend);
  run_and_check(t);
}

// ---- Shapes ----

TEST_SOFTMAX("at every short length, and where the groups of threads change") {
  std::vector<int> lengths = {63, 64, 65, 127, 128, 129, 511, 512, 520, 1023, 1024, 1032, 2057};
  for (int length = 1; length <= 41; length++) lengths.push_back(length);
  for (const int length : lengths) {
    for (const Dtype dtype : all_dtypes) {
      const Mask mask = all_masks[(length + int(dtype)) % all_masks.size()];
      run_and_check({2, 2, 5, length, dtype, 2}, mask, backend);
    }
  }
}

TEST_SOFTMAX("on rows too long to hold") {
  run_and_check({1, 1, 2, 32768, Dtype::bf16}, Mask::none, backend);
  run_and_check({1, 1, 2, 32783, Dtype::fp16}, Mask::both, backend);
  run_and_check({1, 1, 2, 40001, Dtype::fp32}, Mask::bools, backend);
  run_and_check({1, 1, 1, (1 << 20) + 3, Dtype::fp32}, Mask::none, backend);
}

TEST_SOFTMAX("with more rows than keys, and with 65537 batches or heads") {
  run_and_check({1, 3, 70, 19}, Mask::causal, backend);
  run_and_check({65537, 1, 1, 2}, Mask::none, backend);
  run_and_check({1, 65537, 1, 2}, Mask::bools, backend);
}

TEST_SOFTMAX("workload: small shapes in every dtype") {
  const bool real_size = backend != Backend::emulated;
  for (const Dtype dtype : all_dtypes) {
    for (const Mask mask : {Mask::none, Mask::bools, Mask::causal}) {
      const float scale = mask == Mask::none ? 1 : 2;
      run_and_check({real_size ? 4 : 1, 12, 24, 24, dtype, scale}, mask, backend);
      run_and_check({real_size ? 32 : 1, 12, 4, 214, dtype, scale}, mask, backend);
    }
  }
}

template <class T>
void restride(View<T>& view, const Softmax& p) {
  const int64_t head = int64_t{p.seq} * p.seq_k;
  view = {view.data, p.heads * head, head, p.seq_k, 1};
}

// Brings one row of an output back from the GPU.
void fetch_row(const Output& host, const Output& gpu, const Softmax& p, Position at) {
  gpu_copy(address<fp16>(host, at.batch, at.head, at.index),
           address<fp16>(gpu, at.batch, at.head, at.index), p.seq_k * sizeof(fp16));
}

// Every shape is a view of the largest one's tensors, so they are made and uploaded only once.
void check_table(int heads, const std::vector<int>& seqs, Backend backend) {
  constexpr int64_t rows_sampled = 24;
  const std::vector<int> lengths = {1,   2,    3,    4,    5,    8,    10,   11,   13,  128,
                                    256, 1200, 1234, 2048, 3123, 4096, 4128, 7234, 8192};
  SoftmaxTrial t =
      trial_of({2, heads, seqs.back(), lengths.back(), Dtype::fp16, 2}, Mask::bools, backend);
  t.x.fill_normal(0, 2);
  cli::Staged<cli::SoftmaxWorkload> staged(t, cli::plan(t, backend));
  const uint8_t* const masks[] = {t.p.hidden.data, staged.p.hidden.data};

  for (size_t n = 0; n < seqs.size() * lengths.size() * 3; n++) {
    const Mask mask = all_masks[n % 3];
    const int seq = seqs[n / 3 / lengths.size()], seq_k = lengths[n / 3 % lengths.size()];
    const auto reshape = [&](Softmax& p, SoftmaxGradients& g, const uint8_t* bools) {
      p.seq = seq;
      p.seq_k = seq_k;
      p.causal = mask == Mask::causal;
      p.hidden = {mask == Mask::bools ? bools : nullptr, int64_t{seq} * seq_k, 0, seq_k, 1};
      for (Input* input : {&p.x, &g.dy}) restride(*input, p);
      for (Output* output : {&p.y, &g.dx}) restride(*output, p);
    };
    reshape(t.p, t.g, masks[0]);
    reshape(staged.p, staged.g, masks[1]);
    REQUIRE(bool(forward(staged.p, staged.launch)));
    REQUIRE(bool(backward(staged.p, staged.g, staged.launch)));

    const int64_t rows = int64_t{2} * heads * seq, samples = std::min(rows, rows_sampled);
    for (int64_t sample = 0; sample < samples; sample++) {
      const Position at = position_of(t.p, sample * (rows - 1) / (samples - 1));
      if (staged.launch.on_gpu) fetch_row(t.p.y, staged.p.y, t.p, at);
      if (staged.launch.on_gpu) fetch_row(t.g.dx, staged.g.dx, t.p, at);
      const std::string fault = first_fault(t, at);
      REQUIRE_MESSAGE(fault.empty(), label(t.p), ": ", fault);
    }
  }
}

TEST_SOFTMAX("workload: the table of lengths, with few rows") { check_table(1, {1, 3}, backend); }

TEST_CASE("cuda: softmax workload: the whole table" * doctest::test_suite("full") *
          doctest::skip(!is_present(Backend::cuda))) {
  check_table(16, {1, 2, 1234, 2322, 2348}, Backend::cuda);
}

// Only the last batch holds numbers. It is computed in place, to halve the memory needed.
TEST_CASE("cuda: softmax past 2^31 elements" * doctest::test_suite("full") *
          doctest::skip(!is_present(Backend::cuda))) {
  constexpr int batches = 513;
  SoftmaxTrial last({1, 1, 2048, 2048, Dtype::fp16}, Backend::cuda);
  const size_t bytes = size_t{2048} * 2048 * sizeof(fp16), before = (batches - 1) * bytes;
  const cli::Buffer scores = cli::find_gpu().allocate(batches * bytes);
  const cli::Buffer gradients = cli::find_gpu().allocate(batches * bytes);
  gpu_copy(scores.get() + before, last.p.x.data, bytes);
  gpu_copy(gradients.get() + before, last.g.dy.data, bytes);

  Softmax p = last.p;
  SoftmaxGradients g = last.g;
  p.batch = batches;
  p.x.data = p.y.data = scores.get();
  g.dy.data = g.dx.data = gradients.get();
  REQUIRE(bool(forward(p, {.on_gpu = true})));
  REQUIRE(bool(backward(p, g, {.on_gpu = true})));
  gpu_copy(last.p.y.data, scores.get() + before, bytes);
  gpu_copy(last.g.dx.data, gradients.get() + before, bytes);
  CHECK(last.check().failure() == "");
}

// ---- Memory ----

// A tensor with the given steps and offset, in the middle of an allocation that is otherwise NaN.
struct Scattered {
  Scattered(SoftmaxTrial& t, Dice& dice) {
    const auto [batches, heads, rows, columns] = t.x.shape;
    const int64_t column = dice.one_of({1, 1, 1, 2, -1});
    const int64_t row = std::abs(column) * columns + dice.between(0, 9), head = rows * row + 1;
    const int64_t room = batches * heads * head + 2 * columns + 32;
    whole = t.memory.tensor({1, 1, 1, room}, t.p.dtype);
    const int64_t first = (columns + dice.between(8, 15)) * size_of(t.p.dtype);
    part = {{static_cast<char*>(whole.view.data) + first, heads * head, head, row, column},
            t.x.shape,
            t.p.dtype};
  }
  size_t numbers() const {
    return std::ranges::count_if(values_of(whole), [](float x) { return !std::isnan(x); });
  }

  Tensor whole, part;
};

TEST_SOFTMAX("with any strides and alignment, touching nothing else") {
  for (int seed = 0; seed < 60; seed++) {
    CAPTURE(seed);
    Dice dice(seed);
    const int length = dice.between(1, dice.one_of({20, 300, 1500}));
    SoftmaxTrial t =
        trial_of({2, 2, 3, length, all_dtypes[seed % 3], -0.5}, all_masks[seed % 4], backend);
    const Scattered x(t, dice), y(t, dice), dy(t, dice), dx(t, dice);
    x.part.fill_normal(1, 2);
    dy.part.fill_normal(2);
    t.p.x = x.part.input();
    t.p.y = y.part.view;
    t.g = {dy.part.input(), dx.part.view};
    if (dice.one_in(4)) t.g.dy.row = t.g.dy.column = 0;  // as the gradient of a sum is
    if (dice.one_in(4)) t.p.hidden.row = 0;              // key padding
    if (dice.one_in(6)) t.p.hidden.column = 0;           // whole rows
    run_and_check(t);
    for (const Scattered& tensor : {x, y, dy, dx}) CHECK(tensor.numbers() == 12 * size_t(length));
  }
}

TEST_SOFTMAX("leaves its inputs alone, unless they are its outputs") {
  for (const int length : {7, 214, 1234, 40001}) {
    SoftmaxTrial t = trial_of({1, 1, 3, length, Dtype::fp16, 2}, Mask::both, backend);
    const std::vector<float> x = values_of(t.x), dy = values_of(t.dy);
    run_and_check(t);
    CHECK((values_of(t.x) == x));
    CHECK((values_of(t.dy) == dy));

    t.p.y = t.x.view;
    t.g.dx = t.dy.view;
    t.run();
    CHECK((values_of(t.x) == values_of(t.y)));
    CHECK((values_of(t.dy) == values_of(t.dx)));
  }
}

Traffic traffic_of(const Softmax& p, Mask mask, bool with_backward = true) {
  SoftmaxTrial t = trial_of(p, mask, Backend::emulated);
  if (!with_backward) t.g = {};
  t.run();
  return t.traffic;
}

TEST_CASE("emulated: softmax moves each element once") {
  for (const int length : {1, 13, 214, 1234, 7234, 16384}) {
    CAPTURE(length);
    const int64_t elements = 3 * length;
    const Traffic traffic = traffic_of({1, 1, 3, length}, Mask::bools);
    CHECK(traffic.global_bytes_read == elements * (3 * sizeof(bf16) + 1));  // x, y, dy, the mask
    CHECK(traffic.global_bytes_written == elements * 2 * sizeof(bf16));
  }
  CHECK(traffic_of({1, 1, 1, 32768}, Mask::none, false).global_bytes_read == 32768 * sizeof(bf16));
}

TEST_CASE("emulated: causal softmax does not read the hidden half") {
  constexpr int64_t n = 201, visible = n * (n + 1) / 2, rest_of_chunk = 7;
  const Traffic traffic = traffic_of({1, 1, n, n}, Mask::causal);
  CHECK(traffic.global_bytes_read <= (visible + n * rest_of_chunk) * 3 * sizeof(bf16));
}

// ---- Values ----

TEST_SOFTMAX("gives zeros and no gradient where all is hidden, whatever is there") {
  for (const int length : {1, 19, 1234}) {
    SoftmaxTrial t = trial_of({1, 1, 3, length, Dtype::fp16}, Mask::none, backend);
    t.p.hidden = array_of<uint8_t>(t.memory, {1, 1, 3, 1}, {0, 128, 0});
    fill(rows_of(t.x, 1, 2), NAN);
    fill(rows_of(t.x, 2, 3), -INFINITY);
    fill(rows_of(t.dy, 1, 3), INFINITY);
    run_and_check(t);
    CHECK((values_of(rows_of(t.y, 1, 3)) == std::vector<float>(2 * length, 0)));
    CHECK((values_of(rows_of(t.dx, 1, 3)) == std::vector<float>(2 * length, 0)));
  }
}

TEST_SOFTMAX("spreads a visible NaN over its row alone, and ignores a hidden one") {
  for (const int length : {3, 214, 1234, 40001}) {
    SoftmaxTrial t = trial_of({1, 1, 3, length}, Mask::causal, backend);
    set(t.x, 0, 0, 0, length - 2, NAN);  // just above the diagonal
    set(t.dy, 0, 0, 0, length - 2, NAN);
    set(t.x, 0, 0, 1, length - 2, NAN);  // on it
    t.run();
    CHECK(first_fault(t, {0, 0, 0}) == "");
    CHECK(std::ranges::all_of(values_of(rows_of(t.y, 1, 2)), [](float y) { return y != y; }));
    CHECK(first_fault(t, {0, 0, 2}) == "");
  }
}

TEST_SOFTMAX("with any sign of scale, and scores far from zero") {
  for (const float scale : {0.F, -1.5F, 0.3F}) {
    run_and_check({1, 2, 9, 77, Dtype::fp32, scale}, Mask::both, backend);
    SoftmaxTrial far_from_zero({1, 1, 2, 1234, Dtype::fp32, scale}, backend);
    far_from_zero.x.fill_normal(0, 2, 1e6);
    run_and_check(far_from_zero);
  }
}

// ---- The unfused route ----

// C = A B over the last two axes, summed in float64 and rounded to C's dtype.
void matmul(const Tensor& A, const Tensor& B, const Tensor& C) {
  for_each_element(C, [&](int batch, int head, int i, int j) {
    double sum = 0;
    for (int k = 0; k < A.shape[3]; k++) sum += A.get(batch, head, i, k) * B.get(batch, head, k, j);
    set(C, batch, head, i, j, float(sum));
  });
}

Tensor transposed(Tensor x) {
  std::swap(x.shape[2], x.shape[3]);
  std::swap(x.view.row, x.view.column);
  return x;
}

// Either route rounds a few times on the way, each time by at most u of the largest value.
void expect_agreement(const Tensor& unfused, const Tensor& fused) {
  constexpr int roundings = 8;
  const std::vector<float> x = values_of(unfused), y = values_of(fused);
  const float largest = std::max(std::ranges::max(y), -std::ranges::min(y));
  const double limit = roundings * rounding_of(fused.dtype) * largest;
  CHECK(std::ranges::equal(x, y, [&](float a, float b) { return std::fabs(a - b) <= limit; }));
}

TEST_SOFTMAX("between two matmuls agrees with flash attention, in both passes") {
  for (Case c :
       {Case{.heads = 12, .seq = 16, .dim = 128}, Case{.heads = 2, .seq = 128, .causal = true},
        Case{.batch = 2, .seq = 45, .seq_k = 70, .hidden = by_key}}) {
    c.dtype = Dtype::fp16;
    c.scale = 0.3F;
    c.deviation = 0.5F;
    Trial f(c, backend);
    f.run();

    SoftmaxTrial t({c.batch, c.heads, c.seq, c.seq_k, c.dtype, c.scale}, backend);
    t.p.causal = c.causal;
    if (const uint8_t* bools = f.p.hidden.data) {
      const std::vector padding(bools, bools + c.batch * c.seq_k);
      t.p.hidden = array_of(t.memory, {c.batch, 1, 1, c.seq_k}, padding);
    }
    matmul(f.q, transposed(f.k), t.x);
    matmul(f.d_o, transposed(f.v), t.dy);
    t.run();

    const Tensor result = t.memory.tensor(f.o.shape, c.dtype);
    matmul(t.y, f.v, result);
    expect_agreement(result, f.o);
    matmul(t.dx, f.k, result);
    expect_agreement(result, f.dq);
  }
}

}  // namespace
}  // namespace flash::test
