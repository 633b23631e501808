// Tensors, and the memory that holds them.
#pragma once
#include <array>

#include "support/cli/machine.h"
#include "support/common/numbers.h"

namespace flash::cli {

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
  void fill_normal(uint64_t seed, float deviation = 1, float mean = 0) const;
  void fill_from(const Tensor& other) const;  // of the same shape, in any dtype and layout
};

// Owns allocations on the host, and on request a copy of each on the GPU.
class Memory {
 public:
  // A dry Memory only counts bytes, so that a workload's size is known before it is allocated.
  // What it returns must not be read or written.
  explicit Memory(bool dry = false) : dry_(dry) {}
  bool dry() const { return dry_; }
  double bytes() const { return bytes_; }

  char* allocate(double bytes);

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

  void upload();
  void download();

  // The GPU's copy of any address inside an allocation. Null stays null.
  template <class T>
  T* on_gpu(T* on_host) const {
    return static_cast<T*>(find_on_gpu(on_host));
  }

 private:
  struct Allocation {
    Buffer host, gpu;
    size_t bytes;
  };

  Output contiguous(Shape shape, int element_bytes, Layout layout);
  void* find_on_gpu(const void* on_host) const;

  std::vector<Allocation> allocations_;
  double bytes_ = 0;  // a double cannot overflow, whatever a file's header claims
  bool dry_;
};

}  // namespace flash::cli
