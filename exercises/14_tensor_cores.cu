// Exercise 14: the main loop on the tensor cores.                     make exercise N=14
// Read first: chapters 7 and 8 of NOTES.md, and flash.cu as far as "The kernel". Do exercises 9, 11
// and 12 before this one.
//
// The problem is that of exercise 12, but in bf16 and with a head size of 64. A block of four warps
// owns 64 rows, and each warp keeps S and O for 16 of them in its registers. A lane holds S[r][c]
// for r < S.rows and c < S.columns, which is in row row_of(r) and column column_of(c) of its warp's
// fragment. You have these from flash.cu:
//
//     tile.start_loading(head, row, seq)     All threads start to fill a tile from `row` on, by
//                                            cp.async. Rows past the end become 0.
//     cp_async_wait_all()                    Waits for THIS thread's copies only.
//     multiply_transposed(Q, K)              Returns this warp's rows of Q Kᵀ, without the scale.
//     softmax[r].absorb(S[r], O[r], scale)   Updates a row's m and l, rescales O, and turns S to P.
//                                            It works in base 2, so give it scale × log2_e.
//     multiply_add(O, P, V)                  O += P V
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
#include <cmath>
#include <cstdint>
#include <stdexcept>

namespace lesson {  // which keeps flash.cu's `forward` apart from ours
#include "flash.cu"

constexpr int dim = 64, Br = 64, warp_rows = Br / warps;

struct Buffers {
  static constexpr int rows = Br;
  Tile<Br, dim> Q;
  Tile<Bc, dim> K[2], V[2];
};

// S holds the scores of the rows from first_row on, against the keys from first_key on. Set those
// of padding keys to -inf, and under the causal mask, also those whose key comes after their row.
__device__ void hide(Fragment<warp_rows, Bc>& S, int first_row, int first_key, Shape shape) {
  // YOUR CODE: about 6 lines
  // END
}

__global__ void double_buffered(const bf16* all_q, const bf16* all_k, const bf16* all_v, bf16* o,
                                float* lse, Shape shape) {
  extern __shared__ uint4 memory[];
  auto& [Q, K, V] = *reinterpret_cast<Buffers*>(memory);
  if (block_head() >= shape.heads) return;
  const size_t head = size_t(block_head()) * shape.seq;  // the number of rows before ours
  const bf16 *q = all_q + head * dim, *k = all_k + head * dim, *v = all_v + head * dim;
  const int block_row = blockIdx.y * Br, warp_row = block_row + warp() * warp_rows;
  Fragment<warp_rows, dim> O;
  Softmax softmax[O.rows];

  // Load Q. Then loop over the tiles of keys that the block can see.
  // YOUR CODE: about 19 lines
  // END

  UNROLL for (int r = 0; r < O.rows; ++r) {
    const int row = warp_row + row_of(r);
    const float l = quad_sum(softmax[r].l);
    if (row >= shape.seq) continue;
    store(o + (head + row) * dim, O[r], 1 / l);
    if (lane() % 4 == 0) lse[head + row] = softmax[r].m / log2_e + logf(l);
  }
}

}  // namespace lesson

void forward(const __nv_bfloat16* q, const __nv_bfloat16* k, const __nv_bfloat16* v,
             __nv_bfloat16* o, float* lse, int heads, int seq, int dim, float scale, bool causal) {
  assert(dim == lesson::dim);
  const lesson::Shape shape = {heads, seq, scale, causal};
  lesson::launch<lesson::Buffers>(lesson::double_buffered, shape, nullptr, q, k, v, o, lse);
}

// Hint: start the copies of Q and of the first K and V before the loop. A step is then: wait;
// barrier; start the next copies into the other buffers, if there is a next tile; S = Q Kᵀ; hide;
// absorb; O += P V. For speed, call `hide` only for a tile that reaches the diagonal or the end.
