// The `main` of a worker that holds a kernel: it runs the trials that its Job chooses.
#include "support/judge/job.h"

#include <optional>

#include "support/common/numbers.h"

namespace flash_judge {
namespace {

using flash::concat, flash::Trial;

Job& job() { return static_cast<Job&>(report()); }

// A contiguous [heads, seq, columns] on the device, and for an output its copy on the host.
struct Array {
  // Outputs start as this, which is a NaN in every dtype, and not the NaN of unwritten scratch.
  static constexpr uint16_t unwritten = 0x7fc1;

  const Trial& trial;
  const char* name;
  bool is_input = false;
  int64_t columns = trial.kernel.dim;
  flash::Dtype dtype = trial.kernel.dtype;
  size_t elements = columns * trial.heads * trial.seq, step = size_of(dtype) / sizeof unwritten;
  void* device = allocate(name, elements, size_of(dtype), is_input);
  std::vector<uint16_t> host;

  void fill(const std::vector<std::byte>& bytes) const { copy(device, bytes.data(), bytes.size()); }

  void clear() {
    host.assign(elements * step, unwritten);
    copy(device, host.data(), host.size() * sizeof unwritten);
  }

  // If the kernel may leave it out, and does, this returns a null candidate.
  flash::Candidate download(bool is_optional = false) {
    copy(host.data(), device, host.size() * sizeof unwritten);
    const bool is_untouched = size_t(std::ranges::count(host, unwritten)) == host.size();
    if (is_untouched && is_optional) return {};
    for (size_t n = 0; n < elements; ++n) {
      if (host[n * step] != unwritten || host[n * step + step - 1] != unwritten) continue;
      const size_t row = n / columns;
      fail(concat(name, " was not written at head ", row / trial.seq, ", row ", row % trial.seq,
                  ", column ", n % columns),
           "Every element must be stored, in every call. Round the grid up, so that it covers "
           "every row of every head. Outputs start as NaN, so clear one before you add to it.",
           is_untouched && name == std::string("o") ? Report::refused : Report::failed);
    }
    return {{host.data(), 0, trial.seq * columns, columns, 1}, dtype};
  }
};

struct Arrays {
  explicit Arrays(const Trial& shape) : trial(shape) {}

  Trial trial;
  Array q = {trial, "q", true}, k = {trial, "k", true}, v = {trial, "v", true};
  Array d_o = {trial, "d_o", true}, o = {trial, "o"};
  Array lse = {trial, "lse", false, 1, flash::Dtype::fp32};
  Array dq = {trial, "dq"}, dk = {trial, "dk"}, dv = {trial, "dv"};
};

void run_pass(const flash::TrialData& data, Arrays& a, bool backward, Measures* measures) {
  const Trial& trial = data.trial;
  job().in_backward = backward;
  for (Array* output : backward ? std::vector{&a.dq, &a.dk, &a.dv} : std::vector{&a.o, &a.lse}) {
    output->clear();
  }
  const Arguments arguments = {a.q.device,    a.k.device,   a.v.device,  a.o.device,
                               a.lse.device,  a.d_o.device, a.dq.device, a.dk.device,
                               a.dv.device,   trial.heads,  trial.seq,   trial.kernel.dim,
                               trial.scale(), trial.causal};
  set_watchdog(trial.tags & Trial::is_long ? 10 : 1);
  const std::string suspicion = run(backward, arguments, measures);
  set_watchdog(0);

  std::array<flash::Candidate, 5> results = {a.o.download(), a.lse.download(!job().needs_lse)};
  job().needs_lse = results[1].view.data;
  if (backward)
    results = {results[0], results[1], a.dq.download(), a.dk.download(), a.dv.download()};
  const auto [fault, cause] = data.judge(results);
  if (fault.empty()) return;
  const bool has_nan = fault.find("off by inf") != fault.npos;
  fail(fault, has_nan && !suspicion.empty() ? suspicion + " Or else: " + cause : cause);
}

void run_trial(const Trial& trial, Arrays& arrays) {
  const flash::TrialData data(trial);
  arrays.q.fill(data.q);
  arrays.k.fill(data.k);
  arrays.v.fill(data.v);
  arrays.d_o.fill(data.d_o);
  const bool is_measured = trial.tags & (job().on_gpu ? Trial::timed : Trial::counted);
  for (int pass = 0; pass < job().passes; ++pass) {
    // The calls that are timed come after a first one, and their results are judged as its are.
    if (is_measured && job().on_gpu) run_pass(data, arrays, pass == 1, nullptr);
    run_pass(data, arrays, pass == 1, is_measured ? &job().measures[trial.causal][pass] : nullptr);
  }
}

}  // namespace
}  // namespace flash_judge

int main() {
  using namespace flash_judge;
  job().found = kernel;
  const std::vector<Trial> trials = job().trials();
  std::optional<Arrays> arrays;
  for (size_t n = 0; n < trials.size(); ++n) {
    if ((job().chosen >> n & 1) == 0) continue;
    const Trial& trial = trials[n];
    begin_trial(trial.name, concat("heads ", trial.heads, ", seq ", trial.seq));
    set_watchdog(0);
    if (!arrays || !(trial.tags & Trial::refills)) arrays.emplace(trial);
    run_trial(trial, *arrays);
  }
  finish_trials();
}
