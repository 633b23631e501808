// The trials of exercises 8 to 11, which are CUDA kernels and run on the emulator.
#include <cstring>

#include "exercises/grader/trials.h"
#include "support/emulator/monitor.h"

namespace exercises {
namespace {

using namespace flash::emulated;
using flash::bf16;

// A copy of `values` in the emulator's global memory.
template <class T>
T* to_global(const char* name, const std::vector<T>& values, bool is_input = true) {
  void* data = allocate(name, values.size(), sizeof(T), is_input);
  return static_cast<T*>(std::memcpy(data, values.data(), values.size() * sizeof(T)));
}

struct Result {
  const char* name;
  Tile right;
  const char* misplaced;  // the likely cause of an overrun, or of a gap
  float* data = to_global(name, unwritten(right.rows, right.columns).values, false);

  void expect_right(const char* cause) const {
    Tile got = right;
    std::copy_n(data, got.values.size(), got.values.begin());
    const long gaps = std::ranges::count_if(got.values, is_unwritten),
               size = std::ssize(got.values);
    if (gaps > 0 && gaps < size) {
      fail(concat(gaps, " of the ", size, " elements of ", name, " were never written"), misplaced);
    }
    expect_equal(name, got, right, cause);
  }
};

// Runs a kernel under the monitor. `cause` is the likely one of a fault, if not the monitor's own.
Counts run(const LaunchShape& shape, const std::function<void()>& kernel, const Result& result,
           const char* cause, const decltype(Monitor::spy)& spy = {}) {
  Monitor monitor;
  monitor.spy = spy;
  monitor.on_fault = [&](const Fault& fault) {
    const bool is_misplaced =
        fault.cause.empty() || fault.cause.find("written twice") != std::string::npos;
    fail(fault.what,
         is_misplaced ? result.misplaced
         : cause      ? cause
                      : fault.cause,
         fault.unsupported ? flash_judge::Report::unsupported : flash_judge::Report::failed);
  };
  Counts counts;
  settings.counts = &counts;
  run_grid(shape, nullptr, kernel);
  settings.counts = nullptr;
  return counts;
}

// ---- Exercise 8

using WarpSoftmax = void (*)(const float*, float*, int);

void try_warp(WarpSoftmax kernel, const char* name, Tile scores, float level, const char* cause) {
  begin_trial(concat(name, ": ", scores.rows, " × ", scores.columns));
  for (float& score : scores.values) score += level;
  const float* x = to_global("x", scores.values);
  const Result y = {
      "y", softmax_of_rows(scores).P,
      "each lane must load and store its own columns, and only those below `length`."};
  long by_lane[lanes_per_warp] = {};
  const auto spy = [&](Access access, const void* /*address*/, size_t bytes) {
    if (access == Access::global_read || access == Access::global_write)
      by_lane[thread_in_block] += long(bytes);
  };
  const Counts counts = run(
      {unsigned(scores.rows), lanes_per_warp}, [&] { kernel(x, y.data, scores.columns); }, y,
      nullptr, spy);
  y.expect_right(cause);
  expect_within("bytes moved", counts.global_bytes_read + counts.global_bytes_written,
                2 * bytes_of(scores), "you read x again. Keep a lane's scores in an array.");
  expect_within("bytes moved by one lane", std::ranges::max(by_lane),
                scores.rows * long{2 * sizeof(float[4])},
                "one lane does the work of others. Each must load and store four scores.");
  if (counts.shuffles > 0 || scores.columns == 1) return;
  fail("The values are right, but the kernel has no shuffle",
       "the lanes exchange values through memory. Use __shfl_xor_sync.");
}

// ---- Exercise 9

using Scores = void (*)(const bf16*, const bf16*, float*, int);
constexpr int mma_rows = 16, mma_keys = 8, mma_depth = 16;

template <class Element>
Tile tile_of(int rows, int columns, Element element) {
  Tile tile(rows, columns);
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < columns; ++j) tile(i, j) = float(element(i, j));
  }
  return tile;
}

const bf16* in_bf16(const char* name, const Tile& tile) {
  std::vector<bf16> rounded(tile.values.size());
  std::ranges::transform(tile.values, rounded.begin(), flash::round_to<bf16>);
  return to_global(name, rounded);
}

void try_mma(Scores kernel, const char* name, const Tile& Q, const Tile& K, const char* cause) {
  begin_trial(name);
  const bf16 *q = in_bf16("Q", Q), *k = in_bf16("K", K);
  const Result S = {"S", multiply(Q, transposed(K)),
                    "S has 8 columns, so (row, key) is S[row * 8 + key], and each lane stores four "
                    "elements. Q has 16 rows, and K only 8."};
  run(
      {1, lanes_per_warp}, [&] { kernel(q, k, S.data, Q.columns); }, S,
      "a pair starts at an even column, and every lane must reach the mma.");
  S.expect_right(cause);
}

// ---- Exercise 10

using Transpose = void (*)(const float*, float*, int, int);

void try_transpose(Transpose kernel, int rows, int columns) {
  begin_trial(concat("a tile of ", rows, " × ", columns));
  const Tile tile = tile_of(rows, columns, [&](int i, int j) { return i * columns + j; });
  const float* from = to_global("from", tile.values);
  const Result to = {"to", transposed(tile), "place() gives two elements the same word."};
  const Counts counts = run(
      {1, lanes_per_warp, sizeof(float[32][32])}, [&] { kernel(from, to.data, rows, columns); }, to,
      "place() must stay below 32 × 32. There is no room to pad the rows.");
  to.expect_right(to.misplaced);
  expect_within("bank conflicts", counts.bank_conflicts, 0,
                "two elements of one column, or of one row, are still in the same bank.");
}

// ---- Exercise 11

using LargestScores = void (*)(const float*, const float*, float*, int);

constexpr int threads = 64, dim = 4;
constexpr size_t buffer_bytes = sizeof(float[2][threads][dim]);

void try_race(LargestScores kernel, const char* name, int seq_k, const char* cause) {
  constexpr int blocks = 2;  // for both orders of the warps
  begin_trial(concat(name, ": seq_k ", seq_k));
  const Tile Q = random_tile(blocks * threads, dim), K = random_tile(seq_k, dim);
  const Tile S = multiply(Q, transposed(K));
  const Tile right = tile_of(S.rows, 1, [&](int i, int) {
    const float* row = &S.values[size_t(i) * seq_k];
    return *std::max_element(row, row + seq_k);
  });
  const float *q = to_global("queries", Q.values), *k = to_global("keys", K.values);
  const Result out = {
      "out", right, "no key past seq_k may be read, and every thread must reach the final store."};

  // Counts the reads of shared memory that a thread makes while one of its keys is on its way, by
  // cp.async or through its registers. Its first load is of its query.
  long overlapped_reads = 0, keys_held[blocks][threads] = {};
  const auto spy = [&](Access access, const void* /*address*/, size_t bytes) {
    long& held = keys_held[blockIdx.x][thread_in_block];
    if (access == Access::global_read) held += long(bytes);
    if (access == Access::shared_write) held -= long(bytes);
    const bool is_prefetching = has_copies_in_flight() || held > long{sizeof(float[dim])};
    if (access == Access::shared && is_prefetching) overlapped_reads += long(bytes);
  };
  const Counts counts =
      run({blocks, threads, buffer_bytes}, [&] { kernel(q, k, out.data, seq_k); }, out, cause, spy);
  out.expect_right(cause);
  const long tiles = flash::ceil_div(seq_k, threads);
  if (tiles < 3) return;
  expect_within("barriers", counts.barriers / blocks, tiles + 1,
                "a second barrier works, but one will do, if the copy starts at the right moment.");
  expect_within("bytes read", counts.global_bytes_read, bytes_of(Q) + blocks * bytes_of(K),
                "a tile is copied twice, or a key is read straight from global memory.");
  const long overlapped_tiles = overlapped_reads / (blocks * threads * long{buffer_bytes / 2});
  if (seq_k % threads != 0 || overlapped_tiles >= tiles - 1) return;
  fail(concat("The values are right, but only ", overlapped_tiles, " of ", tiles - 1,
              " tiles were used while the next was in flight"),
       "nothing is prefetched. Start the next copy before you use this tile, and wait for it "
       "after.");
}

}  // namespace

void grade_warp_softmax(WarpSoftmax kernel) {
  const char* padding = "a lane past the end must count as -inf, and must not load.";
  try_warp(kernel, "a full row", random_tile(1, 128), 0,
           "a lane must combine its own four scores, and then shuffle by 1, 2, 4, 8 and 16.");
  try_warp(kernel, "several rows", random_tile(3, 128), 0, "x and y already point to your row.");
  try_warp(kernel, "a ragged row", random_tile(3, 77), 0, padding);
  try_warp(kernel, "a single score", random_tile(2, 1), 0, padding);
  try_warp(kernel, "large scores", random_tile(3, 127), 500, overflow);
  try_warp(kernel, "very negative scores", random_tile(3, 33), -500, underflow);
  allow_for_huge_scores();
  try_warp(kernel, "huge scores", random_tile(1, 128), huge, wider_type);
  try_warp(kernel, "hugely negative scores", random_tile(1, 128), -huge, wider_type);
  try_warp(kernel, "the lowest scores", random_tile(1, 77), lowest, finite_start);
  pass("softmax.cu does the same, with 16-byte loads and as many threads as a row needs.");
}

void grade_mma_fragment(Scores kernel) {
  const auto one = [](int, int) { return 1; };
  const auto row_number = [](int row, int) { return row; };
  try_mma(kernel, "all ones", tile_of(mma_rows, mma_depth, one), tile_of(mma_keys, mma_depth, one),
          "a register is not loaded, or is loaded from outside its matrix.");
  try_mma(kernel, "row i of Q is all i", tile_of(mma_rows, mma_depth, row_number),
          tile_of(mma_keys, mma_depth, one),
          "the rows are mixed up. a[1], a[3], c[2] and c[3] are 8 rows down, and S is row-major.");
  try_mma(kernel, "key j is all j", tile_of(mma_rows, mma_depth, one),
          tile_of(mma_keys, mma_depth, row_number),
          "the keys are mixed up. A lane loads key `quad`, but gets keys 2 seat and 2 seat + 1.");
  try_mma(kernel, "random, dim 16", random_tile(mma_rows, mma_depth),
          random_tile(mma_keys, mma_depth),
          "the dimensions are mixed up. a[2], a[3] and b1 are 8 columns to the right.");
  try_mma(kernel, "random, dim 80", random_tile(mma_rows, 80), random_tile(mma_keys, 80),
          "the columns must advance with `first`, and the rows of Q and K are `dim` apart.");
  pass("A row of S lies in one quad, so its maximum takes two shuffles: see flash.cu.");
}

void grade_bank_conflicts(Transpose kernel) {
  try_transpose(kernel, 32, 32);
  try_transpose(kernel, 19, 31);
  try_transpose(kernel, 1, 7);
  pass("That is a swizzle. flash.cu's tiles do the same, 16 bytes at a time.");
}

void grade_find_the_race(LargestScores kernel) {
  const char* early =
      "a tile is read before it arrives. Each thread waits, and THEN comes a barrier.";
  const char* late = "a fast warp starts to refill a buffer that a slow warp is still reading.";
  try_race(kernel, "one tile", 64, early);
  try_race(kernel, "both buffers", 100, early);
  try_race(kernel, "a buffer is used again", 192, late);
  try_race(kernel, "many tiles", 1001, late);
  try_race(kernel, "four whole tiles", 256, late);
  pass("One barrier now protects both buffers. The barriers in flash.cu work the same way.");
}

}  // namespace exercises
