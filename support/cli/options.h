// One table of flags drives the parser, --help, and the list that follows a misspelt flag.
#pragma once
#include <span>

#include "support/cli/patterns.h"
#include "support/common/flags.h"

namespace flash::cli {

enum class Op : uint8_t { attention, softmax };

// What is optional here has a default that depends on other flags, or on the files of --in.
struct Options {
  Op op = Op::attention;
  std::optional<int> batch, heads, kv_heads, seq, seq_k, dim;
  std::optional<Dtype> dtype;
  std::optional<float> scale;
  bool causal = false, deterministic = false;
  const MaskPattern* mask = patterns.data();
  PatternSizes mask_sizes;
  RandomMask bias = RandomMask::none, hidden = RandomMask::none;
  Backend backend = Backend::automatic;
  std::optional<int> iters;
  uint64_t seed = 0;
  std::string in, out, check;
  Layout layout = Layout::bshd;
  bool json = false, sweep = false, show_mask = false, help = false, version = false;
};

using flash::names_of;
inline Texts names_of(Op) { return {"attention", "softmax"}; }
inline Texts names_of(Layout) { return {"bshd", "bhsd", "bhds"}; }
inline Texts names_of(RandomMask) { return {"none", "padding", "dense"}; }

inline std::vector<Flag> flags_of(Options& o) {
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
      {"--in", "DIR", "read q.npy, k.npy, v.npy and the rest from this folder", into(o.in)},
      {"--out", "DIR", "write the results there, as float32 .npy files", into(o.out)},
      {"--check", "DIR", "judge someone else's results for --in, and run nothing", into(o.check)},
      {"--layout", "NAME", "the order of the axes: bshd (the default), bhsd or bhds",
       into(o.layout)},
      {"--sweep", "", "a table of every back end, over lengths up to --seq", into(o.sweep)},
      {"--show-mask", "", "draw which tiles are skipped, partly masked or whole",
       into(o.show_mask)},
      {"--json", "", "print one JSON object in place of the report", into(o.json)},
      {"--help", "", "print this", into(o.help)},
      {"--version", "", "print the version", into(o.version)}};
}

// A flag that could have no effect is more likely a mistake than not.
inline void refuse_conflicts(const Options& o) {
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
  const bool runs = o.backend != Backend::automatic || o.iters > 0 || !o.out.empty() || o.sweep;
  if (!o.check.empty() && (runs || o.show_mask)) {
    refuse("--check only judges files: drop --backend, --iters, --out, --sweep and --show-mask");
  }
  if (o.sweep && (o.show_mask || !o.in.empty() || !o.out.empty())) {
    refuse("--sweep makes its own inputs and keeps no results: drop --in, --out and --show-mask");
  }
  if (o.show_mask && !o.out.empty()) refuse("--show-mask computes nothing: drop --out");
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

inline Options parse_options(std::span<const std::string_view> words) {
  Options options;
  parse_flags(flags_of(options), Texts(words.begin(), words.end()));
  if (!options.help) refuse_conflicts(options);
  options.causal = options.causal || options.mask->causal;
  options.mask_sizes.seed = options.seed;
  return options;
}

inline std::string help_text() {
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
