// support/check/check.h for ctypes, over records of 8-byte fields that flash_ref/_judge.py packs.
#include <sstream>

#include "support/check/check.h"

namespace {

using namespace flash;

struct TypedView {
  Input view;
  int64_t dtype;

  flash::Candidate candidate() const { return {view, Dtype(dtype)}; }
};

struct CheckHeader {
  double scale, effort;  // an effort of 0 is the default
  int64_t dtype, causal, batch, heads, seq, seq_k;
  View<const uint8_t> hidden;

  double chosen_effort() const { return effort > 0 ? effort : flash::default_effort; }

  template <class Problem>
  Problem problem() const {
    return {.batch = int(batch),
            .heads = int(heads),
            .seq = int(seq),
            .seq_k = int(seq_k),
            .dtype = Dtype(dtype),
            .scale = float(scale),
            .causal = causal != 0,
            .hidden = hidden};
  }
};

struct AttentionRecord : CheckHeader {
  int64_t kv_heads, dim, range_columns, sequences;
  const int32_t *cu_seqlens_q, *cu_seqlens_k;
  const float* d_lse;
  View<const int32_t> ranges;
  View<const float> bias;
  Input q, k, v, d_o;
  TypedView o, lse, dq, dk, dv;
};

struct SoftmaxRecord : CheckHeader {
  Input x, dy;
  TypedView y, dx;
};

// Lines of fields, separated by tabs: first the counts and the notes, then a line for each result.
// The text lasts until this thread's next call.
const char* serialised(const flash::Check& check) {
  thread_local std::string text;
  std::ostringstream lines;
  lines.imbue(std::locale::classic());
  lines.precision(17);
  lines << check.rows << '\t' << check.all_rows << '\t' << check.keys << '\t' << check.all_keys;
  for (const std::string& note : check.notes) lines << '\t' << note;
  for (const flash::Comparison& output : check.outputs) {
    lines << '\n' << output.name << '\t' << output.error << '\t' << output.limit;
    lines << '\t' << output.where << '\t' << output.failure;
  }
  text = lines.str();
  return text.c_str();
}

}  // namespace

extern "C" {

const char* flash_check_attention(const void* record) {
  const auto& r = *static_cast<const AttentionRecord*>(record);
  auto p = r.problem<Attention>();
  p.kv_heads = int(r.kv_heads);
  p.dim = int(r.dim);
  p.q = r.q;
  p.k = r.k;
  p.v = r.v;
  p.ranges = r.ranges;
  p.range_columns = int(r.range_columns);
  p.bias = r.bias;
  p.cu_seqlens_q = r.cu_seqlens_q;
  p.cu_seqlens_k = r.cu_seqlens_k;
  p.sequences = int(r.sequences);
  const std::array candidates = {r.o.candidate(), r.lse.candidate(), r.dq.candidate(),
                                 r.dk.candidate(), r.dv.candidate()};
  const Gradients g = {.d_o = r.d_o, .d_lse = r.d_lse};
  return serialised(flash::check_outputs(p, g, candidates, {r.chosen_effort()}));
}

const char* flash_check_softmax(const void* record) {
  const auto& r = *static_cast<const SoftmaxRecord*>(record);
  auto p = r.problem<Softmax>();
  p.x = r.x;
  const std::array candidates = {r.y.candidate(), r.dx.candidate()};
  return serialised(flash::check_outputs(p, {r.dy}, candidates, {r.chosen_effort()}));
}
}
