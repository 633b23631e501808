// What the judge's parts share. judge.sh links judge.cpp and the user's file with one device:
// emulator.cpp or gpu.cpp.
#pragma once
#include <cstdint>
#include <string>
#include <type_traits>

struct __half;         // NOLINT(bugprone-reserved-identifier): CUDA's name
struct __nv_bfloat16;  // NOLINT(bugprone-reserved-identifier)

namespace flash_judge {

// ---- The user's file

struct Arguments {
  void *q, *k, *v, *o, *lse, *d_o, *dq, *dk, *dv;
  int heads, seq, dim;
  float scale;
  bool causal;
};
using Pass = void (*)(const Arguments&);

struct Kernel {
  int dtype = 0;  // a flash::Dtype
  Pass forward = nullptr, backward = nullptr;
};
extern const Kernel kernel;

template <class T, class Forward, class Backward>
Kernel kernel_for(int dtype) {
  using In = const T*;
  Kernel found = {dtype};
  if constexpr (std::is_invocable_v<Forward, In, In, In, T*, float*, int, int, int, float, bool>) {
    found.forward = [](const Arguments& a) {
      Forward()(In(a.q), In(a.k), In(a.v), (T*)a.o, (float*)a.lse, a.heads, a.seq, a.dim, a.scale,
                a.causal);
    };
  }
  if constexpr (std::is_invocable_v<Backward, In, In, In, In, const float*, In, T*, T*, T*, int,
                                    int, int, float, bool>) {
    found.backward = [](const Arguments& a) {
      Backward()(In(a.q), In(a.k), In(a.v), In(a.o), (const float*)a.lse, In(a.d_o), (T*)a.dq,
                 (T*)a.dk, (T*)a.dv, a.heads, a.seq, a.dim, a.scale, a.causal);
    };
  }
  return found;
}

// The first of the `Allowed` dtypes, one bit each, that the user's `forward` takes. Only that one
// is instantiated, since a template need not compile for the others.
template <int Allowed, class Forward, class Backward>
Kernel find_kernel(Forward /*forward*/, Backward /*backward*/) {
  constexpr auto takes = []<class T>(T* out) {
    return std::is_invocable_v<Forward, const T*, const T*, const T*, decltype(out), float*, int,
                               int, int, float, bool>;
  };
  if constexpr ((Allowed & 1) && takes((__nv_bfloat16*)nullptr)) {
    return kernel_for<__nv_bfloat16, Forward, Backward>(0);
  } else if constexpr ((Allowed & 2) && takes((__half*)nullptr)) {
    return kernel_for<__half, Forward, Backward>(1);
  } else if constexpr ((Allowed & 4) != 0) {
    return kernel_for<float, Forward, Backward>(2);
  } else {
    return {};
  }
}

// judge.sh puts this after the user's last line. Neither function has to exist.
#define JUDGE_CALLER(name) \
  [](auto... judged) -> decltype(name(judged...)) { return name(judged...); }
#define JUDGE_ENTRY(allowed)                      \
  const flash_judge::Kernel flash_judge::kernel = \
      flash_judge::find_kernel<allowed>(JUDGE_CALLER(forward), JUDGE_CALLER(backward));

// ---- judge.cpp

// What was measured of one pass. The emulator counts, and a GPU times.
struct Measures {
  int64_t bytes_read, bytes_written, sectors, shared_accesses, bank_conflicts, barriers, mma;
  int64_t overlapped_mma;     // those that ran while a cp.async was in flight
  char worst_conflicts[200];  // where most of them are
  double ms, our_ms;

  int64_t bytes() const { return bytes_read + bytes_written; }
};

// Ends the trial, and the child process that runs it.
[[noreturn]] void fail(const std::string& fault, const std::string& cause);
std::string source_line(const void* instruction);  // "my.cu:12 (called from my.cu:80)"
void start_watchdog();                             // allows one more pass its time
extern const void** last_instruction;              // where the kernel was last seen, if it crashes

// ---- The device

extern const bool is_gpu;
void* allocate(const char* name, size_t elements, int element_bytes, bool is_input);
void copy(void* to, const void* from, size_t bytes);
// Runs a pass to its end, and fails on anything wrong that the device can see by itself. Returns a
// sentence about anything that would explain a NaN. With `measures`, it also counts or times.
std::string run(bool backward, const Arguments& arguments, Measures* measures);

}  // namespace flash_judge
