// Messages: putting strings together, writing to stderr, and stopping with an exit status.
#pragma once
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "flash.h"

namespace flash {

using Texts = std::vector<std::string>;

// One number in a printf format.
inline std::string formatted(const char* format, double number) {
  std::string text(std::snprintf(nullptr, 0, format, number), ' ');
  std::snprintf(text.data(), text.size() + 1, format, number);
  return text;
}

// Anything that a stream can print. With the types erased, every `concat` shares one compiled body.
struct Printable {
  template <class T>
  explicit Printable(const T& x)
      : value(&x),
        print([](std::ostream& to, const void* p) { to << *static_cast<const T*>(p); }) {}

  const void* value;
  void (*print)(std::ostream& to, const void* value);
};

[[gnu::noinline]] inline std::string printed(std::initializer_list<Printable> parts) {
  std::ostringstream text;
  text.precision(4);
  for (const Printable& part : parts) part.print(text, part.value);
  return text.str();
}

// Strings and numbers, one after another. Floating point gets four figures.
std::string concat(const auto&... parts) { return printed({Printable(parts)...}); }

std::string join(const auto& parts) {
  std::string text;
  for (const auto& part : parts) text += concat(text.empty() ? "" : ", ", part);
  return text;
}

// Fills a column of a table, with at least one space before the next.
inline std::string padded(std::string text, size_t width) {
  text.resize(std::max(text.size() + 1, width), ' ');
  return text;
}

inline std::string bytes_text(double bytes) {
  constexpr std::array units = {" bytes", " kB", " MB", " GB", " TB", " PB", " EB"};
  size_t unit = 0;
  for (; bytes >= 999.5 && unit + 1 < units.size(); unit++) bytes /= 1000;
  return formatted("%.3g", bytes) + units[unit];
}

// A terminal shows the step that is running, until the next one replaces it.
inline void show_progress(const std::string& step) {
  if (isatty(STDERR_FILENO)) std::fprintf(stderr, "\033[K%s\r", step.c_str());
}

// A message is one line, whatever a path or a flag that it quotes may hold.
inline void print_message(std::string message) {
  std::ranges::replace_if(message, [](unsigned char c) { return c < ' '; }, '?');
  show_progress("");
  std::fprintf(stderr, "flash: %s\n", message.c_str());
}

enum class Exit : uint8_t { passed, check_failed, bad_input, machine_error };

struct Failure : std::runtime_error {
  Exit exit;
  explicit Failure(Exit exit, const auto&... parts) : runtime_error(concat(parts...)), exit(exit) {}
};

[[noreturn]] void refuse(const auto&... parts) { throw Failure(Exit::bad_input, parts...); }
[[noreturn]] void give_up(const auto&... parts) { throw Failure(Exit::machine_error, parts...); }

inline void require(const Status& status) {
  if (status.code == Status::bad_input) refuse(status.message);
  if (!status) give_up(status.message);
}

}  // namespace flash
