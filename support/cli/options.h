// What the flags ask for. A new flag is a field here, and a row of `flags_of` in options.cpp.
#pragma once
#include "support/cli/workload.h"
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
  bool sample = false, json = false, sweep = false, ladder = false, show_mask = false, help = false,
       version = false;
};

using flash::names_of;
inline Texts names_of(Op) { return {"attention", "softmax"}; }
inline Texts names_of(Layout) { return {"bshd", "bhsd", "bhds"}; }
inline Texts names_of(RandomMask) { return {"none", "padding", "dense"}; }

Options parse_options(const Texts& words);
std::string help_text();

}  // namespace flash::cli
