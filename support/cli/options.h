// One table of flags drives the parser, --help, and the list that follows a misspelt flag.
#pragma once
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <span>

#include "support/cli/patterns.h"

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

// Each list is in the order of its type's values.
inline Texts names_of(bool) { return {"false", "true"}; }
inline Texts names_of(Op) { return {"attention", "softmax"}; }
inline Texts names_of(Dtype) { return {"bf16", "fp16", "fp32"}; }
inline Texts names_of(Backend) { return {"auto", "cpu", "cuda", "hopper", "emulated", "simple"}; }
inline Texts names_of(Layout) { return {"bshd", "bhsd", "bhds"}; }
inline Texts names_of(RandomMask) { return {"none", "padding", "dense"}; }
std::string name_of(auto value) { return names_of(value)[size_t(value)]; }

// Case does not matter, nor does _ for -, and some flags and values have other names.
inline std::string canonical(std::string word) {
  static const std::vector<std::pair<std::string, Texts>> synonyms = {
      {"--batch", {"--batch-size"}},
      {"--seq", {"--seq-len"}},
      {"--causal", {"--masking"}},
      {"--help", {"-h"}},
      {"bf16", {"bfloat16"}},
      {"fp16", {"float16", "half", "f16"}},
      {"fp32", {"float32", "float", "single", "f32"}},
      {"true", {"1", "yes"}},
      {"false", {"0", "no"}}};
  for (char& c : word) c = c == '_' ? '-' : char(std::tolower(uint8_t(c)));
  for (const auto& [meaning, others] : synonyms) {
    if (std::ranges::count(others, word) > 0) return meaning;
  }
  return word;
}

inline size_t index_of(const std::string& word, const Texts& names, const std::string& what) {
  const auto found = std::ranges::find(names, canonical(word));
  if (found == names.end()) refuse("unknown ", what, " '", word, "': use one of ", join(names));
  return found - names.begin();
}

const auto* find_named(const auto& table, const std::string& word, const std::string& what) {
  Texts names;
  for (const auto& entry : table) names.emplace_back(entry.name);
  return &table[index_of(word, names, what)];
}

// The word after a flag. How it is read depends on the type of the option that it sets.
struct Value {
  std::string flag, text;

  template <class Choice>
  void read(Choice& to) const {
    to = Choice(index_of(text, names_of(to), flag));
  }
  template <class T>
  void read(std::optional<T>& to, auto... limits) const {
    read(to.emplace(), limits...);
  }
  void read(const MaskPattern*& to) const { to = find_named(patterns, text, flag); }
  void read(std::string& to) const { to = text; }
  void read(uint64_t& to) const { to = whole_number(0, UINT64_MAX); }
  void read(int& to, int min = 1, int max = max_length) const { to = int(whole_number(min, max)); }

  void read(std::vector<int>& to) const {
    to.clear();
    std::istringstream items(text + ",");
    for (Value item = {flag}; std::getline(items, item.text, ',');) item.read(to.emplace_back());
  }

  void read(float& to) const {
    char* end = nullptr;
    to = std::strtof(text.c_str(), &end);
    if (end == text.c_str() + text.size() && std::isfinite(to)) return;
    refuse(flag, " '", text, "': give a finite number that fits a float, such as 0.125");
  }

  uint64_t whole_number(uint64_t least, uint64_t most) const {
    uint64_t number = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    const std::string suffix = canonical(text.substr(end - text.data()));
    const uint64_t unit = suffix == "k" ? 1 << 10 : suffix == "m" ? 1 << 20 : 1;
    const bool well_formed = error == std::errc() && (suffix.empty() || unit > 1);
    if (well_formed && number <= most / unit && number * unit >= least) return number * unit;
    refuse(flag, " '", text, "': give a whole number from ", least, " to ", most);
  }
};

struct Flag {
  std::string name, value, help;  // a flag with no value is a switch
  std::function<void(const Value&)> set;
};

inline std::vector<Flag> flags_of(Options& o) {
  constexpr int max_iters = 100'000;
  const auto into = [](auto& option, auto... limits) {
    return [&option, limits...](const Value& value) { value.read(option, limits...); };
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
      {"--mask", "NAME", "one of the patterns below (full)", into(o.mask)},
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
  const std::vector<Flag> flags = flags_of(options);
  for (size_t n = 0; n < words.size(); n++) {
    const size_t equals = words[n].find('=');
    const Flag& flag = *find_named(flags, std::string(words[n].substr(0, equals)), "flag");
    const bool is_switch = flag.value.empty();
    std::string text = is_switch ? "true" : "";
    if (equals != std::string_view::npos) {
      text = words[n].substr(equals + 1);
    } else if (n + 1 < words.size() && !words[n + 1].starts_with(is_switch ? "-" : "--")) {
      text = words[++n];
    }
    if (text.empty()) refuse(flag.name, " needs a value: ", flag.help);
    flag.set({flag.name, text});
  }
  if (!options.help) refuse_conflicts(options);
  options.causal = options.causal || options.mask->causal;
  options.mask_sizes.seed = options.seed;
  return options;
}

inline std::string help_text() {
  constexpr size_t help_column = 22, patterns_a_line = 4;
  std::string text =
      "Usage: flash [flags]      for example: flash --seq 8192 --causal\n"
      "Runs attention forward and backward, checks both against float64, and times them.\n\n";
  for (Options unused; const Flag& flag : flags_of(unused)) {
    text += concat(padded(concat("  ", flag.name, " ", flag.value), help_column), flag.help, "\n");
  }
  text += "\nPatterns:";
  for (size_t n = 0; n < patterns.size(); n++) {
    text += concat(n % patterns_a_line == 0 ? "\n  " : "  ", patterns[n].name);
  }
  return text +
         "\n\nExit status: 0 passed, 1 the check failed, 2 bad input, 3 not enough memory,\n"
         "no such device, or a device or file-system error.\n";
}

}  // namespace flash::cli
