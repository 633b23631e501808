// What the graders of exercises 1 to 11 share: trials, verdicts, inputs and the right answers.
//
// Each trial adds one difficulty to those before it, so the first to fail points to the cause.
#pragma once
#include "exercises/grader/grader.h"
#include "support/judge/worker.h"

namespace exercises {

using flash::concat, flash_judge::begin_trial, flash_judge::fail;

struct Attempt : flash_judge::Report {
  long static_bytes = 0;  // of the answer's static variables
};

void pass(const char* moral);

// Scores this far from zero are beyond exp's range even in a long double. A float rounds them
// coarsely, so the trials that use them come last, after a call of `allow_for_huge_scores`.
inline constexpr float huge = 16384;
void allow_for_huge_scores();
inline constexpr float lowest = -0x1p125F;  // below every stand-in for -inf but the lowest float

// A NaN equals nothing here, and an infinity equals only itself.
bool is_equal(const Tile& got, const Tile& right);
void expect_equal(const char* name, const Tile& got, const Tile& right, const std::string& cause);
void expect_within(const char* what, long used, long budget, const char* cause);

// Memory is counted in memory.cpp: the answer's static variables, its heap and its stack. A grader
// calls `count_global_objects` before it allocates anything itself, and puts `watch_memory` and
// `peak_memory` around each call of the answer.
void count_global_objects();
void watch_memory();
void record_stack_depth();
long peak_memory();

inline bool made_running_output = false, multiplied_infinity = false;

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
inline constexpr const char* finite_start =
    "the maximum starts at a finite number, and the scores are below it. Start at -inf.";
inline constexpr const char* wider_type =
    "exp is out of range. A wider type only postpones that: subtract the true maximum.";

}  // namespace exercises
