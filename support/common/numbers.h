// The three element types, and the few helpers that every back end needs to index and round them.
#pragma once
#include <bit>
#include <cstdint>
#include <type_traits>

#include "flash.h"

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_DEVICE inline
#endif

namespace flash {

inline constexpr float log2_e = 1.4426950409F;

template <class Integer>
HOST_DEVICE constexpr Integer ceil_div(Integer n, std::type_identity_t<Integer> step) {
  return (n + step - 1) / step;
}

// A sign, 8 bits of exponent and 7 of fraction: the upper half of a float.
struct bf16 {
  uint16_t bits;
};
// A sign, 5 bits of exponent and 10 of fraction.
struct fp16 {
  uint16_t bits;
};

HOST_DEVICE float to_float(float x) { return x; }
HOST_DEVICE float to_float(bf16 x) { return std::bit_cast<float>(uint32_t{x.bits} << 16); }
HOST_DEVICE float to_float(fp16 x) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  // Move the fields to a float's places; multiplying by 2^(127 - 15) corrects the exponent's bias.
  const uint32_t sign = (x.bits & 0x8000U) << 16, fields = (x.bits & 0x7fffU) << 13;
  const float finite = std::bit_cast<float>(sign | fields) * 0x1p112F;
  const uint32_t inf_or_nan = -uint32_t{(x.bits & 0x7c00) == 0x7c00} & 0x7f800000;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(finite) | inf_or_nan);
#endif
}

// The nearest T, ties to even.
template <class T>
HOST_DEVICE T round_to(float x) {
  const uint32_t bits = std::bit_cast<uint32_t>(x);
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else if constexpr (std::is_same_v<T, bf16>) {
    return {uint16_t(std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else {
    const uint32_t sign = bits >> 16 & 0x8000;
    const float size = std::fabs(x);
    if (!(size < 65520)) return {uint16_t(std::isnan(x) ? 0x7fff : sign | 0x7c00)};
    // Floats near 0.5 are 2^-24 apart, as fp16's subnormals are, so the addition rounds for us.
    if (size < 0x1p-14F) return {uint16_t(sign | (std::bit_cast<uint32_t>(size + 0.5F) & 0x7ff))};
    const uint32_t rebiased = (bits & 0x7fffffff) - ((127 - 15) << 23);
    return {uint16_t(sign | (rebiased + 0xfff + (rebiased >> 13 & 1)) >> 13)};
  }
}

// 64 well-mixed bits for each counter (SplitMix64), so random numbers need no state.
constexpr uint64_t random_bits(uint64_t seed, uint64_t counter) {
  uint64_t bits = (seed * 0xd1342543de82ef95 + counter + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

HOST_DEVICE constexpr int size_of(Dtype dtype) { return dtype == Dtype::fp32 ? 4 : 2; }

// Calls `body` with a value of the C++ type that `dtype` names.
template <class Body>
auto with_type(Dtype dtype, Body body) {
  if (dtype == Dtype::bf16) return body(bf16{});
  if (dtype == Dtype::fp16) return body(fp16{});
  return body(float{});
}

// The address of element (batch, head, row, column) of a view whose elements are Ts.
template <class T, class Stored>
HOST_DEVICE auto* address(const View<Stored>& view, int batch, int head, int row, int column = 0) {
  using Element = std::conditional_t<std::is_const_v<Stored>, const T, T>;
  return static_cast<Element*>(view.data) + batch * view.batch + head * view.head + row * view.row +
         column * view.column;
}

// The same elements through another type of pointer, which may add or drop const.
template <class T, class Stored>
HOST_DEVICE View<T> view_as(const View<Stored>& v) {
  void* data = const_cast<void*>(static_cast<const void*>(v.data));
  return {static_cast<T*>(data), v.batch, v.head, v.row, v.column};
}

// A row's place in `lse`, in `d_lse`, and in any other contiguous [batch, heads, seq] array.
HOST_DEVICE int64_t lse_index(const Attention& p, int batch, int head, int row = 0) {
  return (int64_t{batch} * p.heads + head) * p.seq + row;
}

// The LSE that a backward pass subtracts to recompute P = exp(S - lse). For a row that saw no key
// it is +inf, which makes P and the row's gradients 0.
HOST_DEVICE float lse_for_backward(float lse) { return lse == -INFINITY ? INFINITY : lse; }

// Rounding lse = m + log l to a float changes P by up to |lse| 2^-24, and from 2^24 on loses log l
// altogether. So beyond these sizes, a backward pass finds the row's m and l again.
HOST_DEVICE bool is_huge_lse(float lse, Dtype dtype) {
  return fabsf(lse) >= (dtype == Dtype::fp32 ? 0x1p13F : 0x1p15F) && fabsf(lse) != INFINITY;
}

// The log l for such a row, from the m and l that it found. An LSE that is larger than rounding can
// explain was merged over more keys, as in ring attention, and these keys keep only their share.
HOST_DEVICE float log_l_under(float lse, float m, float l) {
  const float found = logf(l), given = fmaxf(lse - m, 0);
  return given - found > fabsf(lse) * 0x1p-22F ? given : found;
}

// The fused softmax's scale · x could overflow, and rounding it would blur the differences between
// large xs. So its scores are ±x / 2, which are exact and have finite differences, and the rest of
// the scale is applied after m has been subtracted.
struct DeferredScale {
  HOST_DEVICE explicit DeferredScale(float scale)
      : half_sign(scale == 0 ? 0 : copysignf(0.5F, scale)), size(scale == 0 ? 1 : fabsf(scale)) {}

  HOST_DEVICE float score(float x) const { return half_sign * x; }
  // A difference of two scores at the true scale, times `factor`.
  HOST_DEVICE float apply(float difference, float factor = 1) const {
    return difference * size * (2 * factor);
  }

  float half_sign, size;
};

}  // namespace flash
