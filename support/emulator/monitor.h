// The monitor finds races, overruns and other misuse of memory. It sees every access of an asm
// statement, and every plain one in a file that was built with emulator.mk's `watched_flags`.
#pragma once
#include <optional>

#include "support/emulator/machine.h"

namespace flash::emulated {

// Watches this CPU thread's launches while it exists. There may be only one at a time. It covers
// shared memory and the arrays from `allocate`.
class Monitor {
 public:
  Monitor();
  Monitor(const Monitor&) = delete;
  ~Monitor();

  std::optional<Fault> fault;                  // the first. Later launches do nothing
  std::function<void(const Fault&)> on_fault;  // which is told of it at once
  std::function<void(Access, const void* address, size_t bytes)> spy;  // is told of each access

  std::string suspicion() const;  // a sentence about anything that would explain a NaN, or nothing

 private:
  Settings before_ = settings;
};

// GPU memory, which starts as NaN. Only unwatched code may use it outside a kernel.
void* allocate(const char* name, size_t elements, int element_bytes, bool is_input);
void deallocate(void* data);
void* checked_range(const void* data, size_t bytes);  // for cudaMemset and cudaMemcpy
void allow_dynamic_shared(const void* kernel, size_t bytes);

std::string source_line(const void* code);  // "my.cu:12 (called from my.cu:80)", or nothing
extern const void** last_instruction;       // if set, it says where the kernel was last seen

}  // namespace flash::emulated
