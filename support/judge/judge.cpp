// Builds the user's file for each device, chooses the trials, and reports.
#include "support/judge/judge.h"

#include <filesystem>
#include <future>
#include <map>

#include "support/common/numbers.h"
#include "support/judge/options.h"

namespace flash_judge {
namespace {

using flash::concat, flash::Json, flash::KernelTraits, flash::refuse, flash::Texts, flash::Trial;

const char* const pass_names[] = {"forward", "backward"};

// Each limit that `traits` declares: its option, and what is then not tried.
std::map<std::string, std::string> limits_of(const KernelTraits& traits) {
  std::map<std::string, std::string> limits;
  if (const int n = traits.multiple_of; n > 1) {
    limits["--multiple-of N (the size of its tile)"] =
        concat("lengths that ", n, " does not divide");
  }
  if (traits.mask == KernelTraits::none) limits["--mask none"] = "the causal mask";
  if (traits.mask == KernelTraits::causal) limits["--mask causal"] = "attention with no mask";
  if (traits.default_scale) limits["--default-scale"] = "scales other than 1/√dim";
  if (traits.loose) limits["--precision loose"] = "the precision and range of fp32 sums";
  return limits;
}

auto tagged(int tag) {
  return [=](const Trial& trial) { return (trial.tags & tag) != 0; };
}

// The trials on one device.
struct Run {
  const Options& options;
  std::string program;
  Job job;
  std::string hint;
  Texts not_tried;
  Json other_dims;

  bool passed() const { return job.state == Report::passed; }

  void judge() {
    find_functions();
    // The trials run at the first of these head sizes that the kernel does not refuse.
    std::vector<int> dims = options.dim ? std::vector{*options.dim} : std::vector{64, 128, 32};
    do {
      job.traits.dim = dims.front();
      dims.erase(dims.begin());
      print(job.on_gpu ? "On the GPU: " : "On the emulator: ", name_of(job.traits.dtype), ", dim ",
            job.traits.dim, job.passes == 2 ? ", forward and backward" : ", forward only");
      run(job, std::not_fn(tagged(Trial::is_long)));
      hint = find_excuse();
    } while (hint.empty() && !dims.empty() && note_refusal(job));
    if (!passed() && job.trials_passed == 0 && hint.empty() && !dims.empty()) {
      hint = "If it is written for one other head size, say which with --dim.";
    }
    for (int pass = 0; pass < job.passes && !job.on_gpu; ++pass) check_budgets(pass);
    if (passed()) run_the_rest(dims);
    for (int pass = 0; pass < job.passes && !job.trial[0]; ++pass) print_measures(pass);
    if (passed()) return list_what_was_not_tried();
    print_failure(job, concat(", in the ", pass_names[job.in_backward]));
    if (!hint.empty()) print(hint);
  }

  Json json() const {
    Json json = Json().add("passed", passed()).add("dim", job.traits.dim);
    add_verdict(json.add("trials", job.trials().size()), job);
    for (int pass = 0; pass < 2; ++pass) json.add(pass_names[pass], json_measures(pass));
    return json.add("other_dims", other_dims).add("not_tried", not_tried).add("hint", hint);
  }

  // Runs the trials that are `wanted`, until one fails. If it `is_quiet`, it returns their output.
  std::string run(Job& task, const std::function<bool(const Trial&)>& wanted,
                  bool is_quiet = false) const {
    static_cast<Report&>(task) = {.time_limit = task.time_limit};
    task.chosen = 0;
    for (int n = 0; const Trial& trial : task.trials())
      task.chosen |= uint64_t{wanted(trial)} << n++;
    const std::string output = run_worker(program, task, sizeof task, is_quiet);
    if (task.state == Report::unsupported) throw std::domain_error(task.fault);
    return output;
  }

  void find_functions() {
    run(job, tagged(0));
    if (!passed()) refuse("before any trial: ", job.fault, ".");
    if (!job.found.forward) {
      refuse(
          "the file must define, with float, __half or __nv_bfloat16 as T (or as --dtype says):\n"
          "  void forward(const T* q, const T* k, const T* v, T* o, float* lse,\n"
          "               int heads, int seq, int dim, float scale, bool causal);");
    }
    job.traits.dtype = flash::Dtype(job.found.dtype);
    job.passes = options.passes ? 1 + int(*options.passes) : 1 + job.found.names_backward;
    if (job.passes == 2 && !job.found.backward) {
      refuse(
          "its backward must be this, with the T of its forward (--passes forward leaves it out):\n"
          "  void backward(const T* q, const T* k, const T* v, const T* o, const float* lse,\n"
          "                const T* d_o, T* dq, T* dk, T* dv,\n"
          "                int heads, int seq, int dim, float scale, bool causal);");
    }
    if (job.passes == 1 && options.pass_budgets[1]) {
      refuse("--backward-budget cannot be measured without the backward pass");
    }
  }

  // The long trials, and the other head sizes: all at once, unless a GPU has to be timed alone.
  void run_the_rest(const std::vector<int>& dims) {
    std::vector<Job> others(dims.size(), job);
    std::vector<std::future<std::string>> outputs(dims.size());
    for (size_t n = 0; n < dims.size(); ++n) {
      others[n].traits.dim = dims[n];
      outputs[n] = std::async(job.on_gpu ? std::launch::deferred : std::launch::async,
                              [&, n] { return run(others[n], tagged(Trial::every_dim), true); });
    }
    const int earlier = job.trials_passed, dim = job.traits.dim;
    run(job, tagged(Trial::is_long));
    job.trials_passed += earlier;
    for (size_t n = 0; n < dims.size() && passed(); ++n) {
      const std::string output = outputs[n].get();
      if (note_refusal(others[n])) continue;
      std::printf("At dim %d:\n%s", dims[n], output.c_str());
      if (others[n].state != Report::passed) job = others[n];
      other_dims.add(concat(dims[n]), passed() ? "passed" : "wrong");
    }
    hint = find_excuse();
    if (job.traits.dim == dim) return;
    hint += concat(hint.empty() ? "" : " ", "It passes at dim ", dim,
                   ". If that is its only head size, it must refuse ",
                   "the others (assert, throw or exit), or be judged with --dim ", dim, ".");
  }

  // Says whether the kernel has refused the task's head size.
  bool note_refusal(const Job& task) {
    if (task.state != Report::refused || task.trials_passed > 0) return false;
    print("It refuses dim ", task.traits.dim, ".");
    other_dims.add(concat(task.traits.dim), "refused");
    not_tried.push_back(concat("dim ", task.traits.dim, ", which it refuses"));
    return true;
  }

  // Names the fewest options with which the trial that failed is passed, or is not tried.
  std::string find_excuse() const {
    if (job.state == Report::timed_out) return "If it is only slow, raise --time-limit.";
    if (passed() || options.is_exercise) return "";
    const auto has_failed = [&](const Trial& trial) {
      return trial.name == std::string(job.trial);
    };
    const auto passes = [&](const KernelTraits& traits) {
      Job again = job;
      again.traits = traits;
      run(again, has_failed, true);
      return again.state == Report::passed;
    };
    const Trial trial = find_trial(has_failed);
    const bool is_short = !(trial.tags & Trial::is_long);
    KernelTraits traits = job.traits;
    traits.loose |= trial.level > -1000;  // below that it would only raise the scores
    traits.default_scale |= is_short;
    if (is_short) traits.multiple_of = std::max(traits.multiple_of, 256);
    if (!passes(traits)) {
      // Only the first trial with each mask can show that the kernel lacks it.
      const bool is_first = job.trials_passed == 0 || trial.name == std::string("causal");
      if (!is_first || traits.mask != KernelTraits::both) return "";
      traits.mask = trial.causal ? KernelTraits::none : KernelTraits::causal;
      if (!passes(traits)) return "";
    }
    const auto try_without = [&](auto limit) {
      KernelTraits fewer = traits;
      fewer.*limit = job.traits.*limit;
      if (fewer.*limit != traits.*limit && passes(fewer)) traits = fewer;
    };
    try_without(&KernelTraits::multiple_of);
    try_without(&KernelTraits::loose);
    try_without(&KernelTraits::default_scale);
    std::string needed;
    for (const auto& [option, untried] : limits_of(traits)) {
      if (limits_of(job.traits)[option] != untried) needed += " " + option;
    }
    if (!needed.empty()) return "If that is a limit that you chose, declare it with" + needed + ".";
    return "It passes this trial if that is its first call, so it keeps something between calls.";
  }

  void list_what_was_not_tried() {
    for (const auto& limit : limits_of(job.traits)) not_tried.push_back(limit.second);
    if (options.dim) not_tried.push_back(concat("head sizes other than ", *options.dim));
    if (!job.needs_lse) not_tried.emplace_back("LSE, which it never wrote");
    if (job.passes == 1) not_tried.emplace_back("a backward pass");
    if (!not_tried.empty()) print("Not tried:");
    for (const std::string& what : not_tried) print("  ", what);
  }

  Trial find_trial(auto wanted) const {
    const std::vector<Trial> trials = job.trials();
    return *std::ranges::find_if(trials, wanted);
  }

  // ---- What was measured

  Trial measured_trial() const { return find_trial(tagged(job.measured_tag())); }
  const Measures& measures(int pass) const { return job.measures[measured_trial().causal][pass]; }

  // A pass's traffic under the causal mask, beside its traffic with no mask.
  int64_t causal_percent(int pass) const {
    const int64_t unmasked = std::max<int64_t>(measures(pass).bytes(), 1);
    return flash::ceil_div(100 * job.measures[1][pass].bytes(), unmasked);
  }

  void print_measures(int pass) const {
    using flash::bytes_text, flash::formatted, flash::padded;
    const Trial trial = measured_trial();
    if (pass == 0) {
      print(job.on_gpu ? "Timed" : "Counted", " at heads ", trial.heads, ", seq ", trial.seq,
            ", dim ", trial.kernel.dim, trial.causal ? ", causal:" : ":");
    }
    const double pairs =
        trial.heads * (trial.causal ? (trial.seq + 1) / 2.0 : trial.seq) * trial.seq;
    const auto speed = [&](double ms) {
      const double tflops = (pass == 0 ? 4 : 10) * pairs * trial.kernel.dim / ms / 1e9;
      return formatted("%.3f ms", ms) + formatted(" (%.1f TFLOP/s)", tflops);
    };
    const Measures& m = measures(pass);
    const std::string name = "  " + padded(pass_names[pass], 10);
    if (job.on_gpu) {
      return print(name, "yours ", speed(m.ms), ", ours ", speed(m.our_ms),
                   formatted(": %.3g times our time", m.ms / m.our_ms));
    }
    const bool has_both = job.traits.mask == KernelTraits::both;
    print(name, "reads ", bytes_text(m.global_bytes_read), " and writes ",
          bytes_text(m.global_bytes_written), ", in ", m.sectors, " sectors",
          has_both ? concat("; ", causal_percent(pass), "% as much if causal") : "");
    print(padded("", 12), m.barriers, " barriers, ", m.shared_accesses, " shared accesses, ",
          m.bank_conflicts, " bank conflicts", m.worst_conflicts);
  }

  std::optional<Json> json_measures(int pass) const {
    if (job.trial[0] || pass >= job.passes) return {};
    const Measures& m = measures(pass);
    if (job.on_gpu) return Json().add("ms", m.ms).add("our_ms", m.our_ms);
    std::optional<int64_t> causal_bytes;
    if (job.traits.mask != KernelTraits::none) causal_bytes = job.measures[1][pass].bytes();
    Json json = Json().add("bytes_read", m.global_bytes_read);
    json.add("bytes_written", m.global_bytes_written).add("causal_bytes", causal_bytes);
    json.add("sectors", m.sectors).add("shared_accesses", m.shared_accesses);
    return json.add("bank_conflicts", m.bank_conflicts)
        .add("barriers", m.barriers)
        .add("mma", m.mma);
  }

  // Fails the run if the pass is over a budget. The first verdict stays.
  void check_budgets(int pass) {
    const Measures& m = measures(pass);
    const auto unless = [&](bool met, const std::string& fault, const char* cause) {
      if (!met && passed()) job.end(concat("The ", pass_names[pass], " pass ", fault), cause);
    };
    const auto limit = [&](std::optional<int> budget, int64_t used, auto what, const char* cause) {
      if (!budget) return;
      unless(used <= *budget, concat("has ", used, what, ", and the budget is ", *budget), cause);
    };
    limit(options.pass_budgets[pass], m.bytes(), " bytes of traffic",
          "Load each tile once for a whole block, into shared memory, and keep scores and running "
          "sums out of global memory.");
    limit(options.causal_budget, causal_percent(pass), "% as much traffic if causal",
          "Hidden tiles are loaded. A block must loop over only the tiles that it can see, and "
          "prefetch nothing beyond the last of them.");
    limit(options.sector_budget, m.sectors, " sectors of traffic",
          "The loads do not coalesce. Neighbouring threads must read neighbouring addresses.");
    limit(options.conflict_budget, m.bank_conflicts, " bank conflicts",
          "A warp reads or writes down a column. Pad or swizzle the tile.");
    limit(options.barrier_budget, m.barriers, " barriers",
          "With two buffers, one barrier a step will do, if the next copies start just after it. "
          "A warp's own tile needs only a __syncwarp().");
    unless(!options.needs_mma || m.mma > 0, "ran no mma",
           "The matmuls must run on the tensor cores.");
    unless(
        !options.needs_prefetch || m.overlapped_mma > 0, "ran no mma with a copy in flight",
        "Nothing is prefetched. Start the next copies before you use this tile, and wait after.");
  }
};

}  // namespace

bool Judge::judge(const std::string& source, const Texts& words) {
  Options options(words);
  if (source.empty()) refuse("say which file, as in: make judge KERNEL=simple.cu");
  if (!std::filesystem::is_regular_file(source)) refuse("there is no file ", source);
  for (const auto& limit : limits_of(options.job.traits)) {
    if (is_exercise) refuse("an exercise must pass every trial, so it takes no ", limit.first);
  }
  options.job.needs_lse = options.is_exercise = is_exercise;
  const bool has_gpu = !setting("GPU_COMPILE").empty();
  bool on_gpu = has_gpu && !options.only_emulator;
  if (options.only_gpu && !on_gpu) refuse("--gpu needs a GPU and nvcc, and excludes --emulator");

  // The user's file, which may have a `main`, gets the judge's entry point after it.
  const std::filesystem::path path = std::filesystem::absolute(source);
  write_file(temporary("judged.cu"),
             concat("#include \"support/judge/entry.h\"\n#define main users_main\n#include \"",
                    path.string(), "\"\nJUDGE_ENTRY(", options.dtype ? 1 << int(*options.dtype) : 7,
                    ")\n"));
  const auto build_for = [&](const std::string& device, bool is_wanted) {
    const std::string compile = setting(device + "_COMPILE") + " -I" + quoted(path.parent_path());
    return is_wanted ? build(temporary("judged.cu"), temporary(device), compile,
                             setting(device + "_LINK"))
                     : "";
  };
  std::future<std::string> gpu_error = std::async(build_for, "GPU", on_gpu);
  std::string lacks = build_for("EMULATOR", !options.only_gpu);
  if (const std::string why = gpu_error.get(); !why.empty()) {
    if (options.only_gpu || !why.starts_with("this GPU")) refuse(source, ", for nvcc: ", why);
    print(source, ": ", why, " It will run on the emulator alone.");
    on_gpu = false;
  }

  const auto run_on = [&](const char* device, std::optional<Json>& json) {
    Run run = {options, temporary(device), options.job};
    run.job.on_gpu = &json == &gpu;
    run.judge();
    json = run.json();
    last = run.job;
    return run.passed();
  };
  try {
    if (!options.only_gpu && lacks.empty() && !run_on("EMULATOR", emulator)) return false;
  } catch (const std::domain_error& unsupported) {
    lacks = concat(unsupported.what(), ".");
  }
  if (!lacks.empty() && (!on_gpu || options.has_budget())) refuse(source, ": ", lacks);
  if (!lacks.empty()) print(source, ": ", lacks, " It will run on the GPU alone.");
  if (on_gpu && !run_on("GPU", gpu)) return false;
  print(has_gpu ? "" : "There is no GPU here, so nothing was timed.\n", "Passed.");
  return true;
}

Json Judge::json(bool passed, const std::string& error) const {
  return Json().add("passed", passed).add("error", error).add("emulator", emulator).add("gpu", gpu);
}

}  // namespace flash_judge
