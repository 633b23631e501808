// The host's side of forward.cu and backward.cu: which compiled kernel runs a problem, in blocks of
// how many warps, and on which copy of its inputs.
#pragma once
#include <cstddef>

#include "support/gpu/tile.cuh"

namespace flash::TARGET {

inline constexpr int max_warps = 4, max_threads = max_warps * warp_size;

// A kernel's tiles are as large as 255 registers a thread and a T4's 64 KB of shared memory allow,
// so the longer a row is, the fewer rows they have.
template <class T, int D>
inline constexpr int row_bytes = D * sizeof(T);
template <class T, int D>
inline constexpr int small_step = row_bytes<T, D> <= 256 ? 32 : 16;

// Head size 96 is worth its compile time only with large steps. Small ones use 128's kernel.
template <int D>
inline constexpr int padded = ceil_div(D, 64) * 64;

// Calls `body.operator()<T, D>()` with the problem's type, and with the smallest compiled head size
// that holds its own. Tiles are padded to D columns with zeros, which change no result.
template <class Body>
void with_tile_type(const Attention& p, Body body) {
  with_type(p.dtype, [&]<class T>(T) {
    if (p.dim <= 64) return body.template operator()<T, 64>();
    if (p.dim <= 96) return body.template operator()<T, (is_fp32<T> ? 128 : 96)>();
    if (p.dim <= 128) return body.template operator()<T, 128>();
    return body.template operator()<T, max_dim>();
  });
}

// `Shared` is a block's shared memory. With fewer warps, the end of its last member is left off,
// so the same kernel fits a smaller card, or wastes less on a short sequence.
template <class Shared>
size_t shared_bytes(int warps) {
  static_assert(offsetof(Shared, per_warp) + sizeof(Shared::per_warp) == sizeof(Shared));
  return sizeof(Shared) - (max_warps - warps) * sizeof(Shared::per_warp[0]);
}

// Large steps are faster, unless they would be half empty, or leave no room for a second block.
template <class Shared>
bool suits(int length, Call& call) {
  return 2 * sizeof(Shared) <= shared_memory_limit(call) && length > Shared::step_size / 2;
}

template <class Shared>
int choose_warps(int length, Call& call) {
  const size_t limit = shared_memory_limit(call);
  for (int warps = std::min(max_warps, ceil_div(length, Shared::warp_rows)); warps > 0; warps--) {
    if (shared_bytes<Shared>(warps) <= limit) return warps;
  }
  call.fail(Status::bad_input,
            "fp32 with dim over 128 needs more shared memory than this GPU has: use 16 bits");
  return 1;
}

// Launches kernel(problem, arguments...) with a block for each work tile. Each warp owns
// `warp_rows` of its rows, and the loop takes `step_size` keys at a time; or the other way round.
template <class Shared, class Kernel, class... Arguments>
Problem launch_tiles(Kernel kernel, Tiling tiling, const Attention& attention, Call& call,
                     const Arguments&... arguments) {
  constexpr int warps_at_once = 1024;  // fixed, so that sums are split alike on every card
  const bool owns_rows = tiling.loop == Loop::over_keys;
  const int length = owns_rows ? rows_to_cover(attention, tiling.fold) : attention.seq_k;
  const int warps = choose_warps<Shared>(length, call);
  tiling.Br = owns_rows ? warps * Shared::warp_rows : Shared::step_size;
  tiling.Bc = owns_rows ? Shared::step_size : warps * Shared::warp_rows;
  tiling.blocks_at_once = warps_at_once / (warps * tiling.team);
  const Problem p = prepare_problem(attention, tiling, call);
  const Grid grid = {p.work_tiles, warps * tiling.team * warp_size, shared_bytes<Shared>(warps)};
  launch(kernel, grid, call, p, arguments...);
  return p;
}

// Each warp copies one row, and pads it with zeros.
template <class T>
__global__ void copy_rows(Input from, View<T> to, int heads, int rows, int dim, int64_t all_rows) {
  const int64_t index = int64_t{blockIdx.x} * (blockDim.x / warp_size) + warp();
  if (index >= all_rows) return;
  const int row = int(index % rows), head = int(index / rows);
  ROLLED for (int column = lane(); column < to.row; column += warp_size) {
    const T element =
        column < dim ? load_global(address<T>(from, head / heads, head % heads, row, column)) : T{};
    store_global(to.data + index * to.row + column, element);
  }
}

// cp.async moves aligned 16-byte chunks and nothing else. So that the kernels need only one way to
// load, an input of [batch, heads, rows, dim] with other rows is first copied to the workspace.
template <class T>
Input in_chunks(Input view, const Attention& p, int heads, int rows, Call& call) {
  if (is_in_chunks<T>(view, p.dim)) return view;
  constexpr int warps = 8;
  const int columns = ceil_div(p.dim, per_chunk<T>) * per_chunk<T>;
  const int64_t all_rows = int64_t{p.batch} * heads * rows, head_size = int64_t{rows} * columns;
  const View<T> copy = {call.take<T>(all_rows * columns), heads * head_size, head_size, columns, 1};
  launch(copy_rows<T>, {ceil_div(all_rows, warps), warps * warp_size}, call, view, copy, heads,
         rows, p.dim, all_rows);
  return view_as<const void>(copy);
}

template <class T>
Attention with_inputs_in_chunks(Attention p, Call& call) {
  p.q = in_chunks<T>(p.q, p, p.heads, p.seq, call);
  p.k = in_chunks<T>(p.k, p, p.kv_heads, p.seq_k, call);
  p.v = in_chunks<T>(p.v, p, p.kv_heads, p.seq_k, call);
  return p;
}

}  // namespace flash::TARGET
