// flash: make or load the inputs, run, check, time and report.     ./flash --seq 8192 --causal
#include <csignal>
#include <cstdio>

#include "cli/files.h"
#include "cli/measure.h"
#include "cli/options.h"
#include "cli/report.h"

namespace flash::cli {
namespace {

void print(const std::string& text) {
  if (std::fputs(text.c_str(), stdout) >= 0 && std::fflush(stdout) == 0) return;
  throw Failure(Exit::machine_error, "cannot write the report to stdout");
}

void require_pass(const Report& report) {
  if (!report.failure().empty()) throw Failure(Exit::check_failed, report.failure());
}

// A dry run comes first, so that what is invalid or too large is refused before it is allocated.
template <class AnyJob>
AnyJob make_job(const Options& options, Form& form) {
  AnyJob dry = {Memory(true)}, job = {Memory()};
  load(dry, form, options);
  admit(dry, options.show_mask ? Backend::cpu : options.backend);
  load(job, form, options);
  return job;
}

template <class AnyJob>
void run_once(const Options& options) {
  Form form;
  auto job = make_job<AnyJob>(options, form);
  if (!options.out.empty()) prepare_output(options.out);
  const Plan chosen = plan(job, options.backend);
  Report report = describe(job, options.mask);
  report.results.push_back(measure(job, chosen, options.iters));
  if (!options.out.empty()) save(job, form, options.out);

  // So that the files people read first are always among the files they ran.
  if (options.backend == Backend::automatic && chosen.backend == Backend::hopper && !options.json) {
    Plan beside = plan(job, Backend::cuda);
    beside.reason = "flash.cu and backward.cu, for comparison";
    if (beside.status) report.results.push_back(measure(job, beside, options.iters));
  }
  print(options.json ? report_json(report) : report_text(report));
  require_pass(report);
}

template <class AnyJob>
void sweep(Options options) {
  constexpr int shortest = 128;
  constexpr double effort = default_effort / 10;
  // Without --seq, a rung drops out before it gets tedious.
  const double patience_ms = options.seq ? INFINITY : 500;
  const int longest = options.seq.value_or(options.op == Op::attention ? 16384 : 4096);
  std::vector<Backend> rungs = {Backend::cpu, Backend::cuda, Backend::hopper};
  if (options.backend != Backend::automatic) rungs = {options.backend};

  std::vector<Report> reports;
  for (int seq = shortest; !rungs.empty() && seq / 2 < longest; seq *= 2) {
    options.seq = std::min(seq, longest);
    Form form;
    auto job = make_job<AnyJob>(options, form);
    reports.push_back(describe(job, options.mask));
    for (const Backend rung : std::exchange(rungs, {})) {
      const Plan chosen = plan(job, rung);
      if (!chosen.status) continue;
      const Result& result =
          reports.back().results.emplace_back(measure(job, chosen, options.iters, effort));
      if (result.checked_ms < patience_ms) rungs.push_back(rung);
    }
  }
  print(options.json ? sweep_json(reports) : sweep_text(reports));
  for (const Report& report : reports) require_pass(report);
}

void obey(const Options& options) {
  const bool softmax = options.op == Op::softmax;
  if (options.help) return print(help_text());
  if (options.version) return print(concat("flash ", version, "\n"));
  if (options.show_mask) {
    Form form;
    return print(mask_picture(make_job<AttentionJob>(options, form).p, options.json));
  }
  if (options.sweep) return softmax ? sweep<SoftmaxJob>(options) : sweep<AttentionJob>(options);
  return softmax ? run_once<SoftmaxJob>(options) : run_once<AttentionJob>(options);
}

// An error is one line, whatever a path or a flag that it quotes may hold.
int complain(Exit exit, std::string message) {
  std::ranges::replace_if(message, [](unsigned char c) { return c < ' '; }, '?');
  std::fprintf(stderr, "flash: %s\n", message.c_str());
  return int(exit);
}

}  // namespace
}  // namespace flash::cli

int main(int argc, char** argv) {
  using namespace flash::cli;
  std::signal(SIGXFSZ, SIG_IGN);  // a file-size limit is then an error like a full disk
  try {
    obey(parse_options(std::vector<std::string_view>(argv + std::min(argc, 1), argv + argc)));
    return int(Exit::passed);
  } catch (const Failure& failure) {
    return complain(failure.exit, failure.what());
  } catch (const std::bad_alloc&) {
    return complain(Exit::machine_error, "not enough memory: make the problem smaller");
  } catch (const std::exception& error) {
    return complain(Exit::machine_error, error.what());
  }
}
