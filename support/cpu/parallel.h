// How the CPU back end uses a whole processor: all of its cores, and its widest vectors.
#pragma once
#include "support/common/backend.h"

namespace flash::cpu {

// Runs body(0) ... body(tasks - 1) in any order, and returns when all are done. Like the GPU's
// `launch`, it does nothing while the call is planning, or once it has failed.
// Tasks that take less time than handing them out should be handed out `chunk` at a time.
template <int chunk = 1, class Body>
void parallel_for(int64_t tasks, const Call& call, Body body) {
  if (!call.running()) return;
#pragma omp parallel for schedule(dynamic, chunk) if (tasks > chunk)
  for (int64_t task = 0; task < tasks; ++task) body(task);
}

// One binary must run on every x86-64, so a hot function is compiled once for each vector width,
// by inlining it into these wrappers, and the choice is made at run time. Arm has one width.
#ifdef __x86_64__
inline bool has_avx512() { return __builtin_cpu_supports("avx512f"); }
inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

template <auto function, class... Arguments>
[[gnu::target("avx512f,fma"), gnu::flatten]] auto with_avx512(Arguments&... arguments) {
  return function(arguments...);
}
template <auto function, class... Arguments>
[[gnu::target("avx2,fma"), gnu::flatten]] auto with_avx2(Arguments&... arguments) {
  return function(arguments...);
}
#endif

// function(arguments...), with its `omp simd` loops as wide as this processor allows.
template <auto function, class... Arguments>
auto vectorised(Arguments&&... arguments) {
#ifdef __x86_64__
  if (has_avx512()) return with_avx512<function>(arguments...);
  if (has_avx2()) return with_avx2<function>(arguments...);
#endif
  return function(arguments...);
}

// condition ? x : 0, in a form that compilers never turn into a branch.
inline float zero_unless(bool condition, float x) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(x) & -uint32_t{condition});
}

// e^x for x < 88, to 3 parts in 10⁷. Unlike std::exp, a loop over it can be vectorised.
// With n the integer nearest to x / ln 2, e^x = 2ⁿ e^r, and r is small enough for a short series.
inline float simd_exp(float x) {
  constexpr float rounder = 0x1.8p23F + 127;  // adding it leaves n + 127 in the lowest bits
  constexpr float ln_2_head = 0x1.63p-1F;     // so short that n times it is exact
  constexpr float ln_2_tail = -2.12194440e-4F;
  constexpr float negligible = -80;  // stop short of subnormals, which some processors crawl on
  constexpr int fraction_bits = 23;

  const float rounded = x * log2_e + rounder;
  const float n = rounded - rounder;
  const float r = x - n * ln_2_head - n * ln_2_tail;
  const float tail = 1.F / 24 + r * (1.F / 120 + r * (1.F / 720));
  const float series = 1 + r * (1 + r * (1.F / 2 + r * (1.F / 6 + r * tail)));
  const auto two_to_n = std::bit_cast<float>(std::bit_cast<uint32_t>(rounded) << fraction_bits);
  return zero_unless(!(x < negligible), two_to_n * series);  // NaN stays NaN
}

}  // namespace flash::cpu
