// What `make judge` and `make exercise` share: building someone's file into a worker, running it,
// and giving the verdict. They run in the repository's root, with judge.mk's JUDGE_ variables set.
#pragma once
#include <functional>
#include <span>

#include "support/common/json.h"
#include "support/judge/worker.h"

namespace flash_judge {

std::string read_file(const std::string& path);
void write_file(const std::string& path, std::string_view contents);
std::string quoted(const std::string& word);  // for the shell
bool shell(const std::string& command);       // says whether it succeeded

// A temporary folder.
class Workspace {
 public:
  Workspace();
  Workspace(const Workspace&) = delete;
  ~Workspace();
  std::string operator/(const std::string& name) const { return folder_ + "/" + name; }

 private:
  std::string folder_;
};

std::string setting(const std::string& name);  // JUDGE_name, from the environment

// Builds `program`, and program.o on the way, with two commands that may use $source and $object.
// Returns why it failed, or nothing.
std::string build(const std::string& source, const std::string& program, const std::string& compile,
                  const std::string& link);

// Runs a worker, whose `report` (which may be larger than a Report) comes back filled in. Its
// output goes to the file `log`, if there is one.
void run_worker(const std::string& program, std::span<std::byte> report, const std::string& log);
template <class Job>
Job run_worker(const std::string& program, Job job, const std::string& log = "") {
  run_worker(program, std::as_writable_bytes(std::span(&job, 1)), log);
  return job;
}

void print(const auto&... parts) { std::puts(flash::concat(parts...).c_str()); }
void print_failure(const Report& report, const std::string& detail = "");
void add_verdict(flash::Json& json, const Report& report);

// The body of a `main`. `grade` says whether the file passed, or throws if it cannot be graded.
// With `as_json`, all text goes to stderr, and stdout gets what `describe` returns.
int conclude(bool as_json, const std::function<bool()>& grade,
             const std::function<flash::Json(bool passed, const std::string& error)>& describe);

}  // namespace flash_judge
