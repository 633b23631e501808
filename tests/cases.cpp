// Turning a case into tensors, running it under guard, and comparing what comes out.
#include "tests/cases.h"

#include <cstring>
#include <numeric>

namespace flash::test {
namespace {

constexpr size_t guard_bytes = 1024;
constexpr unsigned char untouched = 0xff;  // what cli::Memory fills new memory with
constexpr double check_effort = sanitized ? 2e4 : 2e5;
constexpr std::array dtype_names = {"bf16", "fp16", "fp32"};

std::string last_run;

std::string describe(const char* name, Varies varies) {
  constexpr std::array axes = {"", "key", "head+key", "row+key", "row", "all", "band"};
  return varies == Varies::absent ? "" : concat(" ", name, "-by-", axes[size_t(varies)]);
}

std::string describe_masks(const Case& c) {
  std::string text = c.causal ? " causal" : "";
  if (c.pattern != "full") text += concat(" ", c.pattern);
  if (c.range_columns) text += concat(" ranges-of-", c.range_columns);
  if (c.mask_per_head) text += " per-head";
  if (c.sequences) text += concat(" packed-", c.sequences);
  return text + describe(c.bias16 ? "bias16" : "bias", c.bias) +
         describe(c.invert_hidden ? "shown" : "hidden", c.hidden);
}

// The axes from outermost to innermost.
std::array<int, 4> order_of(Storage storage, Dice& dice) {
  if (storage == Storage::bhsd) return cli::axes_of(cli::Layout::bhsd);
  if (storage == Storage::bhds) return cli::axes_of(cli::Layout::bhds);
  std::array order = cli::axes_of(cli::Layout::bshd);
  for (int n = 3; n > 0 && storage == Storage::shuffled; n--) {
    std::swap(order[n], order[dice.between(0, n)]);
  }
  return order;
}

// Column 0 of Q becomes 1 / scale, so that column 0 of K is added to the scores as it stands.
void tilt_scores(const Trial& t) {
  cli::for_each_row(t.q.shape, [&](int64_t, auto... at) { set(t.q, at..., 0, 1 / t.p.scale); });
  cli::for_each_row(t.k.shape, [&](int64_t, int batch, int head, int key) {
    set(t.k, batch, head, key, 0, key == 0 ? t.shape.sink : t.shape.rise * float(key) / 128);
  });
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

// Each pass has no more workspace than its own plan asks for. Afterwards the workload's host memory
// holds the results.
template <class Workload>
Status run_passes(Workload& w, const cli::Staged<Workload>& staged) {
  Launch launch = staged.launch;
  launch.workspace_bytes = plan_forward(staged.p, launch).workspace_bytes;
  Status status = forward(staged.p, launch);
  if constexpr (cli::is_attention<decltype(w.p)>) {
    launch.workspace_bytes = plan_backward(staged.p, staged.g, launch).workspace_bytes;
  }
  if (status && cli::has_backward(w.g)) status = backward(staged.p, staged.g, launch);
  if (status && launch.on_gpu) w.memory.download();
  return status;
}

}  // namespace

bool is_present(Backend backend) {
  if (backend == Backend::automatic) backend = Backend::hopper;
  if (!cli::is_gpu(backend)) return true;
  if (!cli::find_gpu().present) return false;
  return backend == Backend::cuda || cli::plan(Trial({.seq = 128}, backend), backend).status;
}

void run_test(void (*body)(Backend), Backend backend) {
  last_run = "nothing";
  INFO("last run: ", last_run);  // which doctest reads only when something fails
  body(backend);
}

std::string describe(const Case& c) {
  constexpr std::array storages = {"bshd", "bhsd", "packed-qkv", "gaps", "bhds", "odd", "shuffled"};
  std::string text = concat("b", c.batch, " h", c.heads, "/", c.kv_heads, " seq ", c.seq, "x",
                            c.seq_k, " d", c.dim, " ", dtype_names[size_t(c.dtype)], " ",
                            storages[size_t(c.storage)], describe_masks(c));
  if (!std::isnan(c.scale)) text += concat(" scale ", c.scale);
  if (c.deviation != 1 || c.mean != 0) text += concat(" inputs ", c.mean, "+-", c.deviation);
  if (c.rise != 0 || c.sink != 0) text += concat(" rise ", c.rise, " sink ", c.sink);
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

// ---- Trials ----

template <class Workload>
Status Runnable<Workload>::attempt() {
  const Plan plan = cli::plan(*this, backend);
  if (!plan.status) return plan.status;
  cli::Staged<Workload> staged(*this, plan);
  staged.launch.traffic = &traffic;
  return run_passes<Workload>(*this, staged);
}

template <class Workload>
flash::Check Runnable<Workload>::check(const CheckOptions& options) const {
  Workload views = {.p = this->p, .g = this->g};
  std::vector<Candidate> outputs;
  for (const cli::Slot& slot : views.slots()) {
    if (slot.is_output()) outputs.push_back({slot.tensor.input(), slot.tensor.dtype});
  }
  return check_outputs(views.p, views.g, outputs, options);
}

template <class Workload>
std::string Runnable<Workload>::failure(const CheckOptions& options) {
  const Status status = attempt();
  return status ? check(options).failure() : status.message;
}

template struct Runnable<cli::AttentionWorkload>;
template struct Runnable<cli::SoftmaxWorkload>;

SoftmaxTrial::SoftmaxTrial(const Softmax& shape, Backend backend, uint64_t seed)
    : Runnable{{.p = shape}, backend} {
  add_random_inputs(*this, seed, cli::Layout::bhsd);
  add_outputs(*this, cli::Layout::bhsd);
  const std::vector<cli::Slot> s = slots();
  std::tie(x, dy, y, dx) = std::tie(s[0].tensor, s[1].tensor, s[2].tensor, s[3].tensor);
}

void SoftmaxTrial::run() {
  const Status status = attempt();
  REQUIRE_MESSAGE(bool(status), status.message);
}

Tensors tensors_of(const cli::AttentionWorkload& w) {
  cli::AttentionWorkload views = {.p = w.p, .g = w.g};
  const std::vector<cli::Slot> s = views.slots();
  return {s[0].tensor, s[1].tensor, s[2].tensor, s[3].tensor, s[4].tensor,
          s[5].tensor, s[6].tensor, s[7].tensor, s[8].tensor};
}

Trial::Trial(const Case& c, Backend backend) : Runnable{{.p = problem_of(c)}, backend}, shape(c) {
  place_tensors();
  static_cast<Tensors&>(*this) = tensors_of(*this);
  add_masks();

  Dice dice(c.seed);
  for (const Tensor& input : {q, k, v}) input.fill_normal(dice.bits(), c.deviation, c.mean);
  d_o.fill_normal(dice.bits());
  if (c.rise != 0 || c.sink != 0) tilt_scores(*this);
  if (!c.d_lse) return;
  const Tensor d_lse = memory.tensor(lse.shape, Dtype::fp32, cli::Layout::bhsd);
  d_lse.fill_normal(dice.bits(), 4);
  g.d_lse = static_cast<const float*>(d_lse.view.data);
}

char* Trial::allocate(size_t bytes) {
  const size_t size = (ceil_div(bytes, guard_bytes) + 2) * guard_bytes;
  char* block = memory.allocate(double(size));
  blocks_.emplace_back(block, size);
  return block + guard_bytes;
}

Output Trial::place(Shape size, Dice& dice) {
  const Storage storage = shape.storage;
  const int gap = storage == Storage::gaps ? 8 : storage == Storage::odd ? 1 : 0;
  const std::array order = order_of(storage, dice);
  Shape strides = {};
  int64_t count = 1, start = gap;
  for (int n = 3; n >= 0; n--) {
    const int axis = order[n];
    const bool backwards = storage == Storage::shuffled && dice.one_in(4);
    strides[axis] = backwards ? -count : count;
    if (backwards) start += count * (size[axis] - 1);
    count = count * size[axis] + gap;
  }
  char* first = allocate(count * size_of(p.dtype)) + start * size_of(p.dtype);
  return {first, strides[0], strides[1], strides[2], strides[3]};
}

void Trial::place_tensors() {
  Dice dice(~shape.seed);
  const Shape rows = tensors_of(*this).q.shape, keys = tensors_of(*this).k.shape;
  const auto place_three = [&]() -> std::array<Output, 3> {
    if (shape.storage != Storage::packed_qkv) {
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
  g = {Tensor{place(rows, dice)}.input(), dq, dk, dv, shape.deterministic};
}

// A weighted sum of all memory that is not part of an output.
uint64_t Trial::fingerprint() const {
  uint64_t sum = 0;
  for (const std::span<const char> block : blocks_) {
    const char* start = block.data();
#pragma omp parallel for reduction(+ : sum) if (block.size() > 1 << 20)
    for (size_t at = 0; at < block.size(); at += guard_bytes) sum += weigh(start + at, guard_bytes);
  }
  for (const Tensor& output : tensors_of(*this).outputs()) sum -= weigh(output);
  return sum;
}

void Trial::run() {
  last_run = describe(shape);
  const Plan plan = cli::plan(*this, backend);
  REQUIRE_MESSAGE(bool(plan.status), plan.status.message);
  REQUIRE((plan.backend == backend || backend == Backend::automatic));

  // Garbage that reads as NaN and -1, as huge numbers, or as small ones. Any alignment must do.
  Dice dice(shape.seed + runs_++);
  const size_t lead = guard_bytes + dice.between(0, 255), bytes = plan.workspace_bytes;
  cli::Memory scratch;
  char* block = scratch.allocate(double(lead + bytes + guard_bytes));
  std::memset(block + lead, dice.one_of({0xff, 0x7e, 0x01}), bytes);

  for (const Tensor& output : tensors_of(*this).outputs()) erase(output);
  const uint64_t before = fingerprint();
  cli::Staged<Workload> staged(*this, {plan.status, plan.backend});
  const bool on_gpu = staged.launch.on_gpu;
  if (on_gpu) scratch.upload();
  staged.launch.workspace = on_gpu ? scratch.on_gpu(block + lead) : block + lead;
  const Status status = run_passes<Workload>(*this, staged);
  REQUIRE_MESSAGE(bool(status), status.message);
  if (on_gpu) scratch.download();

  const auto intact = [](unsigned char byte) { return byte == untouched; };
  CHECK_MESSAGE(std::all_of(block, block + lead, intact), "it wrote before the workspace");
  const char* end = block + lead + bytes;
  CHECK_MESSAGE(std::all_of(end, end + guard_bytes, intact), "it wrote past the workspace");
  CHECK_MESSAGE(fingerprint() == before, "it wrote to an input, or beside an output");
}

// ---- Expectations ----

void for_each_case(const std::vector<Case>& cases, Backend backend,
                   const std::function<void(Trial&)>& body) {
  bool one_must_run = false;
  for (size_t n = 0; n < cases.size(); n++) {
    const bool in_quarter = n % 4 == n / 4 % 4;  // a diagonal, so as not to follow a table's period
    if (sanitized && cases.size() >= 4 && !in_quarter) continue;
    one_must_run = one_must_run || !may_refuse(cases[n], backend);
    SUBCASE(describe(cases[n]).c_str()) {
      Trial trial(cases[n], backend);
      const bool refused = cli::plan(trial, backend).status.code == Status::bad_input;
      if (!refused || !may_refuse(cases[n], backend)) body(trial);
    }
  }
  CHECK(one_must_run);
}

flash::Check expect_right(const Trial& t) {
  flash::Check check = t.check({check_effort});
  CHECK_MESSAGE(check.passed(), check.failure());
  if (!check.sampled() || t.backend == Backend::cpu) return check;

  Runnable<cli::AttentionWorkload> on_cpu = {{.p = t.p, .g = t.g}};
  add_outputs(on_cpu, cli::Layout::bshd);
  REQUIRE(bool(on_cpu.attempt()));
  if (disagreement(tensors_of(t), tensors_of(on_cpu), check).empty()) return check;
  flash::Check whole = t.check();  // some row has a far higher limit, or is wrong
  CHECK_MESSAGE(whole.passed(), whole.failure());
  return whole;
}

void expect_right(const std::vector<Case>& cases, Backend backend) {
  for_each_case(cases, backend, [](Trial& t) {
    t.run();
    expect_right(t);
  });
}

// The check reports one row's limit. Rows that it did not sample may hold larger values, so the
// back ends may also differ by a few roundings of the largest.
std::string disagreement(const Tensors& x, const Tensors& y, const flash::Check& check) {
  for (size_t n = 0; n < check.outputs.size(); n++) {
    const Difference difference = compare(y.outputs()[n], x.outputs()[n]);
    const double roundings = 8 * rounding_of(x.outputs()[n].dtype) * difference.largest_value;
    if (difference.largest <= roundings + 2 * check.outputs[n].limit) continue;
    return concat(check.outputs[n].name, " differs in row ", difference.row, " of [b, h, seq]");
  }
  return "";
}

void expect_same(const Trial& x, const Trial& y) {
  constexpr std::array names = {"O", "LSE", "dQ", "dK", "dV"};
  for (size_t n = 0; n < names.size(); n++) {
    const Difference difference = compare(x.outputs()[n], y.outputs()[n]);
    const double roundings = n < 2 || x.g.deterministic ? 0 : 2;
    INFO(std::string(names[n]), " differs in row ", difference.row, " of [b, h, seq]");
    CHECK(difference.largest <= roundings * rounding_of(x.p.dtype) * difference.largest_value);
  }
}

// ---- Tensors ----

void for_each_element(const Tensor& tensor, const std::function<void(int, int, int, int)>& body) {
  const auto [batches, heads, rows, columns] = tensor.shape;
  for (int64_t n = 0; n < batches * heads * rows; n++) {
    const int batch = int(n / rows / heads), head = int(n / rows % heads), row = int(n % rows);
    for (int column = 0; column < columns; column++) body(batch, head, row, column);
  }
}

void set(const Tensor& t, int batch, int head, int row, int column, float x) {
  with_type(t.dtype,
            [&]<class T>(T) { *address<T>(t.view, batch, head, row, column) = round_to<T>(x); });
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

void gpu_copy(void* to, const void* from, size_t bytes) {
  cli::find_gpu().copy(static_cast<char*>(to), static_cast<const char*>(from), bytes, nullptr);
}

// ---- Answers worked by hand ----

Trial Ramp::operator()(Case shape) const {
  shape.dtype = dtype;
  Trial t(shape, backend);
  fill(t.q, 0);
  fill(t.k, 0);
  set_ramp(t.v, 1);
  fill(t.d_o, 1);
  return t;
}

void in_each_dtype(Backend backend, void (*body)(Ramp)) {
  for (const Dtype dtype : all_dtypes) {
    if (may_refuse({.dtype = dtype}, backend)) continue;
    SUBCASE(dtype_names[size_t(dtype)]) { body({backend, dtype}); }
  }
}

void set_ramp(const Tensor& v, float first) {
  for_each_element(v, [&](int b, int h, int j, int c) { set(v, b, h, j, c, first + float(j)); });
}

void check_rows(const char* name, const Tensor& tensor, const std::vector<double>& expected) {
  REQUIRE(tensor.shape[2] > 0);
  REQUIRE((expected.size() == 1 || std::ssize(expected) == tensor.shape[2]));
  std::string wrong;
  for_each_element(tensor, [&](int batch, int head, int row, int column) {
    const double got = tensor.get(batch, head, row, column);
    const double right = expected[row % expected.size()];
    const double allowed = std::isinf(right) ? 0 : 2 * rounding_of(tensor.dtype) * std::fabs(right);
    if (got == right || std::fabs(got - right) <= allowed) return;
    if (!wrong.empty() || (std::isnan(got) && std::isnan(right))) return;
    wrong = concat(name, " at batch ", batch, ", head ", head, ", row ", row, ", column ", column,
                   " is ", got, " but should be ", right);
  });
  CHECK_MESSAGE(wrong.empty(), wrong);
}

double rounding_of(Dtype dtype) {
  if (dtype == Dtype::fp32) return 1e-5;  // of a whole computation, as in the self-check
  return dtype == Dtype::bf16 ? 0x1p-8 : 0x1p-11;
}

}  // namespace flash::test
