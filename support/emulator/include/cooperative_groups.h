// The cooperative groups that lie within a block, for the emulator.
#pragma once
#include "support/emulator/textbook.h"

namespace cooperative_groups {

struct thread_block {
  static void sync() { __syncthreads(); }
  static unsigned thread_rank() { return flash::emulated::thread_in_block; }
  static unsigned size() { return blockDim.x * blockDim.y * blockDim.z; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 group_index() { return blockIdx; }
};
inline thread_block this_thread_block() { return {}; }

template <unsigned Size, class Parent = void>
struct thread_block_tile {
  static_assert(Size <= warpSize, "the emulator does not have tiles of several warps");
  static unsigned mask() { return ~0U >> (warpSize - Size) << meta_group_rank() * Size % warpSize; }
  static void sync() { __syncwarp(mask()); }
  static constexpr unsigned size() { return Size; }
  static unsigned thread_rank() { return thread_block::thread_rank() % Size; }
  static unsigned meta_group_rank() { return thread_block::thread_rank() / Size; }
  static unsigned meta_group_size() { return (thread_block::size() + Size - 1) / Size; }
  static auto shfl(auto x, int lane) { return __shfl_sync(mask(), x, lane, Size); }
  static auto shfl_xor(auto x, int bits) { return __shfl_xor_sync(mask(), x, bits, Size); }
  static auto shfl_down(auto x, int step) { return __shfl_down_sync(mask(), x, step, Size); }
};
template <unsigned Size>
thread_block_tile<Size> tiled_partition(thread_block /*block*/) {
  return {};
}

void sync(const auto& group) { group.sync(); }

using std::plus;
template <class T>
struct greater {
  T operator()(T a, T b) const { return max(a, b); }
};
template <class T>
T reduce(const auto& tile, T x, auto combine) {
  for (int bits = tile.size() / 2; bits > 0; bits /= 2) x = combine(x, tile.shfl_xor(x, bits));
  return x;
}

}  // namespace cooperative_groups
