// Hopper's copy engine, TMA. One thread starts a copy of a whole box and goes on with other work.
// A load reports its bytes to a barrier. A store is waited for by the thread that started it.
#pragma once
#include <cuda.h>

#include "support/hopper/pipeline.cuh"

namespace flash::TARGET::hopper {

// Where a tile starts in its tensor.
struct Coordinates {
  int batch, head, row;

  DEVICE Coordinates operator+(int rows) const { return {batch, head, row + rows}; }
};

// The same for a tile whose rows may be those of several folded heads.
struct Folded {
  const Problem& p;
  Head first;
  int row;

  DEVICE Coordinates operator+(int rows) const {
    const Problem::Place at = p.unfold(first, row + rows);
    return {first.batch, at.head, at.row};
  }
};

struct InputMaps {
  CUtensorMap q, d_o, k, v;
};

// Tokens after the last packed sequence must arrive as zeros, and only the GPU knows where they
// start. So each block's producer makes its own copies of the maps, and has them end there.
struct Inputs {
  InputMaps maps;
  InputMaps* copies;  // null unless the sequences are packed

  DEVICE const InputMaps& for_this_block(const Problem& p) const {
    if (!copies) return maps;
    // Each lane copies 16 bytes. Lanes 0 to 3 then set axis 1, the rows, of one map each.
    auto* mine = reinterpret_cast<CUtensorMap*>(copies + blockIdx.x);
    const int rows = lane() < 2 ? real_rows(p) : real_keys(p);
    reinterpret_cast<uint4*>(mine)[lane()] = reinterpret_cast<const uint4*>(&maps)[lane()];
    __syncwarp();
    if (lane() < 4) {
      asm volatile(
          "tensormap.replace.tile.global_dim.global.b1024.b32 [%0], 1, %1;"
          "fence.proxy.tensormap::generic.release.gpu;" ::"l"(mine + lane()),
          "r"(std::max(rows, 1))
          : "memory");
    }
    __syncwarp();
    UNROLL for (int i = 0; i < 4; i++) {
      asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(mine + i)
                   : "memory");
    }
    return copies[blockIdx.x];
  }
};

// Where a tile of an input starts. A map cannot be empty, so if no packed token is real, every tile
// is taken from past the last batch, which gives zeros too.
DEVICE Coordinates query_at(const Problem& p, const Head& h, int row) {
  return {h.batch + (real_rows(p) == 0), h.head, row};
}
DEVICE Coordinates key_at(const Problem& p, const Head& h, int key) {
  return {h.batch + (real_keys(p) == 0), h.kv_head, key};
}

// What `createpolicy` would make.
enum class L2Policy : uint64_t { normal = 0x1000000000000000, evict_first = 0x12f0000000000000 };

// A box of a tensor, as its map defines it. What lies outside the tensor arrives as zeros.
DEVICE void load_box(void* to, const CUtensorMap& map, Coordinates from, int column,
                     Barrier& landed, L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(to)),
      "l"(&map), "r"(column), "r"(from.row), "r"(from.head), "r"(from.batch),
      "r"(shared_address(&landed)), "l"(uint64_t(policy))
      : "memory");
}

// The same box, but only as far as the L2 cache.
DEVICE void prefetch_box(const CUtensorMap& map, Coordinates from, int column) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(column), "r"(from.row), "r"(from.head), "r"(from.batch));
}

// The warp asks for one head's rows and columns of a tensor to be brought into L2, if it has any.
template <class T>
DEVICE void prefetch(const auto& view, const Head& h, Range rows, Range columns) {
  if (!view.data || view.column != 1) return;
  ROLLED for (int row = rows.begin + lane(); row < rows.end; row += warp_size) {
    ROLLED for (int column = columns.begin; column < columns.end; column += 128 / sizeof(T)) {
      asm volatile(
          "prefetch.global.L2 [%0];" ::"l"(address<T>(view, h.batch, h.head, row, column)));
    }
  }
}

DEVICE void prefetch_dense(const Problem& p, const Head& h, int row, int key) {
  const Range rows = {row, std::min(row + p.Br, p.seq)},
              keys = {key, std::min(key + p.Bc, p.seq_k)};
  prefetch<float>(p.bias, h, rows, keys);
  prefetch<uint16_t>(p.bias16, h, rows, keys);
  prefetch<uint8_t>(p.hidden, h, rows, keys);
}

// What lies outside the tensor is dropped.
DEVICE void store_box(const void* from, const CUtensorMap& map, Coordinates to, int column) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(
          shared_address(from)),
      "l"(&map), "r"(column), "r"(to.row), "r"(to.head), "r"(to.batch)
      : "memory");
}

template <int N>
DEVICE void load_floats(float (&to)[N], const float* from, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(&to)),
      "l"(from), "n"(sizeof to), "r"(shared_address(&landed))
      : "memory");
}

// Atomically adds the floats in `from` to those at `to`.
template <class T>
DEVICE void add_floats(float* to, const T& from) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
      "r"(shared_address(&from)), "n"(sizeof from)
      : "memory");
}

// Waits until all but the warp's `younger` last sends have left shared memory.
template <int younger = 0>
DEVICE void wait_until_sent() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(younger) : "memory");
  __syncwarp();
}

// Waits until they have all arrived, too.
DEVICE void wait_until_delivered() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// A warp that has filled a buffer of its own sends it off, by the stores that `start` makes.
template <class Start>
DEVICE void send(Start start) {
  publish_shared_stores();
  __syncwarp();
  if (elected()) start();
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

}  // namespace flash::TARGET::hopper
