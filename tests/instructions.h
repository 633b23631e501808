// instructions.cu runs each PTX instruction that the emulator has, on random operands. It is built
// both for the GPU and for the emulator, so that the two can be compared.
#pragma once
#include <cstdint>
#include <vector>

namespace flash {

// What the threads of a warpgroup got from one instruction.
struct InstructionResult {
  int line;         // in instructions.cu, or 0 after a block's last result
  float tolerance;  // if it is not 0, the words are floats from an approximate instruction
  uint32_t words[128];
};

namespace gpu {
std::vector<InstructionResult> run_instructions(int blocks);
}
namespace emulated {
std::vector<InstructionResult> run_instructions(int blocks);
}

}  // namespace flash
