// libFuzzer on the flags: any words are either refused, or give a workload that can be planned.
#include <cstdlib>

#include "support/cli/load.h"
#include "support/cli/staged.h"

using namespace flash;
using namespace flash::cli;

namespace {

template <class AnyWorkload>
void plan_dry(const Options& options) {
  AnyWorkload w = {Memory(true)};
  load(w, options);
  require(plan(w, options.backend).status);
  if (w.p.seq < 1 || !std::isfinite(w.p.scale)) std::abort();
  const bool has_tensors = !options.show_mask;  // which needs the masks alone
  if (has_tensors != (w.slots()[0].tensor.view.data != nullptr)) std::abort();
  if (has_tensors && !(w.memory.bytes() > 0)) std::abort();
}

// A word that starts with a high byte stands for one of --help's, which spares the fuzzer guessing.
std::vector<std::string_view> split(std::string_view text,
                                    std::span<const std::string_view> known = {}) {
  std::vector<std::string_view> words;
  while (!text.empty()) {
    const std::string_view word = text.substr(0, text.find_first_of(known.empty() ? " ,\n" : " "));
    text.remove_prefix(std::min(word.size() + 1, text.size()));
    const bool coded = !known.empty() && word.size() == 2 && uint8_t(word[0]) >= 0xf0;
    if (!word.empty()) {
      words.push_back(coded ? known[(uint8_t(word[0]) * 256 + uint8_t(word[1])) % known.size()]
                            : word);
    }
  }
  return words;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const std::string help = help_text();
  static const std::vector<std::string_view> known = split(help);
  const std::string input(data, data + size);
  const std::vector<std::string_view> words = split(input, known);
  try {
    Options options = parse_options(Texts(words.begin(), words.end()));
    options.in = options.check = "";  // the fuzzer must not wander the file system
    options.op == Op::softmax ? plan_dry<SoftmaxWorkload>(options)
                              : plan_dry<AttentionWorkload>(options);
  } catch (const Failure& failure) {
    if (*failure.what() == '\0') std::abort();
  }
  return 0;
}
