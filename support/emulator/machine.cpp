// Runs a grid: blocks are spread over the CPU's cores, and a block's threads take turns on one.
#include <cstring>

#include "support/common/numbers.h"
#include "support/common/progress.h"
#include "support/emulator/cuda.h"
#include "support/emulator/sm.h"

namespace flash::emulated {
namespace {

using std::to_string;

// Not a power of two, or the tops of all the stacks would compete for one set of the CPU's cache.
constexpr size_t stack_bytes = (size_t{64} << 10) + 1088;
// A thread that polls is tried this many times, while nothing else happens, before we give up.
constexpr int most_idle_rounds = 2000;
const char* const in_a_branch =
    "A barrier or a shuffle is in a branch or a loop that only some threads take.";

int first_thread(const Warp& warp) { return int(&warp - sm->warps.data()) * lanes_per_warp; }
Thread& first_of(const Warp& warp, unsigned lanes) {
  return sm->threads[first_thread(warp) + std::countr_zero(lanes)];
}

// Hands the processor to the first ready lane from `first` onwards, or else to the scheduler.
void run_next_lane(Fiber& from, int first) {
  unsigned& ready = sm->warp->ready;
  if (ready == 0) return switch_fiber(&from, &sm->scheduler);
  const int lane = (first + std::countr_zero(std::rotr(ready, first))) & (lanes_per_warp - 1);
  ready &= ~(1U << lane);
  thread_in_block = (thread_in_block & -lanes_per_warp) + lane;
  threadIdx = this_thread().index;
  switch_fiber(&from, &this_thread().fiber);
}

void pause_thread() { run_next_lane(this_thread().fiber, this_lane()); }

// One of `lanes` that is not waiting for the same thing as `meeting`, or null.
const Thread* find_stray(const Warp& warp, unsigned lanes, const Meeting& meeting) {
  for (; lanes != 0; lanes &= lanes - 1) {
    const Thread& other = first_of(warp, lanes);
    if (other.meeting.kind != meeting.kind || other.meeting.mask != meeting.mask) return &other;
  }
  return nullptr;
}

void check_that_nothing_is_in_flight(const Thread& thread) {
  if (thread.stores.last_start > thread.stores.read_until) {
    fault("A thread ends while the TMA store at " + describe(thread.stores.code) +
              " may still be reading shared memory",
          "A wait is missing: cp.async.bulk.commit_group, and then cp.async.bulk.wait_group.read.");
  }
  for (const Accumulator& accumulator : thread.accumulators) {
    if (accumulator.group < sm->warp->retired_groups) continue;
    fault("A thread ends while the wgmma at " + describe(accumulator.wgmma) + " is in flight",
          "A wait is missing: wgmma.commit_group, and then wgmma.wait_group.");
  }
}

// A fiber serves the same thread of one block after another.
void thread_main() {
  while (true) {
    Thread& thread = this_thread();
    thread = {thread.fiber, thread.index};
    sm->kernel();
    check_that_nothing_is_in_flight(thread);
    thread.meeting = {nullptr, 0, {"the end of the kernel", 0}};
    Warp& warp = *sm->warp;
    warp.returned |= this_lane_bit();
    if (sm->settings.may_return_early) warp.alive &= ~this_lane_bit();
    warp.ready |= warp.meeting;  // this may be the lane that they were waiting for
    if (warp.alive == 0) wake_all();
    pause_thread();
  }
}

void report_divergence(const std::string& what, const Meeting& one, const Meeting& other) {
  const std::string first = describe(one), second = describe(other);
  const std::string rest = first == second ? " with different masks" : ", some at " + second;
  fault("The kernel was stopped, because not all " + what + ": some are at " + first + rest,
        in_a_branch);
}

std::string what_it_waits_for(const Warp& warp) {
  if (warp.blocked == 0) return "";
  const Thread& thread = first_of(warp, warp.blocked);
  std::string text = std::string("for ") + thread.waits_for + " at " + describe(thread.meeting);
  if (!thread.mbarrier) return text;
  return text + ", whose phase " + to_string(thread.mbarrier->phase) + " lacks " +
         to_string(thread.mbarrier->pending) + " arrivals and " +
         to_string(thread.mbarrier->bytes) + " bytes";
}

void report_deadlock() {
  for (const Warp& warp : sm->warps) {
    if (warp.meeting == 0 || warp.blocked != 0) continue;
    const Meeting& meeting = first_of(warp, warp.meeting).meeting;
    const Thread* stray = find_stray(warp, meeting.mask & warp.alive, meeting);
    return report_divergence("lanes of a warp reach a barrier or shuffle", meeting, stray->meeting);
  }
  for (const Warp& warp : sm->warps) {
    if (!sm->barriers[0].first || (warp.returned & warp.alive) == 0) continue;
    const Meeting& end = first_of(warp, warp.returned).meeting;
    return report_divergence("threads reach a barrier", *sm->barriers[0].first, end);
  }
  std::string list, last;
  for (size_t end = 0, first = 0; end <= sm->warps.size(); ++end) {
    const std::string wait = end < sm->warps.size() ? what_it_waits_for(sm->warps[end]) : "";
    if (wait == last) continue;
    const std::string who =
        end - first == 1 ? "warp " + to_string(first) + " waits "
                         : "warps " + to_string(first) + " to " + to_string(end - 1) + " wait ";
    if (!last.empty()) list.append(list.empty() ? "" : "; ").append(who).append(last);
    last = wait;
    first = end;
  }
  fault(
      "A deadlock: " + list,
      "An arrival is missing, or a count of arrivals or bytes is wrong, or a wait names the wrong "
      "phase. Blocks run one after another here, so none can wait for a later one.");
}

void unblock() {
  for (Warp& warp : sm->warps) warp.ready |= std::exchange(warp.blocked, 0);
}

// Runs the first warp that can run, until none of its lanes can go on, and so on to the end.
void run_warps(bool reversed) {
  const int warps = int(sm->warps.size());
  const auto is_unfinished = [](const Warp& warp) { return (warp.meeting | warp.blocked) != 0; };
  for (int turn = 0; sm->error.empty();) {
    if (turn < warps) {
      sm->warp = &sm->warps[reversed ? warps - 1 - turn : turn];
      turn = sm->warp->ready == 0 ? turn + 1 : 0;
      if (turn != 0) continue;
      thread_in_block = first_thread(*sm->warp);
      run_next_lane(sm->scheduler, 0);
      count_requests();
      continue;
    }
    sm->warp = nullptr;
    if (std::ranges::none_of(sm->warps, is_unfinished)) return;
    if (++sm->idle_rounds > most_idle_rounds) return report_deadlock();
    unblock();
    turn = 0;
  }
}

double volume(dim3 size) { return double(size.x) * size.y * size.z; }

dim3 index_of(int64_t n, dim3 size) {
  return {unsigned(n % size.x), unsigned(n / size.x % size.y), unsigned(n / size.x / size.y)};
}

void run_block(int64_t block) try {
  gridDim = sm->shape.blocks;
  blockDim = sm->shape.threads;
  blockIdx = index_of(block, gridDim);
  const int threads = int(volume(blockDim));
  // What an earlier block has released, it has released for all of the earlier blocks.
  std::map<const void*, Clock> flags = std::move(sm->flags);
  static_cast<Block&>(*sm) = {};
  if (sm->settings.observer) sm->ordering.start_block(threads);
  Clock earlier;
  sm->ordering.complete(earlier, sm->ordering.earlier_blocks(), now++);
  for (const auto& flag : flags) sm->flags[flag.first] = earlier;

  for (int left = threads; left > 0; left -= lanes_per_warp) {
    const unsigned lanes = whole_warp >> std::max(lanes_per_warp - left, 0);
    sm->warps.push_back({lanes, lanes});
  }
  if (!sm->stacks) sm->stacks.reset(new char[threads * stack_bytes]);
  for (int i = int(sm->threads.size()); i < threads; ++i) {
    char* end_of_stack = sm->stacks.get() + (i + 1) * stack_bytes;
    sm->threads.push_back({make_fiber(thread_main, end_of_stack), index_of(i, blockDim)});
  }
  sm->shared = declare_shared("", 0, 1);
  std::memset(sm->shared, nan_byte, sm->shape.shared_bytes);
  if (sm->settings.observer) sm->settings.observer->on_block();
  run_warps(block % 2 == 1);
  sm->warp = nullptr;
  if (sm->settings.observer && sm->error.empty()) sm->settings.observer->on_block_end();
} catch (const std::bad_alloc&) {
  sm->error = "out of memory";
}

// Why a GPU would refuse the launch, or nothing.
std::string refusal(const LaunchShape& shape) {
  const dim3 blocks = shape.blocks, threads = shape.threads;
  if (volume(threads) < 1 || volume(threads) > 1024 || threads.z > 64) {
    return "a block must have from 1 to 1024 threads, and at most 64 along z";
  }
  if (volume(blocks) < 1 || blocks.x >> 31 || std::max(blocks.y, blocks.z) > 65535) {
    return "a grid must have a block, fewer than 2^31 along x, and at most 65535 along y and z";
  }
  const bool fits = shape.shared_bytes <= std::min(settings.shared_memory_limit, most_shared_bytes);
  return fits ? "" : "the block's shared memory does not fit";
}

}  // namespace

Status run_grid(const LaunchShape& shape, Traffic* traffic, const std::function<void()>& kernel) {
  const Settings chosen = settings;
  std::string error = refusal(shape);
  if (!error.empty()) fault("The launch fails: " + error, "It is beyond a GPU's limits.");
  if (error.empty() && chosen.observer && !chosen.observer->on_launch(shape)) {
    error = "an earlier launch has failed";
  }
  const int64_t blocks = error.empty() ? int64_t(volume(shape.blocks)) : 0;
#pragma omp parallel if (blocks > 1 && !chosen.observer && !chosen.counts)
  {
    Sm mine = {{}, kernel, shape, chosen};
    Counts counts;
    if (traffic) mine.settings.counts = &counts;
    sm = &mine;
#pragma omp for schedule(static, 1) nowait
    for (int64_t block = 0; block < blocks; ++block) {
      if (mine.error.empty()) run_block(block);
      report_progress(double(block) / double(blocks));
    }
    sm = nullptr;
#pragma omp critical
    if (error.empty()) error = mine.error;
#pragma omp critical
    if (traffic) {
      traffic->global_bytes_read += counts.global_bytes_read;
      traffic->global_bytes_written += counts.global_bytes_written;
      traffic->shared_accesses += counts.shared_accesses;
      traffic->bank_conflicts += counts.bank_conflicts;
    }
  }
  return error.empty() ? Status{} : Status{Status::device_error, "emulator: " + error};
}

[[gnu::noinline]] void enter_kernel(int most_threads, int least_blocks, int /*cluster*/) {
  if (sm->first_registers != 0) return;
  const int threads = int(sm->threads.size()), registers_in_sm = 65536;
  if (most_threads > 0 && threads > most_threads) {
    fault("The launch fails: its blocks have " + to_string(threads) +
              " threads, and the kernel's " + "__launch_bounds__ allows " + to_string(most_threads),
          "Make the two agree.");
  }
  const int sharers = std::max(threads, most_threads) * std::max(least_blocks, 1);
  sm->first_registers = std::clamp(registers_in_sm / sharers / 8 * 8, 8, 256);
  if (sm->settings.observer) sm->settings.observer->on_kernel(__builtin_return_address(0));
}

void fault(std::string what, std::string cause, bool unsupported) {
  Fault error = {std::move(what), std::move(cause), unsupported};
  if (settings.observer) settings.observer->on_error(error);
  if (!sm) return;
  if (sm->error.empty()) sm->error = std::move(error.what);
  error = {};
  if (sm->warp) switch_fiber(&this_thread().fiber, &sm->scheduler);
}

std::string describe(const void* code) {
  const std::string line = sm->settings.observer ? sm->settings.observer->line_of(code) : "";
  return line.empty() ? "an unknown line" : line;
}

std::string describe(const Meeting& place) {
  Observer* observer = sm->settings.observer;
  std::string line = observer && place.code ? observer->line_of(place.code) : "";
  if (!line.empty()) return line;
  return place.site.file + (place.site.line == 0 ? "" : ":" + to_string(place.site.line));
}

unsigned gather(void* operands, const Meeting& meeting, void** lanes) {
  const unsigned me = this_lane_bit();
  if ((meeting.mask & me) == 0) {
    fault("A lane is missing from the mask of its own shuffle or vote, at " + describe(meeting));
  }
  Thread& thread = this_thread();
  Warp& warp = *sm->warp;
  thread.meeting = meeting;
  thread.operands = operands;
  for (warp.meeting |= me; warp.meeting & me; pause_thread()) {
    const unsigned expected = meeting.mask & warp.alive;
    if ((expected & ~warp.meeting) != 0 || find_stray(warp, expected, meeting)) continue;
    warp.meeting &= ~expected;
    warp.ready &= ~expected;
    if (expected == warp.alive) count_requests();
    const Thread* first = &thread - this_lane();
    for (int i = 0; i < lanes_per_warp; ++i)
      lanes[i] = expected >> i & 1 ? first[i].operands : nullptr;
    return expected;
  }
  return 0;
}

void dismiss(unsigned lanes) { sm->warp->ready |= lanes & ~this_lane_bit(); }

void wait_for(const char* what, const Mbarrier* mbarrier) {
  this_thread().waits_for = what;
  this_thread().mbarrier = mbarrier;
  sm->warp->blocked |= this_lane_bit();
  pause_thread();
}

void wake_all() {
  sm->idle_rounds = 0;
  unblock();
}

void synchronize_warp(const Meeting& meeting) {
  meet(sm, meeting, [&](auto /*lanes*/) {
    Clock clock;
    sm->ordering.release(clock, meeting.mask & sm->warp->alive);
    sm->ordering.acquire(clock, meeting.mask & sm->warp->alive);
  });
}

// A barrier counts whole warps. The last lane to come waits there for its warp.
void arrive_at_barrier(const Meeting& meeting, unsigned id, unsigned count, bool waits) {
  if (id >= sm->barriers.size() || count % lanes_per_warp != 0) {
    fault("A named barrier is misused at " + describe(meeting),
          "Its number must be below 16, and its count of threads a multiple of 32.");
  }
  meet(sm, meeting, [&](auto /*lanes*/) {
    NamedBarrier& barrier = sm->barriers[id];
    const unsigned me = 1U << thread_in_block / lanes_per_warp, generation = barrier.generation;
    if (barrier.warps & me) {
      fault("A warp comes to named barrier " + to_string(id) + " twice before it opens, at " +
                describe(meeting),
            "The bar.sync that should answer its last bar.arrive is missing.");
    }
    if (count == 0 && !barrier.first) barrier.first = &meeting;
    if (count == 0 && barrier.first->site != meeting.site) {
      report_divergence("threads reach a barrier", *barrier.first, meeting);
    }
    barrier.warps |= me;
    sm->ordering.release(barrier.arrived, sm->warp->alive);
    while (barrier.generation == generation) {
      const auto alive = std::ranges::count_if(sm->warps, &Warp::alive);
      if (std::popcount(barrier.warps) >= (count == 0 ? alive : count / lanes_per_warp)) {
        barrier = {0, generation + 1, nullptr, nullptr, barrier.arrived};
        if (sm->settings.counts) ++sm->settings.counts->barriers;
        sm->returned_before_barrier |=
            count == 0 && std::ranges::any_of(sm->warps, &Warp::returned);
        wake_all();
        sm->warp->ready |= this_lane_bit();  // but the first warp in order goes first
        switch_fiber(&this_thread().fiber, &sm->scheduler);
      } else if (waits) {
        wait_for(count == 0 ? "the whole block" : "a named barrier");
      }
      if (!waits) return;
    }
    sm->ordering.acquire(barrier.completed, sm->warp->alive);
  });
}

bool is_left_out(Site site) { return sm->settings.leave_out && sm->settings.leave_out(site); }

}  // namespace flash::emulated
