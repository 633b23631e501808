// The Makefile compiles this folder as one unit. Each file also compiles alone, but each would then
// pay for the standard headers again, which takes three times as long in all.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "support/cli/folder.cpp"
#include "support/cli/ladder.cpp"
#include "support/cli/load.cpp"
#include "support/cli/machine.cpp"
#include "support/cli/measure.cpp"
#include "support/cli/npy.cpp"
#include "support/cli/options.cpp"
#include "support/cli/report.cpp"
#include "support/cli/show_mask.cpp"
#include "support/cli/tensor.cpp"
#include "support/cli/workload.cpp"
// NOLINTEND(bugprone-suspicious-include)
