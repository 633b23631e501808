// A decoded PTX instruction, and what the function that carries it out is given.
#pragma once
#include <string_view>

#include "support/emulator/cuda.h"
#include "support/emulator/sm.h"

namespace flash::emulated {

// One of PTX's types, such as .s32 or .bf16x2.
struct Type {
  enum Kind : uint8_t { bits, signed_integer, f32, f16, bf16, tf32 };
  Kind kind = bits;
  int bytes = 4, count = 1;  // a register holds `count` elements of `bytes` each

  bool is_real() const { return kind >= f32; }
  int64_t integer(uint64_t word) const {
    const int spare = 64 - 8 * bytes;
    return kind == signed_integer ? int64_t(word << spare) >> spare : word << spare >> spare;
  }
  float real(uint64_t word, int element = 0) const {
    if (kind == f16) return to_float(fp16{uint16_t(word >> 16 * element)});
    if (kind == bf16) return to_float(flash::bf16{uint16_t(word >> 16 * element)});
    return std::bit_cast<float>(uint32_t(kind == tf32 ? word & 0xffffe000 : word));
  }
  uint64_t round(float x, int element = 0) const {
    if (kind == f16) return uint64_t{round_to<fp16>(x).bits} << 16 * element;
    if (kind == bf16) return uint64_t{round_to<flash::bf16>(x).bits} << 16 * element;
    return std::bit_cast<uint32_t>(x);
  }
  void add_to(char* sum, const void* term) const;  // one register's worth
};

// A modifier that changes what some instruction does. Each has one bit.
struct Modifier {
  static constexpr std::string_view all[] = {"shared",    "global",
                                             "trans",     "x1",
                                             "x2",        "ftz",
                                             "to",        "wide",
                                             "rzi",       "rni",
                                             "rmi",       "eq",
                                             "ne",        "lt",
                                             "le",        "gt",
                                             "ge",        "up",
                                             "down",      "bfly",
                                             "read",      "add",
                                             "noinc",     "parity",
                                             "acquire",   "release",
                                             "acq_rel",   "arrive",
                                             "expect_tx", "inc",
                                             "async",     "volatile",
                                             "relaxed",   "mbarrier_init",
                                             "ca",        "L2::cache_hint"};
  static constexpr uint64_t bit_of(std::string_view name) {
    const auto* found = std::ranges::find(all, name);
    return found == std::end(all) ? 0 : uint64_t{1} << (found - all);
  }
  consteval Modifier(const char* name) : bit(uint64_t{1} << std::countr_zero(bit_of(name))) {}
  uint64_t bit;
};

struct Step;

// A row of the instruction set. `modifiers` are all that it may have, each followed by a space.
// One that ends in * stands for all that start so.
struct Opcode {
  std::string_view name, modifiers;
  void (*run)(Step& step);
  float (*real)(float, float, float) = nullptr;  // for arithmetic
  uint64_t (*integer)(uint64_t, uint64_t, uint64_t) = nullptr;
};
extern const std::span<const Opcode> scalar_opcodes, warp_opcodes, copy_opcodes, matrix_opcodes;

struct Instruction {
  const Opcode* opcode;
  std::string name;  // in full
  uint64_t modifiers = 0;
  std::array<Type, 4> types;
  bool to_shared = false;      // whether .shared comes before .global, as a copy's destination does
  bool has_predicate = false;  // among its operands
  int n = 0, k = 0;            // of a shape, such as .m16n8k16
  int guard = -1;              // the register of @p
  bool is_guard_negated = false;
  // The registers of each operand. {a, b}, [a + b], [a, {b}] and a|b all have two.
  std::vector<std::vector<uint16_t>> operands;
};

// One thread's run through an asm statement.
struct Step {
  const Instruction* instruction;
  uint64_t* registers;
  std::span<const Variable> variables;  // behind the first registers, which are the outputs
  Site site;
  const void* code;
  size_t next = 0;  // the next instruction
  bool records_outputs = true;

  bool has(Modifier modifier) const { return instruction->modifiers & modifier.bit; }
  Type type(int i = 0) const { return instruction->types[i]; }
  int operands() const { return int(instruction->operands.size()); }
  int size(int operand) const {
    return operand < operands() ? int(instruction->operands[operand].size()) : 0;
  }
  uint64_t& at(int operand, int i = 0) const {
    if (i >= size(operand)) refuse("with so few operands");
    return registers[instruction->operands[operand][i]];
  }
  uint32_t word(int operand, int i = 0) const { return uint32_t(at(operand, i)); }

  // The sum in [a + b]. In the shared state space, one that fits in 32 bits is an offset.
  char* address(int operand, bool is_shared) const;
  char* address(int operand) const { return address(operand, has("shared")); }
  // For an .aligned instruction, which all lanes must reach at the same place.
  Meeting aligned() const { return {instruction, whole_warp, site, code}; }
  void refuse(const char* form) const;  // as something that the emulator lacks
  void require(bool condition, const char* rule) const {
    if (!condition) fault(instruction->name + " is misused at " + describe(aligned()), rule);
  }
};

inline constexpr int chunk_bytes = 16;  // the unit of every copy, and a row for ldmatrix

// TMA and wgmma swizzle by address: bits 7 to 9 are xored into bits 4 to 6, or fewer of them for a
// swizzle of less than 128 bytes.
inline char* swizzled(size_t address, size_t swizzle_bytes) {
  return static_cast<char*>(
      __cvta_shared_to_generic(address ^ (address >> 3 & (swizzle_bytes - 16))));
}

}  // namespace flash::emulated
