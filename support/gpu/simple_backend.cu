// The `simple` back end. simple.cu takes only contiguous floats, so this copies the inputs into the
// workspace, calls it, and copies the results back. Like the other kernels, it is built both for
// the GPU and for the emulator.
#include <cassert>
#include <cmath>

#include "support/gpu/gpu.cuh"

namespace flash::TARGET::simple {
namespace {

#include "simple.cu"  // NOLINT(bugprone-suspicious-include)

#ifdef __CUDACC__
void check_launches(Call& call) { check(cudaGetLastError(), call); }
#else
void check_launches(Call& call) { call.status = std::exchange(launch_status, {}); }
#endif

void refuse_what_is_missing(const Attention& p, Call& call) {
  const auto refuse_if = [&](bool asked, const std::string& what) {
    if (asked) call.fail(Status::bad_input, "simple.cu has no " + what + ": use another back end");
  };
  refuse_if(p.ranges.data || p.hidden.data || p.cu_seqlens_q, "mask but the causal one");
  refuse_if(p.bias.data || p.bias16.data, "bias");
  refuse_if(p.kv_heads != p.heads, "shared kv heads");
  refuse_if(p.seq_k != p.seq, "seq_k apart from seq");
  refuse_if(p.dim > max_dim, "head size over " + std::to_string(max_dim));
  refuse_if(p.batch * p.heads > 65535, "room in its grid for over 65535 heads in all");
}

// Each thread copies one element: from a view to the floats if the view is an input, or else back.
template <class T, class Stored>
__global__ void copy_floats(View<Stored> view, float* floats, int heads, Shape shape,
                            size_t count) {
  const size_t n = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (n >= count) return;
  const size_t row = n / shape.dim;
  const int head = int(row / shape.seq);
  auto* element = address<T>(view, head / heads, head % heads, row % shape.seq, n % shape.dim);
  if constexpr (std::is_const_v<Stored>) {
    floats[n] = to_float(*element);
  } else {
    *element = round_to<T>(floats[n]);
  }
}

// Contiguous float copies, in the workspace, of tensors shaped like Q.
struct Floats {
  const Attention& p;
  Call& call;
  size_t count = size_t(p.batch) * p.heads * p.seq * p.dim;

  float* take() { return call.take<float>(count); }

  template <class Stored>
  float* copy(View<Stored> view, float* floats) {
    constexpr int threads = 256;
    with_type(p.dtype, [&]<class T>(T) {
      const Grid grid = {ceil_div(int64_t(count), threads), threads};
      launch(copy_floats<T, Stored>, grid, call, view, floats, p.heads, Shape{p.seq, p.dim}, count);
    });
    return floats;
  }
  const float* copy_of(Input view) { return copy(view, take()); }
};

}  // namespace

void forward(const Attention& p, Call& call) {
  refuse_what_is_missing(p, call);
  Floats floats = {p, call};
  const float *q = floats.copy_of(p.q), *k = floats.copy_of(p.k), *v = floats.copy_of(p.v);
  float* o = floats.take();
  if (!call.running()) return;
  forward(q, k, v, o, p.lse, p.batch * p.heads, p.seq, p.dim, p.scale, p.causal,
          cudaStream_t(call.launch.stream));
  check_launches(call);
  floats.copy(p.o, o);
}

void backward(const Attention& p, const Gradients& g, Call& call) {
  refuse_what_is_missing(p, call);
  if (g.d_lse) call.fail(Status::bad_input, "simple.cu takes no gradient of LSE: leave it out");
  Floats floats = {p, call};
  const float *q = floats.copy_of(p.q), *k = floats.copy_of(p.k), *v = floats.copy_of(p.v);
  const float *o = floats.copy_of(view_as<const void>(p.o)), *d_o = floats.copy_of(g.d_o);
  float *dq = floats.take(), *dk = floats.take(), *dv = floats.take();
  if (!call.running()) return;
  backward(q, k, v, o, p.lse, d_o, dq, dk, dv, p.batch * p.heads, p.seq, p.dim, p.scale, p.causal,
           cudaStream_t(call.launch.stream));
  check_launches(call);
  floats.copy(g.dq, dq);
  floats.copy(g.dk, dk);
  floats.copy(g.dv, dv);
}

}  // namespace flash::TARGET::simple
