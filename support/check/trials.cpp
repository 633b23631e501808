// The trials, their inputs, and the cause that each suggests when it fails.
#include "support/check/trials.h"

#include <cstring>
#include <numbers>

#include "support/common/numbers.h"

namespace flash {
namespace {

using enum Trial::Tag;

// It is below the usual finite stand-ins for -inf. With a power of two and no spread, the scores
// are equal and exact however a kernel scales them, so O is the mean of V.
constexpr float lowest = -0x1p17F;

const Trial all_trials[] = {
    {"equal scores", 1, 128, 0, false, 1, 0, 0, 0,
     "Q is zero, so each row of O is the mean of V. Check the indexing of V and O, that every key "
     "is counted once, and that O is divided by l.",
     "Q is zero, so P is 1/seq. Check dV = Pᵀ dO, dS = P ∘ (dO Vᵀ - delta) with delta = dO · O, "
     "and dQ = scale dS K."},
    {"a second call", 1, 128, refills, false, 1, 0, 0, 0,
     "Something is kept from the first call, which had the same arrays with other contents. Cache "
     "no result, and clear in every call each buffer that you add to."},
    {"the first key scores highest", 1, 128, refills, false, 1, 0.5, 5, 0,
     "The scores or their weights are wrong. Check S = scale Q Kᵀ, that P = exp(S - m), and that "
     "each weight meets its own row of V.",
     "Check that P = exp(scale Q Kᵀ - LSE) uses its own row's LSE, and that dK = scale dSᵀ Q."},
    {"a maximum that rises", 1, 256, counted, false, 1, 1, 0, 0,
     "A rescale is missing or wrong. When the running maximum rises, both l and O must be "
     "multiplied by exp(old m - new m).",
     "Check that each element of P and dS meets its own row and key, and that none is transposed."},
    {"several heads", 3, 128, every_dim, false, 1, 1, 0, 0,
     "A head's offset is wrong. Head h starts at h × seq × dim in Q, K, V and O, and at h × seq in "
     "LSE.",
     "A head's offset is wrong. Head h starts at h × seq × dim in dO and the gradients, and at "
     "h × seq in LSE and delta."},
    {"another scale", 1, 128, adds_scale, false, 0.5, 1, 0, 0,
     "The scale is taken to be 1/√dim. Use the one that is passed in.",
     "The scale is taken to be 1/√dim. Use the one that is passed in, for S and again for dQ and "
     "dK."},
    {"a partial tile", 1, 77, adds_ragged, false, 1, 1, 0, 0,
     "The last tile is not guarded. Round the number of tiles up; a key past the end must score "
     "-inf, not 0, and its row of V must be 0.",
     "The last tile is not guarded. Round the number of tiles up; a row or key past the end must "
     "have P = 0 and dS = 0."},
    {"a partial tile in each head", 3, 131, adds_ragged, false, 1, 1, 0, 0,
     "The last tile is not guarded against the end of its own head, or a head's offset uses a "
     "rounded-up seq."},
    {"many short heads", 11, 1, adds_ragged | every_dim, false, 1, 1, 0, 0,
     "The grid misses a head, or is rounded down to nothing. Or a thread or a warp that has no key "
     "at all gets exp(-inf - -inf), which is NaN.",
     "The grid misses a head, or is rounded down to nothing. Or a thread or a warp that has no row "
     "or key at all spoils a sum."},
    {"causal", 1, 256, adds_mask | counted, true, 1, 1, 0, 0,
     "The causal mask is wrong. Row i sees keys j <= i. Check where the loop over keys ends, and "
     "that a row with no visible key in a tile does not get exp(-inf - -inf).",
     "The causal mask is wrong. P must be 0 where j > i, and a key's loop over rows must start at "
     "or before its own diagonal."},
    {"causal, with a partial tile", 2, 83, adds_mask | adds_ragged, true, 1, 1, 0, 0,
     "On the last diagonal tile, the causal mask and the end of the sequence must both apply."},
    {"causal, with another scale", 1, 128, adds_mask | adds_scale | every_dim, true, 2, 1, 0, 0,
     "Under the causal mask, the scale is left out somewhere, or is taken to be 1/√dim."},
    {"large scores", 1, 77, 0, false, 1, 1, 0, 200,
     "exp overflowed. Subtract the running maximum before you take it.",
     "exp overflowed. Take exp(S - LSE), not exp(S) / exp(LSE)."},
    {"very negative scores", 1, 77, 0, false, 1, 1, 0, -200,
     "Every exp came to 0. The maximum must start at -inf, not 0, and a key past the end must not "
     "raise it.",
     "A key past the end scores 0, so exp(0 - LSE) overflows, and inf × 0 is NaN. Set its P to 0."},
    {"widely spread scores", 2, 150, every_dim, true, 1, 30, 0, 0,
     "The maximum must only ever rise, and must be taken over the visible keys alone. A hidden key "
     "must score -inf, and scores must stay in fp32.",
     "A hidden key's exp(S - LSE) overflows, and inf × 0 is NaN. Choose 0 for it, and do not "
     "multiply by a mask."},
    {"the lowest scores", 1, 77, 0, false, 1, 0, 0, lowest,
     "A finite number stands in for -inf, and the scores are below it. The maximum must start at "
     "-inf, and a key that is hidden or past the end must score -inf."},
    {"causal, with the lowest scores", 1, 77, adds_mask, true, 1, 0, 0, lowest,
     "A finite number stands in for -inf, and the scores are below it. A hidden key must score "
     "-inf."},
    {"many tiles", 1, 300, every_dim, false, 1, 1, 0, 0,
     "It passes when short. Look for an array or a loop of a fixed length, or a buffer that is "
     "used again too soon."},
    {"a long sequence", 1, 1030, is_long, true, 1, 1, 0, 0,
     "It passes when short. Look for an array, a loop or a block whose size limits seq."}};

int round_up(int seq, const KernelTraits& kernel) {
  return ceil_div(seq, kernel.multiple_of) * kernel.multiple_of;
}

float normal(uint64_t seed, uint64_t n) {  // by the Box-Muller transform
  const uint64_t bits = random_bits(seed, n);
  const float radius = std::sqrt(-2 * std::log(float((bits >> 40) + 1) * 0x1p-24F));
  return radius * std::cos(2 * std::numbers::pi_v<float> * float(bits & 0xffffff) * 0x1p-24F);
}

// `element` is given a row, a column and a number from normal(0, 1).
std::vector<std::byte> make_input(const Trial& trial, const char* name, auto element) {
  const uint64_t seed = std::hash<std::string>()(concat(trial.name, name));
  const int64_t dim = trial.kernel.dim, size = dim * trial.heads * trial.seq;
  std::vector<std::byte> bytes(size * size_of(trial.kernel.dtype));
  with_type(trial.kernel.dtype, [&]<class T>(T) {
    for (int64_t n = 0; n < size; n++) {
      const T value = round_to<T>(element(n / dim % trial.seq, n % dim, normal(seed, n)));
      std::memcpy(&bytes[n * sizeof value], &value, sizeof value);
    }
  });
  return bytes;
}

}  // namespace

std::vector<Trial> list_trials(const KernelTraits& kernel) {
  const int lacked =
      (kernel.mask != KernelTraits::both ? adds_mask : 0) | (kernel.default_scale ? adds_scale : 0);
  std::vector<Trial> trials;
  for (Trial trial : all_trials) {
    trial.kernel = kernel;
    trial.seq = round_up(trial.seq, kernel);
    if (trial.tags & (lacked | (trial.seq % 256 == 0 ? adds_ragged : 0))) continue;
    if (kernel.mask != KernelTraits::both) trial.causal = kernel.mask == KernelTraits::causal;
    // Q Kᵀ must fit in an fp16, if the kernel may keep it in one.
    const bool must_fit = kernel.loose && kernel.dtype != Dtype::bf16;
    if (must_fit && trial.level == lowest) trial.level = -0x1p11F;
    if (kernel.softcap > 0 && trial.lead != 0) {
      trial.forward_cause = "The scores are not capped rightly. S = cap tanh(scale Q Kᵀ / cap).";
      trial.backward_cause =
          "P must come from the capped scores, and dS needs the cap's derivative, 1 - tanh².";
    }
    if (kernel.softcap > 0 && trial.tags & (Trial::adds_ragged | Trial::adds_mask)) {
      trial.forward_cause = "The mask must come after the cap, since tanh(-inf) is only -1.";
    }
    trials.push_back(trial);
  }
  return trials;
}

Trial timed_trial(const KernelTraits& kernel, int heads, int seq, bool causal) {
  const char* cause =
      "It passes when small and called once. Look for a race, an index that overflows 32 bits, or "
      "something that is kept from one call to the next.";
  return {.name = "the timed size",
          .heads = heads,
          .seq = round_up(seq, kernel),
          .tags = is_long | timed,
          .causal = causal || kernel.mask == KernelTraits::causal,
          .forward_cause = cause,
          .kernel = kernel};
}

TrialData::TrialData(const Trial& trial) : trial(trial) {
  const bool shifted = trial.lead != 0 || trial.level != 0;
  const float share = std::max(1.0F, std::fabs(trial.level) / 1024);  // so that K fits in an fp16
  const float first_of_q = share * std::exp2(std::ceil(-std::log2(trial.scale()) - 0.01F));
  q = make_input(trial, "q", [&](int64_t, int64_t column, float x) {
    return shifted && column == 0 ? first_of_q : trial.spread * x;
  });
  k = make_input(trial, "k", [&](int64_t key, int64_t column, float x) {
    return shifted && column == 0 ? (trial.level + (key == 0 ? trial.lead : 0)) / share : x;
  });
  v = make_input(trial, "v", [](int64_t, int64_t, float x) { return x; });
  d_o = make_input(trial, "d_o", [](int64_t, int64_t, float x) { return x; });
}

Fault TrialData::judge(std::span<const Candidate, 5> results) const {
  const int dim = trial.kernel.dim;
  const auto view = [&](const auto& bytes) {
    return Input{bytes.data(), 0, int64_t{trial.seq} * dim, dim, 1};
  };
  Attention p = {1, trial.heads, trial.heads, trial.seq, trial.seq, dim, dim, trial.kernel.dtype};
  p.scale = trial.scale();
  p.q = view(q);
  p.k = view(k);
  p.v = view(v);
  p.causal = trial.causal;
  const bool has_gradients = results[2].view.data || results[3].view.data || results[4].view.data;
  const Gradients g = {.d_o = has_gradients ? view(d_o) : Input{}};
  const CheckOptions options = {
      .effort = 5 * default_effort, .loose = trial.kernel.loose, .softcap = trial.kernel.softcap};

  // Equal scores give the same O at any level, and the check is strictest at a level of 0.
  if (trial.spread == 0 && trial.level != 0) {
    Attention at_zero = p;
    at_zero.scale = 0;
    const Check check = check_outputs(at_zero, {}, std::array<Candidate, 5>{results[0]}, options);
    if (!check.passed()) return {check.failure(), trial.forward_cause};
  }
  const Check check = check_outputs(p, g, results, options);
  if (check.passed()) return {};
  const std::string& name = std::ranges::find_if_not(check.outputs, &Comparison::passed)->name;
  const char* of_lse =
      "O is right, so only LSE is wrong. It is m + ln(l), with the scale already in m, and in base "
      "e even if you use exp2.";
  return {check.failure(), name == "O"     ? trial.forward_cause
                           : name == "LSE" ? of_lse
                                           : trial.backward_cause};
}

}  // namespace flash
