// The ladder's steps in flash.cu and backward.cu. The lessons' own headers come first, outside the
// namespaces.
#include <cuda_bf16.h>

#include <cmath>
#include <cstdint>
#include <stdexcept>

#include "support/cli/ladder_steps.h"

// NOLINTBEGIN(bugprone-suspicious-include,readability-duplicate-include)
namespace {

namespace tensor_cores {
#define IDEAS 0
#include "flash.cu"
#undef IDEAS
}  // namespace tensor_cores

namespace swizzled {
#define IDEAS 1
#include "flash.cu"
#undef IDEAS
}  // namespace swizzled

namespace whole {
#include "backward.cu"  // which includes flash.cu, with every idea
}  // namespace whole

}  // namespace
// NOLINTEND(bugprone-suspicious-include,readability-duplicate-include)

std::vector<flash::cli::Step> flash::cli::STEPS_TARGET::mma_steps() {
  return {{"flash.cu", "tensor cores", call_forward<tensor_cores::forward>},
          {"flash.cu", "a swizzle", call_forward<swizzled::forward>},
          {"flash.cu", "copies overlap the arithmetic", call_forward<whole::forward>},
          {"backward.cu", "the backward on tensor cores", nullptr, call_backward<whole::backward>}};
}
