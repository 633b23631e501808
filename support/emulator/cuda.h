// The part of CUDA C++ that our kernels use, and what rewrite.cpp turns CUDA's syntax into.
// textbook.h adds the rest of CUDA C++.
#pragma once
#include <atomic>
#include <cmath>
#include <cstring>

#include "support/common/numbers.h"
#include "support/emulator/machine.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the names are CUDA's
#define __CUDA_ARCH__ 900
#define __CUDA_ARCH_FEAT_SM90_ALL 1
#define __device__
#define __grid_constant__

// The monitor watches plain reads and writes through ThreadSanitizer's hooks. These functions
// report their own accesses, which the hooks must not report again.
#define SELF_REPORTING __attribute__((no_sanitize("thread")))

namespace flash::emulated {

using cudaStream_t = void*;

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline int __ffs(unsigned x) { return x == 0 ? 0 : std::countr_zero(x) + 1; }
inline int __popc(unsigned x) { return std::popcount(x); }
inline float __fmul_rn(float x, float y) {  // rounded, never fused with an addition
  const volatile float product = x * y;
  return product;
}
inline float __fdividef(float x, float y) { return x / y; }
#define __logf logf  // glibc already declares a function of that name

// PTX names a place in shared memory by a 32-bit address.
size_t __cvta_generic_to_shared(const void* pointer);
void* __cvta_shared_to_generic(size_t address);

// ---- Barriers, shuffles and votes, in warps.cpp

void __syncthreads(Site site = {});
int __syncthreads_count(bool vote, Site site = {});
inline bool __syncthreads_or(bool vote, Site site = {}) { return __syncthreads_count(vote, site); }
inline bool __syncthreads_and(bool vote, Site site = {}) { return !__syncthreads_or(!vote, site); }
void __syncwarp(unsigned mask = whole_warp, Site site = {});
void __threadfence();
void __nanosleep(unsigned nanoseconds, Site site = {});

unsigned __ballot_sync(unsigned mask, bool vote, Site site = {});  // bit i is lane i's vote
inline bool __any_sync(unsigned mask, bool vote, Site site = {}) {
  return __ballot_sync(mask, vote, site) != 0;
}
inline bool __all_sync(unsigned mask, bool vote, Site site = {}) {
  return __ballot_sync(mask, !vote, site) == 0;
}

// What a lane that takes no part gives is undefined on a GPU. Here it is a NaN.
enum class Shuffle : uint8_t { index, butterfly, down, up };
uint64_t shuffle(Shuffle kind, unsigned mask, uint64_t bits, int operand, int width, Site site);

template <class T>
using BitsOf =
    std::conditional_t<sizeof(T) == 8, uint64_t,
                       std::conditional_t<sizeof(T) == 4, uint32_t,
                                          std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>>;
#define DEFINE_SHUFFLE(name, kind)                                                            \
  template <class T>                                                                          \
  T name(unsigned mask, T value, int operand, int width = lanes_per_warp, Site site = {}) {   \
    const uint64_t bits = __builtin_bit_cast(BitsOf<T>, value);                               \
    return __builtin_bit_cast(T, BitsOf<T>(shuffle(kind, mask, bits, operand, width, site))); \
  }
DEFINE_SHUFFLE(__shfl_sync, Shuffle::index)
DEFINE_SHUFFLE(__shfl_xor_sync, Shuffle::butterfly)
DEFINE_SHUFFLE(__shfl_down_sync, Shuffle::down)
DEFINE_SHUFFLE(__shfl_up_sync, Shuffle::up)
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

// ---- kernel<<<blocks, threads, shared, stream>>>, and __launch_bounds__

// The first failure of a <<< >>> launch, kept until someone clears it, as cudaGetLastError's is.
inline thread_local Status launch_status;

template <class Kernel>
auto launcher(Kernel kernel, dim3 blocks, dim3 threads, size_t shared = 0, cudaStream_t = nullptr) {
  return [=](auto... arguments) {
    const auto thread = [&] { kernel(arguments...); };
    if (launch_status) launch_status = run_grid({blocks, threads, shared}, nullptr, thread);
  };
}

void enter_kernel(int most_threads = 0, int least_blocks = 1, int cluster = 1);

// ---- __shared__

char* declare_shared(const char* name, size_t bytes, size_t element_bytes);  // 0 bytes if extern

struct SharedArray {
  const char* name;
  template <class T>
  operator T&() const {
    size_t bytes = 0;
    if constexpr (!std::is_unbounded_array_v<T>) bytes = sizeof(T);
    return *reinterpret_cast<T*>(declare_shared(name, bytes, sizeof(std::remove_all_extents_t<T>)));
  }
};

// ---- asm

// The variable behind an output operand.
struct Variable {
  void* address;
  size_t bytes;
};

// One asm statement, whose text decode.cpp turns into a Program when it first runs.
struct Asm {
  static constexpr int spare_registers = 48;  // for its constants, labels and own variables
  Site site;
  const char* text;
  int outputs, operands;
  std::atomic<const struct Program*> program = nullptr;

  void run(uint64_t* registers, Variable* variables, const void* return_address);
};

template <class T>
struct Out {
  T* variable;
};
template <class T>
[[gnu::always_inline]] inline Out<T> output(T& variable) {
  return {&variable};
}

// An operand moves to a register of 64 bits, and an output moves back from it.
#define INLINE_SELF_REPORTING [[gnu::always_inline]] SELF_REPORTING inline
template <class T>
INLINE_SELF_REPORTING uint64_t to_register(T value, Variable*& /*next*/) {
  if constexpr (std::is_integral_v<T>) return value;
  return __builtin_bit_cast(BitsOf<T>, value);
}
template <class T>
INLINE_SELF_REPORTING uint64_t to_register(Out<T> out, Variable*& next) {
  *next++ = {const_cast<std::remove_volatile_t<T>*>(out.variable), sizeof(T)};
  return to_register(*out.variable, next);
}
INLINE_SELF_REPORTING void from_register(auto /*input*/, uint64_t /*bits*/) {}
template <class T>
INLINE_SELF_REPORTING void from_register(Out<T> out, uint64_t bits) {
  *out.variable = __builtin_bit_cast(std::remove_volatile_t<T>, BitsOf<T>(bits));
}

template <class... Operands>
[[gnu::noinline]] SELF_REPORTING void run_asm(Asm* statement, Operands... operands) {
  Variable variables[sizeof...(Operands) + 1];
  uint64_t registers[sizeof...(Operands) + Asm::spare_registers];
  [[maybe_unused]] Variable* next = variables;
  [[maybe_unused]] uint64_t *in = registers, *out = registers;
  ((*in++ = to_register(operands, next)), ...);
  statement->run(registers, variables, __builtin_return_address(0));
  (from_register(operands, *out++), ...);
}

}  // namespace flash::emulated
