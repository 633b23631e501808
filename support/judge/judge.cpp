// Builds the user's file for each device, chooses the trials, and reports.
#include "support/judge/judge.h"

#include <filesystem>
#include <future>

#include "support/common/numbers.h"
#include "support/judge/options.h"

namespace flash_judge {
namespace {

using flash::concat, flash::Json, flash::KernelTraits, flash::refuse, flash::Texts, flash::Trial;

const char* const pass_names[] = {"forward", "backward"};

// Each limit that `traits` declares: its option, and what is then not tried.
std::vector<std::pair<std::string, std::string>> limits_of(const KernelTraits& traits) {
  std::vector<std::pair<std::string, std::string>> limits;
  if (traits.multiple_of > 1) {
    limits.emplace_back("--multiple-of N (the size of its tile)",
                        concat("lengths that ", traits.multiple_of, " does not divide"));
  }
  if (traits.mask == KernelTraits::none) limits.emplace_back("--mask none", "the causal mask");
  if (traits.mask == KernelTraits::causal) limits.emplace_back("--mask causal", "no mask");
  if (traits.default_scale) limits.emplace_back("--default-scale", "scales other than 1/√dim");
  if (traits.loose)
    limits.emplace_back("--precision loose", "the precision and range of fp32 sums");
  return limits;
}

// The trials on one device.
class Run {
 public:
  Run(const Options& options, std::string program, Job job)
      : options_(options), program_(std::move(program)), job_(job) {}

  const Job& result() const { return job_; }

  bool judge() {
    find_functions();
    // The trials run at the first of these head sizes that the kernel does not refuse.
    std::vector<int> dims = options_.dim ? std::vector{*options_.dim} : std::vector{64, 128, 32};
    while (true) {
      job_.traits.dim = dims.front();
      dims.erase(dims.begin());
      print(job_.on_gpu ? "On the GPU: " : "On the emulator: ", name_of(job_.traits.dtype),
            ", dim ", job_.traits.dim,
            job_.passes == 2 ? ", forward and backward" : ", forward only");
      job_ = run(job_, [](const Trial& trial) { return !(trial.tags & Trial::is_long); });
      find_excuse();
      if (!has_refused(job_) || !excuse_.empty() || dims.empty()) break;
      print("  It refuses dim ", job_.traits.dim, ".");
      note_refusal(job_.traits.dim);
    }
    const bool is_measured = passed() && !job_.on_gpu;
    for (int pass = 0; pass < job_.passes && is_measured; ++pass) check_budgets(pass);
    if (passed()) run_the_rest(dims);
    has_measures_ = !job_.trial[0] && (is_measured || passed());
    if (has_measures_) print_measures();
    if (passed()) {
      list_what_was_not_tried();
    } else {
      print_failure(job_, concat(", in the ", pass_names[job_.in_backward]));
      if (!excuse_.empty()) print(excuse_);
    }
    return passed();
  }

  Json json() const {
    Json json = Json().add("passed", passed()).add("dim", job_.traits.dim);
    add_verdict(json.add("trials", job_.trials().size()), job_);
    for (int pass = 0; pass < 2; ++pass) json.add(pass_names[pass], json_measures(pass));
    return json.add("other_dims", other_dims_).add("not_tried", not_tried_).add("hint", excuse_);
  }

 private:
  bool passed() const { return job_.state == Report::passed; }
  static bool has_refused(const Job& job) {
    return job.state == Report::refused && job.trials_passed == 0;
  }

  // Runs the trials that are `wanted`, until one fails. With a `log`, their output goes there.
  Job run(Job job, const std::function<bool(const Trial&)>& wanted, const std::string& log = "") {
    static_cast<Report&>(job) = {.time_limit = job.time_limit};
    const std::vector<Trial> trials = job.trials();
    job.chosen = 0;
    for (size_t n = 0; n < trials.size(); ++n) job.chosen |= uint64_t{wanted(trials[n])} << n;
    job = run_worker(program_, job, log.empty() ? "" : program_ + log);
    if (job.state == Report::unsupported) throw std::domain_error(job.fault);
    return job;
  }

  void find_functions() {
    job_ = run(job_, [](const Trial&) { return false; });
    if (!passed()) refuse("before any trial: ", job_.fault, ".");
    const Kernel& found = job_.found;
    if (!found.forward) {
      refuse(
          "the file must define, with float, __half or __nv_bfloat16 as T (or as --dtype says):\n"
          "  void forward(const T* q, const T* k, const T* v, T* o, float* lse,\n"
          "               int heads, int seq, int dim, float scale, bool causal);");
    }
    const bool wants_backward =
        options_.passes ? options_.passes == Passes::both : found.names_backward;
    if (wants_backward && !found.backward) {
      refuse(
          "its backward must be this, with the T of its forward (--passes forward leaves it out):\n"
          "  void backward(const T* q, const T* k, const T* v, const T* o, const float* lse,\n"
          "                const T* d_o, T* dq, T* dk, T* dv,\n"
          "                int heads, int seq, int dim, float scale, bool causal);");
    }
    if (!wants_backward && options_.pass_budgets[1]) {
      refuse("--backward-budget cannot be measured without the backward pass");
    }
    job_.passes = wants_backward ? 2 : 1;
    job_.traits.dtype = flash::Dtype(found.dtype);
  }

  // The emulator runs the long trial beside the other head sizes. A GPU must be timed alone.
  void run_the_rest(const std::vector<int>& dims) {
    const auto is_long = [](const Trial& trial) { return trial.tags & Trial::is_long; };
    std::future<Job> long_trials =
        std::async(job_.on_gpu ? std::launch::deferred : std::launch::async,
                   [&] { return run(job_, is_long); });
    std::vector<Job> others(dims.size(), job_);
    for (size_t n = 0; n < dims.size(); ++n) {
      const auto is_repeated = [](const Trial& trial) { return trial.tags & Trial::every_dim; };
      others[n].traits.dim = dims[n];
      others[n] = run(others[n], is_repeated, concat(".", dims[n]));
    }
    const int earlier = job_.trials_passed;
    job_ = long_trials.get();
    job_.trials_passed += earlier;
    find_excuse();
    for (const Job& other : others) {
      const int dim = other.traits.dim;
      if (!passed()) return;
      if (has_refused(other)) {
        note_refusal(dim);
        continue;
      }
      std::printf("At dim %d:\n%s", dim, read_file(concat(program_, ".", dim)).c_str());
      other_dims_.add(concat(dim), other.state == Report::passed ? "passed" : "wrong");
      if (other.state == Report::passed) continue;
      excuse_ =
          concat("It passes at dim ", job_.traits.dim, ". If that is its only head size, it must ",
                 "refuse the others (assert, throw or exit), or be judged with --dim ",
                 job_.traits.dim, ".");
      job_ = other;
    }
  }

  void note_refusal(int dim) {
    other_dims_.add(concat(dim), "refused");
    not_tried_.push_back(concat("dim ", dim, ", which it refuses"));
  }

  // Finds the fewest options with which the trial that failed is passed, or is not tried.
  void find_excuse() {
    excuse_.clear();
    if (job_.state == Report::timed_out) excuse_ = "If it is only slow, raise --time-limit.";
    if (passed() || !excuse_.empty() || !job_.trial[0] || !options_.may_declare_limits) return;
    const auto has_failed = [&](const Trial& trial) {
      return trial.name == std::string(job_.trial);
    };
    const auto passes = [&](const KernelTraits& traits) {
      Job job = job_;
      job.traits = traits;
      return run(job, has_failed, ".excuse").state == Report::passed;
    };
    const std::vector<Trial> trials = job_.trials();
    const Trial& trial = *std::ranges::find_if(trials, has_failed);
    const KernelTraits& declared = job_.traits;
    KernelTraits traits = declared;
    traits.loose |= trial.level > -1000;  // below that it would only raise the scores
    if (!(trial.tags & Trial::is_long)) {
      traits.multiple_of = std::max(declared.multiple_of, 256);
      traits.default_scale = true;
    }
    bool is_excused = passes(traits);
    if (!is_excused && declared.mask == KernelTraits::both && !(trial.tags & Trial::is_long)) {
      traits.mask = trial.causal ? KernelTraits::none : KernelTraits::causal;
      is_excused = passes(traits);
    }
    if (!is_excused) {
      if (job_.trials_passed == 0 && !options_.dim && !has_refused(job_)) {
        excuse_ = "If it is written for one other head size, say which with --dim.";
      }
      return;
    }
    const auto try_without = [&](auto limit) {
      KernelTraits fewer = traits;
      fewer.*limit = declared.*limit;
      if (fewer.*limit != traits.*limit && passes(fewer)) traits = fewer;
    };
    try_without(&KernelTraits::multiple_of);
    try_without(&KernelTraits::loose);
    try_without(&KernelTraits::default_scale);
    std::string needed;
    for (const auto& limit : limits_of(traits)) {
      if (std::ranges::count(limits_of(declared), limit) == 0) needed += " " + limit.first;
    }
    excuse_ =
        needed.empty()
            ? "It passes this trial if that is its first call, so it keeps something between calls."
            : "If that is a limit that you chose, declare it with" + needed + ".";
  }

  void list_what_was_not_tried() {
    for (const auto& limit : limits_of(job_.traits)) not_tried_.push_back(limit.second);
    if (options_.dim) not_tried_.push_back(concat("head sizes other than ", *options_.dim));
    if (!job_.needs_lse) not_tried_.emplace_back("LSE, which it never wrote");
    if (job_.passes == 1) not_tried_.emplace_back("a backward pass");
    if (!not_tried_.empty()) print("Not tried:");
    for (const std::string& what : not_tried_) print("  ", what);
  }

  // ---- What was measured

  Trial measured_trial() const {
    const std::vector<Trial> trials = job_.trials();
    return *std::ranges::find_if(trials, [&](const Trial& trial) {
      return trial.tags & (job_.on_gpu ? Trial::timed : Trial::counted);
    });
  }
  const Measures& measures(int pass) const { return job_.measures[measured_trial().causal][pass]; }

  // A pass's traffic under the causal mask, beside its traffic with no mask.
  int64_t causal_percent(int pass) const {
    const int64_t unmasked = std::max<int64_t>(measures(pass).bytes(), 1);
    return flash::ceil_div(100 * job_.measures[1][pass].bytes(), unmasked);
  }

  void print_measures() const {
    using flash::bytes_text, flash::formatted, flash::padded;
    const Trial trial = measured_trial();
    print(job_.on_gpu ? "Timed" : "Counted", " at heads ", trial.heads, ", seq ", trial.seq,
          ", dim ", trial.kernel.dim, trial.causal ? ", causal:" : ":");
    const double pairs =
        trial.heads * (trial.causal ? (trial.seq + 1) / 2.0 : trial.seq) * trial.seq;
    for (int pass = 0; pass < job_.passes; ++pass) {
      const Measures& m = measures(pass);
      const auto speed = [&](double ms) {
        const double tflops = (pass == 0 ? 4 : 10) * pairs * trial.kernel.dim / ms / 1e9;
        return formatted("%.3f ms", ms) + formatted(" (%.1f TFLOP/s)", tflops);
      };
      const std::string name = "  " + padded(pass_names[pass], 10);
      if (job_.on_gpu) {
        print(name, "yours ", speed(m.ms), ", ours ", speed(m.our_ms),
              formatted(": %.3g times our time", m.ms / m.our_ms));
        continue;
      }
      const bool has_both = job_.traits.mask == KernelTraits::both;
      print(name, "reads ", bytes_text(m.bytes_read), " and writes ", bytes_text(m.bytes_written),
            ", in ", m.sectors, " sectors",
            has_both ? concat("; ", causal_percent(pass), "% as much if causal") : "");
      print(padded("", 12), m.barriers, " barriers, ", m.shared_accesses, " shared accesses, ",
            m.bank_conflicts, " bank conflicts", m.worst_conflicts);
    }
  }

  std::optional<Json> json_measures(int pass) const {
    if (!has_measures_ || pass >= job_.passes) return {};
    const Measures& m = measures(pass);
    if (job_.on_gpu) return Json().add("ms", m.ms).add("our_ms", m.our_ms);
    std::optional<int64_t> causal_bytes;
    if (job_.traits.mask != KernelTraits::none) causal_bytes = job_.measures[1][pass].bytes();
    Json json = Json().add("bytes_read", m.bytes_read).add("bytes_written", m.bytes_written);
    json.add("causal_bytes", causal_bytes).add("sectors", m.sectors);
    json.add("shared_accesses", m.shared_accesses).add("bank_conflicts", m.bank_conflicts);
    return json.add("barriers", m.barriers).add("mma", m.mma);
  }

  // Fails the run if the pass is over a budget. The first verdict stays.
  void check_budgets(int pass) {
    const Measures& m = measures(pass);
    const auto unless = [&](bool met, const std::string& fault, const char* cause) {
      if (!met && passed()) job_.end(concat("The ", pass_names[pass], " pass ", fault), cause);
    };
    const auto limit = [&](std::optional<int> budget, int64_t used, auto what, const char* cause) {
      if (!budget) return;
      unless(used <= *budget, concat("has ", used, what, ", and the budget is ", *budget), cause);
    };
    limit(options_.pass_budgets[pass], m.bytes(), " bytes of traffic",
          "Load each tile once for a whole block, into shared memory, and keep scores and running "
          "sums out of global memory.");
    limit(options_.causal_budget, causal_percent(pass), "% as much traffic if causal",
          "Hidden tiles are loaded. A block must loop over only the tiles that it can see, and "
          "prefetch nothing beyond the last of them.");
    limit(options_.sector_budget, m.sectors, " sectors of traffic",
          "The loads do not coalesce. Neighbouring threads must read neighbouring addresses.");
    limit(options_.conflict_budget, m.bank_conflicts, " bank conflicts",
          "A warp reads or writes down a column. Pad or swizzle the tile.");
    limit(options_.barrier_budget, m.barriers, " barriers",
          "With two buffers, one barrier a step will do, if the next copies start just after it. "
          "A warp's own tile needs only a __syncwarp().");
    unless(!options_.needs_mma || m.mma > 0, "ran no mma",
           "The matmuls must run on the tensor cores.");
    unless(
        !options_.needs_prefetch || m.overlapped_mma > 0, "ran no mma with a copy in flight",
        "Nothing is prefetched. Start the next copies before you use this tile, and wait after.");
  }

  const Options& options_;
  std::string program_;
  Job job_;
  bool has_measures_ = false;
  std::string excuse_;
  Texts not_tried_;
  Json other_dims_;
};

// The user's file, which may have a `main`, with the judge's entry point after it.
std::string wrapped(const std::string& source, const Options& options) {
  return concat("#include \"support/judge/entry.h\"\n#define main users_main\n#include \"",
                std::filesystem::absolute(source).string(), "\"\nJUDGE_ENTRY(",
                options.dtype ? 1 << int(*options.dtype) : 7, ")\n");
}

}  // namespace

bool Judge::judge(const std::string& source, const Texts& words) {
  Options options(words);
  if (source.empty()) refuse("say which file, as in: make judge KERNEL=simple.cu");
  if (!std::filesystem::is_regular_file(source)) refuse("there is no file ", source);
  if (is_exercise && !limits_of(options.job.traits).empty()) {
    refuse("an exercise must pass every trial, so it takes no ",
           limits_of(options.job.traits)[0].first);
  }
  options.job.needs_lse = is_exercise;
  options.may_declare_limits = !is_exercise;
  const bool has_gpu = !setting("GPU_COMPILE").empty(), on_gpu = has_gpu && !options.only_emulator;
  if (options.only_gpu && !on_gpu)
    refuse("--gpu needs a GPU and nvcc, and cannot go with --emulator");

  const Workspace work;
  write_file(work / "judged.cu", wrapped(source, options));
  const std::string folder = " -I" + quoted(std::filesystem::absolute(source).parent_path());
  const auto build_for = [&](const std::string& device, bool is_wanted) {
    if (!is_wanted) return std::string();
    return build(work / "judged.cu", work / device, setting(device + "_COMPILE") + folder,
                 setting(device + "_LINK"));
  };
  std::future<std::string> gpu_error = std::async(build_for, "GPU", on_gpu);
  std::string lacks = build_for("EMULATOR", !options.only_gpu);
  if (const std::string error = gpu_error.get(); !error.empty())
    refuse(source, ", for nvcc: ", error);

  const auto run_on = [&](const char* device, std::optional<Json>& json) {
    options.job.on_gpu = &json == &gpu;
    Run run(options, work / device, options.job);
    const bool passed = run.judge();
    json = run.json();
    last = run.result();
    return passed;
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
