// A worker is a program that holds someone's code and runs trials on it. It keeps a Report up to
// date, in a file that it maps, so that a crash, a hang or a call of exit() ends in a verdict too.
#pragma once
#include "support/common/text.h"

namespace flash_judge {

// A Report lives in a file, so it holds its text in arrays.
template <size_t Size>
void set_text(char (&to)[Size], const std::string& text) {
  to[text.copy(to, Size - 1)] = 0;
}

struct Report {
  enum State : uint8_t {
    running,
    passed,
    failed,
    refused,  // it gave up without a result, as a kernel does for a head size that it lacks
    timed_out,
    unsupported  // it needs something that the emulator lacks
  };

  int time_limit = 0;  // the seconds of CPU time that a trial may take
  State state = running;
  int trials_passed = 0;
  char trial[100] = {}, size[100] = {}, fault[2000] = {}, cause[1000] = {};
  const void* last_instruction = nullptr;  // of a kernel on the emulator

  void end(const std::string& what, const std::string& why, State how = failed) {
    set_text(fault, what);
    set_text(cause, why);
    state = how;
  }
  std::string trial_line() const { return size[0] ? flash::padded(trial, 32) + size : trial; }
};

Report& report();

void begin_trial(const std::string& name, const std::string& size = "");
void finish_trials();
[[noreturn]] void fail(const std::string& fault, const std::string& cause,
                       Report::State state = Report::failed);

// Allows that many times the time limit from now on, or any time at all if it is 0.
void set_watchdog(int limits);

}  // namespace flash_judge
