// Builds a workload from the flags alone, with random inputs, or from the files in --in. Every
// refusal names the file, the cause and the fix.
#pragma once
#include "support/check/check.h"
#include "support/cli/folder.h"
#include "support/cli/options.h"

namespace flash::cli {

struct Loaded {
  Form form;
  std::vector<Candidate> candidates;  // the files of --check, one for each output's slot
  Texts notes;                        // for the report
};

// With a dry Memory, these read only the files' headers.
Loaded load(AttentionWorkload& w, const Options& options);
Loaded load(SoftmaxWorkload& w, const Options& options);

}  // namespace flash::cli
