// Judges a CUDA file: on the emulator, and then on the GPU if there is one. docs/judge.md is the
// manual.
#pragma once
#include "support/judge/harness.h"

namespace flash_judge {

struct Judge {
  bool is_exercise = false;  // then it must write LSE, and is spared no trial

  // Prints as it goes, and says whether the file passed. Throws if it cannot be judged.
  bool judge(const std::string& source, const flash::Texts& words);
  flash::Json json(bool passed, const std::string& error) const;

  std::optional<flash::Json> emulator, gpu;  // what each run found
  Report last;                               // the last run's verdict
};

}  // namespace flash_judge
