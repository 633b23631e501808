// Runs the trials on the user's kernel, and reports. The kernel runs in a child process, so that a
// crash, a hang or a call of exit() ends in a verdict too. docs/judge.md is the manual.
#include "support/judge/judge.h"

#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <map>
#include <random>
#include <sstream>

#include "support/check/check.h"
#include "support/common/text.h"
#include "support/common/numbers.h"

namespace flash_judge {
const void** last_instruction = nullptr;

namespace {

using flash::bytes_text, flash::concat, flash::formatted, flash::padded;

const char* const usage =
    "Usage: make judge KERNEL=my.cu ARGS='OPTIONS'. docs/judge.md explains the options:\n"
    "  --dim N  --dtype bf16|fp16|fp32  --passes forward|both  --emulator  --gpu  --json\n"
    "  --seq N  --heads N  --causal  --time-limit SECONDS\n"
    "  --forward-budget BYTES  --backward-budget BYTES  --causal-budget PERCENT\n"
    "  --sector-budget N  --conflict-budget N  --barrier-budget N  --needs-mma  --needs-prefetch";
const char* const pass_names[] = {"forward", "backward"};
constexpr int counted_seq = 256;  // the emulator counts during the trials of this length

// -1 means that an option was not given.
std::map<std::string, int64_t> numbers = {
    {"--dim", -1},           {"--seq", 2048},          {"--heads", 32},
    {"--time-limit", 20},    {"--forward-budget", -1}, {"--backward-budget", -1},
    {"--causal-budget", -1}, {"--sector-budget", -1},  {"--conflict-budget", -1},
    {"--barrier-budget", -1}};
std::map<std::string, bool> flags = {
    {"--causal", false}, {"--needs-mma", false}, {"--needs-prefetch", false}, {"--help", false}};
std::string passes;
const char* program = nullptr;

struct Trial {
  int heads, seq;
  bool causal;
  float scale, spread, lead, level;
  std::string name, causes[2];
  Measures* measures = nullptr;  // one for each pass, if this trial is measured
};

// The child process keeps this up to date, in memory that it shares with its parent.
struct Report {
  int trials_passed;
  bool in_backward, finished;
  bool refused;  // it gave up without a result, as a kernel does for a head size that it lacks
  char fault[1000], cause[1000];
  const void* last_instruction;
  Measures measures[2], causal_measures[2];
};
Report* report = nullptr;

void write_verdict(const std::string& fault, const std::string& cause) {
  std::snprintf(report->fault, sizeof report->fault, "%s", fault.c_str());
  std::snprintf(report->cause, sizeof report->cause, "%s", cause.c_str());
}

void print(const std::string& line) { std::puts(line.c_str()); }

[[noreturn]] void refuse(const std::string& message) {
  std::fprintf(stderr, "judge: %s\n", message.c_str());
  std::exit(2);
}

void parse_options(int count, char** words) {
  for (int i = 0; i < count; ++i) {
    const std::string name = words[i];
    if (flags.contains(name)) {
      flags[name] = true;
      continue;
    }
    if (name != "--passes" && !numbers.contains(name)) refuse("no option " + name + "\n" + usage);
    const std::string value = ++i < count ? words[i] : "";
    if (name == "--passes") {
      if (value != "forward" && value != "both") refuse("--passes takes forward or both");
      passes = value;
      continue;
    }
    const int least = name.ends_with("budget") ? 0 : 1;
    const int most = name == "--dim" ? flash::max_dim : flash::max_length;
    char* end = nullptr;
    numbers[name] = std::strtoll(value.c_str(), &end, 10);
    if (value.empty() || *end || numbers[name] < least || numbers[name] > most) {
      refuse(concat(name, " takes a whole number from ", least, " to ", most));
    }
  }
  if (flags["--help"]) refuse(usage);
  if (numbers["--heads"] * numbers["--seq"] > 1 << 22) refuse("heads × seq must be at most 2^22");
}

std::vector<Trial> read_trials(const char* path) {
  std::ifstream file(path);
  std::vector<Trial> trials;
  for (std::string line; std::getline(file, line);) {
    if (line.empty() || line[0] == '#') continue;
    Trial& t = trials.emplace_back();
    std::istringstream fields(line);
    fields >> t.heads >> t.seq >> t.causal >> t.scale >> t.spread >> t.lead >> t.level >> std::ws;
    std::getline(fields, t.name);
    for (std::string& cause : t.causes) std::getline(file, cause);
  }
  if (trials.empty()) refuse(concat("cannot read ", path));
  return trials;
}

int pass_count() { return kernel.backward && passes != "forward" ? 2 : 1; }

// ---- One trial, in the child process

// A contiguous [heads, seq, columns] on the host, and its copy on the device.
struct Array {
  // Outputs start as this, which is a NaN in every dtype, and not the NaN of unwritten scratch.
  static constexpr uint16_t unwritten = 0x7fc1;

  const char* name;
  flash::Dtype dtype;
  int64_t seq, columns;
  std::vector<uint16_t> host;
  void* device;

  Array(const char* name, const Trial& trial, int columns, flash::Dtype dtype, bool is_input)
      : name(name),
        dtype(dtype),
        seq(trial.seq),
        columns(columns),
        host(trial.heads * seq * columns * size_of(dtype) / 2, unwritten),
        device(allocate(name, trial.heads * seq * columns, size_of(dtype), is_input)) {
    upload();
  }
  void upload() { copy(device, host.data(), 2 * host.size()); }
  flash::Input view() const { return {host.data(), 0, seq * columns, columns, 1}; }
  flash::Candidate candidate() const { return {view(), dtype}; }

  void fill(auto value_at) {
    with_type(dtype, [&]<class T>(T) {
      for (size_t n = 0; n < 2 * host.size() / sizeof(T); ++n) {
        const T value = flash::round_to<T>(value_at(n / columns % seq, n % columns));
        std::memcpy(&host[n * sizeof(T) / 2], &value, sizeof(T));
      }
    });
    upload();
  }

  void download() {
    copy(host.data(), device, 2 * host.size());
    const size_t step = size_of(dtype) / 2;
    for (size_t n = 0; n < host.size(); n += step) {
      if (host[n] != unwritten || host[n + step - 1] != unwritten) continue;
      const size_t element = n / step, row = element / columns;
      report->refused = size_t(std::ranges::count(host, unwritten)) == host.size();
      fail(concat(name, " was not written at head ", row / seq, ", row ", row % seq, ", column ",
                  element % columns),
           "Every element must be stored. Round the grid up, so that it covers every row of every "
           "head. Outputs start as NaN, so clear one before you add to it.");
    }
  }
};

void expect_pass(const flash::Check& check, const Trial& trial, const std::string& suspicion) {
  if (check.passed()) return;
  const auto& wrong = *std::ranges::find_if(check.outputs, [](auto& c) { return !c.passed(); });
  std::string cause = trial.causes[report->in_backward];
  if (wrong.name == "LSE") {
    cause =
        "O is right, so only LSE is wrong. It is m + ln(l), with the scale already in m, and "
        "in base e even if you use exp2.";
  }
  if (std::isinf(wrong.error) && !suspicion.empty()) cause = suspicion + " Or else: " + cause;
  fail(check.failure(), cause);
}

void run_trial(const Trial& trial, int dim) {
  const auto dtype = flash::Dtype(kernel.dtype);
  const auto input = [&](const char* name) { return Array(name, trial, dim, dtype, true); };
  const auto output = [&](const char* name) { return Array(name, trial, dim, dtype, false); };
  Array q = input("q"), k = input("k"), v = input("v"), d_o = input("d_o");
  Array o = output("o"), dq = output("dq"), dk = output("dk"), dv = output("dv");
  Array lse("lse", trial, 1, flash::Dtype::fp32, false);

  const float scale = trial.scale / std::sqrt(float(dim));
  const bool shifted = trial.lead != 0 || trial.level != 0;
  std::mt19937 random(trial.seq);
  std::normal_distribution<float> normal;
  q.fill([&](int, int c) { return shifted && c == 0 ? 1 / scale : trial.spread * normal(random); });
  k.fill([&](int key, int c) {
    return shifted && c == 0 ? trial.level + (key == 0 ? trial.lead : 0) : normal(random);
  });
  for (Array* array : {&v, &d_o}) array->fill([&](int, int) { return normal(random); });

  const Arguments arguments = {q.device,   k.device,  v.device,  o.device,    lse.device,
                               d_o.device, dq.device, dk.device, dv.device,   trial.heads,
                               trial.seq,  dim,       scale,     trial.causal};
  flash::Attention p = {1, trial.heads, trial.heads, trial.seq, trial.seq, dim, dim, dtype, scale};
  p.q = q.view();
  p.k = k.view();
  p.v = v.view();
  p.causal = trial.causal;
  for (int pass = 0; pass < pass_count(); ++pass) {
    report->in_backward = pass == 1;
    start_watchdog();
    const std::string suspicion =
        run(pass == 1, arguments, trial.measures ? &trial.measures[pass] : nullptr);
    const itimerval never = {};
    setitimer(ITIMER_PROF, &never, nullptr);
    alarm(0);
    std::array<flash::Candidate, 5> results = {o.candidate(), lse.candidate()};
    if (pass == 0) {
      for (Array* array : {&o, &lse}) array->download();
      expect_pass(check_outputs(p, {}, results), trial, suspicion);
    } else {
      for (Array* array : {&dq, &dk, &dv}) array->download();
      results = {o.candidate(), lse.candidate(), dq.candidate(), dk.candidate(), dv.candidate()};
      expect_pass(check_outputs(p, {.d_o = d_o.view()}, results), trial, suspicion);
    }
  }
}

// ---- All the trials, in the parent

std::string describe(const Trial& trial) {
  return padded(trial.name, 31) + concat("heads ", trial.heads, ", seq ", trial.seq);
}

void explain_sudden_end(int status) {
  const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  const std::string line = report->last_instruction ? source_line(report->last_instruction) : "";
  const std::string where = line.empty() ? "" : "; it was last seen at " + line;
  report->refused = signal == 0 || signal == SIGABRT;
  if (signal == SIGPROF || signal == SIGALRM) {
    write_verdict(concat("It did not finish in ", numbers["--time-limit"], " s", where),
                  "A loop never ends, or a thread waits for another block. If it is only slow, "
                  "raise --time-limit.");
  } else if (signal == 0) {
    write_verdict(concat("It called exit(", WEXITSTATUS(status), ")", where),
                  "One of its own checks failed. Any message from it is above.");
  } else if (signal == SIGABRT) {
    write_verdict("It aborted" + where, "An assert failed, or it threw. Its message is above.");
  } else {
    write_verdict(concat("It crashed (", strsignal(signal), ")", where),
                  signal == SIGFPE ? "An integer is divided by zero."
                                   : "A pointer is null or wild, or a local array is overrun.");
  }
}

// Runs trials in a child process until one fails. Says whether all passed.
bool supervise(const std::vector<Trial>& trials, int dim) {
  *report = {};
  const pid_t child = fork();
  if (child < 0) refuse(concat("cannot start a process: ", std::strerror(errno)));
  if (child == 0) {
    for (const Trial& trial : trials) {
      run_trial(trial, dim);
      if (trials.size() > 1) print("  ok    " + describe(trial));
      ++report->trials_passed;
    }
    report->finished = true;
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  if (!report->finished && !report->fault[0]) explain_sudden_end(status);
  return report->finished;
}

// A pass's traffic under the causal mask, beside its traffic with no mask.
int64_t causal_percent(int pass) {
  const int64_t unmasked = std::max<int64_t>(report->measures[pass].bytes(), 1);
  return flash::ceil_div(100 * report->causal_measures[pass].bytes(), unmasked);
}

void print_measures(const Trial& trial, int dim) {
  print(concat(is_gpu ? "Timed" : "Counted", " at heads ", trial.heads, ", seq ", trial.seq,
               ", dim ", dim, trial.causal ? ", causal:" : ":"));
  const double pairs = trial.heads * (trial.causal ? (trial.seq + 1) / 2.0 : trial.seq) * trial.seq;
  for (int pass = 0; pass < pass_count(); ++pass) {
    const Measures& m = report->measures[pass];
    const auto speed = [&](double ms) {
      const double tflops = (pass == 0 ? 4 : 10) * pairs * dim / ms / 1e9;
      return formatted("%.3f ms", ms) + formatted(" (%.1f TFLOP/s)", tflops);
    };
    std::string line = "  " + padded(pass_names[pass], 10);
    if (is_gpu) {
      line += "yours " + speed(m.ms) + ", ours " + speed(m.our_ms);
      line += formatted(": %.3g times our time", m.ms / m.our_ms);
    } else {
      line +=
          concat("reads ", bytes_text(m.bytes_read), " and writes ", bytes_text(m.bytes_written),
                 ", in ", m.sectors, " sectors; ", causal_percent(pass), "% as much if causal\n",
                 padded("", 12), m.barriers, " barriers, ", m.shared_accesses, " shared accesses, ",
                 m.bank_conflicts, " bank conflicts", m.worst_conflicts);
    }
    print(line);
  }
}

// Writes a verdict if the pass is over a budget. The first verdict stays.
void check_budgets(int pass) {
  const Measures& m = report->measures[pass];
  const auto unless = [&](bool met, const std::string& fault, const char* cause) {
    if (met || report->fault[0]) return;
    write_verdict(concat("The ", pass_names[pass], " pass ", fault), cause);
  };
  const auto limit = [&](const std::string& option, int64_t used, auto what, const char* cause) {
    const int64_t budget = numbers[option];
    unless(budget < 0 || used <= budget, concat("has ", used, what, ", and the budget is ", budget),
           cause);
  };
  limit(concat("--", pass_names[pass], "-budget"), m.bytes(), " bytes of traffic",
        "Load each tile once for a whole block, into shared memory, and keep scores and running "
        "sums out of global memory.");
  limit("--causal-budget", causal_percent(pass), "% as much traffic if causal",
        "Hidden tiles are loaded. A block must loop over only the tiles that it can see, and "
        "prefetch nothing beyond the last of them.");
  limit("--sector-budget", m.sectors, " sectors of traffic",
        "The loads do not coalesce. Neighbouring threads must read neighbouring addresses.");
  limit("--conflict-budget", m.bank_conflicts, " bank conflicts",
        "A warp reads or writes down a column. Pad or swizzle the tile.");
  limit("--barrier-budget", m.barriers, " barriers",
        "With two buffers, one barrier a step will do, if the next copies start just after it. "
        "A warp's own tile needs only a __syncwarp().");
  unless(!flags["--needs-mma"] || m.mma > 0, "ran no mma",
         "The matmuls must run on the tensor cores.");
  unless(!flags["--needs-prefetch"] || m.overlapped_mma > 0, "ran no mma with a copy in flight",
         "Nothing is prefetched. Start the next copies before you use this tile, and wait after.");
}

std::string json_string(const std::string& text) {
  std::string json = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') json += '\\';
    json += c >= 0 && c < ' ' ? ' ' : c;
  }
  return json + '"';
}

std::string json_measures(int pass) {
  const Measures& m = report->measures[pass];
  if (!report->finished || pass >= pass_count()) return "null";
  if (is_gpu) return concat(R"({"ms": )", m.ms, R"(, "our_ms": )", m.our_ms, "}");
  return concat(R"({"bytes_read": )", m.bytes_read, R"(, "bytes_written": )", m.bytes_written,
                R"(, "causal_bytes": )", report->causal_measures[pass].bytes(), R"(, "sectors": )",
                m.sectors, R"(, "shared_accesses": )", m.shared_accesses, R"(, "bank_conflicts": )",
                m.bank_conflicts, R"(, "barriers": )", m.barriers, R"(, "mma": )", m.mma, "}");
}

// Many kernels take only some head sizes, so the others are reported and not required.
std::string try_other_dims(const std::vector<int>& dims, const Trial& trial) {
  std::vector<std::string> json;
  for (const int dim : dims) {
    const char* outcome = supervise({trial}, dim) ? "passed"
                          : report->refused       ? "refused"
                                                  : "wrong";
    const bool wrong = !report->finished && !report->refused;
    print(concat("One trial at dim ", dim, ", which is not required: ", outcome,
                 wrong ? concat(". If you support it, --dim ", dim, " says why.") : "."));
    json.push_back(concat("\"", dim, "\": ", json_string(outcome)));
  }
  return flash::join(json);
}

// Returns the exit status.
int judge(std::vector<Trial> trials, const char* json_path) {
  const Trial last = trials.back();
  if (is_gpu) {
    const char* cause = "It passes when small. Look for a race, or an index that overflows an int.";
    trials.push_back({int(numbers["--heads"]),
                      int(numbers["--seq"]),
                      flags["--causal"],
                      1,
                      1,
                      0,
                      0,
                      "the timed size",
                      {cause, cause}});
  }
  Trial& measured = is_gpu ? trials.back() : *std::ranges::find(trials, counted_seq, &Trial::seq);
  measured.measures = report->measures;
  for (Trial& t : trials) {
    if (!is_gpu && t.seq == counted_seq && t.causal) t.measures = report->causal_measures;
  }

  // The trials run at the first of these head sizes that the kernel does not refuse.
  std::vector<int> dims = {64, 128, 32};
  if (numbers["--dim"] > 0) dims = {int(numbers["--dim"])};
  const char* const dtype_names[] = {"bf16", "fp16", "fp32"};
  int dim = 0;
  bool passed = false;
  do {
    if (dim != 0) print(concat("  It refuses dim ", dim, "."));
    dim = dims.front();
    dims.erase(dims.begin());
    print(concat(is_gpu ? "On the GPU: " : "On the emulator: ", dtype_names[kernel.dtype], ", dim ",
                 dim, pass_count() == 2 ? ", forward and backward" : ", forward only"));
    passed = supervise(trials, dim);
  } while (report->refused && report->trials_passed == 0 && !report->in_backward && !dims.empty());

  const std::string failed = passed ? "" : trials[report->trials_passed].name;
  if (passed) {
    print_measures(measured, dim);
    for (int pass = 0; pass < pass_count() && !is_gpu; ++pass) check_budgets(pass);
    passed = !report->fault[0];
  } else {
    print(concat("  FAIL  ", describe(trials[report->trials_passed]), ", in the ",
                 pass_names[report->in_backward]));
  }
  if (!passed) print(concat("\n", report->fault, ".\nLikely cause: ", report->cause));
  if (report->trials_passed == 0 && numbers["--dim"] < 0) {
    print("If it is written for one other head size, say which with --dim.");
  }
  const std::string json =
      concat(R"({"passed": )", passed ? "true" : "false", R"(, "dim": )", dim,
             R"(, "trials_passed": )", report->trials_passed, R"(, "trials": )", trials.size(),
             R"(, "trial": )", json_string(failed), R"(, "fault": )", json_string(report->fault),
             R"(, "cause": )", json_string(report->cause), R"(, "forward": )", json_measures(0),
             R"(, "backward": )", json_measures(1));
  const std::string others = passed ? try_other_dims(dims, last) : "";
  std::ofstream(json_path) << json << R"(, "other_dims": {)" << others << "}}";
  return passed ? 0 : 1;
}

}  // namespace

void fail(const std::string& fault, const std::string& cause) {
  write_verdict(fault, cause);
  _exit(1);
}

// The limit is on CPU time, so that a busy machine fails nobody. The alarm catches a long sleep.
void start_watchdog() {
  const itimerval limit = {{}, {numbers["--time-limit"], 0}};
  setitimer(ITIMER_PROF, &limit, nullptr);
  alarm(10 * numbers["--time-limit"]);
}

std::string source_line(const void* instruction) {
  std::ostringstream command;
  command << "addr2line -i -e '" << program << "' " << instruction;
  std::vector<std::string> lines;  // the innermost first
  // NOLINTNEXTLINE(bugprone-command-processor): the command holds nothing of the user's
  FILE* pipe = popen(command.str().c_str(), "r");
  for (char frame[4096]; pipe && std::fgets(frame, sizeof frame, pipe);) {
    const char* slash = std::strrchr(frame, '/');
    const bool is_ours = std::strstr(frame, "/include/c++/") || std::strstr(frame, "textbook.h") ||
                         std::strstr(frame, "judge.h") || std::strstr(frame, "support/emulator/");
    if (!slash || is_ours) continue;
    lines.emplace_back(slash + 1, std::strcspn(slash + 1, " \n"));
  }
  if (pipe) pclose(pipe);
  if (lines.empty()) return "";
  return lines.size() == 1 ? lines[0] : lines[0] + " (called from " + lines.back() + ")";
}

}  // namespace flash_judge

// judge TRIALS_FILE JSON_FILE [OPTIONS]
int main(int argc, char** argv) {
  using namespace flash_judge;
  std::setvbuf(stdout, nullptr, _IONBF, 0);  // two processes print, and one may end at any moment
  if (argc < 3) refuse(usage);
  program = argv[0];
  parse_options(argc - 3, argv + 3);
  if (!kernel.forward) {
    refuse(
        "the file must define, with float, __half or __nv_bfloat16 as T (or as --dtype says):\n"
        "  void forward(const T* q, const T* k, const T* v, T* o, float* lse,\n"
        "               int heads, int seq, int dim, float scale, bool causal);");
  }
  if (!kernel.backward && passes != "forward") {
    const char* missing = "The file has no backward with the parameters that docs/judge.md gives.";
    if (passes == "both") refuse(missing);
    print(missing);
  }
  void* memory =
      mmap(nullptr, sizeof(Report), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) refuse("out of memory");
  report = static_cast<Report*>(memory);
  last_instruction = &report->last_instruction;
  return judge(read_trials(argv[1]), argv[2]);
}
