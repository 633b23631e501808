// What the tests share: a case is one line of a table, and runs on any back end.
//
// Each case is a doctest subcase named by its description, so a failure prints what to rerun:
//   build/flash-tests -tc='emulated: head sizes' -sc='b1 h1/1 seq 70x131 d80 bf16*'
#pragma once
#include <doctest/doctest.h>

#include <functional>
#include <span>

#include "support/check/check.h"
#include "support/cli/staged.h"

namespace flash::test {

using cli::Shape;
using cli::Tensor;

inline constexpr std::array all_dtypes = {Dtype::bf16, Dtype::fp16, Dtype::fp32};

// ---- Back ends ----

bool is_present(Backend backend);  // `automatic` is, where it has both GPU back ends to choose from
void run_test(void (*body)(Backend),
              Backend backend);  // a failure will name the case that ran last

// Each of these opens the body of a test, in which `backend` names the back end. A back end that
// this machine lacks is reported as skipped.
#define TEST_ON_EVERY_BACKEND(name) TEST_BODY(name, DOCTEST_ANONYMOUS(body), ON_HOSTS_AND_GPUS)
#define TEST_ON_REAL_BACKENDS(name) TEST_BODY(name, DOCTEST_ANONYMOUS(body), ON_CPU_AND_GPUS)
#define TEST_ON_GPUS(name) TEST_BODY(name, DOCTEST_ANONYMOUS(body), ON_GPUS)
// hopper has no softmax and no fp32. It also refuses some views, which `automatic` must still run.
#define TEST_EXCEPT_ON_HOPPER(name) TEST_BODY(name, DOCTEST_ANONYMOUS(body), ON_THREE)
#define TEST_SOFTMAX(name) TEST_EXCEPT_ON_HOPPER("softmax " name)
#define TEST_WITH_ODD_VIEWS(name) TEST_BODY(name, DOCTEST_ANONYMOUS(body), ON_THREE_AND_AUTOMATIC)

#define TEST_BODY(name, body, on_backends) \
  static void body(Backend backend);       \
  on_backends(name, body) static void body(Backend backend)
#define ON(which, name, body)                                               \
  TEST_CASE(#which ": " name* doctest::skip(!is_present(Backend::which))) { \
    run_test(body, Backend::which);                                         \
  }
#define ON_THREE(name, body) ON(cpu, name, body) ON(emulated, name, body) ON(cuda, name, body)
#define ON_THREE_AND_AUTOMATIC(name, body) ON_THREE(name, body) ON(automatic, name, body)
#define ON_GPUS(name, body) ON(cuda, name, body) ON(hopper, name, body)
#define ON_CPU_AND_GPUS(name, body) ON(cpu, name, body) ON_GPUS(name, body)
#define ON_HOSTS_AND_GPUS(name, body) ON(emulated, name, body) ON_CPU_AND_GPUS(name, body)

// ---- Cases ----

// How Q, K, V, dO and the outputs lie in memory. Any gap between their elements holds NaN.
enum class Storage : uint8_t {
  bshd,
  bhsd,
  packed_qkv,  // Q, K and V are slices of one tensor, and so are their gradients
  gaps,        // after every row, head and batch, in multiples of 16 bytes
  // TMA cannot take the rest.
  bhds,
  odd,       // like gaps, but of one element, and starting one element into the buffer
  shuffled,  // each tensor has its axes in an order of its own, and runs backwards along some
};

// The axes along which a bias or a bool mask varies. It is broadcast along the others.
enum class Varies : uint8_t {
  absent,
  by_key,
  by_head_and_key,
  by_row_and_key,
  by_row,
  everywhere,
  banded,  // a padded window behind the diagonal, with a bias of 0, so tiles are hidden or whole
};
using enum Varies;

struct Case {
  int batch = 1, heads = 1, kv_heads = heads;
  int seq = 1, seq_k = seq;
  int dim = 64;
  Dtype dtype = Dtype::bf16;
  bool causal = false;
  float scale = NAN;  // 1 / sqrt(dim)
  Storage storage = Storage::bshd;

  std::string_view pattern = "full";
  int range_columns = 0;       // random ranges, instead of a pattern
  bool mask_per_head = false;  // the ranges differ from one batch and kv head to the next
  Varies bias = absent, hidden = absent;
  int sequences = 0;  // packed, of random lengths, some of them empty

  float deviation = 1, mean = 0;  // of Q, K and V
  float rise = 0, sink = 0;  // each 128 keys score `rise` more than the last; key 0, `sink` more
  bool deterministic = false;
  bool bias16 = false, invert_hidden = false, d_lse = false;  // fp32 has no bias16
  uint64_t seed = 0;
};

std::string describe(const Case& c);
Attention problem_of(const Case& c);  // with no tensors or masks yet

// hopper may refuse what it leaves to cuda, and cuda the tiles that a small card has no room for.
bool may_refuse(const Case& c, Backend backend);

// A seeded stream of choices, the same with every standard library.
class Dice {
 public:
  explicit Dice(uint64_t seed) : seed_(seed) {}
  uint64_t bits() { return random_bits(seed_, rolls_++); }
  int between(int low, int high) { return low + int(bits() % (int64_t{high} - low + 1)); }
  bool one_in(int n) { return bits() % n == 0; }
  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[bits() % choices.size()];
  }

 private:
  uint64_t seed_, rolls_ = 0;
};

// ---- Trials: a case's tensors, with random inputs, and a back end to run them on ----

template <class Workload>
struct Runnable : Workload {
  Backend backend = Backend::cpu;
  Traffic traffic;  // on the emulator

  Status attempt();  // both passes, or only the forward if `g` has been cleared
  flash::Check check(const CheckOptions& options = {}) const;
  std::string failure(const CheckOptions& options = {});  // why an attempt is refused or wrong
};

struct Tensors {
  Tensor q, k, v, d_o, o, lse, dq, dk, dv;  // lse has one column

  std::array<Tensor, 4> inputs() const { return {q, k, v, d_o}; }
  std::array<Tensor, 5> outputs() const { return {o, lse, dq, dk, dv}; }
};

// Guard bytes lie before and after each tensor, and the workspace.
class Trial : public Runnable<cli::AttentionWorkload>, public Tensors {
 public:
  Trial(const Case& c, Backend backend);

  // Requires both passes to run, and to write to nothing but their outputs and workspace.
  // The outputs start as NaN, and the workspace as garbage.
  void run();

  // Each element is value(row, key).
  void set_bias(Varies varies, const std::function<double(int, int)>& value);
  void set_hidden(Varies varies, const std::function<bool(int, int)>& value);
  void set_ranges(const std::vector<int32_t>& columns);  // each key's in turn
  void set_sequences(const std::vector<int32_t>& rows, const std::vector<int32_t>& keys);

  Case shape;

 private:
  char* allocate(size_t bytes);
  void place_tensors();
  Output place(Shape size, Dice& dice);
  void add_masks();
  uint64_t fingerprint() const;

  int runs_ = 0;
  std::vector<std::span<const char>> blocks_;
};

struct SoftmaxTrial : Runnable<cli::SoftmaxWorkload> {
  SoftmaxTrial(const Softmax& shape, Backend backend, uint64_t seed = 0);
  void run();

  Tensor x, dy, y, dx;
};

// The sanitizers make everything 15 times slower, so that build runs a quarter of each long table.
#ifdef FLASH_SANITIZED
inline constexpr bool sanitized = true;
#else
inline constexpr bool sanitized = false;
#endif

inline bool is_slow(Backend backend) { return backend == Backend::emulated || sanitized; }

// Calls `body` on each case, as a subcase. It leaves out a case that the back end refuses and may
// refuse, and fails if that could leave out all of them.
void for_each_case(const std::vector<Case>& cases, Backend backend,
                   const std::function<void(Trial&)>& body);

// After a run. The check samples a large problem, so then all of it must agree with cpu's results,
// or else pass the check too.
flash::Check expect_right(const Trial& t);
void expect_right(const std::vector<Case>& cases, Backend backend);  // runs them first
// Where two back ends' results differ, of which `check` has passed a sample; or nothing.
std::string disagreement(const Tensors& x, const Tensors& y, const flash::Check& check);
// Exactly; but gradients that are not `deterministic` are summed in any order, so need only be
// close.
void expect_same(const Trial& x, const Trial& y);

Tensors tensors_of(const cli::AttentionWorkload& w);  // as `p` and `g` now have them

// Runs `failure`, which says why some emulated kernels fail, without each of their barriers in
// turn.
void leave_out_each_barrier(const std::function<std::string()>& failure, size_t at_least);

// ---- Looking at tensors ----

// Calls body(batch, head, row, column) for each element.
void for_each_element(const Tensor& tensor, const std::function<void(int, int, int, int)>& body);
void set(const Tensor& tensor, int batch, int head, int row, int column, float x);
void fill(const Tensor& tensor, float value);
void set_ramp(const Tensor& v, float first);  // every element of row j becomes first + j
Tensor rows_of(const Tensor& tensor, int begin, int end);
std::vector<float> values_of(const Tensor& tensor);
bool all_finite(const Tensor& tensor);

double rounding_of(Dtype dtype);  // the relative error that one rounding may cause

template <class T>
View<const T> array_of(cli::Memory& memory, Shape shape, const std::vector<T>& values) {
  return memory.array<T>(shape, [&](T* data) { std::ranges::copy(values, data); });
}

void gpu_copy(void* to, const void* from, size_t bytes);

// ---- Answers worked by hand ----

// Makes "the ramp" of any shape, which tests.cpp explains.
struct Ramp {
  Backend backend;
  Dtype dtype;

  Trial operator()(Case shape) const;
};
void in_each_dtype(Backend backend, void (*body)(Ramp));

// Opens the body of a test that runs on every back end, in each of its dtypes, and has a `ramp`.
#define TEST_WITH_RAMP(name) RAMP_BODY(name, DOCTEST_ANONYMOUS(body))
#define RAMP_BODY(name, body)                                   \
  static void body(Ramp ramp);                                  \
  TEST_ON_EVERY_BACKEND(name) { in_each_dtype(backend, body); } \
  static void body(Ramp ramp)

// Every element of row i is expected[i], to within rounding. A single value stands for every row.
void check_rows(const char* name, const Tensor& tensor, const std::vector<double>& expected);
#define CHECK_ROWS(tensor, ...) check_rows(#tensor, tensor, __VA_ARGS__)

}  // namespace flash::test
