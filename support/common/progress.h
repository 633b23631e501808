// How the back ends on the host tell the command line how far a long pass has come. The listener
// belongs to the thread that made the call, so the other threads' reports go unheard.
#pragma once

namespace flash {

inline thread_local void (*progress_listener)(double share) = nullptr;

inline void report_progress(double share) {
  if (progress_listener) progress_listener(share);
}

}  // namespace flash
