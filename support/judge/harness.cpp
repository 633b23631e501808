#include "support/judge/harness.h"

#include <fcntl.h>

#include <filesystem>
#include <fstream>

namespace flash_judge {

using flash::concat, flash::give_up;

std::string temporary(const std::string& name) {
  static const struct Folder {
    std::string path = std::filesystem::temp_directory_path() / "flash-XXXXXX";
    bool exists = mkdtemp(path.data());
    ~Folder() { std::filesystem::remove_all(path); }
  } folder;
  if (!folder.exists) give_up("cannot make the folder ", folder.path);
  return folder.path + "/" + name;
}

std::string read_file(const std::string& path) { return concat(std::ifstream(path).rdbuf()); }

void write_file(const std::string& path, std::string_view contents) {
  if (!(std::ofstream(path) << contents << std::flush)) give_up("cannot write ", path);
}

std::string quoted(const std::string& word) {
  std::string text = "'";
  for (const char c : word) text += c == '\'' ? "'\\''" : std::string(1, c);
  return text + "'";
}

bool shell(const std::string& command) {
  const int status = std::system(command.c_str());  // NOLINT(bugprone-command-processor)
  if (WIFSIGNALED(status)) give_up("interrupted");
  return status == 0;
}

std::string setting(const std::string& name) {
  const char* value = std::getenv(("JUDGE_" + name).c_str());
  if (!value) give_up("this program must be run by make");
  return value;
}

std::string build(const std::string& source, const std::string& program, const std::string& compile,
                  const std::string& link) {
  std::string command = "support/judge/build.sh";
  for (const std::string& word : {source, program, compile, link}) command += " " + quoted(word);
  const std::string why = program + ".why";
  return shell(command + " > " + quoted(why)) ? "" : read_file(why);
}

std::string run_worker(const std::string& program, Report& job, size_t size, bool is_quiet) {
  const std::string path = concat(program, ".", &job);  // several may run at once
  write_file(path, {reinterpret_cast<char*>(&job), size});
  const std::string log = path + ".log";
  shell(concat("ulimit -c 0; ASAN_OPTIONS=abort_on_error=1 UBSAN_OPTIONS=abort_on_error=1 ",
               "FLASH_REPORT=", quoted(path), " ", quoted(program), " < /dev/null",
               is_quiet ? " > " + quoted(log) + " 2>&1" : ""));
  read_file(path).copy(reinterpret_cast<char*>(&job), size);
  if (job.state == Report::running) give_up("the trials did not start. ", read_file(log));
  return read_file(log);
}

void print_failure(const Report& report, const std::string& detail) {
  if (report.trial[0]) print("  FAIL  ", report.trial_line(), detail);
  print("\n", report.fault, ".\nLikely cause: ", report.cause);
}

void add_verdict(flash::Json& json, const Report& report) {
  json.add("trials_passed", report.trials_passed).add("trial", report.trial);
  json.add("fault", report.fault).add("cause", report.cause);
}

int conclude(const flash::Texts& options, const std::function<bool()>& grade,
             const std::function<flash::Json(bool passed, const std::string& error)>& describe) {
  std::setvbuf(stdout, nullptr, _IONBF, 0);  // workers print too
  const bool as_json = std::ranges::count(options, "--json") > 0;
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
