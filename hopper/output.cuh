// Results on their way from registers to global memory.
#pragma once
#include "hopper/tile.cuh"

namespace flash::gpu::hopper {

// Lane i of a quad gives word j to lane j, and gets lane j's word i in its place.
DEVICE void transpose_in_quad(uint32_t (&words)[4]) {
  UNROLL for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = lane() & distance;
    UNROLL for (int j = 0; j < 4; j++) {
      if (j & distance) continue;
      const uint32_t got =
          __shfl_xor_sync(all_lanes, upper ? words[j] : words[j + distance], distance);
      words[j] = upper ? got : words[j];
      words[j + distance] = upper ? words[j + distance] : got;
    }
  }
}

// Writes the first `rows` × `columns` of a warp's X to global memory. A lane holds a row in
// scattered pairs; a swap within the quad turns four of them into one 16-byte store.
template <class T, int N>
DEVICE void store_rows(const Fragment<N>& X, T* out, int64_t stride, int rows, int columns) {
  UNROLL for (int half = 0; half < 2; half++) {
    UNROLL for (int first = 0; first < N; first += 32) {
      uint32_t words[4] = {};
      UNROLL for (int j = 0; j < 4; j++) {
        const int i = first / 2 + 4 * j + 2 * half;
        if (i < X.size) words[j] = pack<T>(X[i], X[i + 1]);
      }
      transpose_in_quad(words);
      const int row = row_in_half(half), column = first + 8 * (lane() % 4);
      if (row < rows && column < columns) {
        *reinterpret_cast<uint4*>(out + row * stride + column) = {words[0], words[1], words[2],
                                                                  words[3]};
      }
    }
  }
}

struct Destination {
  CUtensorMap map;  // in boxes of 16 rows
  Output view;
  int rows, columns;
};

// Stores hold a warp up, since an SM can send only 32 bytes a clock. So each warp leaves its 16
// rows in shared memory for TMA to send. At head size 256 there is no room, so it stores directly.
template <class T, int D, int warps>
struct Outbox {
  Tile<T, 16, D> tiles[warps];

  DEVICE void write(const Fragment<D>& X, const Destination& to, Place at, int /*column*/ = 0) {
    Tile<T, 16, D>& mine = tiles[uniform(warp() % warps)];
    const Rounded<T, D> rounded(X);
    wait_until_sent();
    mine.put(rounded, 0, 0);
    send([&] { mine.store(to.map, at); });
  }
};

template <class T, int warps>
struct Outbox<T, 256, warps> {
  template <int N>
  DEVICE void write(const Fragment<N>& X, const Destination& to, Place at, int column = 0) {
    T* first = address<T>(to.view, at.batch, at.head, at.row, column);
    store_rows(X, first, to.view.row, to.rows - at.row, to.columns - column);
  }
};

}  // namespace flash::gpu::hopper
