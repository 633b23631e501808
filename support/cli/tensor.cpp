#include "support/cli/tensor.h"

#include <numbers>

#include "support/common/text.h"

namespace flash::cli {
namespace {

// Normal numbers by the Box-Muller transform. Picking from this table is ten times faster.
constexpr int normal_count = 1 << 16;
std::vector<float> make_normals() {
  const auto uniform = [](int seed, int n) { return double(random_bits(seed, n) >> 11) * 0x1p-53; };
  std::vector<float> normals(normal_count);
  for (int n = 0; n < normal_count; n += 2) {
    const double radius = std::sqrt(-2 * std::log(1 - uniform(0, n)));
    normals[n] = float(radius * std::cos(2 * std::numbers::pi * uniform(1, n)));
    normals[n + 1] = -normals[n];
  }
  return normals;
}

}  // namespace

void Tensor::fill_normal(uint64_t seed, float deviation, float mean) const {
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

void Tensor::fill_from(const Tensor& other) const {
  with_type(dtype, [&]<class T>(T) {
    for_each_row(shape, [&](int64_t, int batch, int head, int row) {
      for (int c = 0; c < shape[3]; c++) {
        *address<T>(view, batch, head, row, c) = round_to<T>(other.get(batch, head, row, c));
      }
    });
  });
}

char* Memory::allocate(double bytes) {
  alignas(256) static char nowhere[512];
  bytes_ += bytes;
  if (dry_) return nowhere;
  const size_t size = std::max(size_t(bytes), size_t{1});
  allocations_.push_back({host().allocate(size), {nullptr, nullptr}, size});
  return allocations_.back().host.get();
}

Output Memory::contiguous(Shape shape, int element_bytes, Layout layout) {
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

void Memory::upload() {
  for (Allocation& a : allocations_) {
    if (!a.gpu) a.gpu = find_gpu().allocate(a.bytes);
    find_gpu().copy(a.gpu.get(), a.host.get(), a.bytes, nullptr);
  }
}

void Memory::download() {
  for (Allocation& a : allocations_) find_gpu().copy(a.host.get(), a.gpu.get(), a.bytes, nullptr);
}

void* Memory::find_on_gpu(const void* on_host) const {
  if (!on_host) return nullptr;
  for (const Allocation& a : allocations_) {
    const uintptr_t offset = uintptr_t(on_host) - uintptr_t(a.host.get());
    if (offset < a.bytes) return a.gpu.get() + offset;
  }
  throw std::logic_error("a view points outside its workload's memory");
}

}  // namespace flash::cli
