// What `make judge` and `make exercise` share: building someone's file into a worker, running it,
// and giving the verdict. They run in the repository's root, with judge.mk's JUDGE_ variables set.
#pragma once
#include <functional>

#include "support/common/json.h"
#include "support/judge/worker.h"

namespace flash_judge {

std::string temporary(const std::string& name);  // a path in a folder that is deleted at exit
std::string read_file(const std::string& path);
void write_file(const std::string& path, std::string_view contents);
std::string quoted(const std::string& word);   // for the shell
bool shell(const std::string& command);        // says whether it succeeded
std::string setting(const std::string& name);  // JUDGE_name, from the environment

// As build.sh does. Returns why it failed, or nothing.
std::string build(const std::string& source, const std::string& program, const std::string& compile,
                  const std::string& link);

// Runs a worker, which fills in `job`: a Report, or something of that size that extends one.
// Returns what it printed if it `is_quiet`, and otherwise lets that through.
std::string run_worker(const std::string& program, Report& job, size_t size, bool is_quiet = false);

void print(const auto&... parts) { std::puts(flash::concat(parts...).c_str()); }
void print_failure(const Report& report, const std::string& detail = "");
void add_verdict(flash::Json& json, const Report& report);

// The body of a `main`. `grade` says whether the file passed, or throws if it cannot be graded.
// With --json, all text goes to stderr, and stdout gets what `describe` returns.
int conclude(const flash::Texts& options, const std::function<bool()>& grade,
             const std::function<flash::Json(bool passed, const std::string& error)>& describe);

}  // namespace flash_judge
