// The emulated GPU, on which cuda.h and ptx.h are built.
//
// Each thread of a block is a fiber. The lanes of a warp take turns, and meet at every warp-wide
// instruction. The schedule is the least forgiving that CUDA allows, so that races show:
//   - a warp runs all the way to the next barrier before another starts, first to last in even
//     blocks and last to first in odd ones;
//   - dynamic shared memory starts as NaN;
//   - an async copy turns its destination to NaN at once, and lands only when it is waited for.
#pragma once
#include <functional>
#include <span>
#include <vector>

#include "flash.h"

namespace flash::emulated {

inline constexpr int lanes_per_warp = 32;
inline constexpr unsigned whole_warp = 0xffffffff;
inline constexpr uint8_t nan_byte = 0xff;  // all ones is a NaN in all three dtypes

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};
inline thread_local constinit dim3 threadIdx, blockIdx, blockDim, gridDim;
inline thread_local constinit int thread_in_block = 0;  // x counts fastest, then y, then z

// A place in the source. As a default argument, `Site site = {}` is the place of the call.
struct Site {
  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
  bool operator==(const Site&) const = default;
  const char* file;
  int line;
};

enum class Access { global_read, global_write, shared, shared_write, atomic };

// What stands between <<< and >>>.
struct LaunchShape {
  dim3 blocks, threads;
  size_t shared_bytes = 0;
};

// Follows a launch step by step, and takes over the checking and counting of its accesses. The
// blocks then run one after another. `make judge` uses one to find races and overruns.
struct Observer {
  enum Event { block_starts, barrier, warp_meets, mma };
  virtual ~Observer() = default;
  virtual void on_launch(const LaunchShape& shape) = 0;
  virtual void on_event(Event event) = 0;
  virtual void on_access(Access access, const void* address, size_t bytes, Site site) = 0;
  virtual void on_shared_request(Site site, int bank_conflicts) = 0;
  virtual void on_end(const std::string& error) = 0;  // which is empty if all went well
  char* shared_memory = nullptr;  // used in place of the machine's own dynamic shared memory
};

// What an experiment may change about the launches that its own CPU thread makes.
struct Settings {
  size_t shared_memory_limit = size_t{227} << 10;  // an H100's
  bool (*leave_out)(Site) = nullptr;  // asked at each barrier and wait, from many CPU threads
  // A GPU does not wait for a thread that has returned. Our own kernels never rely on that.
  bool may_return_early = false;
  Observer* observer = nullptr;
};
inline thread_local constinit Settings settings;

// Runs `kernel` once for each thread of the grid, and adds to `traffic` if it is given.
Status run_grid(const LaunchShape& shape, Traffic* traffic, const std::function<void()>& kernel);

// Waits for the lanes in `mask`. One of them gets the operands of all 32 (null for a lane that
// takes no part), and must do the instruction for all. The others get none, once that is done.
std::span<void*> meet_warp(void* operands, Site site, unsigned mask);
template <class Operands>
std::span<Operands*> meet(Operands& mine, Site site, unsigned mask) {
  const std::span<void*> lanes = meet_warp(&mine, site, mask);
  return {reinterpret_cast<Operands**>(lanes.data()), lanes.size()};
}

void meet_block(Site site);
bool is_left_out(Site site);
void fault(const char* cause);  // ends the launch, as an error on a GPU would

char* shared_bytes();  // the block's dynamic shared memory

// Checks an access as the hardware would, and counts it.
void record(Access access, const void* address, size_t bytes, Site site);
// Keeps an access to shared memory until its warp's bank conflicts can be counted.
void record_banks(size_t offset, size_t bytes, Site site);

struct AsyncCopy {
  void* shared;
  const void* global;  // or null, for zeros
  int commits = 0;     // since it started
};
std::vector<AsyncCopy>& copies_in_flight();  // the calling thread's

// A fiber is a function with its own stack, which runs until it hands the processor to another.
struct Fiber {
  void (*resume)();
  void **stack, **frame;
};
Fiber make_fiber(void (*entry)(), char* end_of_stack);  // `entry` must never return
extern void (*const volatile switch_fiber)(Fiber* from, const Fiber* to);

}  // namespace flash::emulated
