// The trials of `make judge` and of flash_ref.verify. Each adds one difficulty to those before it,
// so the first to fail points to the cause.
#pragma once
#include "support/check/check.h"

namespace flash {

// What a kernel says about itself, and so which trials it gets.
struct KernelTraits {
  enum Mask : uint8_t { none, causal, both };

  int dim = 64;
  Dtype dtype = Dtype::bf16;
  int multiple_of = 1;  // it takes only lengths that this divides
  Mask mask = both;
  bool default_scale = false;  // it ignores the scale that it is given, and uses 1/√dim
  bool loose = false;          // as in CheckOptions
  float softcap = 0;           // likewise
};

struct Trial {
  enum Tag : uint8_t {
    adds_ragged = 1,  // a kernel that lacks what a trial adds is spared that trial
    adds_mask = 2,
    adds_scale = 4,
    refills = 8,     // it must be given the arrays of the trial before it, with new contents
    counted = 16,    // the emulator counts its traffic
    every_dim = 32,  // it is repeated at the other head sizes
    is_long = 64,
    timed = 128
  };

  const char* name;
  int heads, seq, tags = 0;
  bool causal = false;
  float scale_factor = 1;  // times 1/√dim
  // Q is `spread` × normal(0, 1), and K, V and dO are normal(0, 1). The first columns of Q and K
  // add at least `level` to every score, and `lead` to the score of key 0.
  float spread = 1, lead = 0, level = 0;
  const char* forward_cause;  // the likely one, if that pass is wrong
  const char* backward_cause = forward_cause;
  KernelTraits kernel = {};

  float scale() const { return scale_factor / std::sqrt(float(kernel.dim)); }
};

std::vector<Trial> list_trials(const KernelTraits& kernel);
Trial timed_trial(const KernelTraits& kernel, int heads, int seq, bool causal);

struct Fault {
  std::string what, cause;  // both empty if there is none
};

// A trial's inputs, which depend on nothing else, and the judging of its results.
struct TrialData {
  explicit TrialData(const Trial& trial);

  // `results` are O, LSE, dQ, dK and dV, as for check_outputs. Any may be left null.
  Fault judge(std::span<const Candidate, 5> results) const;

  Trial trial;
  std::vector<std::byte> q, k, v, d_o;  // contiguous [heads, seq, dim], in the kernel's dtype
};

}  // namespace flash
