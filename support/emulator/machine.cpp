// Runs a grid: blocks are spread over the CPU's cores, and a block's threads take turns on one.
#include "support/emulator/machine.h"

#include <algorithm>
#include <array>
#include <deque>
#include <memory>
#include <utility>

#include "support/common/numbers.h"

namespace flash::emulated {
namespace {

constexpr int banks = 32, bank_bytes = 4;
// Not a power of two, or the tops of all the stacks would compete for one set of the CPU's cache.
constexpr size_t stack_bytes = (size_t{64} << 10) + 1088;
const Site end_of_kernel = {"the end of the kernel", 0};

struct SharedAccess {
  int first_word, words;
  Site site;
};

struct Thread {
  Fiber fiber;
  dim3 index;
  Site site;      // where it is waiting,
  unsigned mask;  // and for which lanes, if that is at a warp-wide instruction
  void* operands;
  std::vector<AsyncCopy> copies;
  std::deque<SharedAccess> accesses;  // since its warp last met
};

// One streaming multiprocessor (SM), which runs one block at a time.
struct Sm {
  const std::function<void()>& kernel;
  Settings settings;
  bool count_conflicts;
  std::vector<Thread> threads;
  std::vector<unsigned> alive;  // for each warp, the lanes that exist and have not returned
  std::vector<char> shared;
  std::unique_ptr<char[]> stacks;  // untouched pages cost nothing
  Fiber scheduler;

  // Only one warp runs at a time. Its lanes that are in neither set are running, or at a barrier.
  int warp = 0;
  unsigned ready = 0, meeting = 0;
  std::array<void*, lanes_per_warp> operands;
  bool has_uncounted_accesses = false;

  Traffic traffic;
  std::string error;
};

thread_local constinit Sm* sm = nullptr;

Thread& this_thread() { return sm->threads[thread_in_block]; }
Thread& thread_of(int lane) { return sm->threads[sm->warp * lanes_per_warp + lane]; }
unsigned this_lane_bit() { return 1U << thread_in_block % lanes_per_warp; }

void notify(Observer::Event event) {
  if (sm->settings.observer) sm->settings.observer->on_event(event);
}

// Hands the processor to the first ready lane from `first` onwards, or else to the scheduler.
void run_next_lane(Fiber& from, int first) {
  if (sm->ready == 0) return switch_fiber(&from, &sm->scheduler);
  const int lane = (first + std::countr_zero(std::rotr(sm->ready, first))) % lanes_per_warp;
  sm->ready &= ~(1U << lane);
  thread_in_block = sm->warp * lanes_per_warp + lane;
  threadIdx = this_thread().index;
  switch_fiber(&from, &this_thread().fiber);
}

void pause_thread() { run_next_lane(this_thread().fiber, thread_in_block % lanes_per_warp); }

// One of `lanes` that is not waiting for the same thing as `thread`, or null.
const Thread* find_stray(unsigned lanes, const Thread& thread) {
  for (; lanes != 0; lanes &= lanes - 1) {
    const Thread& other = thread_of(std::countr_zero(lanes));
    if (other.site != thread.site || other.mask != thread.mask) return &other;
  }
  return nullptr;
}

// Each bank of shared memory serves one word a pass. So the next accesses of these lanes, if they
// are from `site`, take as many passes as the most different words that they want from one bank.
int take_passes(std::span<Thread> lanes, Site site) {
  int passes[banks] = {}, words[lanes_per_warp], *end = words;
  for (Thread& lane : lanes) {
    if (lane.accesses.empty() || lane.accesses.front().site != site) continue;
    const int word = *end++ = lane.accesses.front().first_word;
    lane.accesses.pop_front();
    if (std::count(words, end, word) == 1) ++passes[word % banks];
  }
  return std::ranges::max(passes);
}

// The lanes ran one after another, so their accesses must be put back together into instructions:
// the busiest lane's next access, and the next of each other lane if it is from the same line.
// Each instruction is served in parts of 32 words: 8 lanes, if each wants 16 bytes.
void count_shared_accesses() {
  if (!std::exchange(sm->has_uncounted_accesses, false)) return;
  const std::span<Thread> lanes(&thread_of(0), lanes_per_warp);
  const auto waiting = [](const Thread& lane) { return lane.accesses.size(); };
  while (true) {
    const Thread& busiest = *std::ranges::max_element(lanes, {}, waiting);
    if (busiest.accesses.empty()) return;
    const SharedAccess leader = busiest.accesses.front();
    int conflicts = 0;
    for (int first = 0, part = banks / leader.words; first < lanes_per_warp; first += part) {
      conflicts += std::max(take_passes(lanes.subspan(first, part), leader.site) - 1, 0);
    }
    ++sm->traffic.shared_accesses;
    sm->traffic.bank_conflicts += conflicts;
    if (sm->settings.observer) sm->settings.observer->on_shared_request(leader.site, conflicts);
  }
}

// A fiber serves the same thread of one block after another.
void thread_main() {
  while (true) {
    sm->kernel();
    this_thread().copies.clear();
    if (sm->settings.may_return_early) {
      sm->alive[sm->warp] &= ~this_lane_bit();
      sm->ready |= sm->meeting;  // this may be the lane that they were waiting for
    }
    meet_block(end_of_kernel);
  }
}

std::string describe(Site site) {
  return site == end_of_kernel ? site.file : site.file + (":" + std::to_string(site.line));
}

[[noreturn]] void report_divergence(const std::string& what, Site one, Site other) {
  const std::string rest = one == other ? " with different masks" : ", some at " + describe(other);
  throw std::runtime_error("not all " + what + ": some are at " + describe(one) + rest);
}

// Runs each warp in turn until none of its lanes can go on. Returns the barrier where all wait.
Site run_to_barrier(bool reversed) {
  const Site* barrier = nullptr;
  for (int turn = 0, warps = int(sm->alive.size()); turn < warps; ++turn) {
    sm->warp = reversed ? warps - 1 - turn : turn;
    const unsigned& alive = sm->alive[sm->warp];
    sm->ready = alive;
    run_next_lane(sm->scheduler, 0);
    if (!sm->error.empty()) throw std::runtime_error(sm->error);
    count_shared_accesses();
    if (alive == 0) continue;
    const Thread& first = thread_of(std::countr_zero(alive));
    if (const Thread* stray = find_stray(alive, first)) {
      report_divergence("lanes of a warp reach a barrier or shuffle", first.site, stray->site);
    }
    if (barrier && *barrier != first.site) {
      report_divergence("threads reach a barrier", *barrier, first.site);
    }
    barrier = &first.site;
  }
  return barrier ? *barrier : end_of_kernel;
}

double volume(dim3 size) { return double(size.x) * size.y * size.z; }

dim3 index_of(int64_t n, dim3 size) {
  return {unsigned(n % size.x), unsigned(n / size.x % size.y), unsigned(n / size.x / size.y)};
}

void run_block(const LaunchShape& shape, int64_t block) try {
  gridDim = shape.blocks;
  blockDim = shape.threads;
  blockIdx = index_of(block, gridDim);
  const int threads = int(volume(blockDim));
  sm->shared.assign(shape.shared_bytes, char(nan_byte));
  sm->alive.resize(ceil_div(threads, lanes_per_warp));
  for (int i = 0; i < threads; ++i) sm->alive[i / lanes_per_warp] |= 1U << i % lanes_per_warp;
  if (!sm->stacks) sm->stacks.reset(new char[sm->alive.size() * lanes_per_warp * stack_bytes]);
  for (size_t i = sm->threads.size(); i < sm->alive.size() * lanes_per_warp; ++i) {
    char* end_of_stack = sm->stacks.get() + (i + 1) * stack_bytes;
    sm->threads.push_back({make_fiber(thread_main, end_of_stack), index_of(i, blockDim)});
  }
  notify(Observer::block_starts);
  while (run_to_barrier(block % 2 == 1) != end_of_kernel) notify(Observer::barrier);
} catch (const std::bad_alloc&) {
  sm->error = "out of memory";
} catch (const std::runtime_error& error) {
  sm->error = error.what();
}

// Why a GPU would refuse the launch, or nothing.
std::string refusal(const LaunchShape& shape) {
  const auto& [blocks, threads, shared] = shape;
  if (volume(threads) < 1 || volume(threads) > 1024 || threads.z > 64) {
    return "a block must have from 1 to 1024 threads, and at most 64 along z";
  }
  if (volume(blocks) < 1 || blocks.x >> 31 || std::max(blocks.y, blocks.z) > 65535) {
    return "a grid must have a block, fewer than 2^31 along x, and at most 65535 along y and z";
  }
  return shared > settings.shared_memory_limit ? "the block's shared memory does not fit" : "";
}

}  // namespace

Status run_grid(const LaunchShape& shape, Traffic* traffic, const std::function<void()>& kernel) {
  const Settings chosen = settings;
  if (chosen.observer) chosen.observer->on_launch(shape);
  std::string error = refusal(shape);
  const int64_t blocks = error.empty() ? int64_t(volume(shape.blocks)) : 0;
#pragma omp parallel if (blocks > 1 && !chosen.observer)
  {
    Sm mine = {kernel, chosen, traffic != nullptr};
    sm = &mine;
#pragma omp for schedule(static, 1) nowait
    for (int64_t block = 0; block < blocks; ++block) {
      if (mine.error.empty()) run_block(shape, block);
    }
    sm = nullptr;
#pragma omp critical
    if (error.empty()) error = mine.error;
#pragma omp critical
    if (traffic) {
      traffic->global_bytes_read += mine.traffic.global_bytes_read;
      traffic->global_bytes_written += mine.traffic.global_bytes_written;
      traffic->shared_accesses += mine.traffic.shared_accesses;
      traffic->bank_conflicts += mine.traffic.bank_conflicts;
    }
  }
  if (chosen.observer) chosen.observer->on_end(error);
  return error.empty() ? Status{} : Status{Status::device_error, "emulator: " + error};
}

std::span<void*> meet_warp(void* operands, Site site, unsigned mask) {
  const unsigned me = this_lane_bit();
  if ((mask & me) == 0) fault("a lane is missing from the mask of its own shuffle or vote");
  Thread& thread = this_thread();
  thread.site = site;
  thread.mask = mask;
  thread.operands = operands;
  for (sm->meeting |= me; sm->meeting & me; pause_thread()) {
    const unsigned expected = mask & sm->alive[sm->warp];
    if ((expected & ~sm->meeting) != 0 || find_stray(expected, thread)) continue;
    sm->meeting &= ~expected;
    sm->ready |= expected & ~me;
    if (expected == sm->alive[sm->warp]) count_shared_accesses();
    notify(Observer::warp_meets);
    for (int lane = 0; lane < lanes_per_warp; ++lane) {
      sm->operands[lane] = expected >> lane & 1 ? thread_of(lane).operands : nullptr;
    }
    return sm->operands;
  }
  return {};
}

void meet_block(Site site) {
  this_thread().site = site;
  this_thread().mask = 0;
  pause_thread();
}

bool is_left_out(Site site) { return sm->settings.leave_out && sm->settings.leave_out(site); }

void fault(const char* cause) {
  sm->error = cause;
  switch_fiber(&this_thread().fiber, &sm->scheduler);
}

char* shared_bytes() {
  return sm->settings.observer ? sm->settings.observer->shared_memory : sm->shared.data();
}

void record(Access access, const void* address, size_t bytes, Site site) {
  if (sm->settings.observer) return sm->settings.observer->on_access(access, address, bytes, site);
  const auto where = reinterpret_cast<uintptr_t>(address);
  if ((where & (bytes - 1)) != 0) fault("misaligned address");
  if (access == Access::global_read) sm->traffic.global_bytes_read += int64_t(bytes);
  if (access == Access::global_write) sm->traffic.global_bytes_written += int64_t(bytes);
  if (access != Access::shared && access != Access::shared_write) return;
  const size_t offset = where - reinterpret_cast<uintptr_t>(shared_bytes());
  if (offset >= sm->shared.size()) fault("address outside shared memory");
  if (sm->count_conflicts) record_banks(offset, bytes, site);
}

void record_banks(size_t offset, size_t bytes, Site site) {
  sm->has_uncounted_accesses = true;
  this_thread().accesses.push_back(
      {int(offset / bank_bytes), int(ceil_div(bytes, bank_bytes)), site});
}

std::vector<AsyncCopy>& copies_in_flight() { return this_thread().copies; }

}  // namespace flash::emulated
