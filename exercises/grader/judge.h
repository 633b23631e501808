// What all the graders share: trials, verdicts, made-up inputs and the right answers.
//
// Each trial adds one difficulty to those before it, so the first to fail points to the cause.
#pragma once
#include <string>

#include "exercises/grader/grader.h"

namespace exercises {

// Like printf, into a string.
[[gnu::format(printf, 1, 2)]] std::string text(const char* format, ...);

void begin_trial(const std::string& name);
[[noreturn]] void fail(const std::string& fault, const std::string& cause);
void pass(const char* moral);

// A NaN equals nothing here, and an infinity only itself.
void expect_equal(const char* name, const Tile& got, const Tile& right, const std::string& cause);
void expect_within(const char* what, long used, long budget, const char* cause);

// The most heap and stack that this thread has used, since it began to watch.
void watch_memory();
void note_stack_depth();
long peak_memory();

// Multiples of 1/8 in [-2, 2], so that their products and sums are exact, in bf16 too.
Tile random_tile(int rows, int columns);
int random_below(int limit);
Tile unwritten(int rows, int columns);  // full of a NaN that no arithmetic produces
bool is_unwritten(float value);

struct Softmax {
  Tile P, lse;
};
Softmax softmax_of_rows(const Tile& S);

struct Inspect {
  static const Tile& contents(const Tensor& tensor) { return tensor.contents_; }
  static long bytes_read(const Tensor& tensor) { return tensor.bytes_read_; }
};
inline long bytes_of(const Tile& tile) { return long(tile.values.size() * sizeof(float)); }

// Likely causes that several exercises have in common.
inline constexpr const char* overflow = "exp overflowed. Subtract the maximum before you take it.";
inline constexpr const char* underflow =
    "every exp came to 0. Does the maximum start at 0, where it should start at -inf?";

}  // namespace exercises
