// simple.cu's backward pass on the tensor cores. It is built from flash.cu's tiles, fragments and
// two matmuls, so read that first.
//
//     nvcc -arch=sm_80 -c backward.cu        or        make judge KERNEL=backward.cu
//
//     P = exp(scale Q Kᵀ - LSE)     dS = P ∘ (dO Vᵀ - delta)     where delta = dO · O, for each row
//     dQ = scale dS K               dK = scale dSᵀ Q             dV = Pᵀ dO
//
// dQ sums along a row of tiles, while dK and dV sum down a column, so each direction has a kernel:
//
//        query_gradients     keys                  key_gradients     keys
//                     ┌────┬────┬────┐                        ┌────┬────┬────┐
//               rows  ├────┼────┼────┤                  rows  │    │ │  │    │
//                     │ ───┼────┼──▶ │ dQ                     │    │ ▼  │    │
//                     └────┴────┴────┘                        └────┴────┴────┘
//                                                                  dK, dV
//
// Both work out P and dS, which makes seven matmuls where five would do. In return, each sum stays
// in one warp's registers: nothing is added atomically, and every run gives the same bits.
#include "flash.cu"

struct Saved {
  const bf16 *q, *k, *v, *o;
  const float* lse;
  const bf16* d_o;
};

// ---- The two numbers that a row hands to all of its scores

struct alignas(16) RowStats {  // one chunk, so that cp_async can fetch it
  float lse, delta;            // the LSE is in base 2

  // Turns one of the row's scores into P, and its dP into dS.
  __device__ void differentiate(float& S, float& dP, float scale) const {
    S = ex2(fmaf(scale * log2_e, S, -lse));
    dP = S * (dP - delta);
  }
};

// They wait at the start of the row's own dQ, which is written last, so we allocate no memory.
template <int D>
__device__ RowStats* stats_of(bf16* dq, size_t row) {
  return reinterpret_cast<RowStats*>(dq + row * D);
}

// A quad takes a row, among the rows of all heads.
template <int D>
__global__ void find_stats(Saved in, bf16* dq, size_t rows) {
  const size_t row = size_t(blockIdx.x) * (threads / 4) + threadIdx.x / 4;
  float sum = 0;
  if (row < rows) {
    const auto* O = reinterpret_cast<const __nv_bfloat162*>(in.o + row * D);
    const auto* dO = reinterpret_cast<const __nv_bfloat162*>(in.d_o + row * D);
    UNROLL for (int i = 0; i < D / 2; i += 4) {
      const float2 a = __bfloat1622float2(O[i + lane() % 4]);
      const float2 b = __bfloat1622float2(dO[i + lane() % 4]);
      sum += a.x * b.x + a.y * b.y;
    }
  }
  const float delta = quad_sum(sum);  // lanes with no row must still join in the shuffles
  if (row < rows && lane() % 4 == 0) *stats_of<D>(dq, row) = {in.lse[row] * log2_e, delta};
}

// ---- dQ: as in the forward, each warp owns some rows, and the block passes over the keys

// K is needed at both ends of a step, so it cannot be replaced halfway, as it is in the forward.
// Instead there are two stages: the next tiles arrive in one while the block works on the other.
template <int D>
struct QueryTiles {
  static constexpr int rows = 128, step = D == 64 ? 64 : 32;  // as large as the registers allow
  Tile<rows, D> Q, dO;
  Tile<step, D> K[2], V[2];
};

template <int D>
__global__ void __launch_bounds__(threads, 2) query_gradients(Saved in, bf16* dq, Shape shape) {
  constexpr int rows = QueryTiles<D>::rows, step = QueryTiles<D>::step;
  extern __shared__ uint4 memory[];
  auto& [Q, dO, K, V] = *reinterpret_cast<QueryTiles<D>*>(memory);
  if (block_head() >= shape.heads) return;
  const size_t head = size_t(block_head()) * shape.seq;
  const int first_row = (gridDim.y - 1 - blockIdx.y) * rows;
  const int warp_row = first_row + warp() * (rows / warps);
  const int key_end = shape.causal ? min(first_row + rows, shape.seq) : shape.seq;

  Q.start_loading(in.q + head * D, first_row, shape.seq);
  dO.start_loading(in.d_o + head * D, first_row, shape.seq);
  K[0].start_loading(in.k + head * D, 0, shape.seq);
  V[0].start_loading(in.v + head * D, 0, shape.seq);
  Fragment<rows / warps, D> dQ;
  RowStats stats[dQ.rows] = {};
  UNROLL for (int r = 0; r < dQ.rows; ++r) {
    const int row = warp_row + row_of(r);
    if (row < shape.seq) stats[r] = *stats_of<D>(dq, head + row);
  }

  for (int key = 0, stage = 0; key < key_end; key += step, stage ^= 1) {
    cp_async_wait_all();
    __syncthreads();  // this stage has arrived, and every warp is done with the other
    if (key + step < key_end) {
      K[stage ^ 1].start_loading(in.k + head * D, key + step, shape.seq);
      V[stage ^ 1].start_loading(in.v + head * D, key + step, shape.seq);
    }
    auto P = multiply_transposed(Q, K[stage]);  // S = Q Kᵀ
    mask(P, warp_row, key, shape);
    auto dS = multiply_transposed(dO, V[stage]);  // dP = dO Vᵀ
    UNROLL for (int r = 0; r < P.rows; ++r) {
      UNROLL for (int c = 0; c < P.columns; ++c) {
        stats[r].differentiate(P[r][c], dS[r][c], shape.scale);  // S becomes P, and dP becomes dS
      }
    }
    multiply_add(dQ, dS, K[stage]);  // dQ += dS K
  }
  UNROLL for (int r = 0; r < dQ.rows; ++r) {
    const int row = warp_row + row_of(r);
    if (row < shape.seq) store(dq + (head + row) * D, dQ[r], shape.scale);
  }
}

// ---- dK and dV: each warp owns some keys, and the block passes over the rows
//
// These need Pᵀ and dSᵀ as the left operand, and a fragment cannot be transposed where it is. So we
// compute Sᵀ = K Qᵀ in the first place: a fragment's rows are now keys, and its columns queries.

// A warp has two sums to hold, so at dim 128 it has registers for only 16 keys.
template <int D>
struct KeyTiles {
  static constexpr int rows = D == 64 ? 128 : 64, step = D == 64 ? 32 : 64;
  Tile<rows, D> K, V;
  Tile<step, D> Q[2], dO[2];
  RowStats stats[2][step];

  __device__ void start_loading(int stage, Saved in, bf16* dq, size_t head, int row, int seq) {
    const int i = threadIdx.x;
    if (i < step) cp_async(&stats[stage][i], stats_of<D>(dq, head + row + i), row + i < seq);
    Q[stage].start_loading(in.q + head * D, row, seq);
    dO[stage].start_loading(in.d_o + head * D, row, seq);
  }
};

// Only the causal mask is needed here. A row past the end has dO = 0 and delta = 0, so it adds
// nothing to either sum, and the sums of a key past the end are never stored.
template <int Keys, int N>
__device__ void mask_transposed(Fragment<Keys, N>& S, int first_key, int first_row, Shape shape) {
  if (!shape.causal || first_key + Keys <= first_row) return;
  UNROLL for (int r = 0; r < S.rows; ++r) {
    UNROLL for (int c = 0; c < S.columns; ++c) {
      if (column_of(c) < first_key + row_of(r) - first_row) S[r][c] = -INFINITY;
    }
  }
}

template <int D>
__global__ void __launch_bounds__(threads, 2)
    key_gradients(Saved in, bf16* dq, bf16* dk, bf16* dv, Shape shape) {
  constexpr int keys = KeyTiles<D>::rows, step = KeyTiles<D>::step;
  extern __shared__ uint4 memory[];
  auto& tiles = *reinterpret_cast<KeyTiles<D>*>(memory);
  auto& [K, V, Q, dO, all_stats] = tiles;
  if (block_head() >= shape.heads) return;
  const size_t head = size_t(block_head()) * shape.seq;
  const int first_key = blockIdx.y * keys;  // the first keys are seen by the most rows
  const int warp_key = first_key + warp() * (keys / warps);
  const int first_row = shape.causal ? first_key : 0;

  K.start_loading(in.k + head * D, first_key, shape.seq);
  V.start_loading(in.v + head * D, first_key, shape.seq);
  tiles.start_loading(0, in, dq, head, first_row, shape.seq);
  Fragment<keys / warps, D> dK, dV;
  for (int row = first_row, stage = 0; row < shape.seq; row += step, stage ^= 1) {
    cp_async_wait_all();
    __syncthreads();  // this stage has arrived, and every warp is done with the other
    if (row + step < shape.seq) tiles.start_loading(stage ^ 1, in, dq, head, row + step, shape.seq);

    auto P = multiply_transposed(K, Q[stage]);  // Sᵀ = K Qᵀ
    mask_transposed(P, warp_key, row, shape);
    auto dS = multiply_transposed(V, dO[stage]);  // dPᵀ = V dOᵀ
    UNROLL for (int c = 0; c < P.columns; ++c) {
      const RowStats stats = all_stats[stage][column_of(c)];
      UNROLL for (int r = 0; r < P.rows; ++r) stats.differentiate(P[r][c], dS[r][c], shape.scale);
    }
    multiply_add(dV, P, dO[stage]);  // dV += Pᵀ dO
    multiply_add(dK, dS, Q[stage]);  // dK += dSᵀ Q
  }
  UNROLL for (int r = 0; r < dK.rows; ++r) {
    const int key = warp_key + row_of(r);
    if (key >= shape.seq) continue;
    store(dk + (head + key) * D, dK[r], shape.scale);
    store(dv + (head + key) * D, dV[r], 1);
  }
}

// ---- The launch

// A stream runs its kernels in order. dQ comes last, since it overwrites the rows' statistics.
template <int D>
void launch_backward(Saved in, bf16* dq, bf16* dk, bf16* dv, Shape shape, cudaStream_t stream) {
  const size_t rows = size_t(shape.heads) * shape.seq;
  find_stats<D><<<(rows - 1) / (threads / 4) + 1, threads, 0, stream>>>(in, dq, rows);
  launch<KeyTiles<D>>(key_gradients<D>, shape, stream, in, dq, dk, dv);
  launch<QueryTiles<D>>(query_gradients<D>, shape, stream, in, dq);
}

void backward(const bf16* q, const bf16* k, const bf16* v, const bf16* o, const float* lse,
              const bf16* d_o, bf16* dq, bf16* dk, bf16* dv, int heads, int seq, int dim,
              float scale, bool causal, cudaStream_t stream = nullptr) {
  const Shape shape = checked_shape(heads, seq, dim, scale, causal);
  const Saved in = {q, k, v, o, lse, d_o};
  if (dim == 64) launch_backward<64>(in, dq, dk, dv, shape, stream);
  if (dim == 128) launch_backward<128>(in, dq, dk, dv, shape, stream);
}
