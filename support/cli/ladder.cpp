#include "support/cli/ladder.h"

#include <cstring>
#include <map>

#include "support/cli/ladder_steps.h"
#include "support/cli/load.h"
#include "support/cli/progress.h"
#include "support/cli/staged.h"
#include "support/emulator/monitor.h"

namespace flash::cli {
namespace {

// Each step's results get this much of a check. The library's own have had `default_effort`.
constexpr double step_effort = default_effort / 4;

// ---- Which steps can run

bool lessons_take(const Attention& p) {
  const bool masked = p.ranges.data || p.bias.data || p.hidden.data || p.sequences > 0;
  return p.dtype == Dtype::bf16 && (p.dim == 64 || p.dim == 128) && p.scale > 0 && !masked &&
         p.seq == p.seq_k && p.heads == p.kv_heads && int64_t{p.batch} * p.heads <= 65535;
}

// Each step, with the reason why it is skipped, if there is one.
std::vector<std::pair<Step, std::string>> steps_for(bool gpu) {
  std::vector<std::pair<Step, std::string>> steps;
  const auto add = [&](const std::vector<Step>& more, const std::string& skipped = "") {
    for (const Step& step : more) steps.emplace_back(step, skipped);
  };
  if (!gpu) {
    add(on_emulator::simple_steps());
    add(on_emulator::mma_steps());
    add(on_emulator::hopper_steps());
    return steps;
  }
#ifdef FLASH_CUDA
  const int sm = find_gpu().sm;
  add(on_gpu::simple_steps());
  add(on_gpu::mma_steps(), sm >= 80 ? "" : concat("it needs sm_80, and this GPU is sm_", sm));
  const std::string not_hopper = sm == 90 ? "" : concat("it needs sm_90, and this GPU is sm_", sm);
#ifdef FLASH_HOPPER
  add(on_gpu::hopper_steps(), not_hopper);
#else
  add(on_emulator::hopper_steps(),
      sm == 90 ? "it needs make ARCH=90a, with nvcc 12.4" : not_hopper);
#endif
#endif
  return steps;
}

// ---- Running one

const Device& emulator() {
  const auto allocate = [](size_t bytes) {
    void* data = emulated::allocate("an array", bytes / 2, 2, /*is_input=*/false);
    return Buffer(static_cast<char*>(data), emulated::deallocate);
  };
  static const Device device = {.allocate = allocate, .copy = host().copy};
  return device;
}

size_t bytes_of(const Tensor& t) {
  return t.shape[0] * t.shape[1] * t.shape[2] * t.shape[3] * size_of(t.dtype);
}

// The problem as a lesson takes it: contiguous, in the lesson's dtype, and on the device.
class Arrays {
 public:
  Attention p;
  Gradients g;

  Arrays(AttentionWorkload& w, Dtype dtype, const Device& device)
      : p(w.p), g(w.g), device_(device) {
    p.dtype = dtype;
    const std::vector<Slot> originals = w.slots(), slots = slots_of(p, g);
    for (size_t n = 0; n < slots.size(); n++) {
      if (slots[n].is_output() || !originals[n].tensor.view.data) continue;
      Memory memory;
      const Tensor copy = memory.tensor(slots[n].tensor.shape, dtype, Layout::bhsd);
      copy.fill_from(originals[n].tensor);
      inputs_.push_back(place(slots[n]));
      device.copy(inputs_.back().get(), static_cast<char*>(copy.view.data), bytes_of(copy),
                  nullptr);
    }
  }

  // New arrays hold NaN, so that a step cannot pass on the results of the one before.
  void renew(Slot::Role role) {
    for (const Slot& slot : slots_of(p, g)) {
      if (slot.role == role) outputs_.insert_or_assign(slot.file, place(slot));
    }
  }

  // Copies of the forward's results, or of both passes'.
  std::vector<Candidate> fetch(Memory& memory, bool gradients) {
    std::vector<Candidate> results;
    for (const Slot& slot : slots_of(p, g)) {
      if (!slot.is_output()) continue;
      results.emplace_back();
      if (slot.role == Slot::backward_output && !gradients) continue;
      const Tensor copy = memory.tensor(slot.tensor.shape, slot.tensor.dtype, Layout::bhsd);
      device_.copy(static_cast<char*>(copy.view.data), outputs_.at(slot.file).get(), bytes_of(copy),
                   nullptr);
      results.back() = {copy.input(), copy.dtype};
    }
    return results;
  }

 private:
  Buffer place(const Slot& slot) {
    Buffer buffer = device_.allocate(bytes_of(slot.tensor));
    slot.assign({{buffer.get()}});
    return buffer;
  }

  const Device& device_;
  std::vector<Buffer> inputs_;
  std::map<std::string, Buffer> outputs_;
};

// Runs a pass, and times it on the GPU or counts it on the emulator.
void run_pass(Step::Pass pass, const Arrays& a, bool gpu, std::optional<int> runs, Measurement& m) {
  const Work work = [&](void* stream) { pass(a.p, a.g, stream); };
  if (gpu) {
    work(nullptr);
    if (runs != 0) m.record(find_gpu().times(work, runs));
    return;
  }
  const emulated::Monitor monitor;
  emulated::settings.counts = &m.traffic;
  work(nullptr);
  emulated::settings.counts = nullptr;
  if (monitor.fault) throw Failure(Exit::check_failed, progress.name, ": ", monitor.fault->what);
}

// An ordinary run counts only the library's traffic, which it can do on all cores.
void count_instructions(AttentionWorkload& w, Result& library) {
  const Staged s(w, library.plan);
  emulated::settings.counts = &(library.forward.traffic = {});
  require(forward(s.p, s.launch));
  emulated::settings.counts = &(library.backward.traffic = {});
  require(backward(s.p, s.g, s.launch));
  emulated::settings.counts = nullptr;
}

// A step's results on the host, and their verdict.
struct Checked {
  Memory memory;
  std::vector<Candidate> results;
  Check check;
};

// Most ideas only move data in another way. They change no bit, and so need no second check.
bool same_forward(const Attention& p, const Checked& a, const Checked& b) {
  if (b.results.empty() || a.results[0].dtype != b.results[0].dtype) return false;
  const auto same = [&](int n, size_t bytes) {
    return std::memcmp(a.results[n].view.data, b.results[n].view.data, bytes) == 0;
  };
  const size_t rows = size_t(p.batch) * p.heads * p.seq;
  return same(0, rows * p.dim * size_of(a.results[0].dtype)) && same(1, rows * sizeof(float));
}

}  // namespace

Options for_ladder(Options o) {
  constexpr int gpu_seq = 8192, emulated_seq = 256, longest_emulated_seq = 1024;
  AttentionWorkload w = {Memory(/*dry=*/true)};
  load(w, o);
  if (!lessons_take(w.p)) {
    refuse(
        "--ladder runs the lessons, which take bf16, --dim 64 or 128, a positive scale, at most ",
        "65535 heads in all, no other --seq-k or --kv-heads, and no mask but --causal");
  }
  if (is_gpu(plan(w, o.backend).backend)) {
    o.seq = o.seq.value_or(gpu_seq);
  } else {
    o.backend = Backend::emulated;
    o.seq = o.seq <= longest_emulated_seq ? o.seq.value_or(emulated_seq) : emulated_seq;
    o.batch = o.heads = o.kv_heads = 1;
    o.dim = emulated_dim;
    o.iters = 0;
  }
  o.seq_k = o.seq;
  return o;
}

bool ends_with_ladder(const AttentionWorkload& w, const Result& library, const Options& o) {
  constexpr double most_flops = 3e11,
                   most_bytes = 3e8;  // which simple.cu and the copies do in a second
  return is_gpu(library.plan.backend) && o.backend == Backend::automatic && o.iters != 0 &&
         lessons_take(w.p) && library.check.passed() && library.forward.work <= most_flops &&
         w.memory.bytes() <= most_bytes && 3 * w.memory.bytes() <= find_gpu().bytes_free();
}

std::vector<Rung> climb(AttentionWorkload& w, const Result& library, const Options& options) {
  const bool gpu = is_gpu(library.plan.backend);
  // --iters is for the library. Only --ladder repeats the slow steps so often too.
  const std::optional<int> runs = options.ladder ? options.iters : std::nullopt;
  std::vector<Rung> ladder;
  std::optional<Arrays> arrays;
  Checked before;
  for (const auto& [step, skipped] : steps_for(gpu)) {
    const bool gradients = step.backward && has_backward(w.g);
    if (!step.forward && !gradients) continue;
    Result& result = ladder.emplace_back(Rung{step.file, step.idea, skipped}).result;
    if (step.forward) result.forward.work = library.forward.work;
    if (gradients) result.backward.work = library.backward.work;
    if (!skipped.empty()) continue;
    start_step(concat(step.file, ", ", step.idea));
    if (!arrays || arrays->p.dtype != step.dtype)
      arrays.emplace(w, step.dtype, gpu ? find_gpu() : emulator());
    if (step.forward) {
      arrays->renew(Slot::output);
      run_pass(step.forward, *arrays, gpu, runs, result.forward);
    }
    if (gradients) {
      arrays->renew(Slot::backward_output);
      run_pass(step.backward, *arrays, gpu, runs, result.backward);
    }

    Checked now;
    now.results = arrays->fetch(now.memory, gradients);
    now.check = !gradients && same_forward(w.p, now, before)
                    ? before.check
                    : check_outputs(w.p, gradients ? w.g : Gradients{}, now.results,
                                    {.effort = step_effort});
    result.check = now.check;
    before = std::move(now);
  }
  const std::string folder =
      library.plan.backend == Backend::hopper ? "support/hopper" : "support/gpu";
  ladder.push_back({folder, "the library", "", library});
  if (!gpu) count_instructions(w, ladder.back().result);
  return ladder;
}

}  // namespace flash::cli
