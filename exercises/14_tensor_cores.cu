// Exercise 14: the forward pass on the tensor cores.                  make exercise N=14
// Read first: chapters 7 and 8 of NOTES.md, and the drawing at the top of support/gpu/fragment.cuh.
// Do exercises 9, 11 and 12 before this one.
//
// The problem is that of exercise 12, but in bf16 and with a head size of 64. A block of four warps
// owns 64 rows, and each warp keeps S and O for 16 of them in its registers. There are three types:
//
//     Matrix        One head of a tensor, in global memory.
//     Tile          Some of its rows, swizzled, in shared memory.
//     Fragment      Floats in a warp's registers. A lane holds X(r, c) for r < X.lane_rows and
//                   c < X.lane_columns. That element is in row row_of(r) and column column_of(c).
//
// These are the operations on them:
//
//     load_async(tile, matrix, row, who)   Starts to fill a tile from `row` on, by cp.async. Rows
//                                          past the end become 0. `who` is whole_block(), or
//                                          this_warp() for a warp's own tile.
//     wait_for_all_copies()                Waits for THIS thread's copies only.
//     multiply_transposed(Q, K)            Returns Q Kᵀ as a Fragment, without the scale.
//     multiply_add(O, P, V)                O += P V, where O and P are Fragments.
//     softmax.absorb(S, O)                 Scales S, updates m and l, rescales O, and turns S to P.
//     softmax.normalize(O)                 O /= l.
//     store_lse(softmax, pointer, n)       After `normalize`, writes lse for the warp's rows.
//                                          `pointer` is at the first, and n is how many rows the
//                                          head has from there on. It is defined below.
//     store(matrix, row, O, tile)          Writes the rows of O that exist, from `row` on. They go
//                                          through a spare `tile`. Use Q, which needs no barrier.
//     for_each(X, body)                    Calls body(r, c) for each of this lane's elements.
//
// All 32 lanes of a warp must call each of them together, even if the warp's rows are past the end.
//
// flash.cu has one buffer for K and one for V, and needs two barriers for each step. You have two
// of each: load the next K and V while you use these, with one barrier a step, as in exercise 11.
//
// Budget: 350,000 bytes of global memory traffic for one head of seq 256, which lets each block
// read K and V once, and at most 75% as much under `causal`. No bank conflicts. 24 barriers in all,
// which gives each block one for each step, and two to spare. The matmuls must use mma, and at
// least one of the two must run while the next tile is on its way. The grader is `make judge`.
#include <cuda_bf16.h>

#include <cassert>

#include "support/gpu/matmul.cuh"

namespace flash::TARGET {
namespace {

constexpr int D = 64;  // the head size
constexpr int warps = 4, warp_rows = 16;
constexpr int Br = warps * warp_rows;  // a block's rows
constexpr int Bc = 64;                 // the keys in a tile

struct Buffers {
  Tile<bf16, Bc, D> K[2], V[2];
  Tile<bf16, warp_rows, D> Q[warps];
};

// S holds the scores of the rows from first_row on, against the keys from first_key on. Set those
// of padding keys to -inf, and if `causal` is set, also those whose key comes after their row.
DEVICE void hide(Fragment<warp_rows, Bc>& S, int first_row, int first_key, int seq, bool causal) {
  // YOUR CODE: about 6 lines
  // END
}

DEVICE void store_lse(const OnlineSoftmax<warp_rows>& softmax, float* lse, int rows) {
  UNROLL for (int r = 0; r < softmax.lane_rows; ++r) {
    if (lane() % 4 != 0 || row_of(r) >= rows) continue;  // a quad's lanes all have the same m and l
    store_global(lse + row_of(r), softmax.scale * softmax.m[r] + logf(softmax.l[r]));
  }
}

// blockIdx.x says which 64 rows, and blockIdx.y says which head.
__global__ void attend(const bf16* all_q, const bf16* all_k, const bf16* all_v, bf16* all_o,
                       float* all_lse, int seq, float scale, bool causal) {
  const size_t head = size_t{blockIdx.y} * seq;  // the number of rows in the heads before this one
  const Matrix<const bf16> q = {all_q + head * D, D, 1, seq, D};
  const Matrix<const bf16> k = {all_k + head * D, D, 1, seq, D};
  const Matrix<const bf16> v = {all_v + head * D, D, 1, seq, D};
  const Matrix<bf16> o = {all_o + head * D, D, 1, seq, D};
  float* lse = all_lse + head;

  Buffers& shared = shared_memory<Buffers>();
  auto& Q = shared.Q[warp()];
  const int block_row = blockIdx.x * Br;                 // the block's first row
  const int first_row = block_row + warp() * warp_rows;  // this warp's
  Fragment<warp_rows, D> O = {};
  OnlineSoftmax<warp_rows> softmax(scale);

  // Load Q. Then loop over the tiles of keys that the block can see, in shared.K and shared.V.
  // YOUR CODE: about 17 lines
  // END

  // Finish O, and write it and its lse.
  // YOUR CODE: about 3 lines
  // END
}

}  // namespace
}  // namespace flash::TARGET

void forward(const __nv_bfloat16* q, const __nv_bfloat16* k, const __nv_bfloat16* v,
             __nv_bfloat16* o, float* lse, int heads, int seq, int dim, float scale, bool causal) {
  using namespace flash;
  using namespace flash::TARGET;
  assert(dim == D);
  const auto bits = [](const __nv_bfloat16* x) { return reinterpret_cast<const bf16*>(x); };
  const dim3 blocks(ceil_div(seq, Br), heads);
  attend<<<blocks, warps * warp_size, sizeof(Buffers)>>>(
      bits(q), bits(k), bits(v), reinterpret_cast<bf16*>(o), lse, seq, scale, causal);
}

// Hint: start the copies of Q and of the first K and V before the loop. A step is then: wait;
// barrier; start the next copies into the other buffers, if there is a next tile; S = Q Kᵀ; hide;
// absorb; O += P V. For speed, call `hide` only for a tile that reaches the diagonal or the end.
