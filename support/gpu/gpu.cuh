// The one place that knows whether kernel source is being compiled for a GPU or for the emulator.
// Either way it provides CUDA's own names (threadIdx, __syncthreads, __shfl_sync, ...), the PTX
// wrappers, `shared_memory` and `launch`.
#pragma once
#include "support/common/backend.h"

namespace flash {

inline constexpr int warp_size = 32;
inline constexpr unsigned all_lanes = 0xffffffff;

template <class T>
inline constexpr bool is_fp32 = std::is_same_v<T, float>;
template <class T>
inline constexpr int per_register = sizeof(uint32_t) / sizeof(T);

// Element i of the Ts in a register.
template <class T>
HOST_DEVICE float operand_element(uint32_t bits, int i) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(bits);
  } else if constexpr (std::is_same_v<T, bf16>) {
    return std::bit_cast<float>(i ? bits & 0xffff0000 : bits << 16);
  } else {
    return to_float(T{uint16_t(bits >> 16 * i)});
  }
}

// The upper 19 bits of a float, which are all that a tensor core reads.
HOST_DEVICE uint32_t to_tf32(uint32_t bits) { return bits & 0xffffe000; }

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  bool early = false;  // on Hopper: see `wait_for_earlier_kernel`
};

}  // namespace flash

// Both builds of a kernel are linked into one program, so each has its own namespace.
#ifdef __CUDACC__
#include <cuda_runtime.h>
#define TARGET gpu
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
namespace flash::gpu {
inline constexpr bool on_gpu = true;
struct Site {};  // the emulator's tests can leave out the wait at one place in the source
DEVICE bool is_left_out(Site /*site*/) { return false; }
}  // namespace flash::gpu
#else
#include "support/emulator/cuda.h"
#define TARGET emulated
#define DEVICE inline
#define UNROLL
#define ROLLED
namespace flash::emulated {
inline constexpr bool on_gpu = false;
}
#endif

// In a watched file, the emulator's monitor sees plain accesses by itself.
#if defined(__CUDACC__) || defined(FLASH_WATCHED)
#define COUNT(access, address)
#else
#define COUNT(access, address) record(Access::access, address, sizeof *(address))
#endif

#include "support/gpu/ptx.cuh"

namespace flash::TARGET {

DEVICE int lane() { return int(threadIdx.x % warp_size); }
DEVICE int warp() { return int(threadIdx.x / warp_size); }

}  // namespace flash::TARGET
