// flash.h for ctypes: one C function for each operation, over a record of 8-byte fields.
// flash_ref/_library.py packs the records, and flash_ref/_ops.py lists their fields in this order.
#include <algorithm>
#include <climits>

#include "flash.h"

namespace {

using namespace flash;

struct Header {
  double scale;
  void* stream;
  int64_t on_gpu, backend, dtype;
  int64_t backward, causal, batch, heads, seq, seq_k;
};

struct AttentionCall : Header {
  int64_t kv_heads, dim, dim_v, range_columns, sequences, deterministic;
  float* lse;
  const int32_t *cu_seqlens_q, *cu_seqlens_k;
  View<const int32_t> ranges;
  View<const float> bias;
  View<const uint8_t> hidden;
  Input q, k, v;
  Output o;
  Input d_o;  // a forward call's record ends before this
  Output dq, dk, dv;
};

struct SoftmaxCall : Header {
  Output y;
  Input input;  // x, or dy
  View<const uint8_t> hidden;
  Output dx;  // a forward call's record ends before this
};

thread_local std::string last_error;

int64_t result(const Status& status) {
  if (!status) last_error = status.message;
  return -status.code;
}

// A size too large for an int stays too large, so that the library refuses it.
int narrow(int64_t size) { return int(std::min<int64_t>(size, INT_MAX)); }

template <class Problem>
Problem problem_of(const Header& call) {
  return {.batch = narrow(call.batch),
          .heads = narrow(call.heads),
          .seq = narrow(call.seq),
          .seq_k = narrow(call.seq_k),
          .dtype = Dtype(call.dtype),
          .scale = float(call.scale),
          .causal = call.causal != 0};
}

Launch launch_of(const Header& call, void* workspace, size_t bytes) {
  return {call.on_gpu != 0, Backend(call.backend), call.stream, workspace, bytes};
}

Attention attention_of(const AttentionCall& call) {
  auto p = problem_of<Attention>(call);
  p.kv_heads = narrow(call.kv_heads);
  p.dim = narrow(call.dim);
  p.dim_v = narrow(call.dim_v);
  p.q = call.q;
  p.k = call.k;
  p.v = call.v;
  p.o = call.o;
  p.lse = call.lse;
  p.ranges = call.ranges;
  p.range_columns = narrow(call.range_columns);
  p.bias = call.bias;
  p.hidden = call.hidden;
  p.cu_seqlens_q = call.cu_seqlens_q;
  p.cu_seqlens_k = call.cu_seqlens_k;
  p.sequences = narrow(call.sequences);
  return p;
}

}  // namespace

// Each operation returns 0 once it has run, or minus its Status::Code. A positive result is the
// size of the workspace that it lacks: nothing has run, and the caller tries again with that much.
extern "C" {

const char* flash_version() { return version; }
const char* flash_last_error() { return last_error.c_str(); }

int64_t flash_attention(const void* record, void* workspace, size_t bytes) {
  const auto& call = *static_cast<const AttentionCall*>(record);
  const Attention p = attention_of(call);
  const Launch launch = launch_of(call, workspace, bytes);
  Gradients g;
  if (call.backward) g = {call.d_o, call.dq, call.dk, call.dv, call.deterministic != 0};
  const Status status = call.backward ? backward(p, g, launch) : forward(p, launch);
  if (status) return 0;
  const Plan plan = call.backward ? plan_backward(p, g, launch) : plan_forward(p, launch);
  return plan.status && plan.workspace_bytes > bytes ? int64_t(plan.workspace_bytes)
                                                     : result(status);
}

int64_t flash_softmax(const void* record, void* workspace, size_t bytes) {
  const auto& call = *static_cast<const SoftmaxCall*>(record);
  const Launch launch = launch_of(call, workspace, bytes);
  auto p = problem_of<Softmax>(call);
  p.y = call.y;
  if (call.backward) return result(backward(p, {call.input, call.dx}, launch));
  p.x = call.input;
  p.hidden = call.hidden;
  return result(forward(p, launch));
}
}
