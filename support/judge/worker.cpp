// Before anything else runs, a worker splits in two: the child goes on to `main`, and the parent
// waits to explain a sudden end.
#include "support/judge/worker.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>

#include "support/emulator/monitor.h"

namespace flash_judge {
namespace {

using flash::concat;

Report* mapped = nullptr;

void end_trial() {
  if (!mapped->trial[0]) return;
  std::printf("  ok    %s\n", mapped->trial_line().c_str());
  ++mapped->trials_passed;
  mapped->trial[0] = mapped->size[0] = 0;
}

[[noreturn]] void explain_sudden_end(int status) {
  const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  const void* instruction = mapped->last_instruction;
  const std::string line = instruction ? flash::emulated::source_line(instruction) : "";
  const std::string where = line.empty() ? "" : "; it was last seen at " + line;
  if (signal == SIGPROF || signal == SIGALRM) {
    fail(concat("It did not finish in ", mapped->time_limit, " s", where),
         "A loop never ends (doubling 0 gives 0), or a thread waits for another block.",
         Report::timed_out);
  }
  if (signal == 0) {
    fail(concat("It called exit(", WEXITSTATUS(status), ")", where),
         "One of its own checks failed. Any message from it is above.", Report::refused);
  }
  if (signal == SIGABRT) {
    fail("It aborted" + where,
         "An assert failed, an exception was thrown, or memory was overrun. Its message is above.",
         Report::refused);
  }
  fail(concat("It crashed (", strsignal(signal), ")", where),
       signal == SIGFPE ? "An integer is divided by zero."
                        : "A bad pointer, an overrun of a local array, or endless recursion.");
}

[[gnu::constructor(101)]] void supervise() {
  const char* path = std::getenv("FLASH_REPORT");
  const int file = open(path ? path : "", O_RDWR);
  void* memory =
      mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  const pid_t child = memory == MAP_FAILED ? -1 : fork();
  if (child < 0) {
    std::perror("The trials cannot start");
    _exit(2);
  }
  mapped = static_cast<Report*>(memory);
  std::setvbuf(stdout, nullptr, _IONBF, 0);  // the child may end at any moment
  if (child == 0) {
    flash::emulated::last_instruction = &mapped->last_instruction;
    return set_watchdog(1);
  }
  int status = 0;
  waitpid(child, &status, 0);
  if (mapped->state == Report::running) explain_sudden_end(status);
  _exit(0);
}

}  // namespace

Report& report() { return *mapped; }

void begin_trial(const std::string& name, const std::string& size) {
  end_trial();
  set_text(mapped->trial, name);
  set_text(mapped->size, size);
  set_watchdog(1);
}

void finish_trials() {
  end_trial();
  mapped->state = Report::passed;
}

void fail(const std::string& fault, const std::string& cause, Report::State state) {
  mapped->end(fault, cause, state);
  _exit(0);
}

// The limit is on CPU time, so that a busy machine fails nobody. The alarm catches a long sleep.
void set_watchdog(int limits) {
  const int seconds = limits * mapped->time_limit;
  const itimerval limit = {{}, {seconds, 0}};
  setitimer(ITIMER_PROF, &limit, nullptr);
  alarm(20 * seconds);
}

}  // namespace flash_judge
