// Switching stacks on x86-64 and 64-bit Arm. POSIX's swapcontext does the same, plus a slow system
// call. The compiler saves most registers around any call, and the rest because the assembly is
// declared to overwrite them. That leaves only the three pointers of a Fiber to swap.
#include "support/emulator/sm.h"

namespace flash::emulated {

static void swap_pointers(Fiber* from, const Fiber* to) {
#if defined(__x86_64__)
  asm volatile(
      "lea 1f(%%rip), %%rax\n"
      "mov %%rax, (%0); mov %%rsp, 8(%0); mov %%rbp, 16(%0)\n"
      "mov (%1), %%rax; mov 8(%1), %%rsp; mov 16(%1), %%rbp\n"
      "jmp *%%rax\n"
      "1:"
      :
      : "D"(from), "S"(to)
      : "rax", "rbx", "r12", "r13", "r14", "r15", "memory");
#elif defined(__aarch64__)
  asm volatile(
      "adr x30, 1f\n"
      "mov x9, sp\n"
      "stp x30, x9, [%0]\n"
      "str x29, [%0, #16]\n"
      "ldp x30, x9, [%1]\n"
      "ldr x29, [%1, #16]\n"
      "mov sp, x9\n"
      "ret\n"
      "1:"
      :
      : "r"(from), "r"(to)
      : "x9", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27", "x28", "x30", "d8",
        "d9", "d10", "d11", "d12", "d13", "d14", "d15", "memory");
#else
#error "The emulator runs on x86-64 and 64-bit Arm"
#endif
}

// Through a volatile pointer this stays a real call, however much of the program the compiler sees.
void (*const volatile switch_fiber)(Fiber* from, const Fiber* to) = swap_pointers;

Fiber make_fiber(void (*entry)(), char* end_of_stack) {
  void** stack = reinterpret_cast<void**>(end_of_stack);
#ifdef __x86_64__
  *--stack = nullptr;  // where a call would have pushed the address to return to
#endif
  return {entry, stack};
}

}  // namespace flash::emulated
