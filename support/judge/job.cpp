// The `main` of a worker that holds a kernel: it runs the trials that its Job chooses.
#include "support/judge/job.h"

#include <cstring>
#include <optional>

#include "support/common/numbers.h"

namespace flash_judge {
namespace {

using flash::concat, flash::Trial;

Job& job() { return static_cast<Job&>(report()); }

// A contiguous [heads, seq, columns] on the device, and its copy on the host.
struct Array {
  // Outputs start as this: a NaN in every dtype, which neither arithmetic nor scratch memory gives.
  static constexpr uint16_t unwritten[2] = {0x7fa1, 0x7fa1};

  const Trial& trial;
  const char* name;
  bool is_input = false;
  int64_t columns = trial.kernel.dim;
  flash::Dtype dtype = trial.kernel.dtype;
  size_t elements = columns * trial.heads * trial.seq, size = size_of(dtype);
  void* device = allocate(name, elements, int(size), is_input);
  std::vector<std::byte> host = std::vector<std::byte>(elements * size);

  void clear() {
    for (size_t n = 0; n < elements; ++n) std::memcpy(&host[n * size], unwritten, size);
    copy(device, host.data(), host.size());
  }

  // If the kernel may leave this output out, and does, the candidate is null.
  flash::Candidate download(bool is_optional = false) {
    copy(host.data(), device, host.size());
    size_t gaps = 0, first = 0;
    for (size_t n = 0; n < elements; ++n) {
      if (std::memcmp(&host[n * size], unwritten, size) == 0 && gaps++ == 0) first = n;
    }
    if (gaps == 0) return {{host.data(), 0, trial.seq * columns, columns, 1}, dtype};
    if (gaps == elements && is_optional) return {};
    fail(concat(name, " was not written at head ", first / columns / trial.seq, ", row ",
                first / columns % trial.seq, ", column ", first % columns),
         "Every element must be stored, in every call. Round the grid up, so that it covers every "
         "row of every head.",
         gaps == elements && name == std::string("o") ? Report::refused : Report::failed);
  }
};

struct Arrays {
  Trial trial;
  Array q = {trial, "q", true}, k = {trial, "k", true}, v = {trial, "v", true};
  Array d_o = {trial, "d_o", true}, o = {trial, "o"};
  Array lse = {trial, "lse", false, 1, flash::Dtype::fp32};
  Array dq = {trial, "dq"}, dk = {trial, "dk"}, dv = {trial, "dv"};
};

void run_pass(const flash::TrialData& data, Arrays& a, bool backward, Measures* measures) {
  const Trial& trial = data.trial;
  const std::array inputs = {std::pair{&a.q, &data.q}, std::pair{&a.k, &data.k},
                             std::pair{&a.v, &data.v}, std::pair{&a.d_o, &data.d_o}};
  for (const auto& [input, bytes] : inputs) copy(input->device, bytes->data(), bytes->size());
  const auto outputs = backward ? std::vector{&a.dq, &a.dk, &a.dv} : std::vector{&a.o, &a.lse};
  for (Array* output : outputs) output->clear();
  const Arguments arguments = {a.q.device,    a.k.device,   a.v.device,  a.o.device,
                               a.lse.device,  a.d_o.device, a.dq.device, a.dk.device,
                               a.dv.device,   trial.heads,  trial.seq,   trial.kernel.dim,
                               trial.scale(), trial.causal};
  job().in_backward = backward;
  set_watchdog(trial.tags & Trial::is_long ? 10 : 1);
  std::string suspicion = run(backward, arguments, measures);
  set_watchdog(0);

  for (const auto& [input, bytes] : inputs) {
    copy(input->host.data(), input->device, bytes->size());
    if (input->host != *bytes) fail(concat("It changed ", input->name), "That is an input.");
  }
  std::array<flash::Candidate, 5> results = {a.o.download(), a.lse.download(!job().needs_lse)};
  job().needs_lse = results[1].view.data;
  if (backward)
    std::ranges::transform(outputs, &results[2], [](Array* x) { return x->download(); });
  const auto [fault, cause] = data.judge(results);
  if (fault.empty()) return;
  if (suspicion.empty() && job().trials_passed == 0) {
    suspicion = "Outputs and new memory start as NaN, so clear whatever you add to.";
  }
  const bool has_nan = fault.find("off by inf") != fault.npos;
  fail(fault, has_nan && !suspicion.empty() ? suspicion + " Or else: " + cause : cause);
}

}  // namespace
}  // namespace flash_judge

int main() {
  using namespace flash_judge;
  job().found = kernel;
  std::optional<Arrays> arrays;
  for (int n = 0; const Trial& trial : job().trials()) {
    if ((job().chosen >> n++ & 1) == 0) continue;
    begin_trial(trial.name, concat("heads ", trial.heads, ", seq ", trial.seq));
    set_watchdog(0);
    if (!arrays || !(trial.tags & Trial::refills)) arrays.emplace(trial);
    const flash::TrialData data(trial);
    for (int pass = 0; pass < job().passes; ++pass) {
      // The calls that are timed come after a first one, and their results are judged as its are.
      if (trial.tags & Trial::timed) run_pass(data, *arrays, pass == 1, nullptr);
      const bool is_measured = trial.tags & job().measured_tag();
      run_pass(data, *arrays, pass == 1,
               is_measured ? &job().measures[trial.causal][pass] : nullptr);
    }
  }
  finish_trials();
}
