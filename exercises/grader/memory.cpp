// Counts the memory that an answer holds, wherever it keeps it: see trials.h.
#include <cstdlib>
#include <cstring>
#include <map>
#include <new>

#include "exercises/grader/trials.h"

namespace exercises {
namespace {

constexpr long heap_limit = 256 << 20;
constexpr size_t header_bytes = alignof(std::max_align_t);

struct Usage {
  long heap;        // the whole program's
  long graders;     // the grader's share of it, during a call of the answer
  long persistent;  // what the answer holds between calls
  long peak_heap;
  intptr_t stack_top, peak_stack;
};
thread_local constinit Usage usage = {};

void add_to_heap(long bytes) {
  usage.heap += bytes;
  usage.peak_heap = std::max(usage.peak_heap, usage.heap);
  if (usage.heap <= heap_limit) return;
  usage.heap = 0;  // the message needs memory too
  fail(concat("It took more than ", heap_limit >> 20, " MB of memory"),
       "a loop never ends, or a size is wrong.");
}

// Records the size of a block from C's allocator. A size of 0 forgets the block.
void* count_block(void* block, size_t bytes) {
  static auto& sizes = *new std::map<void*, long>;
  add_to_heap(long(bytes) - sizes[block]);
  sizes[block] = long(bytes);
  if (bytes == 0) sizes.erase(block);
  return block;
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
void* counted_malloc(size_t bytes) { return count_block(std::malloc(bytes), bytes); }
void* counted_calloc(size_t n, size_t size) { return count_block(std::calloc(n, size), n * size); }
void* counted_realloc(void* block, size_t bytes) {
  return count_block(std::realloc(count_block(block, 0), bytes), bytes);
}
void counted_free(void* block) { std::free(count_block(block, 0)); }
}

}  // namespace exercises

// Each block from `new` carries its size in front of it, so that `delete` can subtract it.
void* operator new(size_t bytes) {
  exercises::add_to_heap(long(bytes));
  auto* block = static_cast<char*>(std::malloc(exercises::header_bytes + bytes));
  if (!block) throw std::bad_alloc();
  std::memcpy(block, &bytes, sizeof bytes);
  return block + exercises::header_bytes;
}

[[gnu::noinline]] void operator delete(void* memory) noexcept {
  if (!memory) return;
  char* block = static_cast<char*>(memory) - exercises::header_bytes;
  size_t bytes = 0;
  std::memcpy(&bytes, block, sizeof bytes);
  exercises::usage.heap -= long(bytes);
  std::free(block);
}

// A sanitizer would otherwise supply these itself, and they would go uncounted.
void* operator new[](size_t bytes) { return operator new(bytes); }
void operator delete[](void* memory) noexcept { operator delete(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { operator delete(memory); }
void operator delete[](void* memory, size_t /*bytes*/) noexcept { operator delete(memory); }
