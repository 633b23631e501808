#include "support/cli/measure.h"

#include "support/cli/load.h"
#include "support/cli/progress.h"
#include "support/cli/staged.h"
#include "support/common/mask.h"
#include "support/common/timer.h"

namespace flash::cli {
namespace {

void require_room(double needed, Backend backend) {
  const double free = device_of(backend).bytes_free();
  if (needed <= free) return;
  give_up("not enough memory: this problem needs ", bytes_text(needed), ", and the ",
          is_gpu(backend) ? "GPU" : "host", " has ", bytes_text(free), " free; make it smaller");
}

// A pair costs two multiply-adds a column forward (S and O), and five backward.
void count_work(const Attention& p, Result& result) {
  const double pairs = visible_pairs(p);
  result.visible = pairs / p.batch / p.heads / p.seq / p.seq_k;
  result.forward.work = 4 * pairs * p.dim;
  result.backward.work = 10 * pairs * p.dim;
}

// The forward reads x and the mask, and the backward y and dy. Each writes one whole tensor.
void count_work(const Softmax& p, Result& result) {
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

void time_copy(Measurement& pass, const Device& device) {
  constexpr double most_bytes = 1 << 30;
  const auto bytes = size_t(std::min({pass.work / 2, most_bytes, device.bytes_free() / 4 + 1}));
  const Buffer from = device.allocate(bytes), to = device.allocate(bytes);
  const Work copy = [&](void* stream) { device.copy(to.get(), from.get(), bytes, stream); };
  pass.work = 2 * double(bytes);
  pass.record(device.times(copy, {}));
}

// The outputs are filled with NaN, so that a back end cannot pass on another's results.
std::vector<Candidate> cleared_outputs(const std::vector<Slot>& slots) {
  std::vector<Candidate> outputs;
  for (const Slot& slot : slots) {
    if (slot.is_output() && slot.tensor.view.data) slot.tensor.fill_normal(0, 0, NAN);
    if (slot.is_output()) outputs.push_back({slot.tensor.input(), slot.tensor.dtype});
  }
  return outputs;
}

Check check(const auto& w, std::span<const Candidate> candidates, double effort) {
  start_step("checking against float64");
  return check_outputs(w.p, w.g, candidates, {.effort = effort, .progress = show_share});
}

// `pass` holds the time of the checked run. An emulated or very slow one runs again only on
// request.
void time_pass(Measurement& pass, const Work& work, Backend backend, std::optional<int> runs) {
  constexpr double slow_ms = 5000;
  const bool quick = backend == Backend::cpu && pass.median_ms <= slow_ms;
  if (!is_gpu(backend) && !quick && runs <= 1) return pass.record({pass.median_ms});
  pass.record(device_of(backend).times(work, runs));
}

}  // namespace

void Measurement::record(const std::vector<double>& sorted_times) {
  runs = int(sorted_times.size());
  median_ms = median(sorted_times);
  p99_ms = sorted_times[ceil_div(runs * 99, 100) - 1];
}

double visible_pairs(const Attention& p) {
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
  if (!options.out.empty()) prepare_output(w.slots(), options.out);
  return chosen;
}

template <class AnyWorkload>
Result measure(AnyWorkload& w, const Plan& plan, std::optional<int> runs, double effort) {
  Result result = {.plan = plan, .bytes = w.memory.bytes() + double(plan.workspace_bytes)};
  count_work(w.p, result);
  const std::vector<Candidate> outputs = cleared_outputs(w.slots());
  const Staged s(w, plan);
  const auto run = [&](Measurement* pass, void* stream) {
    pass->traffic = {};
    Launch launch = s.launch;
    launch.stream = stream;
    launch.traffic = &pass->traffic;
    require(pass == &result.forward ? forward(s.p, launch) : backward(s.p, s.g, launch));
  };
  const auto name = [&](const Measurement* pass) {
    return name_of(plan.backend) + (pass == &result.forward ? " forward" : " backward");
  };
  std::vector passes = {&result.forward, &result.backward};
  if (!has_backward(w.g)) passes.pop_back();
  for (Measurement* pass : passes) {
    start_step("running " + name(pass));
    pass->median_ms = host().times(std::bind_front(run, pass), 1)[0];
  }
  if (s.launch.on_gpu) w.memory.download();

  result.check = check(w, outputs, effort);
  if (runs == 0) return result;
  for (Measurement* pass : passes) {
    start_step("timing " + name(pass), runs.value_or(fewest_host_runs));
    time_pass(*pass, std::bind_front(run, pass), plan.backend, runs);
  }
  if (result.copy.work > 0) time_copy(result.copy, device_of(plan.backend));
  return result;
}

template <class AnyWorkload>
Result judge(const AnyWorkload& w, std::span<const Candidate> candidates, double effort) {
  Result result = {.bytes = w.memory.bytes()};
  count_work(w.p, result);
  result.check = check(w, candidates, effort);
  return result;
}

template Plan admit<AttentionWorkload>(const Options&);
template Plan admit<SoftmaxWorkload>(const Options&);
template Result measure(AttentionWorkload&, const Plan&, std::optional<int>, double);
template Result measure(SoftmaxWorkload&, const Plan&, std::optional<int>, double);
template Result judge(const AttentionWorkload&, std::span<const Candidate>, double);
template Result judge(const SoftmaxWorkload&, std::span<const Candidate>, double);

}  // namespace flash::cli
