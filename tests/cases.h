// What the attention tests share: a case is one line of a table, and runs on any back end.
//
// Each case is a doctest subcase named by its description, so a failure prints what to rerun:
//   build/flash-tests -tc='emulated: head sizes' -sc='b1 h1/1 seq 70x131 d80 bf16*'
#pragma once
#include <doctest/doctest.h>

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "support/check/check.h"
#include "tests/workloads.h"

namespace flash::test {

using cli::AttentionWorkload;
using cli::Pattern;
using cli::Tensor;
using Tensors = cli::AttentionTensors;

inline constexpr std::array all_dtypes = {Dtype::bf16, Dtype::fp16, Dtype::fp32};

// ---- Back ends ----

bool is_present(Backend backend);  // `automatic` is, where it has both GPU back ends to choose from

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
#define ON(which, name, body) \
  TEST_CASE(#which ": " name* doctest::skip(!is_present(Backend::which))) { body(Backend::which); }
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

struct Case {
  int batch = 1, heads = 1, kv_heads = heads;
  int seq = 1, seq_k = seq;
  int dim = 64;
  Dtype dtype = Dtype::bf16;
  bool causal = false;
  float scale = NAN;  // 1 / sqrt(dim)
  Storage storage = Storage::bshd;

  Pattern pattern = Pattern::full;
  int range_columns = 0;       // random ranges, instead of a pattern
  bool mask_per_head = false;  // the ranges differ from one batch and kv head to the next
  Varies bias = Varies::absent, hidden = Varies::absent;
  int sequences = 0;  // packed, of random lengths, some of them empty

  float deviation = 1, mean = 0;  // of Q, K and V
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

// A case's tensors, with random inputs. Guard bytes lie before and after each, and the workspace.
class Trial : public AttentionWorkload {
 public:
  explicit Trial(const Case& c);
  Tensors tensors() const { return cli::tensors_of(p, g); }

  // Runs both passes, and checks that they wrote to nothing but their outputs and workspace.
  // The outputs start as NaN, and the workspace as garbage. False means an allowed refusal.
  bool run(Backend backend);

 private:
  char* allocate(size_t bytes);
  void place_tensors();
  Output place(cli::Shape shape, Dice& dice);
  uint64_t fingerprint() const;

  Case case_;
  int runs_ = 0;
  std::vector<std::span<const char>> blocks_;
};

void add_masks(AttentionWorkload& w, const Case& c);
void erase_outputs(const AttentionWorkload& w);  // to NaN

// The sanitizers make everything 15 times slower, so that build runs a quarter of each long table.
#ifdef __SANITIZE_ADDRESS__
inline constexpr bool sanitized = true;
#else
inline constexpr bool sanitized = false;
#endif

// Calls `body` on each case, as a subcase.
template <class Body>
void for_each_case(const std::vector<Case>& cases, Body body) {
  for (size_t n = 0; n < cases.size(); n++) {
    const bool in_quarter = n % 4 == n / 4 % 4;  // a diagonal, so as not to follow a table's period
    if (sanitized && cases.size() >= 4 && !in_quarter) continue;
    SUBCASE(describe(cases[n]).c_str()) { body(cases[n]); }
  }
}

flash::Check expect_right(const AttentionWorkload& w);  // after it has run, by the self-check
// The check samples a large problem. This compares all the rest with the cpu back end, if it can.
void expect_right_everywhere(const AttentionWorkload& w, Backend backend);
void expect_right(const std::vector<Case>& cases, Backend backend);

// ---- Looking at tensors ----

// Calls body(batch, head, row, column) for each element.
template <class Body>
void for_each_element(const Tensor& tensor, Body body) {
  const auto [batches, heads, rows, columns] = tensor.shape;
  for (int64_t n = 0; n < batches * heads * rows; n++) {
    const int batch = int(n / rows / heads), head = int(n / rows % heads), row = int(n % rows);
    for (int column = 0; column < columns; column++) body(batch, head, row, column);
  }
}

void fill(const Tensor& tensor, float value);
Tensor rows_of(const Tensor& tensor, int begin, int end);
std::vector<float> values_of(const Tensor& tensor);
bool all_finite(const Tensor& tensor);

std::array<Tensor, 5> outputs_of(const AttentionWorkload& w);  // O, LSE, dQ, dK, dV
// Exactly; but gradients that are not `deterministic` are summed in any order, so need only be
// close.
void expect_same(const AttentionWorkload& x, const AttentionWorkload& y);

double rounding_of(Dtype dtype);  // the relative error that one rounding may cause

// ---- Answers worked by hand ----

void set_ramp(const Tensor& v, float first);  // every element of row j becomes first + j
void set_ranges(Trial& trial, const std::vector<int32_t>& columns);  // each key's in turn
void set_sequences(Trial& trial, const std::vector<int32_t>& cu_seqlens_q,
                   const std::vector<int32_t>& cu_seqlens_k);

// Calls `body` on "the ramp" of that shape, in each dtype. tests.cpp explains it.
template <class Body>
void with_ramp(Case shape, Body body) {
  std::vector<Case> cases;
  for (const Dtype dtype : all_dtypes) {
    shape.dtype = dtype;
    cases.push_back(shape);
  }
  for_each_case(cases, [&](const Case& c) {
    Trial trial(c);
    const Tensors t = trial.tensors();
    fill(t.q, 0);
    fill(t.k, 0);
    set_ramp(t.v, 1);
    fill(t.d_o, 1);
    body(trial, t);
  });
}

// Every element of row i is expected[i], to within rounding. A single value stands for every row.
void check_rows(const char* name, const Tensor& tensor, const std::vector<double>& expected);
#define CHECK_ROWS(tensor, ...) check_rows(#tensor, tensor, __VA_ARGS__)

// Runs `failure`, which says why some emulated kernels fail, without each of their barriers in
// turn.
void leave_out_each_barrier(const std::function<std::string()>& failure, size_t at_least);

}  // namespace flash::test
