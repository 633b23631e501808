#include "support/cli/options.h"

#include <pwd.h>

namespace flash::cli {
namespace {

// A shell leaves the ~ of --out=~/results as it is.
std::string with_home(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t slash = std::min(path.find('/'), path.size());
  const char* home = slash == 1 ? std::getenv("HOME") : nullptr;
  const passwd* user =
      slash == 1 ? getpwuid(getuid()) : getpwnam(path.substr(1, slash - 1).c_str());
  if (!home && user) home = user->pw_dir;
  return home ? home + path.substr(slash) : path;
}

auto into_path(std::string& option) {
  return [&option](const Value& value) { option = with_home(value.text); };
}

std::vector<Flag> flags_of(Options& o) {
  constexpr int max_iters = 100'000;
  const auto into_mask = [&o](const Value& value) {
    o.mask = &patterns[index_of(value.text, pattern_names(), value.flag)];
  };
  return {
      {"--op", "NAME", "attention (the default) or softmax", into(o.op)},
      {"--seq", "N", "query length (1024); 8k means 8192", into(o.seq)},
      {"--seq-k", "N", "key length (the same as --seq)", into(o.seq_k)},
      {"--batch", "N", "batch size (1)", into(o.batch)},
      {"--heads", "N", "query heads (8)", into(o.heads)},
      {"--kv-heads", "N", "key and value heads (the same as --heads)", into(o.kv_heads)},
      {"--dim", "N", "head size, up to 256 (64)", into(o.dim, 1, max_dim)},
      {"--dtype", "NAME", "bf16 (the default), fp16 or fp32; with --in, the files'", into(o.dtype)},
      {"--scale", "X", "multiplies the scores (1/sqrt(dim); 1 for softmax)", into(o.scale)},
      {"--causal", "", "row i sees keys j <= i + seq_k - seq", into(o.causal)},
      {"--mask", "NAME", "one of the patterns below (full)", into_mask},
      {"--window", "N", "the size of a pattern's window or prefix", into(o.mask_sizes.window)},
      {"--docs", "A,B,...", "the lengths of a pattern's documents", into(o.mask_sizes.docs)},
      {"--bias", "KIND", "add a random additive mask: padding or dense", into(o.bias)},
      {"--hidden", "KIND", "add a random bool mask: padding or dense", into(o.hidden)},
      {"--backend", "NAME", "auto (the default), cpu, cuda, hopper, emulated or simple",
       into(o.backend)},
      {"--deterministic", "", "the same gradients, bit for bit, every run", into(o.deterministic)},
      {"--iters", "N", "timed runs (enough for a steady median); 0 only checks",
       into(o.iters, 0, max_iters)},
      {"--seed", "N", "for the random inputs (0)", into(o.seed)},
      {"--in", "DIR", "read q.npy, k.npy, v.npy and the rest from this folder", into_path(o.in)},
      {"--out", "DIR", "write the results there, as float32 .npy files", into_path(o.out)},
      {"--check", "DIR", "judge someone else's results for --in, and run nothing",
       into_path(o.check)},
      {"--sample", "", "with --check, compare a quick sample and not everything", into(o.sample)},
      {"--layout", "NAME", "the order of the axes: bshd (the default), bhsd or bhds",
       into(o.layout)},
      {"--sweep", "", "a table of every back end, over lengths up to --seq", into(o.sweep)},
      {"--ladder", "", "each step from simple.cu to the library, and what its idea gains",
       into(o.ladder)},
      {"--show-mask", "", "draw which tiles are skipped, partly masked or whole",
       into(o.show_mask)},
      {"--json", "", "print one JSON object in place of the report", into(o.json)},
      {"--help", "", "print this", into(o.help)},
      {"--version", "", "print the version", into(o.version)}};
}

// A flag that could have no effect is more likely a mistake than not.
void refuse_conflicts(const Options& o) {
  const MaskPattern& mask = *o.mask;
  if (o.causal && mask.columns > 0 && !mask.causal) {
    refuse("--mask ", mask.name, " is bidirectional, so it cannot be causal: drop --causal");
  }
  if (o.mask_sizes.window > 0 && !(mask.sized_by & MaskPattern::window)) {
    refuse("--mask ", mask.name, " has no window: drop --window, or use --mask sliding-window");
  }
  if (!o.mask_sizes.docs.empty() && !(mask.sized_by & MaskPattern::docs)) {
    refuse("--mask ", mask.name, " has no documents: drop --docs, or use --mask document");
  }
  if (!o.check.empty() && o.in.empty()) refuse("--check needs the inputs too: give --in");
  if (o.sample && o.check.empty()) refuse("only --check compares everything: drop --sample");
  const bool runs = o.backend != Backend::automatic || o.iters > 0 || !o.out.empty() || o.sweep;
  if (!o.check.empty() && (runs || o.show_mask)) {
    refuse("--check only judges files: drop --backend, --iters, --out, --sweep and --show-mask");
  }
  if (o.sweep && (o.show_mask || !o.in.empty() || !o.out.empty())) {
    refuse("--sweep makes its own inputs and keeps no results: drop --in, --out and --show-mask");
  }
  if (o.show_mask && !o.out.empty()) refuse("--show-mask computes nothing: drop --out");
  if (o.ladder && (o.sweep || o.show_mask || !o.in.empty() || !o.out.empty())) {
    refuse(
        "--ladder makes its own inputs and keeps no results: drop --in, --out, --sweep and "
        "--show-mask");
  }
  if (o.ladder &&
      (o.op == Op::softmax || o.backend == Backend::cpu || o.backend == Backend::simple)) {
    refuse(
        "--ladder climbs to attention on auto, cuda, hopper or emulated: drop --op or --backend");
  }
  if (o.op == Op::attention) return;
  if (o.backend == Backend::hopper || o.backend == Backend::simple) {
    refuse("softmax has no ", name_of(o.backend), " back end: use --backend cuda");
  }
  if (mask.columns > 0 || o.bias != RandomMask::none || o.show_mask) {
    refuse("softmax takes no pattern, --bias or --show-mask: use --causal, --hidden or hidden.npy");
  }
  if (o.dim || o.kv_heads || o.layout == Layout::bhds) {
    refuse("softmax works on [batch, heads, seq, seq_k]: drop --dim, --kv-heads and --layout");
  }
}

}  // namespace

Options parse_options(const Texts& words) {
  Options options;
  parse_flags(flags_of(options), words);
  if (!options.help) refuse_conflicts(options);
  options.causal = options.causal || options.mask->causal;
  options.mask_sizes.seed = options.seed;
  return options;
}

std::string help_text() {
  constexpr size_t patterns_a_line = 4;
  std::string text =
      "Usage: flash [flags]      for example: flash --seq 8192 --causal\n"
      "Runs attention forward and backward, checks both against float64, and times them.\n\n";
  Options unused;
  text += flags_help(flags_of(unused)) + "\nPatterns:";
  for (size_t n = 0; n < patterns.size(); n++) {
    text += concat(n % patterns_a_line == 0 ? "\n  " : "  ", patterns[n].name);
  }
  return text +
         "\n\nExit status: 0 passed, 1 the check failed, 2 bad input, 3 not enough memory,\n"
         "no such device, or a device or file-system error.\n";
}

}  // namespace flash::cli
