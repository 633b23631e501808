// The judge's options.
#pragma once
#include "support/common/flags.h"
#include "support/judge/job.h"

namespace flash {
inline Texts names_of(KernelTraits::Mask) { return {"none", "causal", "both"}; }
}  // namespace flash

namespace flash_judge {

enum class Passes : uint8_t { forward, both };
enum class Precision : uint8_t { strict, loose };
inline flash::Texts names_of(Passes) { return {"forward", "both"}; }
inline flash::Texts names_of(Precision) { return {"strict", "loose"}; }

struct Options {
  explicit Options(const flash::Texts& words);

  bool has_budget() const {
    return pass_budgets[0] || pass_budgets[1] || causal_budget || sector_budget ||
           conflict_budget || barrier_budget || needs_mma || needs_prefetch;
  }

  Job job;  // what every run starts from
  bool may_declare_limits = true;
  std::optional<int> dim;
  std::optional<flash::Dtype> dtype;
  std::optional<Passes> passes;
  bool only_emulator = false, only_gpu = false, needs_mma = false, needs_prefetch = false;
  std::optional<int> pass_budgets[2], causal_budget, sector_budget, conflict_budget, barrier_budget;
};

}  // namespace flash_judge
