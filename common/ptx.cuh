// The PTX instructions that the kernels use, one thin wrapper each. Included through gpu.cuh.
// emulator/ptx.h has a twin of each in plain C++, which says exactly what it does.
#pragma once

namespace flash::gpu {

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

}  // namespace flash::gpu
