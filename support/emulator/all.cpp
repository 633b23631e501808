// The Makefile compiles the emulator as one unit, which takes half as long as its files one by one.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "support/emulator/copies.cpp"
#include "support/emulator/decode.cpp"
#include "support/emulator/fiber.cpp"
#include "support/emulator/machine.cpp"
#include "support/emulator/matrices.cpp"
#include "support/emulator/memory.cpp"
#include "support/emulator/scalar.cpp"
#include "support/emulator/warps.cpp"
// NOLINTEND(bugprone-suspicious-include)
