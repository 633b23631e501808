// The whole public interface: attention and fused softmax, forward and backward.
//
// The caller owns all memory, workspace included, and names the stream. On a GPU a call only
// enqueues work on the current device: it never allocates or synchronises, so it can be captured
// in a CUDA graph. On the CPU each thread keeps some heap for its tiles. Calls that run at
// the same time each need their own workspace.
#pragma once
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>

namespace flash {

inline constexpr const char* version = "0.2.0";
inline constexpr int max_dim = 256;
inline constexpr int max_length = 1 << 30;  // of seq and seq_k

enum class Dtype { bf16, fp16, fp32 };
// `simple` is simple.cu. It runs on the GPU if the tensors are there, and else on the emulator.
enum class Backend { automatic, cpu, cuda, hopper, emulated, simple };

// A 4-D array. Element (b, h, i, j) is at data[b * batch + h * head + i * row + j * column].
// Strides count elements. An input may be broadcast along an axis with a stride of 0.
template <class T>
struct View {
  T* data = nullptr;
  int64_t batch = 0, head = 0, row = 0, column = 0;
};
using Input = View<const void>;  // both hold the problem's dtype
using Output = View<void>;

// O = softmax(scale Q Kᵀ + bias) V, over the keys that each row can see.
// A row that sees no key gets O = 0, LSE = -inf and no gradient.
struct Attention {
  int batch = 1, heads = 1, kv_heads = 1;  // each kv head serves heads / kv_heads query heads
  int seq = 0, seq_k = 0;
  int dim = 0, dim_v = 0;  // dim_v, if given, must equal dim
  Dtype dtype = Dtype::bf16;
  float scale = NAN;  // must be set: any finite number, usually 1 / sqrt(dim)

  Input q, k, v;         // [batch, heads, seq, dim], and [batch, kv_heads, seq_k, dim] twice
  Output o;              // like q
  float* lse = nullptr;  // contiguous [batch, heads, seq]: each row's ln Σ exp(score)

  bool causal = false;  // row i sees keys j <= i + seq_k - seq

  // The rest is optional. FlashMask ranges are [batch, kv_heads, seq_k, range_columns]. A key's
  // columns c0, c1, ... name the rows that cannot see it:
  //   causal, 1 column:  [c0, seq)        not causal, 2 columns: [c0, seq) and [0, c1)
  //   causal, 2 columns: [c0, c1)         not causal, 4 columns: [c0, c1) and [c2, c3)
  View<const int32_t> ranges;
  int range_columns = 0;
  View<const float> bias;      // [batch, heads, seq, seq_k]; may hold -inf
  View<const uint8_t> hidden;  // likewise; nonzero hides

  // Packed sequences, with batch = 1: sequence s has rows [cu_seqlens_q[s], cu_seqlens_q[s + 1]),
  // sees only its own keys, and is causal on its own. They exclude ranges, bias and hidden.
  const int32_t* cu_seqlens_q = nullptr;
  const int32_t* cu_seqlens_k = nullptr;
  int sequences = 0;

  Input bias16;                // a bias in the problem's 16-bit dtype, in place of `bias`
  bool invert_hidden = false;  // if set, a zero in `hidden` hides, as in PyTorch's bool masks
};

// The backward pass reads dO and all of Attention, with o and lse as the forward left them.
struct Gradients {
  Input d_o;
  Output dq, dk, dv;
  bool deterministic = false;    // the same bits on every run
  const float* d_lse = nullptr;  // optional, shaped like lse: the gradient that arrives at it
};

// y = softmax(scale x) along each row. A wholly hidden row gives zeros. y may be x.
struct Softmax {
  int batch = 1, heads = 1, seq = 0, seq_k = 0;
  Dtype dtype = Dtype::bf16;
  float scale = 1;
  Input x;  // [batch, heads, seq, seq_k]
  Output y;
  bool causal = false;
  View<const uint8_t> hidden;
};

// The backward pass reads y and dy, but neither x nor hidden. dx may be dy.
struct SoftmaxGradients {
  Input dy;
  Output dx;
};

// What the emulator counts while it runs.
struct Traffic {
  int64_t global_bytes_read = 0, global_bytes_written = 0;
  int64_t shared_accesses = 0, bank_conflicts = 0;  // by a warp; a conflict is one extra pass
};

// Where and how a call runs. A named back end runs or refuses; it never falls back.
struct Launch {
  bool on_gpu = false;  // where every pointer of the call points, the workspace's too
  Backend backend = Backend::automatic;
  void* stream = nullptr;     // a cudaStream_t
  void* workspace = nullptr;  // at least Plan::workspace_bytes, holding anything, at any alignment
  size_t workspace_bytes = 0;
  Traffic* traffic = nullptr;  // optional: the emulated back end adds its counts here
};

struct Status {
  enum Code { ok, bad_input, no_device, device_error };
  Code code = ok;
  std::string message;  // one line: the cause and the fix
  explicit operator bool() const { return code == ok; }
};

// What a call would do. Planning reads no tensor, so data pointers may still be null, but an
// optional input counts only if its pointer is set, and a misaligned pointer can change the plan.
struct Plan {
  Status status;
  Backend backend = Backend::automatic;
  std::string reason;  // why that back end
  size_t workspace_bytes = 0;
};

Plan plan_forward(const Attention& problem, const Launch& launch);
Plan plan_backward(const Attention& problem, const Gradients& gradients, const Launch& launch);
[[nodiscard]] Status forward(const Attention& problem, const Launch& launch);
[[nodiscard]] Status backward(const Attention& problem, const Gradients& gradients,
                              const Launch& launch);

// Softmax needs no workspace, and has no `hopper` or `simple` back end.
Plan plan_forward(const Softmax& problem, const Launch& launch);
[[nodiscard]] Status forward(const Softmax& problem, const Launch& launch);
[[nodiscard]] Status backward(const Softmax& problem, const SoftmaxGradients& gradients,
                              const Launch& launch);

}  // namespace flash
