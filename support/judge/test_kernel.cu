// A kernel for test.sh. It is right, and goes out of its way to use what simple.cu does not:
// halves, vectors, dynamic shared memory, partial warps and masks, an early return, atomics,
// scratch, and a `main` that times with events.
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cfloat>
#include <cstdlib>

constexpr int head_size = 128, group = 16, rows_per_block = 3;  // a group of lanes for each row

// Each lane has 8 of the row's columns.
template <int Columns, class T>
__global__ void __launch_bounds__(group* rows_per_block)
    accumulate(const T* q, const T* k, const T* v, float* sums, float* lse, int seq, float scale,
               bool causal) {
  extern __shared__ float4 queries[];
  __shared__ __align__(16) float largest[rows_per_block],  //
      total[rows_per_block];
  const int lane = threadIdx.x, slot = threadIdx.z, row = blockIdx.x * rows_per_block + slot;
  const unsigned mask = 0xffffU << (slot % 2 * group);
  const size_t head = size_t(blockIdx.z) * seq;
  if (row >= seq) return;
  queries[slot * group + lane] = reinterpret_cast<const float4*>(q)[(head + row) * group + lane];
  __syncthreads();

  const auto score = [&](int key) {
    const float4 keys = reinterpret_cast<const float4*>(k)[(head + key) * group + lane];
    const float4 mine = queries[slot * group + lane];
    float dot = 0;
    for (int i = 0; i < Columns / 2; ++i) {
      const float2 a = __half22float2(reinterpret_cast<const half2*>(&mine)[i]);
      const float2 b = __half22float2(reinterpret_cast<const half2*>(&keys)[i]);
      dot += a.x * b.x + a.y * b.y;
    }
    for (int step = group / 2; step > 0; step /= 2) dot += __shfl_down_sync(mask, dot, step, group);
    if (lane % 2 == 0) return scale * __shfl_sync(mask, dot, 0, group);  // both arms meet
    return __shfl_sync(mask, dot, 0, group) * scale;
  };
  float m = -FLT_MAX, l = 0, o[Columns] = {};
  for (int key = 0; key < (causal ? row + 1 : seq); ++key) {
    const float s = score(key), rescale = __expf(m - max(m, s));
    m = max(m, s);
    l = l * rescale + __expf(s - m);
    const T* value = v + (head + key) * head_size + lane * Columns;
    for (int c = 0; c < Columns; ++c) o[c] = o[c] * rescale + __expf(s - m) * float(value[c]);
  }
  largest[slot] = m;  // every lane of the group stores the same value
  total[slot] = l;
  __syncwarp(mask);
  for (int c = 0; c < Columns; ++c) {
    float* sum = &sums[(head + row) * head_size + lane * Columns + c];
    atomicAdd(sum, o[c] / total[slot]);
  }
  if (lane == 0) lse[head + row] = largest[slot] + __logf(total[slot]);
}

__global__ void narrow(const float* sums, half* o) {
  const size_t n = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  o[n] = __float2half(sums[n]);
}

void forward(const half* q, const half* k, const half* v, half* o, float* lse, int heads, int seq,
             int dim, float scale, bool causal) {
  if (dim != head_size) std::exit(3);
  const size_t bytes = sizeof(float) * heads * seq * dim;
  float* sums = nullptr;
  cudaMalloc(&sums, bytes);
  cudaMemset(sums, 0, bytes);
  const dim3 blocks((seq + rows_per_block - 1) / rows_per_block, 1, heads);
  constexpr int shared_bytes = 50 << 10;
  constexpr auto attribute = cudaFuncAttributeMaxDynamicSharedMemorySize;
  cudaFuncSetAttribute(accumulate<head_size / group, half>, attribute, shared_bytes);
  accumulate<head_size / group>  //
      <<<blocks, dim3(group, 1, rows_per_block), shared_bytes>>>(q, k, v, sums, lse, seq, scale,
                                                                 causal);
  narrow<<<heads * seq, dim>>>(sums, o);
  cudaDeviceSynchronize();
  cudaFree(sums);
}

int main() {
  cudaEvent_t start = nullptr, stop = nullptr;
  cudaEventCreate(&start);
  cudaEventCreate(&stop);
  cudaEventRecord(start);
  cudaEventRecord(stop);
  cudaEventSynchronize(stop);
  float ms = 0;
  return cudaEventElapsedTime(&ms, start, stop) != cudaSuccess;
}
