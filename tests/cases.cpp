// Turning a case into tensors, running it under guard, and comparing what comes out.
#include "tests/cases.h"

#include <cstring>
#include <numeric>

#include "support/common/text.h"
#include "support/common/numbers.h"

namespace flash::test {
namespace {

using flash::concat;
using cli::Shape;

constexpr size_t guard_bytes = 1024;
constexpr unsigned char untouched = 0xff;  // what cli::Memory fills new memory with
constexpr double check_effort = sanitized ? 2e4 : 1.5e5;

std::string describe(const char* name, Varies varies) {
  constexpr std::array axes = {"", "key", "head+key", "row+key", "row", "all", "band"};
  return varies == Varies::absent ? "" : concat(" ", name, "-by-", axes[size_t(varies)]);
}

std::string describe_masks(const Case& c) {
  std::string text = c.causal ? " causal" : "";
  if (c.pattern != Pattern::full) text += concat(" ", patterns[size_t(c.pattern)].name);
  if (c.range_columns) text += concat(" ranges-of-", c.range_columns);
  if (c.mask_per_head) text += " per-head";
  if (c.sequences) text += concat(" packed-", c.sequences);
  return text + describe(c.bias16 ? "bias16" : "bias", c.bias) +
         describe(c.invert_hidden ? "shown" : "hidden", c.hidden);
}

// The axes from outermost to innermost.
std::array<int, 4> order_of(Storage storage, Dice& dice) {
  if (storage == Storage::bhsd) return {0, 1, 2, 3};
  if (storage == Storage::bhds) return {0, 1, 3, 2};
  std::array order = {0, 2, 1, 3};
  for (int n = 3; n > 0 && storage == Storage::shuffled; n--) {
    std::swap(order[n], order[dice.between(0, n)]);
  }
  return order;
}

int64_t row_count(const Tensor& t) { return t.shape[0] * t.shape[1] * t.shape[2]; }

// Sets each element's bytes to `untouched`.
void erase(const Tensor& tensor) {
  if (!tensor.view.data) return;
  with_type(tensor.dtype, [&]<class T>(T) {
    cli::for_each_row(tensor.shape, [&](int64_t, int batch, int head, int row) {
      for (int column = 0; column < tensor.shape[3]; column++) {
        std::memset(address<T>(tensor.view, batch, head, row, column), untouched, sizeof(T));
      }
    });
  });
}

// Each 16 bits count in proportion to their address.
uint64_t weigh(const void* data, size_t bytes) {
  uint64_t sum = 0;
  for (size_t at = 0; at < bytes; at += sizeof(uint16_t)) {
    uint16_t bits = 0;
    std::memcpy(&bits, static_cast<const char*>(data) + at, sizeof bits);
    sum += bits * (reinterpret_cast<uintptr_t>(data) + at);
  }
  return sum;
}

uint64_t weigh(const Tensor& tensor) {
  if (!tensor.view.data) return 0;
  std::vector<uint64_t> rows(row_count(tensor));
  with_type(tensor.dtype, [&]<class T>(T) {
    cli::for_each_row(tensor.shape, [&](int64_t n, int batch, int head, int row) {
      for (int column = 0; column < tensor.shape[3]; column++) {
        rows[n] += weigh(address<T>(tensor.view, batch, head, row, column), sizeof(T));
      }
    });
  });
  return std::accumulate(rows.begin(), rows.end(), uint64_t{0});
}

struct Difference {
  double largest = 0, largest_value = 0;  // a NaN makes the difference infinite
  int64_t row = 0;
};

Difference compare(const Tensor& x, const Tensor& y) {
  std::vector<Difference> rows(row_count(x));
  cli::for_each_row(x.shape, [&](int64_t n, int batch, int head, int row) {
    Difference d = {.row = n};
    for (int column = 0; column < x.shape[3]; column++) {
      const double a = x.get(batch, head, row, column), b = y.get(batch, head, row, column);
      if (a != b)
        d.largest = std::max<double>(d.largest, std::isnan(a - b) ? INFINITY : std::fabs(a - b));
      if (std::isfinite(a)) d.largest_value = std::max(d.largest_value, std::fabs(a));
    }
    rows[n] = d;
  });
  Difference worst = std::ranges::max(rows, {}, &Difference::largest);
  worst.largest_value = std::ranges::max(rows, {}, &Difference::largest_value).largest_value;
  return worst;
}

}  // namespace

bool is_present(Backend backend) {
  if (backend == Backend::automatic) backend = Backend::hopper;
  if (!cli::is_gpu(backend)) return true;
  if (!cli::find_gpu().present) return false;
  if (backend == Backend::cuda) return true;
  const Attention plainest = {.seq = 128, .seq_k = 128, .dim = 64};
  const AttentionWorkload w =
      cli::random_workload(plainest, 0, cli::Layout::bshd, cli::Memory(true));
  return bool(cli::plan(w, backend).status);
}

std::string describe(const Case& c) {
  constexpr std::array dtypes = {"bf16", "fp16", "fp32"};
  constexpr std::array storages = {"bshd", "bhsd", "packed-qkv", "gaps", "bhds", "odd", "shuffled"};
  std::string text = concat("b", c.batch, " h", c.heads, "/", c.kv_heads, " seq ", c.seq, "x",
                            c.seq_k, " d", c.dim, " ", dtypes[size_t(c.dtype)], " ",
                            storages[size_t(c.storage)], describe_masks(c));
  if (!std::isnan(c.scale)) text += concat(" scale ", c.scale);
  if (c.deviation != 1 || c.mean != 0) text += concat(" inputs ", c.mean, "+-", c.deviation);
  if (c.d_lse) text += " dLSE";
  if (c.deterministic) text += " deterministic";
  return concat(text, " seed ", c.seed);
}

bool may_refuse(const Case& c, Backend backend) {
  const bool small_card = backend == Backend::cuda && !is_present(Backend::hopper);
  if (small_card) return c.dtype == Dtype::fp32 && c.dim > 128;
  return backend == Backend::hopper &&
         (c.dtype == Dtype::fp32 || c.dim % 8 != 0 || c.storage >= Storage::bhds);
}

Attention problem_of(const Case& c) {
  return {.batch = c.batch,
          .heads = c.heads,
          .kv_heads = c.kv_heads,
          .seq = c.seq,
          .seq_k = c.seq_k,
          .dim = c.dim,
          .dtype = c.dtype,
          .scale = std::isnan(c.scale) ? float(1 / std::sqrt(c.dim)) : c.scale,
          .causal = c.causal};
}

Trial::Trial(const Case& c) : case_(c) {
  p = problem_of(c);
  g.deterministic = c.deterministic;
  place_tensors();
  add_masks(*this, c);

  Dice dice(c.seed);
  const Tensors t = tensors();
  for (const Tensor& input : {t.q, t.k, t.v}) input.fill_normal(dice.bits(), c.deviation, c.mean);
  t.d_o.fill_normal(dice.bits());
  if (!c.d_lse) return;
  const Tensor d_lse = memory.tensor(t.lse.shape, Dtype::fp32, cli::Layout::bhsd);
  d_lse.fill_normal(dice.bits(), 4);
  g.d_lse = static_cast<const float*>(d_lse.view.data);
}

char* Trial::allocate(size_t bytes) {
  const size_t size = (ceil_div(bytes, guard_bytes) + 2) * guard_bytes;
  char* block = memory.allocate(double(size));
  blocks_.emplace_back(block, size);
  return block + guard_bytes;
}

Output Trial::place(Shape shape, Dice& dice) {
  const Storage storage = case_.storage;
  const int gap = storage == Storage::gaps ? 8 : storage == Storage::odd ? 1 : 0;
  const std::array order = order_of(storage, dice);
  Shape strides = {};
  int64_t size = 1, start = gap;
  for (int n = 3; n >= 0; n--) {
    const int axis = order[n];
    const bool backwards = storage == Storage::shuffled && dice.one_in(4);
    strides[axis] = backwards ? -size : size;
    if (backwards) start += size * (shape[axis] - 1);
    size = size * shape[axis] + gap;
  }
  char* first = allocate(size * size_of(p.dtype)) + start * size_of(p.dtype);
  return {first, strides[0], strides[1], strides[2], strides[3]};
}

void Trial::place_tensors() {
  Dice dice(~case_.seed);
  const Shape rows = tensors().q.shape, keys = tensors().k.shape;
  const auto place_three = [&]() -> std::array<Output, 3> {
    if (case_.storage != Storage::packed_qkv) {
      return {place(rows, dice), place(keys, dice), place(keys, dice)};
    }
    const Shape all = {p.batch, p.heads + 2 * p.kv_heads, std::max(p.seq, p.seq_k), p.dim};
    const Output q = place(all, dice);
    Output k = q, v = q;
    k.data = static_cast<char*>(q.data) + p.heads * q.head * size_of(p.dtype);
    v.data = static_cast<char*>(k.data) + p.kv_heads * q.head * size_of(p.dtype);
    return {q, k, v};
  };
  const auto [q, k, v] = place_three();
  const auto [dq, dk, dv] = place_three();
  p.q = Tensor{q}.input();
  p.k = Tensor{k}.input();
  p.v = Tensor{v}.input();
  p.o = place(rows, dice);
  p.lse = reinterpret_cast<float*>(allocate(sizeof(float) * p.batch * p.heads * p.seq));
  g = {Tensor{place(rows, dice)}.input(), dq, dk, dv, g.deterministic};
}

void erase_outputs(const AttentionWorkload& w) {
  for (const Tensor& output : outputs_of(w)) erase(output);
}

// A weighted sum of all memory that is not part of an output.
uint64_t Trial::fingerprint() const {
  uint64_t sum = 0;
  for (const std::span<const char> block : blocks_) {
    const char* start = block.data();
#pragma omp parallel for reduction(+ : sum) if (block.size() > 1 << 20)
    for (size_t at = 0; at < block.size(); at += guard_bytes) sum += weigh(start + at, guard_bytes);
  }
  for (const Tensor& output : outputs_of(*this)) sum -= weigh(output);
  return sum;
}

bool Trial::run(Backend backend) {
  const Plan plan = cli::plan(*this, backend);
  if (!plan.status && may_refuse(case_, backend)) {
    CHECK(plan.status.code == Status::bad_input);
    return false;
  }
  REQUIRE_MESSAGE(bool(plan.status), plan.status.message);
  REQUIRE((plan.backend == backend || backend == Backend::automatic));

  // Garbage that reads as NaN and -1, as huge numbers, or as small ones. Any alignment must do.
  Dice dice(case_.seed + runs_++);
  const size_t lead = guard_bytes + dice.between(0, 255), bytes = plan.workspace_bytes;
  cli::Memory scratch;
  char* block = scratch.allocate(double(lead + bytes + guard_bytes));
  std::memset(block + lead, dice.one_of({0xff, 0x7e, 0x01}), bytes);

  erase_outputs(*this);
  const uint64_t before = fingerprint();
  cli::Staged<AttentionWorkload> staged(*this, {plan.status, plan.backend});
  const bool on_gpu = staged.launch.on_gpu;
  if (on_gpu) scratch.upload();
  staged.launch.workspace = on_gpu ? scratch.on_gpu(block + lead) : block + lead;
  staged.launch.workspace_bytes = bytes;
  const Status status = cli::run<AttentionWorkload>(*this, staged);
  REQUIRE_MESSAGE(bool(status), status.message);
  if (on_gpu) scratch.download();

  const auto intact = [](unsigned char byte) { return byte == untouched; };
  CHECK_MESSAGE(std::all_of(block, block + lead, intact), "it wrote before the workspace");
  const char* end = block + lead + bytes;
  CHECK_MESSAGE(std::all_of(end, end + guard_bytes, intact), "it wrote past the workspace");
  CHECK_MESSAGE(fingerprint() == before, "it wrote to an input, or beside an output");
  return true;
}

flash::Check expect_right(const AttentionWorkload& w) {
  const flash::Check check = cli::check_outputs(w.p, w.g, {check_effort});
  CHECK_MESSAGE(check.passed(), check.failure());
  return check;
}

// The check reports one row's limit. Rows that it did not sample may hold larger values, so the
// back ends may also differ by a few roundings of the largest.
void expect_right_everywhere(const AttentionWorkload& w, Backend backend) {
  constexpr double affordable = 2e10;  // scores times dim
  const flash::Check check = expect_right(w);
  const double work = double(check.all_rows) * w.p.seq_k * w.p.dim;
  if (!check.sampled() || !check.passed() || backend == Backend::cpu || work > affordable) return;

  AttentionWorkload on_cpu = {cli::Memory(), w.p, w.g};
  cli::add_outputs(on_cpu, cli::Layout::bshd);
  REQUIRE(bool(cli::run(on_cpu, Backend::cpu)));
  const std::array ours = outputs_of(w), cpus = outputs_of(on_cpu);
  for (size_t n = 0; n < check.outputs.size(); n++) {
    const Difference difference = compare(cpus[n], ours[n]);
    INFO(check.outputs[n].name, " differs from the cpu's in row ", difference.row,
         " of [b, h, seq]");
    CHECK(difference.largest <=
          8 * rounding_of(ours[n].dtype) * difference.largest_value + 2 * check.outputs[n].limit);
  }
}

void expect_right(const std::vector<Case>& cases, Backend backend) {
  for_each_case(cases, [&](const Case& c) {
    Trial trial(c);
    if (trial.run(backend)) expect_right_everywhere(trial, backend);
  });
}

void fill(const Tensor& tensor, float value) {
  for_each_element(tensor, [&](auto... at) { set(tensor, at..., value); });
}

Tensor rows_of(const Tensor& tensor, int begin, int end) {
  Tensor rows = tensor;
  rows.view.data =
      static_cast<char*>(tensor.view.data) + begin * tensor.view.row * size_of(tensor.dtype);
  rows.shape[2] = end - begin;
  return rows;
}

std::vector<float> values_of(const Tensor& tensor) {
  std::vector<float> values;
  for_each_element(tensor, [&](auto... at) { values.push_back(tensor.get(at...)); });
  return values;
}

bool all_finite(const Tensor& tensor) {
  return std::ranges::all_of(values_of(tensor), [](float x) { return std::isfinite(x); });
}

std::array<Tensor, 5> outputs_of(const AttentionWorkload& w) {
  const Tensors t = cli::tensors_of(w.p, w.g);
  return {t.o, t.lse, t.dq, t.dk, t.dv};
}

void expect_same(const AttentionWorkload& x, const AttentionWorkload& y) {
  constexpr std::array names = {"O", "LSE", "dQ", "dK", "dV"};
  for (size_t n = 0; n < names.size(); n++) {
    const Difference difference = compare(outputs_of(x)[n], outputs_of(y)[n]);
    const bool exact = n < 2 || x.g.deterministic;
    INFO(std::string(names[n]), " differs in row ", difference.row, " of [b, h, seq]");
    CHECK(difference.largest <=
          (exact ? 0 : 2 * rounding_of(x.p.dtype) * difference.largest_value));
  }
}

void set_ramp(const Tensor& v, float first) {
  for_each_element(v, [&](int b, int h, int j, int c) { set(v, b, h, j, c, first + float(j)); });
}

void check_rows(const char* name, const Tensor& tensor, const std::vector<double>& expected) {
  REQUIRE((expected.size() == 1 || std::ssize(expected) == tensor.shape[2]));
  std::string wrong;
  for_each_element(tensor, [&](int batch, int head, int row, int column) {
    const double got = tensor.get(batch, head, row, column),
                 right = expected[row % expected.size()];
    const double allowed = std::isinf(right) ? 0 : 2 * rounding_of(tensor.dtype) * std::fabs(right);
    if (got == right || std::fabs(got - right) <= allowed) return;
    if (!wrong.empty() || (std::isnan(got) && std::isnan(right))) return;
    wrong = flash::concat(name, " at batch ", batch, ", head ", head, ", row ", row, ", column ",
                        column, " is ", got, " but should be ", right);
  });
  CHECK_MESSAGE(wrong.empty(), wrong);
}

void set_sequences(Trial& trial, const std::vector<int32_t>& cu_seqlens_q,
                   const std::vector<int32_t>& cu_seqlens_k) {
  const cli::Shape shape = {1, 1, 1, std::ssize(cu_seqlens_q)};
  trial.p.sequences = int(cu_seqlens_q.size()) - 1;
  trial.p.cu_seqlens_q = array_of(trial.memory, shape, cu_seqlens_q).data;
  trial.p.cu_seqlens_k = array_of(trial.memory, shape, cu_seqlens_k).data;
}

void set_ranges(Trial& trial, const std::vector<int32_t>& columns) {
  trial.p.range_columns = int(columns.size()) / trial.p.seq_k;
  trial.p.ranges = array_of(trial.memory, {1, 1, trial.p.seq_k, trial.p.range_columns}, columns);
}

double rounding_of(Dtype dtype) {
  if (dtype == Dtype::fp32) return 1e-5;  // of a whole computation, as in the self-check
  return dtype == Dtype::bf16 ? 0x1p-8 : 0x1p-11;
}

}  // namespace flash::test
