// A workload is a problem in host memory, together with that memory. It runs on any back end:
//
//   AttentionWorkload w = {.p = {.seq = 100, .seq_k = 130, .dim = 64, .scale = 0.125}};
//   add_random_inputs(w, seed, Layout::bshd);
//   add_outputs(w, Layout::bshd);
//   Staged staged(w, plan(w, Backend::cuda));
//   require(forward(staged.p, staged.launch));
//
// Any view may be replaced or given other strides, so long as it points into `memory`.
#pragma once
#include <numbers>

#include "support/cli/machine.h"
#include "support/common/numbers.h"
#include "support/common/text.h"

namespace flash::cli {

// ---- Tensors, and the memory that holds them ----

using Shape = std::array<int64_t, 4>;  // batch, head, row, column
enum class Layout : uint8_t { bshd, bhsd, bhds };

// The axes of a Shape, outermost first, as a layout stores them.
inline std::array<int, 4> axes_of(Layout layout) {
  if (layout == Layout::bshd) return {0, 2, 1, 3};
  return layout == Layout::bhsd ? std::array{0, 1, 2, 3} : std::array{0, 1, 3, 2};
}

// Calls body(n, batch, head, row) for the n-th row of `shape`, on all cores.
void for_each_row(Shape shape, auto body) {
  [[maybe_unused]] constexpr int64_t worth_threads = 1 << 16;  // elements
  const int64_t heads = shape[1], rows = shape[2], count = shape[0] * heads * rows;
#pragma omp parallel for if (count * shape[3] > worth_threads)
  for (int64_t n = 0; n < count; n++) {
    body(n, int(n / rows / heads), int(n / rows % heads), int(n % rows));
  }
}

// Normal numbers by the Box-Muller transform. Picking from this table is ten times faster.
inline constexpr int normal_count = 1 << 16;
inline std::vector<float> make_normals() {
  const auto uniform = [](int seed, int n) { return double(random_bits(seed, n) >> 11) * 0x1p-53; };
  std::vector<float> normals(normal_count);
  for (int n = 0; n < normal_count; n += 2) {
    const double radius = std::sqrt(-2 * std::log(1 - uniform(0, n)));
    normals[n] = float(radius * std::cos(2 * std::numbers::pi * uniform(1, n)));
    normals[n + 1] = -normals[n];
  }
  return normals;
}

// A view that also knows its shape and dtype. Like a pointer, it owns nothing.
struct Tensor {
  Output view;
  Shape shape = {};
  Dtype dtype = Dtype::fp32;

  Input input() const { return view_as<const void>(view); }
  float get(int batch, int head, int row, int column) const {
    return with_type(
        dtype, [&]<class T>(T) { return to_float(*address<T>(view, batch, head, row, column)); });
  }

  // Each value depends on the seed and its own index alone, whatever the strides or the threads.
  void fill_normal(uint64_t seed, float deviation = 1, float mean = 0) const {
    static const std::vector<float> normals = make_normals();
    with_type(dtype, [&]<class T>(T) {
      for_each_row(shape, [&](int64_t n, int batch, int head, int row) {
        for (int c = 0; c < shape[3]; c++) {
          const float normal = normals[random_bits(seed, n * shape[3] + c) % normal_count];
          *address<T>(view, batch, head, row, c) = round_to<T>(mean + deviation * normal);
        }
      });
    });
  }
};

// Owns allocations on the host, and on request a copy of each on the GPU.
class Memory {
 public:
  // A dry Memory only counts bytes, so that a workload's size is known before it is allocated.
  // What it returns must not be read or written.
  explicit Memory(bool dry = false) : dry_(dry) {}
  bool dry() const { return dry_; }
  double bytes() const { return bytes_; }

  char* allocate(double bytes) {
    alignas(256) static char nowhere[512];
    bytes_ += bytes;
    if (dry_) return nowhere;
    const size_t size = std::max(size_t(bytes), size_t{1});
    allocations_.push_back({host().allocate(size), {nullptr, nullptr}, size});
    return allocations_.back().host.get();
  }

  Tensor tensor(Shape shape, Dtype dtype, Layout layout = Layout::bshd) {
    return {contiguous(shape, size_of(dtype), layout), shape, dtype};
  }

  // A contiguous array that is broadcast along each axis of size 1: a bias, a mask or ranges.
  template <class T>
  View<const T> array(Shape shape, std::invocable<T*> auto fill) {
    const Output v = contiguous(shape, sizeof(T), Layout::bhsd);
    if (!dry_) fill(static_cast<T*>(v.data));
    return {static_cast<const T*>(v.data), shape[0] == 1 ? 0 : v.batch, shape[1] == 1 ? 0 : v.head,
            shape[2] == 1 ? 0 : v.row, shape[3] == 1 ? 0 : v.column};
  }

  void upload() {
    for (Allocation& a : allocations_) {
      if (!a.gpu) a.gpu = find_gpu().allocate(a.bytes);
      find_gpu().copy(a.gpu.get(), a.host.get(), a.bytes, nullptr);
    }
  }
  void download() {
    for (Allocation& a : allocations_) find_gpu().copy(a.host.get(), a.gpu.get(), a.bytes, nullptr);
  }

  // The GPU's copy of any address inside an allocation. Null stays null.
  template <class T>
  T* on_gpu(T* on_host) const {
    if (!on_host) return nullptr;
    for (const Allocation& a : allocations_) {
      const uintptr_t offset = uintptr_t(on_host) - uintptr_t(a.host.get());
      if (offset < a.bytes) return reinterpret_cast<T*>(a.gpu.get() + offset);
    }
    throw std::logic_error("a view points outside its workload's memory");
  }

 private:
  struct Allocation {
    Buffer host, gpu;
    size_t bytes;
  };

  Output contiguous(Shape shape, int element_bytes, Layout layout) {
    constexpr double most_elements = 0x1p48;  // beyond any machine, and strides cannot overflow
    Shape strides = {};
    double count = 1;
    for (int n = 3; n >= 0; n--) {
      const int axis = axes_of(layout)[n];
      strides[axis] = int64_t(count);
      count *= double(shape[axis]);
      if (count > most_elements) give_up("not enough memory for 2^48 elements: make it smaller");
    }
    return {allocate(count * element_bytes), strides[0], strides[1], strides[2], strides[3]};
  }

  std::vector<Allocation> allocations_;
  double bytes_ = 0;  // a double cannot overflow, whatever a file's header claims
  bool dry_;
};

// ---- Workloads ----

template <class Problem>
concept is_attention = std::same_as<Problem, Attention>;

Shape scores_of(const auto& p) { return {p.batch, p.heads, p.seq, p.seq_k}; }
inline bool has_backward(const Gradients& g) { return g.d_o.data != nullptr; }
inline bool has_backward(const SoftmaxGradients& g) { return g.dy.data != nullptr; }

// Each operation lists its tensors in one table, which making, loading and saving all follow.
struct Slot {
  enum Role : uint8_t { input, output, backward_output };
  std::string file;
  Role role;
  Tensor tensor;                              // its data is null until the slot is assigned
  std::function<void(const Tensor&)> assign;  // points the problem's own view at a tensor

  bool is_output() const { return role != input; }
  bool is_lse() const { return file == "lse.npy"; }
  Layout layout_given(Layout usual) const { return is_lse() ? Layout::bhsd : usual; }
};

template <class T>
Slot slot(const char* file, Slot::Role role, Shape shape, Dtype dtype, View<T>& view) {
  const auto assign = [&view](const Tensor& t) { view = view_as<T>(t.view); };
  return {file, role, {view_as<void>(view), shape, dtype}, assign};
}

inline std::vector<Slot> slots_of(Attention& p, Gradients& g) {
  const Shape rows = {p.batch, p.heads, p.seq, p.dim}, keys = {p.batch, p.kv_heads, p.seq_k, p.dim};
  const Tensor lse = {{p.lse, int64_t{p.heads} * p.seq, p.seq, 1, 1}, {p.batch, p.heads, p.seq, 1}};
  const auto assign_lse = [&p](const Tensor& t) { p.lse = static_cast<float*>(t.view.data); };
  return {slot("q.npy", Slot::input, rows, p.dtype, p.q),
          slot("k.npy", Slot::input, keys, p.dtype, p.k),
          slot("v.npy", Slot::input, keys, p.dtype, p.v),
          slot("do.npy", Slot::input, rows, p.dtype, g.d_o),
          slot("o.npy", Slot::output, rows, p.dtype, p.o),
          Slot{"lse.npy", Slot::output, lse, assign_lse},
          slot("dq.npy", Slot::backward_output, rows, p.dtype, g.dq),
          slot("dk.npy", Slot::backward_output, keys, p.dtype, g.dk),
          slot("dv.npy", Slot::backward_output, keys, p.dtype, g.dv)};
}

inline std::vector<Slot> slots_of(Softmax& p, SoftmaxGradients& g) {
  return {slot("x.npy", Slot::input, scores_of(p), p.dtype, p.x),
          slot("dy.npy", Slot::input, scores_of(p), p.dtype, g.dy),
          slot("y.npy", Slot::output, scores_of(p), p.dtype, p.y),
          slot("dx.npy", Slot::backward_output, scores_of(p), p.dtype, g.dx)};
}

template <class Problem, class ProblemGradients>
struct Workload {
  Memory memory{};
  Problem p;
  ProblemGradients g;  // without dO (or dy), only the forward pass runs

  std::vector<Slot> slots() { return slots_of(p, g); }
};
using AttentionWorkload = Workload<Attention, Gradients>;
using SoftmaxWorkload = Workload<Softmax, SoftmaxGradients>;

// Normal(0, 1). Each input has its own stream of random numbers.
void add_random_inputs(auto& w, uint64_t seed, Layout layout) {
  for (uint64_t stream = 0; const Slot& slot : w.slots()) {
    if (slot.is_output()) continue;
    const Tensor input = w.memory.tensor(slot.tensor.shape, w.p.dtype, layout);
    if (!w.memory.dry()) input.fill_normal(random_bits(seed, stream++));
    slot.assign(input);
  }
}

// They start as NaN.
void add_outputs(auto& w, Layout layout) {
  for (const Slot& slot : w.slots()) {
    if (!slot.is_output() || (slot.role == Slot::backward_output && !has_backward(w.g))) continue;
    slot.assign(w.memory.tensor(slot.tensor.shape, slot.tensor.dtype, slot.layout_given(layout)));
  }
}

// ---- Running ----

// `simple` runs on the GPU if there is one, and otherwise on the emulator.
inline bool is_gpu(Backend b) {
  return b == Backend::cuda || b == Backend::hopper || (b == Backend::simple && find_gpu().present);
}
inline const Device& device_of(Backend backend) { return is_gpu(backend) ? find_gpu() : host(); }

// Host addresses are enough for planning, because their copies on the GPU are aligned alike.
inline Plan plan_passes(const SoftmaxWorkload& w, Launch launch) {
  return plan_forward(w.p, launch);
}
inline Plan plan_passes(const AttentionWorkload& w, Launch launch) {
  Plan first = plan_forward(w.p, launch);
  if (!first.status || !has_backward(w.g)) return first;
  Plan second = plan_backward(w.p, w.g, launch);
  if (!second.status) return second;

  // hopper may take one pass and leave the other to cuda. Then cuda runs both.
  Plan& both = first.backend == Backend::hopper ? second : first;
  launch.backend = both.backend;
  both.workspace_bytes = std::max(plan_forward(w.p, launch).workspace_bytes,
                                  plan_backward(w.p, w.g, launch).workspace_bytes);
  return both;
}

// One back end for both passes, and workspace for the larger. The workload may be dry.
Plan plan(const auto& w, Backend backend) {
  const bool automatic = backend == Backend::automatic;
  if (!automatic && !is_gpu(backend)) return plan_passes(w, {.backend = backend});
  const char* fix = automatic ? "" : "; use --backend cpu or emulated";
  Plan on_gpu = {{Status::no_device, find_gpu().description + fix}};
  if (find_gpu().present) on_gpu = plan_passes(w, {.on_gpu = true, .backend = backend});
  if (on_gpu.status || !automatic) return on_gpu;
  const Plan on_cpu = plan_passes(w, {.backend = Backend::cpu});
  return {on_cpu.status, Backend::cpu, on_gpu.status.message, on_cpu.workspace_bytes};
}

// A workload as the library is to see it: on the GPU if the plan says so, and with a workspace.
template <class AnyWorkload>
struct Staged {
  Staged(AnyWorkload& w, const Plan& plan)
      : p(w.p),
        g(w.g),
        workspace(device_of(plan.backend).allocate(plan.workspace_bytes)),
        launch{is_gpu(plan.backend), plan.backend, nullptr, workspace.get(), plan.workspace_bytes} {
    if (!launch.on_gpu) return;
    w.memory.upload();
    const auto to_gpu = [&](auto*&... pointer) { ((pointer = w.memory.on_gpu(pointer)), ...); };
    if constexpr (is_attention<decltype(p)>) {
      to_gpu(p.q.data, p.k.data, p.v.data, p.o.data, p.lse, p.bias16.data);
      to_gpu(p.ranges.data, p.bias.data, p.hidden.data, p.cu_seqlens_q, p.cu_seqlens_k);
      to_gpu(g.d_o.data, g.dq.data, g.dk.data, g.dv.data, g.d_lse);
    } else {
      to_gpu(p.x.data, p.y.data, p.hidden.data, g.dy.data, g.dx.data);
    }
  }

  decltype(AnyWorkload::p) p;
  decltype(AnyWorkload::g) g;
  Buffer workspace;
  Launch launch;
};

}  // namespace flash::cli
