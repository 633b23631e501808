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
  Job job = {{.time_limit = 20}};  // what every run starts from
  bool is_exercise = false;
  std::optional<int> dim;
  std::optional<flash::Dtype> dtype;
  std::optional<Passes> passes;
  bool only_emulator = false, only_gpu = false, needs_mma = false, needs_prefetch = false;
  std::optional<int> pass_budgets[2], causal_budget, sector_budget, conflict_budget, barrier_budget;

  bool has_budget() const {
    return pass_budgets[0] || pass_budgets[1] || causal_budget || sector_budget ||
           conflict_budget || barrier_budget || needs_mma || needs_prefetch;
  }

  explicit Options(const flash::Texts& words) {
    using flash::into, flash::refuse, flash::KernelTraits;
    KernelTraits& traits = job.traits;
    Precision precision = Precision::strict;
    bool json = false, help = false;
    const std::vector<flash::Flag> flags = {
        {"--dim", "N", "the only head size to try", into(dim, 1, flash::max_dim)},
        {"--dtype", "TYPE", "bf16, fp16 or fp32, if the file takes several", into(dtype)},
        {"--passes", "WHICH", "forward or both", into(passes)},
        {"--multiple-of", "N", "N divides each length", into(traits.multiple_of, 1, 512)},
        {"--mask", "WHICH", "the kernel's masks: none, causal or both", into(traits.mask)},
        {"--default-scale", "", "the kernel always uses 1/√dim", into(traits.default_scale)},
        {"--precision", "WHICH", "strict, or loose: S and sums may have 16 bits", into(precision)},
        {"--softcap", "C", "the kernel's scores are C tanh(S / C)", into(traits.softcap)},
        {"--emulator", "", "run only on the emulator", into(only_emulator)},
        {"--gpu", "", "run only on the GPU", into(only_gpu)},
        {"--heads", "N", "the timed size (32)", into(job.timed_heads)},
        {"--seq", "N", "the timed size (2048)", into(job.timed_seq)},
        {"--causal", "", "time the causal mask", into(job.timed_causal)},
        {"--time-limit", "SECONDS", "CPU time for one pass (20)", into(job.time_limit, 1, 100000)},
        {"--forward-budget", "BYTES", "global traffic", into(pass_budgets[0], 0)},
        {"--backward-budget", "BYTES", "global traffic", into(pass_budgets[1], 0)},
        {"--causal-budget", "PERCENT", "traffic if causal, of that if not", into(causal_budget, 0)},
        {"--sector-budget", "N", "sectors in a pass", into(sector_budget, 0)},
        {"--conflict-budget", "N", "bank conflicts in a pass", into(conflict_budget, 0)},
        {"--barrier-budget", "N", "barriers in a pass", into(barrier_budget, 0)},
        {"--needs-mma", "", "each pass must use the tensor cores", into(needs_mma)},
        {"--needs-prefetch", "", "and must do so with a copy in flight", into(needs_prefetch)},
        {"--json", "", "print the result as JSON", into(json)},
        {"--help", "", "print this", into(help)}};
    parse_flags(flags, words);
    traits.loose = precision == Precision::loose;

    if (help) refuse("make judge KERNEL=my.cu ARGS='OPTIONS'\n", flags_help(flags));
    if (traits.softcap < 0) refuse("--softcap must not be negative");
    if (int64_t{job.timed_heads} * job.timed_seq > 1 << 22) refuse("heads × seq is over 2^22");
    if (job.timed_causal && traits.mask == KernelTraits::none) refuse("--causal needs that mask");
    if (only_gpu && has_budget()) refuse("a budget cannot be measured with --gpu");
    if (causal_budget && traits.mask != KernelTraits::both) {
      refuse("--causal-budget cannot be measured without both masks");
    }
  }
};

}  // namespace flash_judge
