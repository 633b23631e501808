// Compares a workload's size with the machine's memory, then runs, checks and times it.
#pragma once
#include "support/cli/load.h"
#include "support/common/mask.h"

namespace flash::cli {

struct Measurement {
  double work = 0;  // FLOPs for attention, and bytes that must move for softmax
  int runs = 0;     // 0 if it was not timed, and then the median is the time of the checked run
  double median_ms = 0, p99_ms = 0;
  Traffic traffic;  // on the emulator
};

struct Result {
  Plan plan;  // its back end stays `automatic` if none ran
  Check check;
  Measurement forward, backward, copy;  // softmax is timed beside a plain copy of x
  double visible = 0;                   // the share of all scores that are computed
  double bytes = 0;                     // of tensors and workspace
};

inline void require_room(double needed, Backend backend) {
  const double free = device_of(backend).bytes_free();
  if (needed <= free) return;
  give_up("not enough memory: this problem needs ", bytes_text(needed), ", and the ",
          is_gpu(backend) ? "GPU" : "host", " has ", bytes_text(free), " free; make it smaller");
}

// Plans the run before anything is allocated, or throws if it is invalid or too large.
template <class AnyWorkload>
Plan admit(const Options& options) {
  AnyWorkload w = {Memory(/*dry=*/true)};
  load(w, options);
  // Starting a GPU takes a while, so first refuse all that we can without it.
  require(plan(w, Backend::cpu).status);
  const double on_host = w.memory.bytes() + (options.show_mask ? 0 : check_bytes(w.p));
  require_room(on_host, Backend::cpu);
  if (options.show_mask || !options.check.empty()) return {};

  Plan chosen = plan(w, options.backend);
  require(chosen.status);
  const double on_device = is_gpu(chosen.backend) ? w.memory.bytes() : on_host;
  require_room(on_device + double(chosen.workspace_bytes), chosen.backend);
  return chosen;
}

// The (row, key) pairs that are visible. Those that only a dense mask hides count too.
inline double visible_pairs(const Attention& p) {
  const auto count = [&](Range rows) {
    return std::max(std::min(rows.end, p.seq) - rows.begin, 0);
  };
  int64_t pairs = 0;
  for (int batch = 0; batch < p.batch; batch++) {
    for (int head = 0; head < p.kv_heads; head++) {
      for (int key = 0; key < p.seq_k; key++) {
        const auto [a, b] = hidden_rows(p, batch, head, key);
        pairs += int64_t{p.seq} - count(a) - count(b) + count(overlap(a, b));
      }
    }
  }
  return double(pairs) * p.heads / p.kv_heads;
}

// A pair costs two multiply-adds a column forward (S and O), and five backward.
inline void count_work(const Attention& p, Result& result) {
  const double pairs = visible_pairs(p);
  result.visible = pairs / p.batch / p.heads / p.seq / p.seq_k;
  result.forward.work = 4 * pairs * p.dim;
  result.backward.work = 10 * pairs * p.dim;
}

// The forward reads x and the mask, and the backward y and dy. Each writes one whole tensor.
inline void count_work(const Softmax& p, Result& result) {
  const Attention one_head = {.seq = p.seq, .seq_k = p.seq_k, .causal = p.causal};
  result.visible = visible_pairs(one_head) / p.seq / p.seq_k;
  const double written = double(p.batch) * p.heads * p.seq * p.seq_k * size_of(p.dtype);
  const double read = result.visible * written;
  const View<const uint8_t> m = p.hidden;
  const double mask = double(m.data ? 1 : 0) * (m.batch ? p.batch : 1) * (m.head ? p.heads : 1) *
                      (m.row ? p.seq : 1) * (m.column ? p.seq_k : 1);
  result.forward.work = read + mask + written;
  result.backward.work = 2 * read + written;
  result.copy.work = 2 * written;
}

inline void record(Measurement& pass, std::vector<double> times) {
  std::ranges::sort(times);
  const size_t n = times.size();
  pass.runs = int(n);
  pass.median_ms = (times[(n - 1) / 2] + times[n / 2]) / 2;
  pass.p99_ms = times[ceil_div(n * 99, 100) - 1];
}

inline void time_copy(Measurement& pass, const Device& device) {
  constexpr double most_bytes = 1 << 30;
  const auto bytes = size_t(std::min({pass.work / 2, most_bytes, device.bytes_free() / 4 + 1}));
  const Buffer from = device.allocate(bytes), to = device.allocate(bytes);
  const Work copy = [&](void* stream) { device.copy(to.get(), from.get(), bytes, stream); };
  pass.work = 2 * double(bytes);
  record(pass, device.times(copy, {}));
}

// Leaves the checked outputs in the workload.
Result measure(auto& w, const Plan& plan, std::optional<int> runs, double effort = default_effort) {
  Result result = {.plan = plan, .bytes = w.memory.bytes() + double(plan.workspace_bytes)};
  count_work(w.p, result);
  show_progress("running " + name_of(plan.backend));
  std::vector<Candidate> outputs;
  for (const Slot& slot : w.slots()) {  // NaN, so that a back end cannot pass on another's results
    if (slot.is_output() && slot.tensor.view.data) slot.tensor.fill_normal(0, 0, NAN);
    if (slot.is_output()) outputs.push_back({slot.tensor.input(), slot.tensor.dtype});
  }
  const Staged s(w, plan);
  const auto run = [&](Measurement* pass, void* stream) {
    pass->traffic = {};
    Launch launch = s.launch;
    launch.stream = stream;
    launch.traffic = &pass->traffic;
    require(pass == &result.forward ? forward(s.p, launch) : backward(s.p, s.g, launch));
  };
  std::vector passes = {&result.forward, &result.backward};
  if (!has_backward(w.g)) passes.pop_back();
  for (Measurement* pass : passes) pass->median_ms = host().times(std::bind_front(run, pass), 1)[0];
  if (s.launch.on_gpu) w.memory.download();

  show_progress("checking against float64");
  result.check = check_outputs(w.p, w.g, outputs, {effort});
  if (runs == 0) return result;

  show_progress("timing " + name_of(plan.backend));
  const Device& device = device_of(plan.backend);
  for (Measurement* pass : passes) {  // an emulated or very slow one runs again only on request
    constexpr double slow_ms = 5000;
    const bool quick = plan.backend == Backend::cpu && pass->median_ms <= slow_ms;
    const bool again = s.launch.on_gpu || quick || runs > 1;
    const std::vector checked_run = {pass->median_ms};
    record(*pass, again ? device.times(std::bind_front(run, pass), runs) : checked_run);
  }
  if (result.copy.work > 0) time_copy(result.copy, device);
  return result;
}

// Checks someone else's results, and runs no back end.
Result judge(const auto& w, std::span<const Candidate> candidates) {
  show_progress("checking against float64");
  Result result = {.bytes = w.memory.bytes()};
  count_work(w.p, result);
  result.check = check_outputs(w.p, w.g, candidates);
  return result;
}

}  // namespace flash::cli
