// How a consumer warp moves a fragment between its registers and global memory: results on their
// way out, and a dense bias on its way in. A lane holds only scattered pairs, while memory is fast
// only in long runs, so both pass through a staging buffer in shared memory where there is room.
#pragma once
#include "support/gpu/mask.cuh"
#include "support/hopper/tile.cuh"

namespace flash::TARGET::hopper {

struct Destination {
  CUtensorMap map;  // in boxes of 16 rows
  Output view;
  int rows, columns;
};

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

// Writes a warp's X with no buffer. A swap within the quad turns four pairs into one 16-byte store.
// `start + n` is the place of X's row n.
template <class T, int N>
DEVICE void store_rows(const Rounded<T, N>& X, const Destination& to, auto start,
                       int first_column = 0) {
  UNROLL for (int r = 0; r < 2; r++) {
    const Coordinates at = start + row_of(r);
    T* row = address<T>(to.view, at.batch, at.head, at.row);
    UNROLL for (int first = 0; first < N; first += 32) {
      const auto pair = [&](int j) {
        return first + 8 * j < N ? X.pairs[first / 4 + 2 * j + r] : 0;
      };
      uint32_t eight[] = {pair(0), pair(1), pair(2), pair(3)};
      transpose_in_quad(eight);
      const int column = first_column + first + 8 * (lane() % 4);
      if (at.row >= to.rows || column >= to.columns) continue;
      *reinterpret_cast<uint4*>(row + column) = {eight[0], eight[1], eight[2], eight[3]};
    }
  }
}

struct Nothing {};  // in place of a buffer that a kernel does not need

// A buffer for each warp, up to head size 128. N is the width of a warp's S.
template <class T, int D, int warps, int N, Variant variant>
struct Staging {
  static constexpr Masks masks = variant == Variant::dense ? Masks::all : Masks::no_dense;
  static constexpr bool has_room = D <= 128, takes_bias = has_room && masks == Masks::all;
  union Buffer {
    PanelTile<T, 16, D> result;
    PanelTile<T, 16, takes_bias ? N : D> bias;
  };
  std::conditional_t<has_room, Buffer, Nothing> buffers[warps];

  // Stores hold a warp up, since an SM can send only 32 bytes a clock. So TMA sends the buffer.
  DEVICE void write(const Accumulator<D>& X, const Destination& to, Coordinates at) {
    const Rounded<T, D> rounded(X);
    if constexpr (has_room) {
      auto& mine = buffers[uniform(warp() % warps)].result;
      wait_until_sent();
      mine.put(rounded, 0);
      send([&] { mine.store(to.map, at); });
    } else {
      store_rows(rounded, to, at);
    }
  }

  // `apply_mask`, with a faster way for a 16-bit bias.
  template <bool transposed = false>
  DEVICE void mask(Accumulator<N>& S, const Problem& p, const Head& h, Step step, int row,
                   int key) {
    if constexpr (takes_bias) {
      if (step.dense && p.bias_in_chunks) {
        const Corner<transposed> at = {opaque(row), opaque(key)};
        const Rounded<T, N> bias = read_bias(p, {h.batch, opaque(h.head)}, at);
        for_each(S, [&](int r, int c) { S(r, c) = fmaf(S(r, c), p.scale, bias(r, c)); });
        return hide(S, p, h, at);
      }
    }
    apply_mask<T, masks, transposed>(S, p, h, step, row, key);
  }

  // L2 is slow with short pieces, so each cp.async takes a few rows, and as much of each as it can.
  // For Sᵀ, the 8 × 8 piece (i, j) is copied to place (j, i), and ldmatrix transposes within it.
  template <bool transposed>
  DEVICE Rounded<T, N> read_bias(const Problem& p, const Head& h, Corner<transposed> at) {
    constexpr int width = transposed ? 16 : panel_width, lanes = width / 8;  // lanes to a row
    const int down = lane() / lanes, across = lane() % lanes * 8;
    const T* from = address<T>(p.bias16, h.batch, h.head, at.row + down) + at.key + across;
    auto& mine = buffers[uniform(warp() % warps)].bias;
    wait_until_sent();  // TMA may still be reading the last result
    UNROLL for (int i = 0; i < (transposed ? N : 16); i += warp_size / lanes) {
      UNROLL for (int j = 0; j < (transposed ? 16 : N); j += width) {
        const bool present = at.row + down + i < p.seq && at.key + across + j < p.seq_k;
        const int row = transposed ? across + down % 8 : i + down;
        const int column = transposed ? i + down / 8 * 8 : j + across;
        copy_async(mine.at(row, column), from + i * p.bias16.row + j, present);
      }
    }
    wait_for_all_copies();
    __syncwarp();
    return mine.template get<transposed>(0);
  }
};

}  // namespace flash::TARGET::hopper
