// The ladder's steps in hopper.cu. The lesson's own headers come first, outside the namespaces.
#include <cuda.h>
#include <cuda_bf16.h>

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <stdexcept>

#include "support/cli/ladder_steps.h"

// NOLINTBEGIN(bugprone-suspicious-include,readability-duplicate-include)
namespace {

namespace producer {
#define IDEAS 0
#include "hopper.cu"
#undef IDEAS
}  // namespace producer

namespace stale {
#define IDEAS 1
#include "hopper.cu"
#undef IDEAS
}  // namespace stale

namespace whole {
#include "hopper.cu"
}  // namespace whole

}  // namespace
// NOLINTEND(bugprone-suspicious-include,readability-duplicate-include)

std::vector<flash::cli::Step> flash::cli::STEPS_TARGET::hopper_steps() {
  return {{"hopper.cu", "TMA, wgmma and a producer", call_forward<producer::forward>},
          {"hopper.cu", "a stale maximum", call_forward<stale::forward>},
          {"hopper.cu", "ping-pong", call_forward<whole::forward>}};
}
