// The emulated GPU, as the code that launches kernels and the kernels themselves see it.
//
// Each thread of a block is a fiber. The lanes of a warp take turns, and meet at every warp-wide
// instruction. The schedule is the least forgiving that CUDA allows, so that races show:
//   - a warp runs until it has to wait before another starts, first to last in even blocks and
//     last to first in odd ones;
//   - dynamic shared memory starts as NaN;
//   - a cp.async turns its destination to NaN at once, and lands only when it is waited for.
#pragma once
#include <functional>
#include <span>
#include <vector>

#include "flash.h"

namespace flash::emulated {

inline constexpr int lanes_per_warp = 32;
inline constexpr unsigned whole_warp = 0xffffffff;
inline constexpr uint8_t nan_byte = 0xff;  // all ones is a NaN in all three dtypes
inline constexpr size_t most_shared_bytes = size_t{227} << 10;  // an H100's

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};
inline thread_local constinit dim3 threadIdx, blockIdx, blockDim, gridDim;
inline thread_local constinit int thread_in_block = 0;  // x counts fastest, then y, then z

// A place in the source. As a default argument, `Site site = {}` is the place of the call.
struct Site {
  constexpr Site(const char* file = __builtin_FILE(), int line = __builtin_LINE())
      : file(file), line(line) {}
  bool operator==(const Site&) const = default;
  const char* file;
  int line;
};

// ---- Launching

// What stands between <<< and >>>.
struct LaunchShape {
  dim3 blocks, threads;
  size_t shared_bytes = 0;
  bool has_opted_in = false;  // to more than 48 KB, whatever cudaFuncSetAttribute was told
};

// Instructions are counted once for a warp, and barriers once for a block.
struct Counts : Traffic {
  int64_t global_accesses = 0, sectors = 0;  // global memory moves in sectors of 32 bytes
  int64_t barriers = 0, shuffles = 0, mma = 0;
  int64_t overlapped_mma = 0;  // those that ran while a cp.async or a TMA load was in flight
  std::vector<std::pair<const void*, int64_t>> conflicts_at;  // bank conflicts, by instruction
};

// What an experiment may change about the launches that its own CPU thread makes. With an observer
// or with counts, blocks run one after another.
struct Settings {
  size_t shared_memory_limit = most_shared_bytes;
  int multiprocessors = 132;          // what the runtime reports
  bool (*leave_out)(Site) = nullptr;  // asked at each barrier and wait, from many CPU threads
  // A GPU does not wait for a thread that has returned. Our own kernels never rely on that.
  bool may_return_early = false;
  struct Observer* observer = nullptr;
  Counts* counts = nullptr;
};
inline thread_local constinit Settings settings;

// Runs `kernel` once for each thread of the grid, and adds to `traffic` if it is given.
Status run_grid(const LaunchShape& shape, Traffic* traffic, const std::function<void()>& kernel);

// ---- Within a kernel

struct Fault {
  std::string what, cause;
  bool unsupported = false;  // the kernel may be right, but the emulator lacks something
};
// Ends the launch, as an error on a GPU would. Outside a kernel it tells the observer, and returns.
void fault(std::string what, std::string cause = "", bool unsupported = false);

// A warp-wide instruction. The lanes in `mask` must all come to one of the same `kind`.
struct Meeting {
  const void* kind;
  unsigned mask;
  Site site;
  const void* code = nullptr;  // an address in the kernel's machine code, if it is known
};
unsigned gather(void* operands, const Meeting& meeting, void** lanes);
void dismiss(unsigned lanes);

// Waits for the other lanes. The last to come calls `work` with the operands of all 32 (null for a
// lane that takes no part), and does the instruction for all. This orders no memory accesses.
template <class Operands>
void meet(Operands& mine, const Meeting& meeting, auto work) {
  void* lanes[lanes_per_warp];
  const unsigned met = gather(&mine, meeting, lanes);
  if (met == 0) return;
  work(std::span<Operands*>(reinterpret_cast<Operands**>(lanes), lanes_per_warp));
  dismiss(met);
}

bool is_left_out(Site site);
bool has_copies_in_flight();  // a cp.async of this thread, or a TMA load that nobody has waited for
void count_mma();
char* shared_bytes();  // the block's dynamic shared memory

// Checks the calling thread's access as the hardware would, and counts it. It is taken to be made
// by the code at `return_address`, or else by the caller.
enum class Access : uint8_t {
  global_read,
  global_write,
  shared,
  shared_write,
  atomic,
  polling_read  // a volatile one of global memory, or one with a scope: it may watch an atomic
};
void record(Access access, const void* address, size_t bytes, const void* return_address = nullptr);

}  // namespace flash::emulated
