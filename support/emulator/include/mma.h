// nvcuda::wmma, for the emulator. A fragment is laid out as on an A100 or an H100: as the operands
// of two `mma` instructions side by side. Each lane loads and stores its own elements.
//
// CUDA promises that each call waits for the whole warp before it starts, and nothing after that.
// So other lanes may read what store_matrix_sync wrote only after a __syncwarp().
#pragma once
#include "support/emulator/textbook.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
namespace precision {
struct tf32;
}
enum layout_t { mem_row_major, mem_col_major };

template <class Use, int M, int N, int K, class T, class Layout = void>
struct fragment {
  static constexpr bool is_tf32 = std::is_same_v<T, precision::tf32>;
  static constexpr bool is_b = std::is_same_v<Use, matrix_b>,
                        is_sum = std::is_same_v<Use, accumulator>;
  static_assert(M == 16 && N == 16 && (K == 16 || K == 8),
                "the emulator does not have this shape of wmma");
  using element_type = T;
  using storage_element_type = std::conditional_t<is_tf32, float, T>;

  // An fp16 operand holds each of its elements twice.
  static constexpr int distinct = is_tf32 ? 4 : 8;
  static constexpr int num_elements = std::is_same_v<T, __half> && !is_sum ? 16 : distinct;
  static constexpr int num_storage_elements = num_elements;
  alignas(8) storage_element_type x[num_elements];

  // Where this lane's element i lies in memory. Its pairs are neighbours along K, or along N in a
  // sum.
  static size_t offset(int i, unsigned stride, bool by_rows) {
    constexpr int side_by_side = distinct / 4;
    const int lane = flash::emulated::thread_in_block % warpSize, part = i / side_by_side;
    const int across = lane / 4 + 8 * (is_b ? part / 2 : part % 2);
    const int along =
        side_by_side * (lane % 4 + 4 * (is_b ? part % 2 : part / 2)) + i % side_by_side;
    return by_rows != is_b ? size_t{stride} * across + along : size_t{stride} * along + across;
  }

  // Calls `move` with each element and its place in memory, or with each pair if it lies together.
  template <class Memory>
  void for_each(Memory* memory, unsigned stride, bool by_rows, auto move) const {
    __syncwarp();
    if (uintptr_t(memory) % 16 != 0 || stride * sizeof(Memory) % 16 != 0) {
      flash::emulated::fault(
          "the rows of a wmma tile are not aligned to 16 bytes",
          "Its address and its stride must be multiples of 8 halves or 4 floats.");
    }
    auto* mine = const_cast<storage_element_type*>(x);
    using Pair = std::conditional_t<sizeof(Memory) == 2, uint32_t, uint64_t>;
    const bool in_pairs = !is_tf32 && by_rows != is_b;
    for (int i = 0; i < distinct; i += in_pairs ? 2 : 1) {
      auto& place = const_cast<storage_element_type&>(memory[offset(i, stride, by_rows)]);
      in_pairs ? move(reinterpret_cast<Pair&>(mine[i]), reinterpret_cast<Pair&>(place))
               : move(mine[i], place);
    }
  }
};

template <class Fragment>
void fill_fragment(Fragment& f, typename Fragment::storage_element_type value) {
  for (auto& element : f.x) element = value;
}

template <class Use, int M, int N, int K, class T, class Layout>
void load_matrix_sync(
    fragment<Use, M, N, K, T, Layout>& f,
    const typename fragment<Use, M, N, K, T, Layout>::storage_element_type* memory, unsigned stride,
    layout_t layout = std::is_same_v<Layout, col_major> ? mem_col_major : mem_row_major) {
  f.for_each(memory, stride, layout == mem_row_major,
             [](auto& mine, auto& place) { mine = place; });
  for (int i = f.distinct; i < f.num_elements; ++i) f.x[i] = f.x[i - f.distinct];
}

template <int M, int N, int K, class T>
void store_matrix_sync(T* memory, const fragment<accumulator, M, N, K, T>& f, unsigned stride,
                       layout_t layout) {
  f.for_each(memory, stride, layout == mem_row_major,
             [](auto& mine, auto& place) { place = mine; });
}

// D = A B + C
template <class D, class A, class B, class C>
void mma_sync(D& d, const A& a, const B& b, const C& c, bool /*saturate*/ = false) {
  __syncwarp();
  const auto *x = reinterpret_cast<const uint32_t*>(a.x),
             *y = reinterpret_cast<const uint32_t*>(b.x);
  for (int side = 0; side < 2; ++side) {
    float sum[4];
    for (int i = 0; i < 4; ++i) sum[i] = c.x[4 * side + i];
#define CUDA_WMMA(shape, type)                                               \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[2 * side]), "r"(y[2 * side + 1]))
    if constexpr (A::is_tf32) {
      CUDA_WMMA("m16n8k8", "tf32");
    } else if constexpr (std::is_same_v<typename A::element_type, __half>) {
      CUDA_WMMA("m16n8k16", "f16");
    } else {
      CUDA_WMMA("m16n8k16", "bf16");
    }
    for (int i = 0; i < 4; ++i) d.x[4 * side + i] = sum[i];
  }
}

// The nearest TF32, ties away from zero.
inline float __float_to_tf32(float x) {  // NOLINT(bugprone-reserved-identifier): CUDA's name
  return std::isfinite(x) ? __uint_as_float((__float_as_uint(x) + 0x1000) & 0xffffe000) : x;
}

}  // namespace nvcuda::wmma
