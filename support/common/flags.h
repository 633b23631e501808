// Command-line flags. A program's table of them drives the parser, --help, and the list that
// follows a misspelt flag:
//
//   const std::vector<Flag> flags = {{"--dim", "N", "head size (64)", into(dim, 1, 256)},
//                                    {"--causal", "", "hide later keys", into(causal)}};
//   parse_flags(flags, Texts(argv + 1, argv + argc));   // or throws a Failure
#pragma once
#include <charconv>
#include <cstdlib>
#include <functional>
#include <optional>

#include "support/common/text.h"

namespace flash {

// An enum can be a flag's value if its namespace has a `names_of`, in the order of its values.
inline Texts names_of(bool) { return {"false", "true"}; }
inline Texts names_of(Dtype) { return {"bf16", "fp16", "fp32"}; }
inline Texts names_of(Backend) { return {"auto", "cpu", "cuda", "hopper", "emulated", "simple"}; }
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

  // 8k means 8192, and 1m means 1048576.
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

// Reads a flag's value into `option`. An int may be given its least and greatest values.
auto into(auto& option, auto... limits) {
  return [&option, limits...](const Value& value) { value.read(option, limits...); };
}

// A value follows its flag, or an = sign. A switch needs none, but may be given true or false.
inline void parse_flags(const std::vector<Flag>& flags, const Texts& words) {
  Texts names;
  for (const Flag& flag : flags) names.push_back(flag.name);
  for (size_t n = 0; n < words.size(); n++) {
    const size_t equals = words[n].find('=');
    const Flag& flag = flags[index_of(words[n].substr(0, equals), names, "flag")];
    const bool is_switch = flag.value.empty();
    std::string text = is_switch ? "true" : "";
    if (equals != std::string::npos) {
      text = words[n].substr(equals + 1);
    } else if (n + 1 < words.size() && !words[n + 1].starts_with(is_switch ? "-" : "--")) {
      text = words[++n];
    }
    if (text.empty()) refuse(flag.name, " needs a value: ", flag.help);
    flag.set({flag.name, text});
  }
}

// A line for each flag, with the explanations in one column.
inline std::string flags_help(const std::vector<Flag>& flags) {
  size_t column = 0;
  for (const Flag& flag : flags) column = std::max(column, flag.name.size() + flag.value.size());
  std::string text;
  for (const Flag& flag : flags) {
    text += "  " + padded(flag.name + " " + flag.value, column + 5) + flag.help + "\n";
  }
  return text;
}

}  // namespace flash
