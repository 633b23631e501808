// Exercise 13: the backward pass in plain CUDA.                       make exercise N=13
// Read first: "The backward pass" and "Textbook CUDA" in NOTES.md. Do exercises 5 and 12 first.
//
// The tensors are contiguous floats, [heads, seq, 32], and lse and delta are [heads, seq]. For row
// i and key j of one head:
//
//     delta[i] = dO[i] · O[i]
//     P[i][j]  = exp(scale Q[i] · K[j] - lse[i])     dS[i][j] = P[i][j] (dO[i] · V[j] - delta[i])
//     dV = Pᵀ dO         dK = scale dSᵀ Q            dQ = scale dS K
//
// P and dS are 0 if the row or the key is past the end, or if `causal` is set and j > i.
//
// simple.cu computes P and dS twice: in one kernel for dQ, and in another for dK and dV. Compute
// them once, as FlashAttention-2 does. A thread owns one key and keeps its dK and dV in registers.
// A block owns 64 keys of one head, and loops over the rows, 16 at a time:
//
//                          64 keys: a thread for each
//                        ┌──────────────────────────┐
//      16 rows of Q, dO  │            dS            │  → dQ sums across threads, and across blocks
//                        └──────────────────────────┘
//                          ↓ dK and dV sum down a column, in one thread
//
// For dQ, put dS in shared memory, let each thread finish a few of the 16 × 32 elements of dS K,
// and add those to dq with atomicAdd(address, value), since other blocks add to them too.
//
// Budget: 700,000 bytes of global memory traffic in the backward pass, for one head of seq 256,
// where an atomicAdd counts as one write. That allows each block one read of Q, dO, lse and delta,
// and one atomicAdd for each element of dq. Under `causal`, at most 80% as much, so hidden tiles
// must be skipped. The grader is `make judge`.
#include <cassert>
#include <cmath>

constexpr int D = 32;   // the head size
constexpr int Br = 16;  // the rows in a tile
constexpr int Bc = 64;  // a block's keys, and its threads

// All of the block's threads call this together. Rows past the end of the matrix become zeros. The
// extra column puts the elements of a column in different banks.
template <int Rows>
__device__ void load_tile(float (&tile)[Rows][D + 1], const float* matrix, int first_row, int seq) {
  for (int row = threadIdx.x / D; row < Rows; row += Bc / D) {
    const int d = threadIdx.x % D;
    tile[row][d] = first_row + row < seq ? matrix[size_t(first_row + row) * D + d] : 0;
  }
}

// One thread for each row. `rows` is heads × seq.
__global__ void find_deltas(const float* o, const float* d_o, float* delta, int rows) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  // YOUR CODE: about 4 lines
  // END
}

// blockIdx.x says which 64 keys, and blockIdx.y says which head. dq starts as zeros.
__global__ void gradients(const float* q, const float* k, const float* v, const float* d_o,
                          const float* lse, const float* delta, float* dq, float* dk, float* dv,
                          int seq, float scale, bool causal) {
  __shared__ float K[Bc][D + 1], V[Bc][D + 1], Q[Br][D + 1], dO[Br][D + 1];
  __shared__ float dS[Br][Bc], row_lse[Br], row_delta[Br];
  const size_t head = size_t{blockIdx.y} * seq;  // the number of rows in the heads before this one
  const int j = threadIdx.x, first_key = blockIdx.x * Bc, key = first_key + j;
  float dK[D] = {}, dV[D] = {};
  load_tile(K, k + head * D, first_key, seq);
  load_tile(V, v + head * D, first_key, seq);

  // Loop over the tiles of rows that can see this block's keys. For each, fill Q, dO, row_lse and
  // row_delta; add to dK and dV, and fill column j of dS; then add dS K to dq. Place the barriers.
  // YOUR CODE: about 31 lines
  // END

  // Write this thread's rows of dk and dv.
  // YOUR CODE: about 5 lines
  // END
}

void backward(const float* q, const float* k, const float* v, const float* o, const float* lse,
              const float* d_o, float* dq, float* dk, float* dv, int heads, int seq, int dim,
              float scale, bool causal) {
  assert(dim == D);
  const int rows = heads * seq;
  float* delta = nullptr;
  cudaMallocAsync(&delta, rows * sizeof(float), nullptr);
  cudaMemsetAsync(dq, 0, rows * sizeof(float[D]));
  find_deltas<<<(rows + Bc - 1) / Bc, Bc>>>(o, d_o, delta, rows);
  const dim3 blocks((seq + Bc - 1) / Bc, heads);
  gradients<<<blocks, Bc>>>(q, k, v, d_o, lse, delta, dq, dk, dv, seq, scale, causal);
  cudaFreeAsync(delta, nullptr);
}

// The grader gets O and lse from this forward pass. It has no tiles, so it is slow, but it is
// right.
__global__ void attend(const float* q, const float* k, const float* v, float* o, float* lse,
                       int seq, float scale, bool causal) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= seq) return;
  const size_t head = size_t{blockIdx.y} * seq;
  float Q[D], O[D] = {}, m = -INFINITY, l = 0;
  for (int d = 0; d < D; ++d) Q[d] = q[(head + row) * D + d];
  for (int key = 0; key < (causal ? row + 1 : seq); ++key) {
    float dot = 0;
    for (int d = 0; d < D; ++d) dot += Q[d] * k[(head + key) * D + d];
    const float new_m = fmaxf(m, scale * dot);
    const float rescale = expf(m - new_m), p = expf(scale * dot - new_m);
    m = new_m;
    l = rescale * l + p;
    for (int d = 0; d < D; ++d) O[d] = rescale * O[d] + p * v[(head + key) * D + d];
  }
  for (int d = 0; d < D; ++d) o[(head + row) * D + d] = O[d] / l;
  lse[head + row] = m + logf(l);
}

void forward(const float* q, const float* k, const float* v, float* o, float* lse, int heads,
             int seq, int dim, float scale, bool causal) {
  assert(dim == D);
  attend<<<dim3((seq + Bc - 1) / Bc, heads), Bc>>>(q, k, v, o, lse, seq, scale, causal);
}

// Hint: each step needs two barriers: one after the loads, and one after dS is filled. Choose P = 0
// for a hidden score with `?:`, since its exp may be inf, and 0 × inf is NaN. For dQ, number the
// tile's elements from 0 to Br × D, and give thread j the elements j, j + Bc, j + 2 Bc and so on.
