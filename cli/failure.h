// How the command line gives up: one line for stderr, and an exit status.
#pragma once
#include <array>
#include <cstdint>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace flash::cli {

enum class Exit : uint8_t { passed, check_failed, bad_input, machine_error };

template <class Part>
std::string text_of(const Part& part) {
  if constexpr (std::is_integral_v<Part>) {
    return std::to_string(part);
  } else if constexpr (std::is_floating_point_v<Part>) {
    std::array<char, 32> digits = {};
    std::snprintf(digits.data(), digits.size(), "%.4g", double(part));
    return digits.data();
  } else {
    return std::string(part);
  }
}

// Strings and numbers, one after another.
template <class... Parts>
std::string concat(const Parts&... parts) {
  return (text_of(parts) + ...);
}

struct Failure : std::runtime_error {
  Exit exit;

  template <class... Parts>
  explicit Failure(Exit exit, const Parts&... parts)
      : std::runtime_error(concat(parts...)), exit(exit) {}
};

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw Failure(Exit::bad_input, parts...);
}

}  // namespace flash::cli
