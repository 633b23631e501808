// exercise FILE [--solution] [--json] [THE JUDGE'S OPTIONS]: builds one exercise and grades it. It
// exits with 0 if the exercise passed, 1 if it failed, and 2 if it could not be graded.
#include <filesystem>
#include <iterator>
#include <map>

#include "exercises/grader/trials.h"
#include "support/judge/judge.h"

namespace exercises {
namespace {

using namespace flash_judge;
using flash::refuse, flash::Texts;

// These are whole CUDA files, which the judge grades with these options.
const std::map<int, std::string> judged = {
    {12,
     "--dim 32 --passes forward --forward-budget 350000 --causal-budget 75 --sector-budget 26000"},
    {13, "--dim 32 --passes both --backward-budget 700000 --causal-budget 80"},
    {14,
     "--dim 64 --passes forward --forward-budget 350000 --causal-budget 75 --conflict-budget 0 "
     "--barrier-budget 24 --needs-mma --needs-prefetch"},
    {15, "--dim 64 --passes forward --barrier-budget 2 --needs-prefetch"},
    {16, "--dim 16 --passes both --softcap 2"}};

// The others have a `main`, which calls their grader.
Report run_grader(const std::string& source) {
  const bool is_kernel = source.ends_with(".cu");
  const std::string answer = temporary("answer");
  const std::string compile = setting(is_kernel ? "EMULATOR_COMPILE" : "ANSWER_COMPILE");
  const std::string error = build(source, answer, compile, setting("ANSWER_LINK"));
  if (!error.empty()) refuse(error);
  shell(concat("nm -S -t d ", quoted(answer + ".o"), " | awk '$3 ~ /^[bBdDuV]$/ { n += $2 } ",
               "END { print n + 0 }' > ", quoted(temporary("static"))));
  Attempt report = {{.time_limit = 5}, std::stol(read_file(temporary("static")))};
  run_worker(answer, report, sizeof report);
  if (report.state == Report::unsupported) refuse(report.fault);
  if (report.state != Report::passed) print_failure(report);
  if (!is_kernel && std::string(report.fault).starts_with("It crashed")) {
    print("Add SANITIZE=1 to find the line.");
  }
  return report;
}

struct Exercise {
  std::string source;
  Texts options;
  std::string name = std::filesystem::path(source).filename();
  int number = int(std::strtol(name.c_str(), nullptr, 10));
  Judge judge = {.is_exercise = true};

  bool grade() {
    if (source.empty()) {
      shell("ls exercises | grep '^[0-9]'");
      refuse("Say which exercise, as in: make exercise N=3");
    }
    const bool is_solution = std::erase(options, "--solution") > 0;
    print(source, is_solution ? ", with its solution" : "");
    if (is_solution && !shell(concat("exercises/grader/solve.sh ", quoted(source), " > ",
                                     quoted(temporary(name))))) {
      refuse("There is no solution to exercise ", number, " in this copy.");
    }
    if (is_solution) source = temporary(name);

    bool passed = false;
    if (judged.contains(number)) {
      std::istringstream required(judged.at(number));
      options.insert(options.end(), std::istream_iterator<std::string>(required), {});
      passed = judge.judge(source, options);
    } else {
      judge.last = run_grader(source);
      passed = judge.last.state == Report::passed;
    }
    if (!passed) print("There is a hint at the end of the exercise.");
    return passed;
  }

  flash::Json json(bool passed, const std::string& error) const {
    flash::Json json = flash::Json().add("exercise", number ? std::optional(number) : std::nullopt);
    add_verdict(json.add("passed", passed).add("error", error), judge.last);
    const auto of_judge = std::optional(judge.json(passed, error));
    return json.add("judge", judged.contains(number) ? of_judge : std::nullopt);
  }
};

}  // namespace
}  // namespace exercises

int main(int argc, char** argv) {
  exercises::Exercise exercise = {argc > 1 ? argv[1] : "", {argv + std::min(argc, 2), argv + argc}};
  return flash_judge::conclude(
      exercise.options, [&] { return exercise.grade(); },
      [&](bool passed, const std::string& error) { return exercise.json(passed, error); });
}
