// The rest of textbook CUDA, for the emulator: what support/emulator/cuda.h leaves out because our
// own kernels do not use it. It is included ahead of the user's file. docs/judge.md lists it all.
#pragma once
#include <math.h>

#include <cassert>
#include <cfloat>
#include <climits>
#include <cstdio>
#include <cstdlib>

#include "support/judge/judge.h"
#include "support/common/numbers.h"
#include "support/emulator/cuda.h"

// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses): the names are CUDA's

// ---- The language

#undef __global__
// With its helpers inlined, an access can be traced to the kernel's own line, and no further.
#define __global__ __attribute__((noinline, flatten))
#define __shared__ thread_local  // only in a header: shared.sed rewrites those of the file itself
#define __host__
#define __constant__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))

using flash::emulated::blockDim, flash::emulated::gridDim;
using flash::emulated::dim3, flash::emulated::cudaStream_t;
using flash::emulated::threadIdx, flash::emulated::blockIdx;
inline constexpr int warpSize = flash::emulated::lanes_per_warp;

namespace flash_judge {

void* declare_shared(const char* name, size_t bytes, size_t element_bytes);  // 0 bytes if extern
void allow_dynamic_shared(size_t bytes);
void free_scratch(void* data);
void* checked_range(const void* data, size_t bytes);

// shared.sed binds each __shared__ variable to one of these.
struct Shared {
  const char* name;
  template <class T>
  operator T&() const {
    size_t bytes = 0;
    if constexpr (!std::is_unbounded_array_v<T>) bytes = sizeof(T);
    return *static_cast<T*>(declare_shared(name, bytes, sizeof(std::remove_all_extents_t<T>)));
  }
};

}  // namespace flash_judge

// ---- Vectors

using flash::emulated::float2, flash::emulated::float4;
using flash::emulated::uint2, flash::emulated::uint4;
struct alignas(8) int2 {
  int x, y;
};
struct alignas(16) int4 {
  int x, y, z, w;
};
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline int2 make_int2(int x, int y) { return {x, y}; }
inline int4 make_int4(int x, int y, int z, int w) { return {x, y, z, w}; }

template <class T>
T __ldg(const T* address) {
  return *address;
}

// ---- Maths, beyond <math.h>

#define __expf expf  // glibc already declares functions of these names
#define __log2f log2f
#define __powf powf
#define CUDART_INF_F INFINITY
#define CUDART_L2E_F 1.442695041F
#define CUDART_LN2_F 0.693147181F
using flash::emulated::__fdividef, flash::emulated::__fmul_rn;
using flash::emulated::__ffs, flash::emulated::__popc;
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }

// As in CUDA, these take mixed types, and pass over a NaN.
template <class A, class B, class Both = std::common_type_t<A, B>>
constexpr Both min(A a, B b) {
  if constexpr (std::is_floating_point_v<Both>) return std::fmin(Both(a), Both(b));
  return Both(b) < Both(a) ? Both(b) : Both(a);
}
template <class A, class B, class Both = std::common_type_t<A, B>>
constexpr Both max(A a, B b) {
  if constexpr (std::is_floating_point_v<Both>) return std::fmax(Both(a), Both(b));
  return Both(b) > Both(a) ? Both(b) : Both(a);
}

// ---- 16-bit floats. Arithmetic is done in float, and rounded when it is stored in one of these.

#define JUDGE_16_BIT_FLOAT(Type, Pair, Bits, name)                                           \
  struct Type {                                                                              \
    Bits bits;                                                                               \
    Type() = default;                                                                        \
    Type(float x) : bits(flash::round_to<Bits>(x)) {}                                        \
    operator float() const { return flash::to_float(bits); }                                 \
    Type& operator+=(float x) { return *this = *this + x; }                                  \
    Type& operator-=(float x) { return *this = *this - x; }                                  \
    Type& operator*=(float x) { return *this = *this * x; }                                  \
    Type& operator/=(float x) { return *this = *this / x; }                                  \
  };                                                                                         \
  struct alignas(4) Pair {                                                                   \
    Type x, y;                                                                               \
  };                                                                                         \
  inline float __##name##2float(Type x) { return x; }                                        \
  inline Type __float2##name(float x) { return x; }                                          \
  inline Type __float2##name##_rn(float x) { return x; }                                     \
  inline float2 __##name##22float2(Pair v) { return {v.x, v.y}; }                            \
  inline float __low2float(Pair v) { return v.x; }                                           \
  inline float __high2float(Pair v) { return v.y; }                                          \
  inline Pair __float2##name##2_rn(float x) { return {x, x}; }                               \
  inline Pair __floats2##name##2_rn(float x, float y) { return {x, y}; }                     \
  inline Pair __float22##name##2_rn(float2 v) { return {v.x, v.y}; }                         \
  inline Pair __halves2##name##2(Type x, Type y) { return {x, y}; }                          \
  inline Pair make_##name##2(Type x, Type y) { return {x, y}; }                              \
  inline Type __hadd(Type a, Type b) { return a + b; }                                       \
  inline Type __hsub(Type a, Type b) { return a - b; }                                       \
  inline Type __hmul(Type a, Type b) { return a * b; }                                       \
  inline Type __hmax(Type a, Type b) { return fmaxf(a, b); }                                 \
  inline Type __hfma(Type a, Type b, Type c) { return a * b + c; }                           \
  inline Pair __hadd2(Pair a, Pair b) { return {a.x + b.x, a.y + b.y}; }                     \
  inline Pair __hsub2(Pair a, Pair b) { return {a.x - b.x, a.y - b.y}; }                     \
  inline Pair __hmul2(Pair a, Pair b) { return {a.x * b.x, a.y * b.y}; }                     \
  inline Pair __hfma2(Pair a, Pair b, Pair c) { return {a.x * b.x + c.x, a.y * b.y + c.y}; } \
  inline Pair& operator+=(Pair& a, Pair b) { return a = __hadd2(a, b); }
JUDGE_16_BIT_FLOAT(__half, __half2, flash::fp16, half)
JUDGE_16_BIT_FLOAT(__nv_bfloat16, __nv_bfloat162, flash::bf16, bfloat16)
using half = __half;
using half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

// ---- Barriers, shuffles and atomics

using flash::emulated::__all_sync, flash::emulated::__any_sync, flash::emulated::__ballot_sync;
using flash::emulated::__shfl_sync, flash::emulated::__shfl_xor_sync;
using flash::emulated::__syncthreads, flash::emulated::__syncwarp;

// A lane whose source would lie outside its group of `width` keeps its own value.
template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance, int width = warpSize,
                   flash::emulated::Site site = {}) {
  const int lane = flash::emulated::thread_in_block % width, source = lane + distance;
  return __shfl_sync(mask, value, source >= 0 && source < width ? source : lane, width, site);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = warpSize,
                 flash::emulated::Site site = {}) {
  return __shfl_down_sync(mask, value, -distance, width, site);
}

// The judge runs one thread at a time, so these need only say that they are atomic.
#define JUDGE_ATOMIC(name, update, ...)                                                 \
  template <class T>                                                                    \
  SELF_REPORTING T name(T* address, __VA_ARGS__, flash::emulated::Site site = {}) {     \
    flash::emulated::record(flash::emulated::Access::atomic, address, sizeof(T), site); \
    const T old = *address;                                                             \
    *address = update;                                                                  \
    return old;                                                                         \
  }
JUDGE_ATOMIC(atomicAdd, old + value, std::type_identity_t<T> value)
JUDGE_ATOMIC(atomicMax, max(old, value), std::type_identity_t<T> value)
JUDGE_ATOMIC(atomicMin, min(old, value), std::type_identity_t<T> value)
JUDGE_ATOMIC(atomicExch, value, std::type_identity_t<T> value)
JUDGE_ATOMIC(atomicCAS, old == expected ? value : old, std::type_identity_t<T> expected,
             std::type_identity_t<T> value)

#define JUDGE_ATOMIC_ADD(T, add)                                                            \
  SELF_REPORTING inline T atomicAdd(T* address, T value, flash::emulated::Site site = {}) { \
    return atomicExch(address, add(T(*address), value), site);                              \
  }
JUDGE_ATOMIC_ADD(__half, __hadd)
JUDGE_ATOMIC_ADD(__half2, __hadd2)
JUDGE_ATOMIC_ADD(__nv_bfloat16, __hadd)
JUDGE_ATOMIC_ADD(__nv_bfloat162, __hadd2)

// ---- The runtime. Every call succeeds, because a failure ends the trial with its own message.

enum cudaError_t { cudaSuccess };
enum cudaMemcpyKind {
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault
};
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributePreferredSharedMemoryCarveout
};

// An H100's. Each attribute's number here is its value.
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount = 132,
  cudaDevAttrMaxSharedMemoryPerBlock = 48 << 10,
  cudaDevAttrMaxSharedMemoryPerBlockOptin = flash::emulated::Settings().shared_memory_limit
};
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  *value = attribute;
  return cudaSuccess;
}
inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
inline const char* cudaGetErrorName(cudaError_t) { return "cudaSuccess"; }

template <class T>
cudaError_t cudaMalloc(T** data, size_t bytes, cudaStream_t = nullptr) {
  *data = static_cast<T*>(flash_judge::allocate("memory from cudaMalloc", bytes, 1, false));
  return cudaSuccess;
}
inline cudaError_t cudaFree(void* data, cudaStream_t = nullptr) {
  flash_judge::free_scratch(data);
  return cudaSuccess;
}
inline cudaError_t cudaMemset(void* data, int byte, size_t bytes, cudaStream_t = nullptr) {
  std::memset(flash_judge::checked_range(data, bytes), byte, bytes);
  return cudaSuccess;
}
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                              cudaStream_t = nullptr) {
  std::memcpy(flash_judge::checked_range(to, bytes), flash_judge::checked_range(from, bytes),
              bytes);
  return cudaSuccess;
}
#define cudaMallocAsync cudaMalloc  // everything here happens at once
#define cudaFreeAsync cudaFree
#define cudaMemsetAsync cudaMemset
#define cudaMemcpyAsync cudaMemcpy

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* /*kernel*/, cudaFuncAttribute attribute, int value) {
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) {
    flash_judge::allow_dynamic_shared(value);
  }
  return cudaSuccess;
}
// NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses)
