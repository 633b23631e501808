// Compares a workload's size with the machine's memory, then runs, checks and times it. The
// templates are compiled in measure.cpp, for attention and for softmax.
#pragma once
#include "support/check/check.h"
#include "support/cli/options.h"
#include "support/emulator/machine.h"

namespace flash::cli {

struct Measurement {
  double work = 0;  // FLOPs for attention, and bytes that must move for softmax
  int runs = 0;     // 0 if it was not timed, and then the median is the time of the checked run
  double median_ms = 0, p99_ms = 0;
  emulated::Counts traffic;  // on the emulator

  void record(const std::vector<double>& sorted_times);
};

struct Result {
  Plan plan;  // its back end stays `automatic` if none ran
  Check check;
  Measurement forward, backward, copy;  // softmax is timed beside a plain copy of x
  double visible = 0;                   // the share of all scores that are computed
  double bytes = 0;                     // of tensors and workspace
};

// Plans the run and prepares --out before anything is allocated, or throws if the run is invalid or
// too large.
template <class AnyWorkload>
Plan admit(const Options& options);

// Leaves the checked outputs in the workload.
template <class AnyWorkload>
Result measure(AnyWorkload& w, const Plan& plan, std::optional<int> runs, double effort);

// Checks someone else's results, and runs no back end.
template <class AnyWorkload>
Result judge(const AnyWorkload& w, std::span<const Candidate> candidates, double effort);

// The (row, key) pairs that are visible. Those that only a dense mask hides count too.
double visible_pairs(const Attention& p);

}  // namespace flash::cli
