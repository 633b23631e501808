// A kernel for test.sh, with the limits that many kernels have: no LSE, no mask, a scale of its
// own, lengths that 32 divides, two head sizes, and S in fp16. It goes out of its way to use what
// simple.cu does not.
#include <cuda_pipeline.h>
#include <mma.h>

#include <cuda/std/limits>
#include <stdexcept>

namespace wmma = nvcuda::wmma;

namespace flash {  // this and `fp16` are also names of ours
using fp16 = half;
}

constexpr int side = 16, warps = 2, keys = 32, padding = 8;

template <int D>
__device__ void start_loading(half (&tile)[keys][D + padding], const half* from) {
  for (int n = 8 * threadIdx.x; n < keys * D; n += 8 * blockDim.x) {
    __pipeline_memcpy_async(&tile[n / D][n % D], from + n, 16);
  }
  __pipeline_commit();
}

// A warp has 16 rows, and two lanes share the softmax of each.
template <int D>
__global__ void attend(const half* q, const half* k, const half* v, flash::fp16* o, float* /*lse*/,
                       int seq) {
  __shared__ __align__(32) half K[keys][D + padding], V[keys][D + padding];
  __shared__ __align__(32) half all_P[warps][side][keys + padding];
  __shared__ __align__(32) float all_O[warps][side][D], sums[warps][side];
  const int warp = threadIdx.x / warpSize, row = threadIdx.x % warpSize / 2, part = threadIdx.x % 2;
  const size_t head = size_t(blockIdx.y) * seq,
               first_row = head + (blockIdx.x * warps + warp) * side;
  auto& P = all_P[warp];
  auto& O = all_O[warp];
  wmma::fragment<wmma::matrix_a, side, side, side, half, wmma::row_major> a;
  float m = -cuda::std::numeric_limits<float>::infinity(), l = 0;
  for (int c = part; c < D; c += 2) O[row][c] = 0;

  for (int key = 0; key < seq; key += keys) {
    start_loading<D>(K, k + (head + key) * D);
    start_loading<D>(V, v + (head + key) * D);
    __pipeline_wait_prior(0);
    __syncthreads();  // the tiles have landed
    for (int j = 0; j < keys; j += side) {
      wmma::fragment<wmma::matrix_b, side, side, side, half, wmma::col_major> b;
      wmma::fragment<wmma::accumulator, side, side, side, half> S;
      wmma::fill_fragment(S, 0);
      for (int c = 0; c < D; c += side) {
        wmma::load_matrix_sync(a, q + first_row * D + c, D);
        wmma::load_matrix_sync(b, &K[j][c], D + padding);
        wmma::mma_sync(S, a, b, S);
      }
      wmma::store_matrix_sync(&P[0][j], S, keys + padding, wmma::mem_row_major);
    }
    __syncwarp();  // S is stored

    const float scale = rsqrt(float(D));
    float top = m;
    for (int j = part; j < keys; j += 2) top = max(top, scale * __half2float(P[row][j]));
    top = max(top, __shfl_xor_sync(~0U, top, 1));
    const float rescale = __expf(m - top);
    m = top;
    l *= rescale;
    for (int c = part; c < D; c += 2) O[row][c] *= rescale;
    for (int j = part; j < keys; j += 2) {
      P[row][j] = hexp(__float2half(scale * __half2float(P[row][j]) - m));
      l += __half2float(P[row][j]);
    }

    for (int c = 0; c < D; c += side) {
      wmma::fragment<wmma::matrix_b, side, side, side, half, wmma::row_major> b;
      wmma::fragment<wmma::accumulator, side, side, side, float> sum;
      wmma::load_matrix_sync(sum, &O[0][c], D, wmma::mem_row_major);
      for (int j = 0; j < keys; j += side) {
        wmma::load_matrix_sync(a, &P[0][j], keys + padding);
        wmma::load_matrix_sync(b, &V[j][c], D + padding);
        wmma::mma_sync(sum, a, b, sum);
      }
      wmma::store_matrix_sync(&O[0][c], sum, D, wmma::mem_row_major);
    }
    __syncthreads();  // every warp is done with the tiles
  }
  const float sum = part == 0 ? l + __shfl_xor_sync(~0U, l, 1) : __shfl_xor_sync(~0U, l, 1) + l;
  sums[warp][row] = sum;  // two lanes store the same value, which is no race
  __syncwarp();
  for (int c = part; c < D; c += 2)
    o[(first_row + row) * D + c] = __float2half(O[row][c] / sums[warp][row]);
}

void forward(const half* q, const half* k, const half* v, half* o, float* /*lse*/, int heads,
             int seq, int dim, float /*scale*/, bool /*causal*/) {
  if (dim != 64 && dim != 128) throw std::invalid_argument("dim must be 64 or 128");
  const auto kernel = dim == 64 ? attend<64> : attend<128>;
  // NOLINTNEXTLINE(modernize-use-nullptr): many kernels are given NULL
  kernel<<<dim3(seq / (warps * side), heads), warps * 32>>>(q, k, v, o, NULL, seq);
}

float milliseconds() {
  cudaEvent_t event = nullptr;
  cudaEventCreate(&event);
  cudaEventRecord(event);
  cudaEventSynchronize(event);
  float ms = 0;
  cudaEventElapsedTime(&ms, event, event);
  return ms;
}

int main() {
  cudaGraph_t graph = nullptr;  // the emulator has no graphs
  return cudaGraphCreate(&graph, 0) != cudaSuccess || milliseconds() < 0;
}
