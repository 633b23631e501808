// The rest of textbook CUDA, for the emulator: what support/emulator/cuda.h leaves out because our
// own kernels do not use it. It is included ahead of the user's file. docs/judge.md lists it all.
#pragma once
#include <math.h>

#include <cassert>
#include <cfloat>
#include <climits>
#include <cstdio>
#include <cstdlib>

#include "support/common/numbers.h"
#include "support/emulator/cuda.h"
#include "support/emulator/half.h"
#include "support/emulator/monitor.h"
#include "support/emulator/tensor_map.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's

// ---- The language

// With its helpers inlined, an access can be traced to the kernel's own line, and no further.
#define __global__ __attribute__((noinline, flatten)) __global__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __maxnreg__(registers)
#define __builtin_assume(condition)
#define __align__(bytes) __attribute__((aligned(bytes)))

using flash::emulated::blockDim, flash::emulated::gridDim;
using flash::emulated::dim3, flash::emulated::cudaStream_t;
using flash::emulated::threadIdx, flash::emulated::blockIdx;
inline constexpr int warpSize = flash::emulated::lanes_per_warp;

// ---- Vectors

using flash::emulated::float2, flash::emulated::float4;
using flash::emulated::uint2, flash::emulated::uint4;
#define CUDA_VECTORS(name, T)                                                   \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  CUDA_MAKE_VECTORS(name, T)
#define CUDA_MAKE_VECTORS(name, T)                                   \
  struct name##3 { T x, y, z; };                                     \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }         \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
CUDA_MAKE_VECTORS(float, float)
CUDA_MAKE_VECTORS(uint, unsigned)
CUDA_VECTORS(int, int)
CUDA_VECTORS(short, short)
CUDA_VECTORS(ushort, unsigned short)
CUDA_VECTORS(char, signed char)
CUDA_VECTORS(uchar, unsigned char)
CUDA_VECTORS(double, double)
CUDA_VECTORS(ulonglong, unsigned long long)

// There is no cache for these to give hints to.
#define CUDA_LOAD(name)   \
  template <class T>      \
  T name(const T* from) { \
    return *from;         \
  }
#define CUDA_STORE(name)                            \
  template <class T>                                \
  void name(T* to, std::type_identity_t<T> value) { \
    *to = value;                                    \
  }
CUDA_LOAD(__ldg)
CUDA_LOAD(__ldca)
CUDA_LOAD(__ldcg)
CUDA_LOAD(__ldcs)
CUDA_STORE(__stcg)
CUDA_STORE(__stcs)

// ---- Maths, beyond <math.h>

#define __expf expf  // glibc already declares functions of these names
#define __log2f log2f
#define __powf powf
#define __tanhf tanhf
#define __sinf sinf
#define __cosf cosf
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN
#define CUDART_INF_FP16 __half(INFINITY)
#define CUDART_INF_BF16 __nv_bfloat16(INFINITY)
#define CUDART_ZERO_FP16 __half(0)
#define CUDART_ZERO_BF16 __nv_bfloat16(0)
#define CUDART_L2E_F 1.442695041F
#define CUDART_LN2_F 0.693147181F
using flash::emulated::__fdividef, flash::emulated::__fmul_rn;
using flash::emulated::__ffs, flash::emulated::__popc;
inline float fdividef(float x, float y) { return x / y; }
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsub_rn(float x, float y) { return x - y; }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frsqrt_rn(float x) { return 1 / sqrtf(x); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __int2float_rn(int x) { return float(x); }
inline int __float2int_rn(float x) { return int(rintf(x)); }
inline int __clz(unsigned x) { return std::countl_zero(x); }
// As templates, these give way to the functions of a C library that has them.
auto rsqrt(auto x) { return 1 / sqrt(x); }
float rsqrtf(auto x) { return 1 / sqrtf(x); }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }

// Each of the selector's four hexadecimal digits picks one of the eight bytes of x and y.
inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
  const uint64_t bytes = uint64_t{y} << 32 | x;
  unsigned result = 0;
  for (int n = 0; n < 4; ++n) result |= (bytes >> 8 * (selector >> 4 * n & 7) & 0xff) << 8 * n;
  return result;
}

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

// ---- Barriers, shuffles and atomics

using flash::emulated::__all_sync, flash::emulated::__any_sync, flash::emulated::__ballot_sync;
using flash::emulated::__cvta_generic_to_shared, flash::emulated::__cvta_shared_to_generic;
using flash::emulated::__nanosleep, flash::emulated::__threadfence;
using flash::emulated::__shfl_down_sync, flash::emulated::__shfl_up_sync;
using flash::emulated::__shfl_sync, flash::emulated::__shfl_xor_sync;
using flash::emulated::__syncthreads, flash::emulated::__syncwarp;
using flash::emulated::__syncthreads_and, flash::emulated::__syncthreads_or;
using flash::emulated::__syncthreads_count;
inline void __trap() { flash::emulated::fault("The kernel called __trap()"); }

// The judge runs one thread at a time, so these need only say that they are atomic.
#define CUDA_ATOMIC(name, Types, update, ...)                                    \
  template <Types T>                                                             \
  [[gnu::noinline]] SELF_REPORTING T name(T* address, __VA_ARGS__) {             \
    flash::emulated::record(flash::emulated::Access::atomic, address, sizeof(T), \
                            __builtin_return_address(0));                        \
    const T old = *address;                                                      \
    *address = update;                                                           \
    return old;                                                                  \
  }
CUDA_ATOMIC(atomicAdd, class, old + value, std::type_identity_t<T> value)
CUDA_ATOMIC(atomicExch, class, value, std::type_identity_t<T> value)
CUDA_ATOMIC(atomicSub, std::integral, old - value, std::type_identity_t<T> value)
CUDA_ATOMIC(atomicMax, std::integral, max(old, value), std::type_identity_t<T> value)
CUDA_ATOMIC(atomicMin, std::integral, min(old, value), std::type_identity_t<T> value)
CUDA_ATOMIC(atomicOr, std::integral, old | value, std::type_identity_t<T> value)
CUDA_ATOMIC(atomicCAS, std::integral, old == expected ? value : old,
            std::type_identity_t<T> expected, std::type_identity_t<T> value)

// CUDA promises only that each element's addition is atomic.
inline float2 atomicAdd(float2* address, float2 value) {
  return {atomicAdd(&address->x, value.x), atomicAdd(&address->y, value.y)};
}
inline float4 atomicAdd(float4* address, float4 value) {
  return {atomicAdd(&address->x, value.x), atomicAdd(&address->y, value.y),
          atomicAdd(&address->z, value.z), atomicAdd(&address->w, value.w)};
}

// ---- The runtime. Every call succeeds, because a failure ends the trial with its own message.

#define CUDART_VERSION 12040
#define CUDA_VERSION CUDART_VERSION
enum cudaError {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorInvalidConfiguration,
  cudaErrorNotSupported,
  cudaErrorUnknown
};
using cudaError_t = cudaError;
using cudaEvent_t = void*;
enum cudaMemcpyKind {
  cudaMemcpyHostToHost,
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault
};
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributePreferredSharedMemoryCarveout
};
inline constexpr int cudaSharedmemCarveoutMaxShared = 100, cudaFuncCachePreferShared = 1;
inline constexpr cudaStream_t cudaStreamDefault = nullptr, cudaStreamPerThread = nullptr;
inline constexpr int cudaStreamNonBlocking = 1, cudaEventDisableTiming = 2;

// An H100's.
struct cudaDeviceProp {
  char name[256] = "the emulator";
  int major = 9, minor = 0, multiProcessorCount = 132, warpSize = 32, l2CacheSize = 50 << 20;
  int maxThreadsPerBlock = 1024, maxThreadsPerMultiProcessor = 2048, regsPerBlock = 1 << 16;
  size_t sharedMemPerBlock = 48 << 10, sharedMemPerBlockOptin = 227 << 10;
  size_t sharedMemPerMultiprocessor = 228 << 10, totalGlobalMem = size_t{80} << 30;
};
// Each attribute's number here is its value.
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor = cudaDeviceProp().major,
  cudaDevAttrComputeCapabilityMinor = cudaDeviceProp().minor,
  cudaDevAttrMultiProcessorCount = cudaDeviceProp().multiProcessorCount,
  cudaDevAttrMaxThreadsPerBlock = cudaDeviceProp().maxThreadsPerBlock,
  cudaDevAttrMaxSharedMemoryPerBlock = cudaDeviceProp().sharedMemPerBlock,
  cudaDevAttrMaxSharedMemoryPerBlockOptin = cudaDeviceProp().sharedMemPerBlockOptin,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor = cudaDeviceProp().sharedMemPerMultiprocessor
};

namespace flash::emulated {
inline constexpr auto does_nothing = [](auto&&...) { return cudaSuccess; };
template <int Value>
inline constexpr auto gives = [](auto* result, auto&&...) {
  *result = {};
  if constexpr (Value != 0) *result = Value;
  return cudaSuccess;
};
}  // namespace flash::emulated

// Everything happens at once, in order, and takes no time.
inline constexpr auto cudaGetLastError = flash::emulated::does_nothing,
                      cudaPeekAtLastError = cudaGetLastError, cudaSetDevice = cudaGetLastError,
                      cudaDeviceReset = cudaGetLastError, cudaDeviceSynchronize = cudaGetLastError,
                      cudaStreamSynchronize = cudaGetLastError,
                      cudaStreamWaitEvent = cudaGetLastError, cudaStreamDestroy = cudaGetLastError,
                      cudaEventRecord = cudaGetLastError, cudaEventSynchronize = cudaGetLastError,
                      cudaEventDestroy = cudaGetLastError,
                      cudaFuncSetCacheConfig = cudaGetLastError;
inline constexpr auto cudaGetDevice = flash::emulated::gives<0>,
                      cudaGetDeviceProperties = cudaGetDevice, cudaStreamCreate = cudaGetDevice,
                      cudaStreamCreateWithFlags = cudaGetDevice, cudaEventCreate = cudaGetDevice,
                      cudaEventCreateWithFlags = cudaGetDevice,
                      cudaEventElapsedTime = cudaGetDevice;
inline constexpr auto cudaGetDeviceCount = flash::emulated::gives<1>,
                      cudaOccupancyMaxActiveBlocksPerMultiprocessor = cudaGetDeviceCount;
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  const bool asks_for_sms = attribute == cudaDevAttrMultiProcessorCount;
  *value = asks_for_sms ? flash::emulated::settings.multiprocessors : attribute;
  return cudaSuccess;
}
inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
inline const char* cudaGetErrorName(cudaError_t) { return "cudaSuccess"; }

template <class T>
cudaError_t cudaMallocHost(T** data, size_t bytes) {
  *data = static_cast<T*>(std::malloc(bytes));
  return cudaSuccess;
}
inline cudaError_t cudaFreeHost(void* data) {
  std::free(data);
  return cudaSuccess;
}
#define cudaMallocManaged cudaMallocHost  // the host may use it too, so it is not watched
template <class T>
cudaError_t cudaMalloc(T** data, size_t bytes, cudaStream_t = nullptr) {
  *data = static_cast<T*>(flash::emulated::allocate("memory from cudaMalloc", bytes, 1, false));
  return cudaSuccess;
}
inline cudaError_t cudaFree(void* data, cudaStream_t = nullptr) {
  flash::emulated::deallocate(data);
  return cudaSuccess;
}
SELF_REPORTING inline cudaError_t cudaMemset(void* data, int byte, size_t bytes,
                                             cudaStream_t = nullptr) {
  std::memset(flash::emulated::checked_range(data, bytes), byte, bytes);
  return cudaSuccess;
}
SELF_REPORTING inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes,
                                             cudaMemcpyKind, cudaStream_t = nullptr) {
  std::memcpy(flash::emulated::checked_range(to, bytes),
              flash::emulated::checked_range(from, bytes), bytes);
  return cudaSuccess;
}
#define cudaMallocAsync cudaMalloc  // everything here happens at once
#define cudaFreeAsync cudaFree
#define cudaMemsetAsync cudaMemset
#define cudaMemcpyAsync cudaMemcpy

// The driver's only function here is the one that makes tensor maps.
enum cudaDriverEntryPointQueryResult { cudaDriverEntryPointSuccess };
inline constexpr int cudaEnableDefault = 0;
inline cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, int /*flags*/,
                                           cudaDriverEntryPointQueryResult* result = nullptr) {
  if (std::strcmp(name, "cuTensorMapEncodeTiled") != 0) return cudaErrorNotSupported;
  *function = reinterpret_cast<void*>(cuTensorMapEncodeTiled);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
#define cudaGetDriverEntryPointByVersion(name, function, version, ...) \
  cudaGetDriverEntryPoint(name, function, __VA_ARGS__)

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) {
    flash::emulated::allow_dynamic_shared(reinterpret_cast<const void*>(kernel), value);
  }
  return cudaSuccess;
}
// NOLINTEND(bugprone-reserved-identifier)
