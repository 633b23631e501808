// The `cuda` forward: the lesson flash.cu, for every dtype, stride, head size and mask.
//
//   ./flash --backend cuda --seq 8192 --causal       on any GPU from sm_75 on
//   ./flash --backend emulated --seq 256 --causal    this same source, with no GPU
//
// The file is compiled twice, for the GPU and for the emulator, and TARGET names which. In the
// headers, DEVICE marks a function that a kernel calls, and UNROLL a loop that must be unrolled.
#include "support/gpu/launch.cuh"
#include "support/gpu/mask.cuh"
#include "support/gpu/matmul.cuh"
#include "support/gpu/split.cuh"

namespace flash::TARGET {
namespace {

// A block's shared memory, for elements of type T and head size D. A warp has as many rows as it
// has registers for O, and only a small step leaves it enough for a dense mask's values too.
template <class T, int D, int Bc>
struct ForwardShared {
  static constexpr int warp_rows = row_bytes<T, D> <= 256 ? 32 : 16;
  static constexpr int step_size = Bc;
  static constexpr Masks masks = Bc <= 32 ? Masks::all : Masks::no_dense;

  Tile<T, Bc, D> K, V;
  Tile<T, warp_rows, D> per_warp[max_warps];  // Q, and at the end O on its way out
};

// While one block is in its softmax, the others on its SM keep the tensor cores busy.
template <class T, int D>
constexpr int blocks_per_sm = row_bytes<T, D> <= 128 ? 3 : 2;

template <class T, int D, int Bc>
__global__ void __launch_bounds__(max_threads, (blocks_per_sm<T, D>))
    attend(const __grid_constant__ Problem p) {
  using Shared = ForwardShared<T, D, Bc>;
  constexpr int rows = Shared::warp_rows;
  Shared& shared = shared_memory<Shared>();
  auto& Q = shared.per_warp[warp()];
  auto &K = shared.K, &V = shared.V;

  // Which head and which tile of rows this block has. Br is `rows` for each of the block's warps.
  const WorkTile work = p.work_tile(blockIdx.x);
  const int row = work.tile * p.Br + warp() * rows;  // this warp's first
  const Matrix<const T> keys = key_matrix<T>(p.k, p, work), values = key_matrix<T>(p.v, p, work);

  Fragment<rows, D> O = {};
  OnlineSoftmax<rows> softmax(p.softmax_scale);

  // Each step of the loop takes one of the tiles of keys that those rows can see, if any.
  VisibleTiles visible(p, work);
  Step step = visible.next();
  if (step) {
    load_queries(Q, p, work, row);
    load_async(K, keys, step.tile * Bc, whole_block());
  }

  while (step) {
    wait_for_all_copies();  // this thread's own, so a barrier must follow
    __syncthreads();        // K has arrived, and every warp is done with the last V
    load_async(V, values, step.tile * Bc, whole_block());

    Fragment<rows, Bc> S = multiply_transposed(Q, K);  // S = Q Kᵀ
    if (step.partial) apply_mask<T, Shared::masks>(S, p, work, step, row, step.tile * Bc);
    softmax.absorb(S, O);  // updates m and l, rescales O, and turns S into P

    wait_for_all_copies();
    __syncthreads();  // V has arrived, and every warp is done with K
    step = visible.next();
    if (step) load_async(K, keys, step.tile * Bc, whole_block());

    multiply_add(O, S, V);  // O += P V, since S now holds P
  }

  softmax.normalize(O);  // O /= l
  // In decoding, several blocks share these rows' keys, and a later kernel merges their results.
  if (p.parts > 1) return store_part(p, work, Result::O, row, O, &softmax);
  store_lse(p, work, row, softmax);
  store(query_matrix<T>(p.o, p, work), row, O, /*staging=*/Q);
}

template <class T, int D, int Bc>
void run(const Attention& attention, Call& call) {
  Tiling tiling = {.loop = Loop::over_keys, .fold = fold_of(attention)};
  if (tiling.fold) tiling.fewest_parts = 2;  // since it is the merge that unfolds the rows
  const Problem p =
      launch_tiles<ForwardShared<T, D, Bc>>(attend<T, D, Bc>, tiling, attention, call);
  merge_parts(p, call, p.o);
}

}  // namespace

void forward(const Attention& attention, Call& call) {
  with_tile_type(attention, [&]<class T, int D>() {
    const Attention p = with_inputs_in_chunks<T>(attention, call);
    // Bc, the keys in a step.
    constexpr int small = is_fp32<T> ? small_step<T, D> : 32;
    constexpr int large = is_fp32<T> ? small : 64;
    const bool use_large = !has_dense_mask(p) && suits<ForwardShared<T, D, large>>(p.seq_k, call);
    if (use_large) return run<T, D, large>(p, call);
    run<T, padded<D>, small>(p, call);
  });
}

}  // namespace flash::TARGET
