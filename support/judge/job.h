// What judge.cpp asks of a worker that holds a kernel, and what that worker's parts share: job.cpp
// runs the trials, on the device that emulated.cpp or gpu.cpp provides.
#pragma once
#include "support/check/trials.h"
#include "support/judge/entry.h"
#include "support/judge/worker.h"

namespace flash_judge {

// What was measured of one pass. The emulator counts, and a GPU times.
struct Measures : flash::Traffic {
  int64_t sectors, barriers, mma, overlapped_mma;  // as in the emulator's Counts
  char worst_conflicts[200];                       // the line with the most bank conflicts
  double ms, our_ms;

  int64_t bytes() const { return global_bytes_read + global_bytes_written; }
};

struct Job : Report {
  flash::KernelTraits traits;
  int timed_heads = 32, timed_seq = 2048;
  bool timed_causal = false, on_gpu = false;
  uint64_t chosen = 0;     // a bit for each of the trials
  int passes = 1;          // 2 includes the backward
  bool needs_lse = false;  // it is set as soon as the kernel writes any

  Kernel found;  // its functions may only be compared with null
  bool in_backward = false;
  Measures measures[2][2] = {};  // without and with the causal mask, for each pass

  int measured_tag() const { return on_gpu ? flash::Trial::timed : flash::Trial::counted; }
  std::vector<flash::Trial> trials() const {
    std::vector<flash::Trial> list = list_trials(traits);
    if (on_gpu) list.push_back(timed_trial(traits, timed_heads, timed_seq, timed_causal));
    return list;
  }
};

// ---- The device

void* allocate(const char* name, size_t elements, int element_bytes, bool is_input);
void copy(void* to, const void* from, size_t bytes);
// Runs a pass to its end, and fails on anything wrong that the device can see by itself. Returns a
// sentence about anything that would explain a NaN. With `measures`, it also counts or times.
std::string run(bool backward, const Arguments& arguments, Measures* measures);

}  // namespace flash_judge
