// The part of CUDA C++ that our kernels use, for a plain C++ compiler. `make judge` adds the rest
// of textbook CUDA, in support/emulator/textbook.h.
#pragma once
#include <bit>
#include <cstring>

#include "support/emulator/machine.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the names are CUDA's
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)

// The judge watches plain reads and writes through ThreadSanitizer's hooks. These functions report
// their own accesses, which the hooks must not report again.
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

inline void __syncthreads(Site site = {}) {
  if (!is_left_out(site)) meet_block(site);
}

inline void __syncwarp(unsigned mask = whole_warp, Site site = {}) {
  if (!is_left_out(site)) meet_warp(nullptr, site, mask);
}

// Each lane gets the value that lane `source` gave, counting within its group of `width` lanes.
// What a lane that takes no part gives is undefined on a GPU. Here it is a NaN.
template <class T>
SELF_REPORTING T __shfl_sync(unsigned mask, T value, int source, int width = lanes_per_warp,
                             Site site = {}) {
  struct Exchange {
    int source;
    T given, taken;
  } mine = {(thread_in_block % lanes_per_warp & -width) + (source & (width - 1)), value, value};
  std::memset(static_cast<void*>(&mine.taken), nan_byte, sizeof(T));
  const std::span<Exchange*> met = meet(mine, site, mask);
  for (Exchange* lane : met) {
    if (lane && met[lane->source]) lane->taken = met[lane->source]->given;
  }
  return mine.taken;
}

// A lane may reach into an earlier group. One that would reach into a later group keeps its value.
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = lanes_per_warp, Site site = {}) {
  const int lane = thread_in_block % lanes_per_warp, source = (lane ^ bits) % lanes_per_warp;
  const int last_in_group = lane | (width - 1);
  return __shfl_sync(mask, value, source > last_in_group ? lane : source, lanes_per_warp, site);
}

// Bit i of the result is lane i's vote.
inline unsigned __ballot_sync(unsigned mask, bool vote, Site site = {}) {
  unsigned votes = unsigned{vote} << thread_in_block % lanes_per_warp;
  const std::span<unsigned*> met = meet(votes, site, mask);
  for (const unsigned* lane : met) votes |= lane ? *lane : 0;
  for (unsigned* lane : met) {
    if (lane) *lane = votes;
  }
  return votes;
}

inline bool __any_sync(unsigned mask, bool vote, Site site = {}) {
  return __ballot_sync(mask, vote, site) != 0;
}

inline bool __all_sync(unsigned mask, bool vote, Site site = {}) {
  return __ballot_sync(mask, !vote, site) == 0;
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

// The first failure of a <<< >>> launch, kept until someone clears it, as cudaGetLastError's is.
inline thread_local Status launch_status;

// What launches.sed puts in place of kernel<<<blocks, threads, shared, stream>>>.
template <class Kernel>
auto launcher(Kernel kernel, dim3 blocks, dim3 threads, size_t shared = 0, cudaStream_t = nullptr) {
  return [=](auto... arguments) {
    const auto thread = [&] { kernel(arguments...); };
    if (launch_status) launch_status = run_grid({blocks, threads, shared}, nullptr, thread);
  };
}

}  // namespace flash::emulated
