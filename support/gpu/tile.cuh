// A tile of a matrix in shared memory: how it is laid out, loaded and stored.
// It has the swizzle that flash.cu draws: chunk c of row r is kept at position c ^ (r % 8).
#pragma once
#include "support/gpu/fragment.cuh"
#include "support/gpu/problem.cuh"

namespace flash::TARGET {

using Chunk = uint4;  // 16 bytes, the most that one thread can move at once
template <class T>
inline constexpr int per_chunk = sizeof(Chunk) / sizeof(T);

// One head of a tensor in global memory. T is const for an input.
template <class T>
struct Matrix {
  T* data;
  int64_t row_stride, column_stride;
  int rows, columns;

  DEVICE Matrix from_column(int first) const {
    return {data + first * column_stride, row_stride, column_stride, rows, columns - first};
  }
  // Whether each row is a run of whole, aligned chunks.
  HOST_DEVICE bool in_chunks() const {
    return reinterpret_cast<uintptr_t>(data) % sizeof(Chunk) == 0 && column_stride == 1 &&
           (row_stride | columns) % per_chunk<T> == 0;
  }
};

// The same for every head of a tensor.
template <class T>
bool is_in_chunks(const Input& view, int columns) {
  const int64_t strides = view.batch | view.head | view.row;
  return Matrix<const T>{address<T>(view, 0, 0, 0), strides, view.column, 1, columns}.in_chunks();
}

// One head of a tensor that has a row for each query (Q, O, dO, dQ), or for each key (the rest).
template <class T, class Stored>
DEVICE auto query_matrix(const View<Stored>& view, const Problem& p, const Head& h) {
  const int rows = std::is_const_v<Stored> ? real_rows(p) : p.seq;
  auto* data = address<T>(view, h.batch, h.head, 0);
  return Matrix<std::remove_pointer_t<decltype(data)>>{data, view.row, view.column, rows, p.dim};
}
template <class T, class Stored>
DEVICE auto key_matrix(const View<Stored>& view, const Problem& p, const Head& h) {
  const int rows = std::is_const_v<Stored> ? real_keys(p) : p.seq_k;
  auto* data = address<T>(view, h.batch, h.kv_head, 0);
  return Matrix<std::remove_pointer_t<decltype(data)>>{data, view.row, view.column, rows, p.dim};
}

template <class T, int Rows, int D>
struct Tile {
  static constexpr int chunks_per_row = ceil_div(D / per_chunk<T>, 8) * 8;
  Chunk chunks[Rows][chunks_per_row];

  // The chunk at (row + down, chunk + across), where `row` is a multiple of 8. With row and chunk
  // at 0 it is just chunks[down][across ^ (down % 8)]. Callers put what depends on the lane in
  // `down` and `across`, so that the compiler swizzles a few addresses once, and adds constants.
  DEVICE Chunk* at(int row, int chunk, unsigned down, unsigned across) {
    return &chunks[down][(chunk % 8 + across) ^ (down % 8)] +
           (row * chunks_per_row + chunk / 8 * 8);
  }
  template <int N>
  DEVICE auto& piece(int n) {  // the n-th N rows
    return reinterpret_cast<Tile<T, N, D>*>(this)[n];
  }
  DEVICE T* element(int row, int column, unsigned down, unsigned across) {
    const int chunk = column / per_chunk<T>;
    return reinterpret_cast<T*>(at(row, chunk, down, across / per_chunk<T>)) +
           across % per_chunk<T>;
  }
};

// The warps that share the work of a load.
struct Loaders {
  int mine, count;
};
DEVICE Loaders whole_block() { return {warp(), int(blockDim.x / warp_size)}; }
DEVICE Loaders this_warp() { return {0, 1}; }

// Starts to fill the tile from `first_row` on, by cp.async, with zeros beyond the matrix's last row
// and column. The tile can be used after `wait_for_all_copies` and a barrier.
// Eight lanes copy 128 bytes of a row, so a warp copies four rows at once. Share 0 of the work is
// rows 0 to 3 of every 16, share 1 is rows 4 to 7, and so on, and the warps deal out the four
// shares. Within a share, a lane's swizzle never changes, so addresses cost next to nothing.
template <class T, int Rows, int D>
DEVICE void load_async(Tile<T, Rows, D>& tile, Matrix<const T> from, int first_row, Loaders warps) {
  const int across = lane() % 8;
  int share = warps.mine;
  ROLLED do {
    const int down = 4 * share + lane() / 8;
    const T* source = from.data + (first_row + down) * from.row_stride + across * per_chunk<T>;
    const int rows_left = from.rows - (first_row + down);
    const int columns_left = from.columns - across * per_chunk<T>;
    UNROLL for (int row = 0; row < Rows; row += 16) {
      UNROLL for (int column = 0; column < D; column += 8 * per_chunk<T>) {
        const bool present = row < rows_left && column < columns_left;
        copy_async(tile.at(row, column / per_chunk<T>, down, across), source + column, present);
      }
      source += 16 * from.row_stride;
    }
    share += warps.count;
  }
  while (share < 4);
}

// The same for a warp's rows of Q, if they may be folded ones of several heads.
template <class T, int Rows, int D>
DEVICE void load_queries(Tile<T, Rows, D>& Q, const Problem& p, const Head& h, int first_row) {
  if (!p.fold) return load_async(Q, query_matrix<T>(p.q, p, h), first_row, this_warp());
  constexpr int chunks = D / per_chunk<T>;
  ROLLED for (int i = lane(); i < Rows * chunks; i += warp_size) {
    const auto [head, row] = p.unfold(h, first_row + i / chunks);
    const int column = i % chunks * per_chunk<T>;
    copy_async(Q.at(0, 0, i / chunks, i % chunks), address<T>(p.q, h.batch, head, row, column),
               row < p.seq && column < p.dim);
  }
}

// Writes out the part of a warp's tile that lies inside the matrix, one `Piece` at a time.
template <class Piece, class T, int Rows, int D>
DEVICE void write_out(Matrix<T> to, int first_row, Tile<T, Rows, D>& tile) {
  constexpr unsigned per_piece = sizeof(Piece) / sizeof(T);
  const int elements = std::clamp(to.rows - first_row, 0, Rows) * D;
  ROLLED for (unsigned i = lane() * per_piece; int(i) < elements; i += warp_size * per_piece) {
    const int row = i / D, column = i % D;
    if (column >= to.columns) continue;
    const Piece piece = load_shared(reinterpret_cast<Piece*>(tile.element(0, 0, row, column)));
    T* target = to.data + (first_row + row) * to.row_stride + column * to.column_stride;
    store_global(reinterpret_cast<Piece*>(target), piece);
  }
}

// Rounds X to T, into the tile's columns from `first_column` on.
template <class T, int Rows, int D, int N>
DEVICE void put(Tile<T, Rows, D>& tile, const Fragment<Rows, N>& X, int first_column = 0) {
  for_each_pair(X, [&](int r, int c) {
    T* pair = tile.element(8 * r, column_offset(c), row_of(0), first_column + column_of(0));
    if constexpr (is_fp32<T>) {
      store_shared(reinterpret_cast<float2*>(pair), {X(r, c), X(r, c + 1)});
    } else {
      store_shared(reinterpret_cast<uint32_t*>(pair), pack<T>(X(r, c), X(r, c + 1)));
    }
  });
}

// Rounds X to T and writes it from `first_row` on. A lane holds scattered pairs, but memory is best
// written in long runs, so X passes through `staging`, a tile that the warp has finished with.
template <class T, int Rows, int D>
DEVICE void store(Matrix<T> to, int first_row, const Fragment<Rows, D>& X,
                  Tile<T, Rows, D>& staging) {
  done_reading();  // a warp barrier, before `staging` is overwritten
  put(staging, X);
  __syncwarp();  // each lane now reads what others wrote
  if (to.in_chunks()) {
    write_out<Chunk>(to, first_row, staging);
  } else {
    write_out<T>(to, first_row, staging);
  }
}

// Writes the LSE of a warp's rows, once their softmax has been normalized. The lanes of a quad all
// know the same rows, so each takes a different one.
template <int Rows>
DEVICE void store_lse(const Problem& p, const Head& h, int first_row,
                      const OnlineSoftmax<Rows>& softmax, int end_row = INT_MAX) {
  static_assert(Rows <= 32);
  const int mine = lane() % 4, row = first_row + row_of(mine);
  float m = 0, l = 0;
  UNROLL for (int r = 0; r < softmax.lane_rows; r++) {
    if (r != 0 && r != mine) continue;
    m = softmax.m[r];
    l = softmax.l[r];
  }
  if (mine >= softmax.lane_rows || row >= std::min(p.seq, end_row)) return;
  store_global(p.lse + lse_index(p, h.batch, h.head, row), p.lse_of(m, l));
}

}  // namespace flash::TARGET
