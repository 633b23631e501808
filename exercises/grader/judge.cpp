// Trials, verdicts, made-up inputs and the right answers: see judge.h.
#include "exercises/grader/judge.h"

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>

namespace exercises {
namespace {

constexpr uint32_t unwritten_bits = 0xffabcdef;  // a signalling NaN: arithmetic would change it
constexpr float tolerance = 2e-4F, smallest_scale = 1e-2F;

std::string trial;

struct Usage {
  long heap, peak_heap;
  intptr_t stack_top, peak_stack;
};
thread_local constinit Usage usage = {};

void end_trial(const char* verdict) {
  if (!trial.empty()) std::printf("  %-4s  %s\n", verdict, trial.c_str());
}

}  // namespace

std::string text(const char* format, ...) {
  char line[256];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(line, sizeof line, format, arguments);
  va_end(arguments);
  return line;
}

void begin_trial(const std::string& name) {
  end_trial("ok");
  std::fflush(stdout);  // in case this one crashes
  trial = name;
}

void fail(const std::string& fault, const std::string& cause) {
  end_trial("FAIL");
  std::printf("\n%s.\nLikely cause: %s\n", fault.c_str(), cause.c_str());
  std::printf("There is a hint at the foot of the exercise.\n");
  std::fflush(stdout);
  std::_Exit(1);
}

void pass(const char* moral) {
  end_trial("ok");
  std::printf("\nPassed. %s\n", moral);
}

void expect_equal(const char* name, const Tile& got, const Tile& right, const std::string& cause) {
  if (got.values.size() != right.values.size()) fail(text("%s has the wrong size", name), cause);
  float scale = smallest_scale;
  for (const float value : right.values) {
    if (std::isfinite(value)) scale = std::max(scale, std::fabs(value));
  }
  for (int n = 0; n < right.rows * right.columns; ++n) {
    const float is = got.values[n], should_be = right.values[n];
    if (is == should_be || std::fabs(is - should_be) <= tolerance * scale) continue;
    std::string place = name;
    if (right.rows > 1) place += text("[%d]", n / right.columns);
    if (right.columns > 1) place += text("[%d]", n % right.columns);
    if (is_unwritten(is)) {
      fail(place + " was never written", "a blank is still empty, or a loop misses this element.");
    }
    const std::string shown = std::isnan(is) ? "NaN" : text("%g", is);
    fail(text("%s is %s, but should be %g", place.c_str(), shown.c_str(), should_be), cause);
  }
}

void expect_within(const char* what, long used, long budget, const char* cause) {
  if (used <= budget) return;
  fail(
      text("The values are right, but over budget: %ld %s, where %ld would do", used, what, budget),
      cause);
}

void watch_memory() { usage = {0, 0, reinterpret_cast<intptr_t>(__builtin_frame_address(0)), 0}; }

void note_stack_depth() {
  const auto here = reinterpret_cast<intptr_t>(__builtin_frame_address(0));
  usage.peak_stack = std::max(usage.peak_stack, usage.stack_top - here);
}

long peak_memory() { return usage.peak_heap + usage.peak_stack; }

int random_below(int limit) {
  static uint64_t state = 0;
  state = state * 6364136223846793005U + 1442695040888963407U;  // Knuth's generator
  return int((state >> 33) % limit);
}

Tile random_tile(int rows, int columns) {
  Tile tile(rows, columns);
  for (float& value : tile.values) value = float(random_below(33) - 16) / 8;
  return tile;
}

Tile unwritten(int rows, int columns) {
  Tile tile(rows, columns);
  for (float& value : tile.values) value = std::bit_cast<float>(unwritten_bits);
  return tile;
}

bool is_unwritten(float value) { return std::bit_cast<uint32_t>(value) == unwritten_bits; }

// The scores of a trial stay within ±700, where a double needs no care.
Softmax softmax_of_rows(const Tile& S) {
  Softmax result = {Tile(S.rows, S.columns), Tile(S.rows, 1)};
  for (int i = 0; i < S.rows; ++i) {
    double l = 0;
    for (int j = 0; j < S.columns; ++j) l += std::exp(double{S(i, j)});
    for (int j = 0; j < S.columns && l > 0; ++j) {
      result.P(i, j) = float(std::exp(double{S(i, j)}) / l);
    }
    result.lse(i, 0) = float(std::log(l));
  }
  return result;
}

}  // namespace exercises

// Every allocation carries its size in front of it, so that we can follow the total.
constexpr size_t header_bytes = alignof(std::max_align_t);

void* operator new(size_t bytes) {
  auto* block = static_cast<char*>(std::malloc(header_bytes + bytes));
  if (!block) throw std::bad_alloc();
  std::memcpy(block, &bytes, sizeof bytes);
  exercises::usage.heap += long(bytes);
  exercises::usage.peak_heap = std::max(exercises::usage.peak_heap, exercises::usage.heap);
  return block + header_bytes;
}

[[gnu::noinline]] void operator delete(void* memory) noexcept {
  if (!memory) return;
  char* block = static_cast<char*>(memory) - header_bytes;
  size_t bytes = 0;
  std::memcpy(&bytes, block, sizeof bytes);
  exercises::usage.heap -= long(bytes);
  std::free(block);
}

void operator delete(void* memory, size_t /*bytes*/) noexcept { operator delete(memory); }
