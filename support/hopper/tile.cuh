// Tiles in shared memory: how TMA fills them, and how wgmma multiplies them.
#pragma once
#include <array>

#include "support/hopper/tma.cuh"
#include "support/hopper/wgmma.cuh"

namespace flash::TARGET::hopper {

inline constexpr int panel_width = 64;     // 16-bit elements in a 128-byte row
inline constexpr int warpgroup_rows = 64;  // of a wgmma's result

// A place in a tile of `Rows` rows, from which wgmma reads 16 terms of the sum at a time.
template <class T, int Rows>
struct Descriptor {
  static constexpr int panel_bytes = Rows * 128;
  uint32_t start;  // in units of 16 bytes, like all of a descriptor's fields

  // Bits 0-13: the start. 16-29: the distance between panels. 32-45: the distance between groups
  // of eight rows. 62-63: 1 for the 128-byte swizzle.
  DEVICE uint64_t at(int bytes) const {
    constexpr uint64_t high = uint64_t{1} << 62 | uint64_t{8 * 128 / 16} << 32;
    return high | (start + bytes / 16 + (panel_bytes / 16 << 16));
  }
  template <bool down>
  DEVICE uint64_t terms(int first) const {
    if (down) return at(first * 128);
    return at(first % panel_width * 2 + first / panel_width * panel_bytes);
  }
};

// A fragment rounded to T. Its registers, four at a time, are just what wgmma wants as its A.
template <class T, int N>
struct Rounded {
  uint32_t pairs[N / 4];

  Rounded() = default;
  DEVICE explicit Rounded(const Accumulator<N>& X) {
    for_each_pair(X, [&](int r, int c) { pairs[c + r] = pack<T>(X(r, c), X(r, c + 1)); });
  }
  DEVICE float operator()(int r, int c) const {
    return operand_element<T>(pairs[c / 2 * 2 + r], c % 2);
  }
  // Keeps the compiler from putting off the rounding, and so holding on to X's registers.
  DEVICE void pin() { UNROLL for (int i = 0; i < N / 4; i++) asm volatile("" : "+r"(pairs[i])); }
  template <bool>
  DEVICE const uint32_t* terms(int first) const {
    return pairs + first / 4;
  }
};

// Rows × Columns elements, cut into panels of 64 columns. Within a panel the 16-byte chunk c of
// row r sits at position c ^ (r % 8), so that a column of chunks touches every bank once.
template <class T, int Rows, int Columns>
struct alignas(1024) PanelTile {
  static constexpr int panels = ceil_div(Columns, panel_width);
  T panel[panels][Rows][panel_width];

  // `row` is a multiple of 8, and `column` of 64.
  DEVICE Descriptor<T, Rows> from(int row = 0, int column = 0) const {
    return {shared_address(this) / 16 + (column / panel_width * Rows + row) * 8};
  }

  DEVICE T* at(unsigned row, unsigned column) {
    return &panel[column / panel_width][row][column % panel_width ^ row % 8 * 8];
  }

  // A warp's 16 rows go to and from its registers 16 columns at a time, by stmatrix and ldmatrix.
  // This is the chunk whose address a lane gives them.
  DEVICE uint32_t chunk(int first_row, int column) const {
    const int row = first_row + lane() % 16;
    const uint32_t start = shared_address(panel[0][row]) + (lane() / 16 ^ row % 8) * 16;
    return (start ^ column % panel_width * 2) + column / panel_width * sizeof panel[0];
  }
  DEVICE void put(const Rounded<T, Columns>& X, int first_row) {
    UNROLL for (int column = 0; column < Columns; column += 16) {
      const uint32_t to = chunk(first_row, column), *x = X.pairs + column / 4;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                   "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
                   : "memory");
    }
  }
  template <bool transposed = false>  // each 8 × 8 piece, in its place
  DEVICE Rounded<T, Columns> get(int first_row) const {
    Rounded<T, Columns> X;
    UNROLL for (int column = 0; column < Columns; column += 16) {
      auto& four = reinterpret_cast<uint32_t (&)[4]>(X.pairs[column / 4]);
      load_matrices<transposed>(four, __cvta_shared_to_generic(chunk(first_row, column)));
    }
    return X;
  }

  // Each of these is for one thread to call.
  DEVICE void load(const CUtensorMap& map, Coordinates from, Barrier& landed,
                   L2Policy policy = L2Policy::normal) {
    UNROLL for (int p = 0; p < panels; p++)
        load_box(panel[p], map, from, p * panel_width, landed, policy);
  }
  DEVICE static void prefetch(const CUtensorMap& map, Coordinates from) {
    UNROLL for (int p = 0; p < panels; p++) prefetch_box(map, from, p * panel_width);
  }
  DEVICE void store(const CUtensorMap& map, Coordinates to) const {
    UNROLL for (int p = 0; p < panels; p++) store_box(panel[p], map, to, p * panel_width);
  }
};

// A float for each of a lane's columns, from shared memory. As many as there are registers for are
// read `early`, so that they arrive while a matmul is still running.
template <int early>
struct ColumnValues {
  const float* first;
  std::array<float, early> held;

  DEVICE explicit ColumnValues(const float* first) : first(first) {
    UNROLL for (int c = 0; c < early; c++) held[c] = first[column_offset(c)];
  }
  DEVICE float operator()(int c, int offset = 0) const {
    return c < early ? held[c] : first[column_offset(c) + offset];
  }
};

// Starts C = A B or C += A B, a sum of `Terms` terms, as one group. See `wait_for`.
template <int Terms, bool a_down, bool b_down, int N, class A, class T, int Rows>
DEVICE void start_matmul(Accumulator<N>& C, const A& a, Descriptor<T, Rows> b, bool add) {
  wgmma_begin();
  UNROLL for (int k = 0; k < Terms; k += 16) {
    wgmma<T, a_down, b_down>(C.x, a.template terms<a_down>(k), b.template terms<b_down>(k),
                             add || k > 0);
  }
  wgmma_commit();
}

// Starts C = A Bᵀ, or C += A Bᵀ.
template <int Terms, int N, class A, class B>
DEVICE void start_multiply_transposed(Accumulator<N>& C, const A& a, const B& b, bool add = false) {
  start_matmul<Terms, false, false>(C, a, b, add);
}
// Starts C = Aᵀ B.
template <int Terms, int N, class A, class B>
DEVICE void start_transposed_multiply(Accumulator<N>& C, const A& a, const B& b) {
  start_matmul<Terms, true, true>(C, a, b, false);
}
// Starts C += A B.
template <int Terms, int N, class A, class B>
DEVICE void start_multiply_add(Accumulator<N>& C, const A& a, const B& b) {
  pin(C.x);
  start_matmul<Terms, false, true>(C, a, b, true);
}

}  // namespace flash::TARGET::hopper
