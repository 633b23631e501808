// The ladder: one problem on each step from simple.cu to the library, each with one more idea.
#pragma once
#include "support/cli/measure.h"

namespace flash::cli {

struct Rung {
  std::string file, idea;
  std::string skipped;  // why, or nothing
  Result result;
};

// The options of --ladder's own run: the library on the GPU, or else on the emulator and small.
Options for_ladder(Options options);

// Whether an ordinary run ends with the ladder, which it does only where that is quick.
bool ends_with_ladder(const AttentionWorkload& w, const Result& library, const Options& options);

// The steps run where the library did, whose result is the last rung.
std::vector<Rung> climb(AttentionWorkload& w, const Result& library, const Options& options);

}  // namespace flash::cli
