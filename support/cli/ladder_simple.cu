// The ladder's first step.
#include <cassert>
#include <cmath>

#include "support/cli/ladder_steps.h"

namespace {
#include "simple.cu"  // NOLINT(bugprone-suspicious-include)
}  // namespace

std::vector<flash::cli::Step> flash::cli::STEPS_TARGET::simple_steps() {
  return {{"simple.cu", "textbook CUDA", call_forward<::forward>, call_backward<::backward>,
           Dtype::fp32}};
}
