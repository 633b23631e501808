// Which memory accesses CUDA promises to put before a thread's next one, kept as vector clocks.
//
// An agent is a thread, or a stream of asynchronous work, such as one warp's wgmmas. Each access is
// stamped with its agent and the time. A clock says how far each agent's accesses are known to be
// done. Barriers hand clocks on, and nothing else does: a shuffle or an mma orders no memory.
#pragma once
#include <algorithm>
#include <bit>
#include <memory>

#include "support/emulator/machine.h"

namespace flash::emulated {

// TMA and wgmma use the async proxy, which sees a thread's writes only after a proxy fence.
struct Progress {
  uint32_t done, fenced[2];  // for global memory, and for shared
};
// Most threads know just the same, so a clock never changes, and is shared.
using Clock = std::shared_ptr<const std::vector<Progress>>;

// The time goes on from launch to launch.
inline thread_local constinit uint32_t now = 1;

class Ordering {
 public:
  // The agent that stands for all of the launch's earlier blocks comes after the threads.
  void start_block(int threads) {
    clocks_.assign(threads, nullptr);
    agents_ = threads + 1;
  }
  int earlier_blocks() const { return int(clocks_.size()); }
  int add_agent() { return agents_++; }

  Progress known(size_t agent) const {
    const Clock& clock = clocks_[thread_in_block];
    return clock && agent < clock->size() ? (*clock)[agent] : Progress{};
  }

  // Adds to `clock` all that these lanes of the running warp have done and know.
  void release(Clock& clock, unsigned lanes) {
    if (clocks_.empty()) return;
    auto& sum = change(clock);
    for (Clock last; lanes != 0; lanes &= lanes - 1) {
      const int thread = thread_of(lanes);
      if (clocks_[thread] != last) join(sum, last = clocks_[thread]);
      sum[thread].done = now;
    }
    ++now;
  }

  void acquire(const Clock& clock, unsigned lanes) {
    for (; lanes != 0 && !clocks_.empty(); lanes &= lanes - 1) {
      Clock& mine = clocks_[thread_of(lanes)];
      if (mine != last_.before || clock != last_.acquired) {
        last_ = {mine, clock, mine};
        join(change(last_.after), clock);
      }
      mine = last_.after;
    }
  }

  // Adds to `clock` that an agent's accesses up to `time` are done.
  void complete(Clock& clock, int agent, uint32_t time) {
    if (!clocks_.empty()) change(clock)[agent].done = time;
  }

  void proxy_fence(bool for_shared) {
    if (clocks_.empty()) return;
    auto& mine = change(clocks_[thread_in_block]);
    mine[thread_in_block].done = now++;
    for (Progress& agent : mine) agent.fenced[for_shared] = agent.done;
  }

 private:
  static int thread_of(unsigned lanes) {
    return (thread_in_block & -lanes_per_warp) + std::countr_zero(lanes);
  }

  // Replaces a clock with a copy, which may be changed until it is handed on.
  std::vector<Progress>& change(Clock& clock) const {
    const auto copy = std::make_shared<std::vector<Progress>>();
    if (clock) *copy = *clock;
    copy->resize(agents_);
    clock = copy;
    return *copy;
  }

  static void join(std::vector<Progress>& sum, const Clock& clock) {
    for (size_t i = 0; clock && i < clock->size(); ++i) {
      const auto& [done, fenced] = (*clock)[i];
      sum[i].done = std::max(sum[i].done, done);
      for (int s = 0; s < 2; ++s) sum[i].fenced[s] = std::max(sum[i].fenced[s], fenced[s]);
    }
  }

  std::vector<Clock> clocks_;  // each thread's; none if nobody is looking for races
  int agents_ = 0;
  struct {
    Clock before, acquired, after;
  } last_;
};

}  // namespace flash::emulated
