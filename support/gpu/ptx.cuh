// The GPU itself, in thin wrappers: each PTX instruction that the kernels use, and the launch.
// Included through gpu.cuh. The emulator runs these same instructions.
#pragma once
#include <atomic>
#include <climits>

#include "support/gpu/gpu.cuh"

namespace flash::TARGET {

// 2^x to about 22 bits, in one instruction. Results below 2^-126 become 0.
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Two floats rounded to a 16-bit T, side by side in one register.
template <class T>
DEVICE uint32_t pack(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32_t pair;
  if constexpr (std::is_same_v<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return round_to<T>(low).bits | uint32_t{round_to<T>(high).bits} << 16;
#endif
}

// x itself, but the compiler cannot tell. What a rare branch in a loop computes from it stays in
// that branch, instead of being worked out beforehand and held in registers all along.
DEVICE int opaque(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Plain loads and stores. They have names so that the emulator can count them.
template <class T>
DEVICE T load_global(const T* from) {
  COUNT(global_read, from);
  return *from;
}
template <class T>
DEVICE T load_shared(const T* from) {
  COUNT(shared, from);
  return *from;
}
template <class T>
DEVICE void store_global(T* to, std::type_identity_t<T> value) {
  COUNT(global_write, to);
  *to = value;
}
template <class T>
DEVICE void store_shared(T* to, std::type_identity_t<T> value) {
  COUNT(shared_write, to);
  *to = value;
}

DEVICE void add_global(float* to, float value) {
  COUNT(global_write, to);
#ifdef __CUDACC__
  atomicAdd(to, value);
#else
  std::atomic_ref(*to) += value;
#endif
}

// PTX names a place in shared memory by a 32-bit offset.
DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// cp.async: 16 bytes from global to shared memory, or zeros if not `present`. It returns at once.
// sm_75 has no async copies: there the copy is done on the spot, and there is nothing to wait for.
DEVICE void copy_async(void* shared, const void* global, bool present = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;\n"
      "  cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(shared_address(shared)),
      "l"(global), "r"(int{present})
      : "memory");
#else
  *static_cast<uint4*>(shared) = present ? *static_cast<const uint4*>(global) : uint4{};
#endif
}

DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int InFlight = 0>
DEVICE void wait_for_copies([[maybe_unused]] Site site = {}) {
#if __CUDA_ARCH__ >= 800
  if (is_left_out(site)) return;
  asm volatile("cp.async.wait_group %0;" ::"n"(InFlight) : "memory");
#endif
}

DEVICE void wait_for_all_copies(Site site = {}) {
  commit_copies();
  wait_for_copies<0>(site);
}

// ldmatrix: four 8 × 8 matrices from shared memory, dealt out to the lanes as `mma` wants them.
template <bool Transposed>
DEVICE void load_matrices(uint32_t (&m)[4], const void* row) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

#if __CUDA_ARCH__ >= 800
inline constexpr bool mma_reads_tf32 = true;
#else
inline constexpr bool mma_reads_tf32 = false;
#endif

// Before a warp overwrites a tile of its own. The `mma` that used the tile has already made the
// lanes wait for each other, but CUDA's memory model, and so racecheck, count only a barrier.
DEVICE void done_reading() { __syncwarp(); }

#if __CUDA_ARCH__ < 800
// What sm_75, whose tensor cores know only fp16, does for `mma`: each lane collects its two rows
// of A and two columns of B from the lanes that hold them, and multiplies them out.
template <class T>
__device__ __noinline__ float4 mma_by_definition(float4 sum, uint4 a, uint2 b) {
  const int row_holders = int(threadIdx.x % warp_size / 4 * 4);
  const int column_holders = int(threadIdx.x % 4 * 8);
  const uint32_t a_registers[2][2] = {{a.x, a.y}, {a.z, a.w}}, b_registers[2] = {b.x, b.y};
  float c[4] = {sum.x, sum.y, sum.z, sum.w};
  UNROLL for (int k = 0; k < 8; ++k) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const uint32_t x = __shfl_sync(all_lanes, a_registers[k / 4][i / 2], row_holders + k % 4);
      const uint32_t y =
          __shfl_sync(all_lanes, b_registers[k / 4], column_holders + i % 2 * 4 + k % 4);
      UNROLL for (int j = 0; j < per_register<T>; ++j) {
        c[i] += operand_element<T>(x, j) * operand_element<T>(y, j);
      }
    }
  }
  return {c[0], c[1], c[2], c[3]};
}
#endif

#define MMA(shape, type)                                                     \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// C += A B on the tensor cores, by a whole warp. C is 16 × 8, and A is 16 rows of 32 bytes.
template <class T>
DEVICE void mma(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, bf16>) MMA("m16n8k16", "bf16");
  if constexpr (std::is_same_v<T, fp16>) MMA("m16n8k16", "f16");
  if constexpr (std::is_same_v<T, float>) MMA("m16n8k8", "tf32");
#else
  if constexpr (std::is_same_v<T, fp16>) {  // in two halves
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, "
        "{%0, %1, %2, %3};\n"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    const float4 sum =
        mma_by_definition<T>({c[0], c[1], c[2], c[3]}, {a[0], a[1], a[2], a[3]}, {b0, b1});
    c[0] = sum.x;
    c[1] = sum.y;
    c[2] = sum.z;
    c[3] = sum.w;
  }
#endif
}
#undef MMA

// ---- Launching a kernel, with every error checked

#ifdef CUDART_VERSION  // the Toolkit's runtime, or the emulator's textbook.h
inline void check(cudaError_t error, Call& call) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // we report it, so the caller's next CUDA call should not
  const char* fix = "";
#ifdef __CUDACC__
  if (error == cudaErrorNoKernelImageForDevice) fix = ": run make on this machine";
  if (error == cudaErrorUnsupportedPtxVersion) {
    fix = " The driver is older than nvcc: update it, or build for this card, as in make ARCH=86";
  }
#endif
  call.fail(Status::device_error, std::string("CUDA failed: ") + cudaGetErrorString(error) + fix);
}

// A property of the current device.
inline int device_attribute(cudaDeviceAttr attribute, Call& call) {
  int device = 0, value = 0;
  check(cudaGetDevice(&device), call);
  check(cudaDeviceGetAttribute(&value, attribute, device), call);
  return value;
}
#endif

#ifdef __CUDACC__
inline size_t shared_memory_limit(Call& call) {
  return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, call);
}

// The block's shared memory, as the struct whose size was given to `launch`.
template <class Shared>
DEVICE Shared& shared_memory() {
  extern __shared__ __align__(1024) char bytes[];
  return *reinterpret_cast<Shared*>(bytes);
}

template <class... Parameters, class... Arguments>
void start_grid(void (*kernel)(Parameters...), Grid grid, Call& call,
                const Arguments&... arguments) {
  // A kernel has to ask for more than 48 KB. That setting is shared by all of the host's threads,
  // so each asks for all that there is, and none lowers it under another's launch.
  if (grid.shared_bytes > 48 << 10) {
    const auto attribute = cudaFuncAttributeMaxDynamicSharedMemorySize;
    check(cudaFuncSetAttribute(kernel, attribute, int(shared_memory_limit(call))), call);
  }
  cudaLaunchAttribute early = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {.gridDim = unsigned(grid.blocks),
                                     .blockDim = unsigned(grid.threads),
                                     .dynamicSmemBytes = grid.shared_bytes,
                                     .stream = static_cast<cudaStream_t>(call.launch.stream),
                                     .attrs = &early,
                                     .numAttrs = grid.early};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), call);
}
#else
inline size_t shared_memory_limit(Call& /*call*/) { return settings.shared_memory_limit; }

template <class Shared>
Shared& shared_memory() {
  return *reinterpret_cast<Shared*>(shared_bytes());
}

template <class... Parameters, class... Arguments>
void start_grid(void (*kernel)(Parameters...), Grid grid, Call& call,
                const Arguments&... arguments) {
  const LaunchShape shape = {unsigned(grid.blocks), unsigned(grid.threads), grid.shared_bytes,
                             true};
  call.status = run_grid(shape, call.launch.traffic, [&] { kernel(arguments...); });
}
#endif

// Does nothing while the call is planning, or once it has failed.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, Call& call, const Arguments&... arguments) {
  if (grid.blocks > INT_MAX) call.fail(Status::bad_input, "over 2^31 tiles: split the batch");
  if (call.running()) start_grid(kernel, grid, call, arguments...);
}

}  // namespace flash::TARGET
