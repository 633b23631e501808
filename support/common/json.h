// Writes JSON, on one line:   Json().add("passed", true).add("sizes", std::vector{1, 2}).text()
#pragma once
#include <optional>

#include "support/common/text.h"

namespace flash {

// An object. Its values are bools, numbers, strings, objects, and vectors or optionals of them.
// An empty optional, a NaN and an infinity are null.
class Json {
 public:
  Json& add(std::string_view key, const auto& value) { return add_encoded(key, encode(value)); }
  std::string text() const { return "{" + fields_ + "}"; }

 private:
  Json& add_encoded(std::string_view key, const std::string& value) {
    fields_ += (fields_.empty() ? "" : ", ") + encode(key) + ": " + value;
    return *this;
  }

  static std::string encode(const Json& object) { return object.text(); }
  static std::string encode(std::integral auto n) {
    if constexpr (std::is_same_v<decltype(n), bool>) return n ? "true" : "false";
    return std::to_string(n);
  }
  static std::string encode(double x) { return std::isfinite(x) ? formatted("%.7g", x) : "null"; }

  static std::string encode(std::string_view text) {
    std::string quoted = "\"";
    for (const char c : text) {
      if (c == '"' || c == '\\') quoted += '\\';
      quoted += uint8_t(c) < ' ' ? ' ' : c;
    }
    return quoted + '"';
  }

  template <class T>
  static std::string encode(const std::optional<T>& value) {
    return value ? encode(*value) : "null";
  }

  template <class T>
  static std::string encode(const std::vector<T>& list) {
    Texts items;
    for (const T& item : list) items.push_back(encode(item));
    return "[" + join(items) + "]";
  }

  std::string fields_;
};

}  // namespace flash
