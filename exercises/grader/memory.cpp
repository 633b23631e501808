// Counts the memory that an answer holds, wherever it keeps it: see trials.h.
#include <malloc.h>

#include <new>

#include "exercises/grader/trials.h"

namespace exercises {
namespace {

constexpr long heap_limit = 256 << 20;

struct Usage {
  long heap;        // the whole program's
  long graders;     // the grader's share of it, during a call of the answer
  long persistent;  // what the answer holds between calls
  long peak_heap;
  intptr_t stack_top, peak_stack;
};
thread_local constinit Usage usage = {};

void* count(void* block, int sign) {
  usage.heap += sign * long(malloc_usable_size(block));
  usage.peak_heap = std::max(usage.peak_heap, usage.heap);
  if (usage.heap <= heap_limit) return block;
  usage.heap = 0;  // the message needs memory too
  fail(concat("It took more than ", heap_limit >> 20, " MB of memory"),
       "a loop never ends, or a size is wrong.");
}

}  // namespace

void count_global_objects() {
  usage.persistent = usage.heap + static_cast<Attempt&>(flash_judge::report()).static_bytes;
}

void watch_memory() {
  usage.graders = usage.heap - usage.persistent;
  usage.peak_heap = usage.heap;
  usage.stack_top = reinterpret_cast<intptr_t>(__builtin_frame_address(0));
  usage.peak_stack = 0;
}

void record_stack_depth() {
  const auto here = reinterpret_cast<intptr_t>(__builtin_frame_address(0));
  usage.peak_stack = std::max(usage.peak_stack, usage.stack_top - here);
}

long peak_memory() {
  usage.persistent = usage.heap - usage.graders;
  return usage.peak_heap - usage.graders + usage.peak_stack;
}

// prelude.h sends an answer's calls here.
extern "C" {
void* counted_malloc(size_t bytes) { return count(malloc(bytes), 1); }
void* counted_calloc(size_t n, size_t size) { return count(calloc(n, size), 1); }
void* counted_realloc(void* block, size_t bytes) {
  return count(realloc(count(block, -1), bytes), 1);
}
void counted_free(void* block) { free(count(block, -1)); }
}

}  // namespace exercises

void* operator new(size_t bytes) {
  if (void* block = exercises::counted_malloc(bytes)) return block;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { exercises::counted_free(memory); }

// A sanitizer would otherwise supply these itself, and they would go uncounted.
void* operator new[](size_t bytes) { return operator new(bytes); }
void operator delete[](void* memory) noexcept { operator delete(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { operator delete(memory); }
void operator delete[](void* memory, size_t /*bytes*/) noexcept { operator delete(memory); }
