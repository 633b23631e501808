// CUDA's C names for cp.async, for the emulator.
#pragma once
#include "support/emulator/textbook.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's
inline void __pipeline_memcpy_async(void* to, const void* from, size_t bytes, size_t zeros = 0) {
  asm("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"l"(__cvta_generic_to_shared(to)),
      "l"(from), "l"(bytes), "l"(bytes - zeros));
}
inline void __pipeline_commit() { asm("cp.async.commit_group;"); }
inline void __pipeline_wait_prior(size_t groups) { asm("cp.async.wait_group %0;" ::"l"(groups)); }
// NOLINTEND(bugprone-reserved-identifier)
