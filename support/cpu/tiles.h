// The tiles that cpu.cpp computes with: where one lies in a tensor, and how it is loaded and
// stored. Tensors have any dtype and strides, but a tile always holds floats.
#pragma once
#include <algorithm>
#include <deque>

#include "support/cpu/parallel.h"

namespace flash::cpu {

inline constexpr int tile_rows = 256, tile_keys = 64;  // at most

// Consecutive rows of one query head, or consecutive keys of one kv head.
struct Span {
  int batch, head, begin, count;
};

// Numbers the tiles of a [batch, heads, length] tensor, in that order.
struct Tiling {
  int batch, heads, length, tile_size;

  int per_head() const { return ceil_div(length, tile_size); }
  int64_t count() const { return int64_t{batch} * heads * per_head(); }
  Span operator[](int64_t tile) const {
    const int head = int(tile / per_head()), begin = int(tile % per_head()) * tile_size;
    return {head / heads, head % heads, begin, std::min(tile_size, length - begin)};
  }
  int64_t number(Span span) const {  // a tiling of one head serves them all
    return (int64_t{span.batch} * heads + span.head % heads) * per_head() + span.begin / tile_size;
  }
};
inline Tiling key_tiles(const Attention& p) { return {p.batch, p.kv_heads, p.seq_k, tile_keys}; }

// K and V are loaded once for each tile of rows, so tall tiles mean fewer loads. Shorter ones
// follow a narrow mask more closely, and give a small problem more tasks.
inline Tiling row_tiles(const Attention& p) {
  const bool large = p.seq >= 2048 && int64_t{p.batch} * p.heads * p.seq >= 64 * tile_rows;
  const bool tall = large && !p.ranges.data && !p.cu_seqlens_q;
  return {p.batch, p.heads, p.seq, tall ? tile_rows : tile_rows / 2};
}

// Rounds a length up to whole vectors of the widest kind, which hold 16 floats.
constexpr int padded(int length) { return ceil_div(length, 16) * 16; }

// A matrix of floats, stored by rows or by columns. A const view can still be written through. Each
// stored line has room for a padded() length, and what the padding holds never reaches a result.
struct FloatView {
  float* data;
  int rows, columns;
  int64_t row_stride, column_stride;

  float& operator()(int i, int j) const { return data[i * row_stride + j * column_stride]; }
  FloatView transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  bool stored_by_rows() const { return column_stride == 1; }
};

// C = scale A B, or C += scale A B. Vectors run along C's stored lines, so if C is stored by rows
// then B must be too, and if by columns then A must be. The other factor may be stored either way.
void multiply(FloatView C, FloatView A, FloatView B, float scale = 1, bool add = false);
inline void multiply_add(FloatView C, FloatView A, FloatView B, float scale = 1) {
  multiply(C, A, B, scale, true);
}

// Calls body(a float of the matrix, the tensor's T in the same place) for every element. The matrix
// lies over the tensor's rows `span`, from column `first` on.
template <class T>
constexpr auto zip = [](FloatView matrix, auto tensor, Span span, int first, auto body) {
  // Rows may lie kilobytes apart, which is too far for the processor to prefetch them by itself.
  constexpr int rows_ahead = 8, per_cache_line = 64 / sizeof(T);
  const int n = matrix.columns;
  for (int i = 0; i < matrix.rows; ++i) {
    auto* x = address<T>(tensor, span.batch, span.head, span.begin + i, first);
    for (int j = 0; j < n; j += per_cache_line) __builtin_prefetch(x + rows_ahead * tensor.row + j);
    float* row = &matrix(i, 0);
    if (tensor.column == 1 && matrix.stored_by_rows()) {
#pragma omp simd
      for (int j = 0; j < n; ++j) body(row[j], x[j]);
    } else {
      for (int j = 0; j < n; ++j) body(row[j * matrix.column_stride], x[j * tensor.column]);
    }
  }
};

inline void load(const FloatView& to, const Input& from, Dtype dtype, Span span, int first = 0) {
  with_type(dtype, [&]<class T>(T) {
    vectorised<zip<T>>(to, from, span, first, [](float& x, const T& t) { x = to_float(t); });
  });
}

inline void store(const Output& to, const FloatView& from, Dtype dtype, Span span) {
  with_type(dtype, [&]<class T>(T) {
    vectorised<zip<T>>(from, to, span, 0, [](float x, T& t) { t = round_to<T>(x); });
  });
}

// These two need a matrix that is stored by rows.
inline void clear(const FloatView& matrix) {
  for (int i = 0; i < matrix.rows; ++i) std::fill_n(&matrix(i, 0), padded(matrix.columns), 0.F);
}
inline void scale_row(const FloatView& matrix, int i, float factor) {
  float* row = &matrix(i, 0);
#pragma omp simd
  for (int j = 0; j < matrix.columns; ++j) row[j] *= factor;
}

enum class Stored { by_rows, by_columns };

// An odd number of 64-byte cache lines. With a power of two, the elements of a column would fall in
// the same few sets of the cache, and evict one another.
constexpr int line_stride(int length) { return padded(length) | padded(1); }

// A matrix with room of its own, for use as a local variable. A thread's stack may be too small for
// that room, so each thread keeps a second stack on the heap.
class TileBuffer : public FloatView {
 public:
  TileBuffer(int height, int width, Stored order = Stored::by_rows)
      : FloatView{nullptr, height, width, 1, 1} {
    if (rooms_in_use_ == rooms_.size()) rooms_.emplace_back();
    data = rooms_[rooms_in_use_++].floats;
    if (order == Stored::by_rows) row_stride = line_stride(width);
    if (order == Stored::by_columns) column_stride = line_stride(height);
  }
  TileBuffer(const Attention& p, const Input& tensor, Span span, Stored order = Stored::by_rows)
      : TileBuffer(span.count, p.dim, order) {
    load(*this, tensor, p.dtype, span);
  }
  TileBuffer(const TileBuffer&) = delete;
  TileBuffer& operator=(const TileBuffer&) = delete;
  ~TileBuffer() { --rooms_in_use_; }

 private:
  struct alignas(64) Room {
    float floats[line_stride(tile_rows) * line_stride(max_dim)];
  };
  static inline thread_local std::deque<Room> rooms_;
  static inline thread_local size_t rooms_in_use_ = 0;
};

// Scores are stored by columns, so each lane of a vector follows one row. A row's maximum and sum
// then need no step across lanes, and the rows that cannot see a key lie side by side.
struct Scores : TileBuffer {
  Scores(Span rows, Span keys) : TileBuffer(rows.count, keys.count, Stored::by_columns) {}
  float* column(int key) const { return &(*this)(0, key); }
};

// A whole gradient, summed in floats: in place if its tensor suits, or else in the workspace.
struct GradientSum {
  const Attention& p;
  Output gradient, floats;
  Tiling tiles;

  static GradientSum zeros(const Attention& p, const Output& gradient, Tiling tiles, Call& call) {
    GradientSum sum = {p, gradient, gradient, tiles};
    if (p.dtype != Dtype::fp32 || gradient.column != 1 || p.dim != padded(p.dim)) {
      const int64_t row = padded(p.dim), head = row * tiles.length, batch = head * tiles.heads;
      sum.floats = {call.take<float>(batch * tiles.batch), batch, head, row, 1};
    }
    parallel_for(tiles.count(), call, [&](int64_t tile) { clear(sum[tiles[tile]]); });
    return sum;
  }

  FloatView operator[](Span s) const {
    return {address<float>(floats, s.batch, s.head, s.begin), s.count, p.dim, floats.row, 1};
  }

  void write_back(Call& call) const {
    if (floats.data == gradient.data) return;
    parallel_for(tiles.count(), call,
                 [&](int64_t t) { store(gradient, (*this)[tiles[t]], p.dtype, tiles[t]); });
  }
};

}  // namespace flash::cpu
