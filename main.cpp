// flash: make or load the inputs, run, check, time and report.     ./flash --seq 8192 --causal
#include <csignal>
#include <utility>

#include "support/cli/ladder.h"
#include "support/cli/load.h"
#include "support/cli/measure.h"
#include "support/cli/options.h"
#include "support/cli/report.h"
#include "support/cli/staged.h"

namespace flash::cli {
namespace {

void print(const std::string& text) {
  show_progress("");
  if (std::fputs(text.c_str(), stdout) >= 0 && std::fflush(stdout) == 0) return;
  give_up("cannot write the report to stdout");
}

void require_pass(const Report& report) {
  if (!failure_of(report).empty()) throw Failure(Exit::check_failed, failure_of(report));
}

template <class AnyWorkload>
void run_once(const Options& options) {
  const Plan chosen = admit<AnyWorkload>(options);
  AnyWorkload w;
  const Loaded loaded = load(w, options);
  if (options.show_mask) return print(mask_text(as_attention(w.p), options));

  Report report = {as_attention(w.p), {}, loaded.notes};
  report.results = {options.check.empty()
                        ? measure(w, chosen, options.iters, default_effort)
                        : judge(w, loaded.candidates, options.sample ? default_effort : INFINITY)};
  if (!options.out.empty()) save(w.slots(), loaded.form, options.out);

  if constexpr (is_attention<decltype(w.p)>) {
    const Result& library = report.results[0];
    if (options.ladder || ends_with_ladder(w, library, options))
      report.ladder = climb(w, library, options);
  }
  print(report_text(report, options));
  require_pass(report);
}

// A sweep's shorter lengths have the first keys of the same documents.
std::vector<int> cut_short(const std::vector<int>& docs, int keys) {
  std::vector<int> kept;
  for (size_t n = 0; n < docs.size() && keys > 0; keys -= docs[n++]) {
    kept.push_back(std::min(docs[n], keys));
  }
  return kept;
}

// Doubles the length, up to --seq. A back end drops out once it is slow, but if --seq was given,
// the fastest one goes all the way.
template <class AnyWorkload>
void sweep(Options options) {
  constexpr int shortest = 128;
  constexpr double effort = default_effort / 10, slow_ms = 500;
  const bool all_the_way = options.seq.has_value();
  const int longest = options.seq.value_or(options.op == Op::attention ? 16384 : 4096);
  if (all_the_way) admit<AnyWorkload>(options);
  std::vector<Backend> backends = {Backend::cpu, Backend::cuda, Backend::hopper};  // slowest first
  if (options.backend != Backend::automatic) {
    backends = {options.backend};
  } else if (is_gpu(Backend::simple)) {  // its time on the emulator would compare with nothing
    backends.insert(backends.begin() + 1, Backend::simple);
  }

  const std::vector<int> docs = options.mask_sizes.docs;
  if (options.seq || options.seq_k) require_docs_fit(docs, options.seq_k.value_or(longest));

  std::vector<Report> reports;
  for (int seq = 0; !backends.empty() && seq < longest;) {
    options.seq = seq = std::min(std::max(2 * seq, shortest), longest);
    options.mask_sizes.docs = cut_short(docs, options.seq_k.value_or(seq));
    admit<AnyWorkload>(options);
    AnyWorkload w;
    load(w, options);
    std::vector<Result> results;
    for (const Backend backend : std::exchange(backends, {})) {
      const Plan chosen = plan(w, backend);
      if (chosen.status) results.push_back(measure(w, chosen, options.iters, effort));
    }
    for (const Result& r : results) {
      const bool stays = all_the_way && &r == &results.back();
      const bool fast = r.plan.backend == Backend::cuda || r.plan.backend == Backend::hopper ||
                        r.forward.median_ms + r.backward.median_ms <= slow_ms;
      if (stays || fast) backends.push_back(r.plan.backend);
    }
    reports.push_back({as_attention(w.p), results});
  }
  print(sweep_text(reports, options));
  for (const Report& report : reports) require_pass(report);
}

void run(const Options& options) {
  if (options.help) return print(help_text());
  if (options.version) return print(concat("flash ", version, "\n"));
  if (options.ladder) return run_once<AttentionWorkload>(for_ladder(options));
  if (options.op == Op::softmax) {
    return options.sweep ? sweep<SoftmaxWorkload>(options) : run_once<SoftmaxWorkload>(options);
  }
  return options.sweep ? sweep<AttentionWorkload>(options) : run_once<AttentionWorkload>(options);
}

int print_error(Exit exit, const std::string& message) {
  print_message(message);
  return int(exit);
}

}  // namespace
}  // namespace flash::cli

int main(int argc, char** argv) {
  using namespace flash;
  using namespace flash::cli;
  std::signal(SIGXFSZ, SIG_IGN);  // a file-size limit is then an error like a full disk
  try {
    run(parse_options(Texts(argv + std::min(argc, 1), argv + argc)));
    return int(Exit::passed);
  } catch (const Failure& failure) {
    return print_error(failure.exit, failure.what());
  } catch (const std::bad_alloc&) {
    return print_error(Exit::machine_error, "not enough memory: make the problem smaller");
  } catch (const std::exception& error) {
    return print_error(Exit::machine_error, error.what());
  }
}
