#include "support/judge/harness.h"

#include <fcntl.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <fstream>

namespace flash_judge {

using flash::concat;

std::string read_file(const std::string& path) {
  const std::ifstream file(path);
  return concat(file.rdbuf());
}

void write_file(const std::string& path, std::string_view contents) {
  if (!(std::ofstream(path) << contents << std::flush)) flash::give_up("cannot write ", path);
}

std::string quoted(const std::string& word) {
  std::string text = "'";
  for (const char c : word) text += c == '\'' ? "'\\''" : std::string(1, c);
  return text + "'";
}

bool shell(const std::string& command) {
  const int status = std::system(command.c_str());  // NOLINT(bugprone-command-processor)
  if (WIFSIGNALED(status) && WTERMSIG(status) == SIGINT) flash::give_up("interrupted");
  return status == 0;
}

Workspace::Workspace() : folder_(std::filesystem::temp_directory_path() / "flash-XXXXXX") {
  if (!mkdtemp(folder_.data())) flash::give_up("cannot make the folder ", folder_);
}

Workspace::~Workspace() {
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

std::string setting(const std::string& name) {
  const char* value = std::getenv(("JUDGE_" + name).c_str());
  if (!value) flash::give_up("this program must be run by make");
  return value;
}

std::string build(const std::string& source, const std::string& program, const std::string& compile,
                  const std::string& link) {
  const std::string log = quoted(program + ".log");
  if (shell(concat("source=", quoted(source), " object=", quoted(program + ".o"),
                   "; export LC_ALL=C; { ", compile, " && ", link, " -o ", quoted(program),
                   "; } > ", log, " 2>&1"))) {
    return "";
  }
  shell(concat("LC_ALL=C sed -En -f support/judge/missing.sed ", log,
               " | sort -us -k1,1 | head -n 8 | paste -sd, - > ", quoted(program + ".missing")));
  std::string missing = read_file(program + ".missing");
  std::erase(missing, '\n');
  if (missing.find("<torch/") != missing.npos || missing.find("<ATen/") != missing.npos) {
    return concat("it includes PyTorch's", missing, ". Remove that and the functions that take ",
                  "tensors, or put them inside #ifdef TORCH_EXTENSION_NAME.");
  }
  if (!missing.empty()) return concat("the emulator does not have", missing, ".");
  shell(concat("head -n 40 ", log, " >&2"));
  return "it does not compile. The first errors are above.";
}

void run_worker(const std::string& program, std::span<std::byte> report, const std::string& log) {
  const std::string path = (log.empty() ? program : log) + ".report";
  write_file(path, {reinterpret_cast<const char*>(report.data()), report.size()});
  const bool ran = shell(concat("ulimit -c 0; export ASAN_OPTIONS=abort_on_error=1 ",
                                "UBSAN_OPTIONS=abort_on_error=1 FLASH_REPORT=", quoted(path),
                                "; exec ", quoted(program), " < /dev/null",
                                log.empty() ? "" : " > " + quoted(log) + " 2>&1"));
  if (!ran) flash::give_up("the trials did not start. ", read_file(log));
  read_file(path).copy(reinterpret_cast<char*>(report.data()), report.size());
}

void print_failure(const Report& report, const std::string& detail) {
  if (report.trial[0]) print("  FAIL  ", report.trial_line(), detail);
  print("\n", report.fault, ".\nLikely cause: ", report.cause);
}

void add_verdict(flash::Json& json, const Report& report) {
  json.add("trials_passed", report.trials_passed).add("trial", report.trial);
  json.add("fault", report.fault).add("cause", report.cause);
}

int conclude(bool as_json, const std::function<bool()>& grade,
             const std::function<flash::Json(bool passed, const std::string& error)>& describe) {
  std::setvbuf(stdout, nullptr, _IONBF, 0);  // workers print too
  const int result = as_json ? fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0) : -1;
  if (as_json) dup2(STDERR_FILENO, STDOUT_FILENO);
  bool passed = false;
  std::string error;
  try {
    passed = grade();
  } catch (const std::exception& failure) {
    error = failure.what();
    std::fprintf(stderr, "judge: %s\n", error.c_str());
  }
  if (as_json) dprintf(result, "%s\n", describe(passed, error).text().c_str());
  return passed ? 0 : error.empty() ? 1 : 2;
}

}  // namespace flash_judge
