// cuda_fp16.h and cuda_bf16.h, for the emulator. Each operation is done in float, and then rounded.
#pragma once
#include <cmath>
#include <concepts>

#include "support/common/numbers.h"
#include "support/emulator/cuda.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's
#define CUDA_16_BIT_FLOAT(Type, Pair, Bits, name)                                     \
  struct Type##_raw {                                                                 \
    unsigned short x;                                                                 \
  };                                                                                  \
  struct Type {                                                                       \
    Bits bits;                                                                        \
    Type() = default;                                                                 \
    Type(float x) : bits(flash::round_to<Bits>(x)) {}                                 \
    Type(Type##_raw raw) : bits{raw.x} {}                                             \
    operator float() const { return flash::to_float(bits); }                          \
  };                                                                                  \
  struct alignas(4) Pair {                                                            \
    Type x, y;                                                                        \
  };                                                                                  \
  inline float __##name##2float(Type x) { return x; }                                 \
  inline Type __float2##name(float x) { return x; }                                   \
  inline Type __float2##name##_rn(float x) { return x; }                              \
  inline Type __int2##name##_rn(int x) { return float(x); }                           \
  inline flash::emulated::float2 __##name##22float2(Pair v) { return {v.x, v.y}; }    \
  inline Pair __float2##name##2_rn(float x) { return {x, x}; }                        \
  inline Pair __floats2##name##2_rn(float x, float y) { return {x, y}; }              \
  inline Pair __float22##name##2_rn(flash::emulated::float2 v) { return {v.x, v.y}; } \
  inline Pair __##name##2##name##2(Type x) { return {x, x}; }                         \
  inline Pair __halves2##name##2(Type x, Type y) { return {x, y}; }                   \
  inline Pair make_##name##2(Type x, Type y) { return {x, y}; }                       \
  inline Type __low2##name(Pair v) { return v.x; }                                    \
  inline Type __high2##name(Pair v) { return v.y; }                                   \
  inline float __low2float(Pair v) { return v.x; }                                    \
  inline float __high2float(Pair v) { return v.y; }                                   \
  inline unsigned short __##name##_as_ushort(Type x) { return x.bits.bits; }          \
  inline short __##name##_as_short(Type x) { return short(x.bits.bits); }             \
  inline Type __ushort_as_##name(unsigned short x) { return Type##_raw{x}; }          \
  inline Type __short_as_##name(short x) { return __ushort_as_##name(x); }
inline namespace emulated_cuda {  // the real types may be in the same program
CUDA_16_BIT_FLOAT(__half, __half2, flash::fp16, half)
CUDA_16_BIT_FLOAT(__nv_bfloat16, __nv_bfloat162, flash::bf16, bfloat16)
}  // namespace emulated_cuda
using half = __half;
using half2 = __half2;
using nv_half = __half;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

namespace flash::emulated {
template <class T>
concept Half = std::same_as<T, __half> || std::same_as<T, __nv_bfloat16>;
template <class T>
concept HalfPair = std::same_as<T, __half2> || std::same_as<T, __nv_bfloat162>;
}  // namespace flash::emulated

// A function of one to three floats, for a 16-bit float and for each element of a pair. The
// arguments after the first may be anything that converts to its type.
#define CUDA_16_BIT_FUNCTION(of_one, of_pair, result)                                \
  template <flash::emulated::Half T, class... Rest>                                  \
  T of_one(T first, Rest... rest) {                                                  \
    return [](float a, [[maybe_unused]] float b = 0, [[maybe_unused]] float c = 0) { \
      return result;                                                                 \
    }(first, T(rest)...);                                                            \
  }                                                                                  \
  template <flash::emulated::HalfPair T, std::same_as<T>... Rest>                    \
  T of_pair(T first, Rest... rest) {                                                 \
    return {of_one(first.x, rest.x...), of_one(first.y, rest.y...)};                 \
  }
CUDA_16_BIT_FUNCTION(__hadd, __hadd2, a + b)
CUDA_16_BIT_FUNCTION(__hsub, __hsub2, a - b)
CUDA_16_BIT_FUNCTION(__hmul, __hmul2, (a * b))
CUDA_16_BIT_FUNCTION(__hdiv, __h2div, a / b)
CUDA_16_BIT_FUNCTION(__hfma, __hfma2, std::fma(a, b, c))
CUDA_16_BIT_FUNCTION(__hmax, __hmax2, std::fmax(a, b))
CUDA_16_BIT_FUNCTION(__hmin, __hmin2, std::fmin(a, b))
CUDA_16_BIT_FUNCTION(__hneg, __hneg2, -a)
CUDA_16_BIT_FUNCTION(__habs, __habs2, std::fabs(a))
CUDA_16_BIT_FUNCTION(hexp, h2exp, std::exp(a))
CUDA_16_BIT_FUNCTION(hexp2, h2exp2, std::exp2(a))
CUDA_16_BIT_FUNCTION(hlog, h2log, std::log(a))
CUDA_16_BIT_FUNCTION(hrcp, h2rcp, 1 / a)
CUDA_16_BIT_FUNCTION(hsqrt, h2sqrt, std::sqrt(a))
CUDA_16_BIT_FUNCTION(hrsqrt, h2rsqrt, 1 / std::sqrt(a))

#define CUDA_16_BIT_OPERATOR(op, of_one, of_pair)                     \
  template <flash::emulated::Half T>                                  \
  T operator op(T a, T b) {                                           \
    return of_one(a, b);                                              \
  }                                                                   \
  template <flash::emulated::HalfPair T>                              \
  T operator op(T a, T b) {                                           \
    return of_pair(a, b);                                             \
  }                                                                   \
  template <class T>                                                  \
    requires flash::emulated::Half<T> || flash::emulated::HalfPair<T> \
  T& operator op## = (T & a, std::type_identity_t<T> b) {             \
    return a = a op b;                                                \
  }
CUDA_16_BIT_OPERATOR(+, __hadd, __hadd2)
CUDA_16_BIT_OPERATOR(-, __hsub, __hsub2)
CUDA_16_BIT_OPERATOR(*, __hmul, __hmul2)
CUDA_16_BIT_OPERATOR(/, __hdiv, __h2div)
template <flash::emulated::Half T>
T operator-(T a) {
  return __hneg(a);
}

inline bool __heq(float a, float b) { return a == b; }
inline bool __hgt(float a, float b) { return a > b; }
inline bool __hge(float a, float b) { return a >= b; }
inline bool __hlt(float a, float b) { return a < b; }
inline bool __hle(float a, float b) { return a <= b; }
inline bool __hisnan(float a) { return std::isnan(a); }
inline int __hisinf(float a) { return std::isinf(a) ? (a > 0 ? 1 : -1) : 0; }
// NOLINTEND(bugprone-reserved-identifier)
