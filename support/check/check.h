// The check: is each row of these results as close to float64 as rounding can explain?
// docs/checking.md derives the rule. Every pointer is to host memory, with any strides.
#pragma once
#include <algorithm>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "support/common/text.h"

namespace flash {

// A result to be judged, or none if its data is null. However it is stored, it is held to the
// precision of the problem's dtype.
struct Candidate {
  Input view;
  Dtype dtype = Dtype::fp32;
};

// One result's verdict. It describes the worst row (for dK and dV, key): the one whose error is
// largest beside its own limit. If rows fail only together, it gives their relative error.
struct Comparison {
  std::string name;             // O, LSE, dQ, dK, dV; or y, dx
  double error = 0, limit = 0;  // a NaN or an infinity on one side only is an infinite error
  int batch = 0, head = 0, row = 0;
  std::string where;    // the same in words: "batch 0, head 3, key 17"
  std::string failure;  // which rows are wrong and what pattern they form, or nothing
  bool passed() const { return error <= limit; }
};

struct Check {
  std::vector<Comparison> outputs;                         // one for each result that was given
  int64_t rows = 0, all_rows = 0, keys = 0, all_keys = 0;  // how many were compared, of how many
  std::vector<std::string> notes;  // a sentence for each reason why a pass says less than it seems

  void note(const auto&... parts) { notes.push_back(concat(parts...)); }
  bool sampled() const { return rows < all_rows || keys < all_keys; }
  bool passed() const { return failure().empty(); }
  std::string failure() const {  // one line about the first result that failed, or nothing
    const auto failed = std::ranges::find_if_not(outputs, &Comparison::passed);
    return failed == outputs.end() ? "" : failed->failure;
  }
};

struct CheckOptions {
  // A problem is sampled if it has more than about this many visible scores at d = 64. A sample
  // of dK or dV is quick only if O and LSE are given too.
  double effort = INFINITY;
  bool loose = false;  // attention may round S, dP and its sums to 16 bits
  double softcap = 0;  // if set, attention's scores are softcap · tanh(scale Q Kᵀ / softcap)
  // Is told the share of the work that is done, from 0 to 1, often and by one thread at a time.
  std::function<void(double)> progress;
};
inline constexpr double default_effort = 2e7;  // for a quick check: a few seconds of one core

// These read only the inputs in `p` and `g`. The candidates are O, LSE (with one column), dQ, dK
// and dV; or y and dx. A gradient can be judged only if dO (or dy) is given.
Check check_outputs(const Attention& p, const Gradients& g, std::span<const Candidate> candidates,
                    const CheckOptions& options = {});
Check check_outputs(const Softmax& p, const SoftmaxGradients& g,
                    std::span<const Candidate> candidates, const CheckOptions& options = {});

// At least what the check will allocate. It grows with seq + seq_k, never with their product.
double check_bytes(const Attention& p);
double check_bytes(const Softmax& p);

}  // namespace flash
