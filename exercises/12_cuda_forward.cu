// Exercise 12: the forward pass in plain CUDA.                        make exercise N=12
// Read first: "Textbook CUDA" in NOTES.md, and simple.cu. Do exercise 3 before this one.
//
// q, k, v and o are contiguous floats, [heads, seq, 32], and lse is [heads, seq]. For each head:
//
//     S = scale Q Kᵀ        O = softmax(S) V        lse[i] = log Σ exp(S[i][j])
//
// If `causal` is set, row i sees only the keys j <= i. seq can be any length from 1 up.
//
// simple.cu has a thread for each score, so its blocks have only 16 rows, and every block reads all
// of K and V. Here a thread owns a whole row, and a block of 64 threads owns 64 rows of one head:
//
//                                  ┌─────────┐
//         in shared memory         │  K, V   │   32 keys at a time, loaded by all 64 threads
//                                  └─────────┘
//         in thread 0's registers      S[32]     Q[32]  O[32]  m  l
//         in thread 1's registers      S[32]     Q[32]  O[32]  m  l
//
// That reads K and V a quarter as often, and needs no shuffle. All threads read the same element of
// K at once, which shared memory serves as one broadcast. Two rules of CUDA matter here:
//
//   - Every thread must reach every __syncthreads(). A thread whose row is past the end still helps
//     to load the tiles, but must not read q, or write o or lse.
//   - Shared memory starts as garbage, which on the emulator is NaN, and 0 × NaN is NaN.
//
// Budget: 350,000 bytes of global memory traffic for one head of seq 256. That is enough to move Q,
// O and lse once, and to read K and V once for each block. Under `causal`, at most 75% as much, so
// hidden tiles must be skipped. And 26,000 sectors of 32 bytes: the loads of K and V must coalesce,
// but each thread may read and write its own rows of q and o. The grader is `make judge`.
#include <cassert>
#include <cmath>

constexpr int D = 32;   // the head size
constexpr int Br = 64;  // a block's rows, and its threads
constexpr int Bc = 32;  // the keys in a tile

// All of the block's threads call this together. It copies rows [first_row, first_row + Bc) of one
// head's `matrix`, with zeros for rows past the end. Neighbouring threads should read neighbouring
// addresses, so that the loads coalesce.
__device__ void load_tile(float (&tile)[Bc][D], const float* matrix, int first_row, int seq) {
  // YOUR CODE: about 4 lines
  // END
}

// blockIdx.x says which 64 rows, and blockIdx.y says which head.
__global__ void attend(const float* q, const float* k, const float* v, float* o, float* lse,
                       int seq, float scale, bool causal) {
  __shared__ float K[Bc][D], V[Bc][D];
  const size_t head = size_t{blockIdx.y} * seq;  // the number of rows in the heads before this one
  const int first_row = blockIdx.x * Br, row = first_row + threadIdx.x;
  float Q[D] = {}, O[D] = {};
  float m = -INFINITY, l = 0;

  // Load this thread's row of q. Then loop over the tiles of keys that the block can see, and keep
  // m, l and O up to date. Use expf, logf and fmaxf. An array stays in registers only if every loop
  // over it is unrolled, so put `#pragma unroll` before the loops over S.
  // YOUR CODE: about 29 lines
  // END

  // Write this thread's row of o, and its lse.
  // YOUR CODE: about 3 lines
  // END
}

void forward(const float* q, const float* k, const float* v, float* o, float* lse, int heads,
             int seq, int dim, float scale, bool causal) {
  assert(dim == D);
  // Launch `attend`, with enough blocks for every row of every head. simple.cu shows the syntax.
  // YOUR CODE: about 2 lines
  // END
}

// Hint: a step of the loop is: load K and V; barrier; the 32 scores, with -inf for hidden keys; the
// new m; rescale l and O; add each key's weight to l, and its weighted row of V to O; barrier. The
// loop's end must be the same for the whole block, so under `causal` it comes from first_row + Br.
