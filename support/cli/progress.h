// On a terminal, one line of stderr names the step that is running. After a second it also shows
// how much of the step is done.
#pragma once
#include <chrono>

#include "support/common/progress.h"
#include "support/common/text.h"

namespace flash::cli {

struct Progress {
  using Clock = std::chrono::steady_clock;
  std::string name;
  Clock::time_point next_update;
  int runs = 1, runs_begun = 0;  // when a pass is repeated, `show_share` is about one run
  int kernel = 1;                // the emulator counts from 0 again for each kernel of a pass
  double share = 0;
};
inline Progress progress;

// One thread at a time may call this, as often as it likes.
inline void show_share(double share) {
  if (share == 0 && progress.share > 0) progress.kernel++;
  progress.share = share;
  if (Progress::Clock::now() < progress.next_update) return;
  progress.next_update = Progress::Clock::now() + std::chrono::milliseconds(200);
  const int percent =
      std::min(int(100 * (std::max(progress.runs_begun - 1, 0) + share) / progress.runs), 99);
  show_progress(concat(progress.name,
                       progress.kernel > 1 ? concat(", kernel ", progress.kernel) : "", ": ",
                       percent, "%"));
}

inline void start_step(const std::string& name, int runs = 1) {
  progress = {name, Progress::Clock::now() + std::chrono::seconds(1), runs};
  progress_listener = isatty(STDERR_FILENO) ? show_share : nullptr;
  show_progress(name);
}

inline void start_run() {
  progress.runs_begun++;
  progress.kernel = 1;
  show_share(progress.share = 0);
}

}  // namespace flash::cli
