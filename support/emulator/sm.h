// The state of one streaming multiprocessor (SM), which runs one block at a time. Only the
// emulator's own files include this.
#pragma once
#include <array>
#include <map>
#include <utility>

#include "support/emulator/ordering.h"

namespace flash::emulated {

// A fiber is a function with its own stack, which runs until it hands the processor to another.
struct Fiber {
  void (*resume)();
  void **stack, **frame;
};
Fiber make_fiber(void (*entry)(), char* end_of_stack);  // `entry` must never return
extern void (*const volatile switch_fiber)(Fiber* from, const Fiber* to);

// What makes an access. The last two belong to the async proxy.
enum class Engine : uint8_t { thread, mbarrier, copy_in_flight, landed_copy, tma, wgmma };
struct Origin {
  const void* code;  // an address in the kernel's machine code
  Engine engine = Engine::thread;
  int agent = thread_in_block;
};

// Follows a launch, and takes over the checking of its accesses. monitor.cpp has the only one.
struct Observer {
  virtual ~Observer() = default;
  virtual bool on_launch(const LaunchShape& shape) = 0;  // false if an earlier one has failed
  virtual void on_kernel(const void* code) = 0;
  virtual void on_block() = 0;
  virtual void on_block_end() = 0;
  virtual void on_access(Access access, const void* address, size_t bytes, Origin origin) = 0;
  virtual void on_error(const Fault& fault) = 0;
  virtual char* declare_shared(const char* name, size_t bytes, size_t element_bytes) = 0;
  virtual std::span<char> shared_array_at(const void* address) = 0;
  virtual std::string line_of(const void* code) = 0;
};

struct AsyncCopy {
  char* shared;
  const char* global;
  int bytes, bytes_present;  // the rest are zeros
  const void* code;
  int commits = 0;  // since it started
};

// A thread's TMA stores. They have read shared memory some time before they write global memory.
struct BulkStores {
  int reader = 0, writer = 0;     // agents
  std::vector<uint32_t> commits;  // the time of each
  uint32_t last_start = 0, read_until = 0;
  const void* code = nullptr;  // of the last
};

// Registers that a wgmma has added to.
struct Accumulator {
  const char *begin, *end;
  size_t group = 0;
  const void *wgmma = nullptr, *use = nullptr;  // `use` is any other since the last wgmma.fence
};

struct Mbarrier {
  int arrivals, pending, agent;
  int64_t bytes = 0;  // still to land
  uint64_t phase = 0;
  Clock arrived, completed;
};

struct Thread {
  Fiber fiber;
  dim3 index;
  Meeting meeting;  // where it is waiting,
  void* operands;
  const char* waits_for;  // and for what, if not for other lanes
  const Mbarrier* mbarrier;
  bool has_fenced, has_wgmma_fence;
  std::vector<AsyncCopy> copies;
  BulkStores stores;
  std::vector<Accumulator> accumulators;
};

// Each mask is a set of lanes. One that is in none of them is running, or a meeting holds it.
struct Warp {
  unsigned alive, ready, meeting = 0, blocked = 0, returned = 0;
  int registers = 0;  // for each thread, once setmaxnreg has changed that
  int wgmma_agent = 0;
  std::vector<Clock> wgmma_groups;
  size_t retired_groups = 0;
};

struct NamedBarrier {
  unsigned warps = 0, generation = 0;
  const Meeting* first = nullptr;  // if that was at a __syncthreads
  Clock arrived, completed;
};

// What lasts as long as a block does.
struct Block {
  std::vector<Warp> warps;
  std::array<NamedBarrier, 16> barriers;
  std::map<unsigned, int> votes;  // at each generation of barrier 0
  std::map<const void*, Mbarrier> mbarriers;
  std::vector<const Mbarrier*> loading;  // those with a TMA load that nobody has waited for
  std::map<const void*, Clock> flags;    // words that have been released
  int idle_rounds = 0;
  bool returned_before_barrier = false;
};

// The lanes run one after another, so a warp's requests to memory must be put back together. Each
// is made of every lane's n-th access at one place in the code.
struct Requests {
  const void* code;
  size_t bytes;
  bool is_shared;
  std::array<uint32_t, lanes_per_warp> made = {};
  std::vector<std::array<uintptr_t, lanes_per_warp>> addresses;
};

struct Sm : Block {
  const std::function<void()>& kernel;
  LaunchShape shape;
  Settings settings;
  std::vector<Thread> threads;
  std::unique_ptr<char[]> stacks;  // untouched pages cost nothing
  Fiber scheduler;
  Warp* warp = nullptr;  // only one runs at a time
  Ordering ordering;
  char* shared = nullptr;
  std::vector<std::pair<uint32_t, std::span<char>>> shared_arrays;  // each with its PTX address
  int first_registers = 0;                                          // a thread's, at its start
  std::vector<Requests> requests;
  std::string error;
};
inline thread_local constinit Sm* sm = nullptr;

inline Thread& this_thread() { return sm->threads[thread_in_block]; }
inline int this_lane() { return thread_in_block & (lanes_per_warp - 1); }
inline unsigned this_lane_bit() { return 1U << this_lane(); }

// ---- machine.cpp

// Lets the other threads run until `wake_all`, or until none of them can. Call it in a loop.
void wait_for(const char* what, const Mbarrier* mbarrier = nullptr);
void wake_all();
// Barrier `id` opens when `count` threads have come, or all of them if that is 0.
void arrive_at_barrier(const Meeting& meeting, unsigned id, unsigned count, bool waits);
void synchronize_warp(const Meeting& meeting);
std::string describe(const Meeting& place);
std::string describe(const void* code);

// ---- warps.cpp

// A release or an acquire on a word of memory, by this thread.
void order_through(const void* flag, bool releases, bool acquires);

// ---- memory.cpp

void record(Access access, const void* address, size_t bytes, Origin origin);
void count(Access access, const void* address, size_t bytes, Origin origin);
void count_requests();  // of the running warp

inline bool is_write(Access access) {
  return access == Access::global_write || access == Access::shared_write ||
         access == Access::atomic;
}
inline bool is_shared(Access access) {
  return access == Access::shared || access == Access::shared_write;
}
// A copy may use only a part of a chunk of global memory, so it checks that address itself.
inline bool is_misaligned(Access access, const void* address, size_t bytes, Origin origin) {
  return (origin.engine == Engine::thread || is_shared(access)) && uintptr_t(address) & (bytes - 1);
}

}  // namespace flash::emulated
