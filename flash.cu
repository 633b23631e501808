// simple.cu's forward pass on the tensor cores, for an A100 or later. This file stands alone:
//
//     nvcc -arch=sm_80 -c flash.cu        or        make judge KERNEL=flash.cu
//
// Q, K, V and O are contiguous [heads, seq, dim] in bf16, and dim is 64 or 128. A block has four
// warps, each with rows of its own, so warps never exchange softmax statistics. They share K and V:
//
//               Q            Kᵀ             S, then P          V            O
//     warp 0  ┌────┐   ┌────────────┐     ┌────────────┐     ┌────┐       ┌────┐
//     warp 1  ├────┤ × └────────────┘  →  ├────────────┤  ×  │    │   →   ├────┤  Br rows
//       ⋮     └────┘      Bc keys         └────────────┘     └────┘       └────┘
//             shared       shared           registers        shared      registers
#include <cuda_bf16.h>

#include <cmath>
#include <cstdint>
#include <stdexcept>

#ifndef IDEAS
#define IDEAS 2  // with 0 or 1, `./flash --ladder` shows what each of these is worth
#endif
constexpr bool swizzle = IDEAS >= 1, overlap_copies = IDEAS >= 2;

constexpr int warps = 4, threads = 32 * warps, Bc = 64;
constexpr float log2_e = 1.44269504F;  // the GPU has 2^x but not e^x, so we work in base 2
using bf16 = __nv_bfloat16;
#define UNROLL _Pragma("unroll")  // registers cannot be indexed at run time

struct Shape {
  int heads, seq;
  float scale;
  bool causal;
};

// ---- The instructions
//
// The tensor cores work on 8 × 8 pieces of a matrix, each spread over a warp's registers. Lane
// 4r + i has row r, columns 2i and 2i + 1. One `mma` adds A B to C, which are made of such pieces:
//
//     column  0 1  2 3  4 5  6 7       A: 16 × 16       Bᵀ: 8 × 16       C: 16 × 8, in fp32
//     row 0  │  0 │  1 │  2 │  3 │    ┌─────┬─────┐    ┌─────┬─────┐    ┌───────────────────┐
//     row 1  │  4 │  5 │  6 │  7 │    │ a0  │ a2  │    │ b0  │ b1  │    │ upper[0] upper[1] │
//       ⋮        (lane numbers)       ├─────┼─────┤    └─────┴─────┘    ├───────────────────┤
//     row 7  │ 28 │ 29 │ 30 │ 31 │    │ a1  │ a3  │                     │ lower[0] lower[1] │
//                                     └─────┴─────┘                     └───────────────────┘
using Square = uint32_t[4];  // the four pieces of a 16 × 16 square; a register holds two bf16

__device__ void mma(float* upper, float* lower, const Square& a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// PTX names a place in shared memory by a 32-bit offset.
__device__ uint32_t offset(const void* shared) { return __cvta_generic_to_shared(shared); }

// Fetches four pieces from shared memory. Lane 8n + r gives the address of row r of piece n.
__device__ void ldmatrix(Square& x, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(offset(row)));
}
__device__ void ldmatrix_trans(Square& x, const void* row) {  // transposes each piece on the way
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(offset(row)));
}

// Starts a copy of 16 bytes to shared memory, or of zeros if the source does not exist.
__device__ void cp_async(void* to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(offset(to)), "l"(from),
               "r"(exists ? 16 : 0));
}
// Waits for this thread's copies. Only a barrier after it shows that the other threads' are done.
__device__ void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ float ex2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ uint32_t pack(float left, float right) {  // rounds two neighbours to bf16
  const __nv_bfloat162 pair = __floats2bfloat162_rn(left, right);
  return reinterpret_cast<const uint32_t&>(pair);
}

// ---- Tiles in shared memory, and fragments in registers

__device__ unsigned lane() { return threadIdx.x % 32; }
__device__ unsigned warp() { return threadIdx.x / 32; }

// A row is a run of 16-byte chunks, and a piece is one chunk from each of eight rows. Rows are
// multiples of 128 bytes, so those eight would all be in the same banks, but for the swizzle:
//
//     banks   0-3   4-7   8-11  12-15  ...
//     row 0   [0]    1     2     3            Chunk c of row r is kept at place c ^ (r % 8).
//     row 1    1    [0]    3     2            A row still covers all the banks,
//     row 2    2     3    [0]    1            and now a column of chunks does too.
template <int Rows, int D>
struct Tile {
  uint4 chunks[Rows][D / 8];

  __device__ uint4* at(unsigned row, unsigned chunk) {
    return &chunks[row][swizzle ? chunk ^ (row % 8) : chunk];
  }
  // This lane's address for an ldmatrix of the square at (row, column), in either order.
  __device__ uint4* down_first(int row, int column) {  // pieces 0 2 above 1 3
    return at(row + lane() % 16, column / 8 + lane() / 16);
  }
  __device__ uint4* across_first(int row, int column) {  // pieces 0 1 above 2 3
    return at(row + lane() % 8 + lane() / 16 * 8, column / 8 + lane() / 8 % 2);
  }
  // Neighbouring threads copy neighbouring chunks, so the loads coalesce. Rows past the end are 0.
  __device__ void start_loading(const bf16* head, int first_row, int seq) {
    const unsigned row = threadIdx.x / (D / 8), chunk = threadIdx.x % (D / 8);
    const bf16* from = head + size_t(first_row + row) * D + 8 * chunk;
    UNROLL for (int down = 0; down < Rows; down += threads / (D / 8)) {
      cp_async(at(row + down, chunk), from + down * D, int(row) + down < seq - first_row);
    }
    if (!overlap_copies) cp_async_wait_all();
  }
};

// A warp's matrix of floats. By the first drawing, a lane has one row in 8, and two columns in 8.
// It keeps them as a small matrix of its own, in which x[r][c] is at (row_of(r), column_of(c)).
template <int Rows, int Columns>
struct Fragment {
  static constexpr int rows = Rows / 8, columns = Columns / 4;
  float x[rows][columns] = {};
  __device__ auto& operator[](int r) { return x[r]; }
};
__device__ int row_of(int r) { return 8 * r + lane() / 4; }
__device__ int column_of(int c) { return 8 * (c / 2) + 2 * (lane() % 4) + c % 2; }

// A row lives in a quad of four neighbouring lanes, so two shuffles combine it.
__device__ float quad_max(float x) {
  for (int bit = 1; bit < 4; bit *= 2) x = fmaxf(x, __shfl_xor_sync(0xffffffff, x, bit));
  return x;
}
__device__ float quad_sum(float x) {
  for (int bit = 1; bit < 4; bit *= 2) x += __shfl_xor_sync(0xffffffff, x, bit);
  return x;
}

// This warp's rows of A Bᵀ, as in S = Q Kᵀ. Each square of B that is fetched serves all of them.
template <int Rows, int N, int D>
__device__ auto multiply_transposed(Tile<Rows, D>& A, Tile<N, D>& B) {
  Fragment<Rows / warps, N> C;
  UNROLL for (int k = 0; k < D; k += 16) {
    Square a[C.rows / 2], b;
    UNROLL for (int r = 0; r < C.rows; r += 2) {  // a lane's two rows stand for the warp's 16
      ldmatrix(a[r / 2], A.down_first(warp() * (Rows / warps) + 8 * r, k));
    }
    UNROLL for (int c = 0; c < C.columns; c += 4) {  // and its four columns for 16
      ldmatrix(b, B.across_first(4 * c, k));
      UNROLL for (int r = 0; r < C.rows; r += 2) {
        mma(&C[r][c], &C[r + 1][c], a[r / 2], b[0], b[1]);          // the upper half of b
        mma(&C[r][c + 2], &C[r + 1][c + 2], a[r / 2], b[2], b[3]);  // and its lower half
      }
    }
  }
  return C;
}

// C += A B, as in O += P V. A fragment already has the layout of an A, so it is only rounded.
template <int Rows, int N, int D>
__device__ void multiply_add(Fragment<Rows, D>& C, Fragment<Rows, N>& A, Tile<N, D>& B) {
  UNROLL for (int k = 0; k < A.columns; k += 4) {  // 16 columns of A, and 16 rows of B
    UNROLL for (int c = 0; c < C.columns; c += 4) {
      Square b;
      ldmatrix_trans(b, B.down_first(4 * k, 4 * c));
      UNROLL for (int r = 0; r < C.rows; r += 2) {
        const Square a = {pack(A[r][k], A[r][k + 1]), pack(A[r + 1][k], A[r + 1][k + 1]),
                          pack(A[r][k + 2], A[r][k + 3]), pack(A[r + 1][k + 2], A[r + 1][k + 3])};
        mma(&C[r][c], &C[r + 1][c], a, b[0], b[1]);          // the left half of b
        mma(&C[r][c + 2], &C[r + 1][c + 2], a, b[2], b[3]);  // and its right half
      }
    }
  }
}

// Stores factor × this lane's share of one row of a fragment.
template <int N>
__device__ void store(bf16* row, const float (&x)[N], float factor) {
  UNROLL for (int c = 0; c < N; c += 2) {
    *reinterpret_cast<uint32_t*>(row + column_of(c)) = pack(factor * x[c], factor * x[c + 1]);
  }
}

// ---- The kernel

// A hidden key scores -inf. Most tiles have none, and skip the work.
template <int Rows, int N>
__device__ void mask(Fragment<Rows, N>& S, int first_row, int first_key, Shape shape) {
  if (first_key + N <= (shape.causal ? first_row : shape.seq)) return;
  UNROLL for (int r = 0; r < S.rows; ++r) {
    const int last_key = shape.causal ? first_row + row_of(r) : shape.seq - 1;
    UNROLL for (int c = 0; c < S.columns; ++c) {
      if (column_of(c) > last_key - first_key) S[r][c] = -INFINITY;
    }
  }
}

// The online softmax of one row. A lane has the same rows in S as in O, so it rescales its own O.
struct Softmax {
  float m = -INFINITY;  // the largest score so far, scaled and in base 2
  float l = 0;          // this lane's share of Σ 2^(score - m)

  template <int N, int D>
  __device__ void absorb(float (&S)[N], float (&O)[D], float scale) {
    float top = -INFINITY;
    UNROLL for (const float s : S) top = fmaxf(top, s);
    const float new_m = fmaxf(m, scale * quad_max(top)), rescale = ex2(m - new_m);
    m = new_m;
    l *= rescale;
    UNROLL for (float& element : O) element *= rescale;
    UNROLL for (float& s : S) {
      s = ex2(fmaf(scale, s, -m));
      l += s;
    }
  }
};

template <int D>
struct ForwardTiles {
  static constexpr int rows = 128;  // Br: 32 for each warp
  Tile<rows, D> Q;
  Tile<Bc, D> K, V;
};

// Blocks start in order of x, then y, then z. So eight heads go together, which is few enough for
// their K and V to stay in L2, and y chooses a tile in such a way that the longest start first.
__device__ int block_head() { return 8 * blockIdx.z + blockIdx.x; }

template <int D>
__global__ void __launch_bounds__(threads, 2)
    attend(const bf16* q, const bf16* k, const bf16* v, bf16* o, float* lse, Shape shape) {
  constexpr int Br = ForwardTiles<D>::rows;
  extern __shared__ uint4 memory[];
  auto& [Q, K, V] = *reinterpret_cast<ForwardTiles<D>*>(memory);
  if (block_head() >= shape.heads) return;
  const size_t head = size_t(block_head()) * shape.seq;     // the number of rows before ours
  const int first_row = (gridDim.y - 1 - blockIdx.y) * Br;  // the last rows see the most keys
  const int warp_row = first_row + warp() * (Br / warps);
  const int key_end = shape.causal ? min(first_row + Br, shape.seq) : shape.seq;

  Fragment<Br / warps, D> O;
  Softmax softmax[O.rows];
  Q.start_loading(q + head * D, first_row, shape.seq);
  K.start_loading(k + head * D, 0, shape.seq);
  for (int key = 0; key < key_end; key += Bc) {
    cp_async_wait_all();
    __syncthreads();  // K has arrived, and every warp is done with the last V
    V.start_loading(v + head * D, key, shape.seq);
    auto S = multiply_transposed(Q, K);  // S = Q Kᵀ
    mask(S, warp_row, key, shape);
    UNROLL for (int r = 0; r < S.rows; ++r) {  // m and l move on, O shrinks to match, S becomes P
      softmax[r].absorb(S[r], O[r], shape.scale * log2_e);
    }

    cp_async_wait_all();
    __syncthreads();  // V has arrived, and every warp is done with K
    if (key + Bc < key_end) K.start_loading(k + head * D, key + Bc, shape.seq);
    multiply_add(O, S, V);  // O += P V
  }

  UNROLL for (int r = 0; r < O.rows; ++r) {
    const int row = warp_row + row_of(r);
    const float l = quad_sum(softmax[r].l);
    if (row >= shape.seq) continue;
    store(o + (head + row) * D, O[r], 1 / l);
    if (lane() % 4 == 0) lse[head + row] = softmax[r].m / log2_e + logf(l);
  }
}

// ---- The launch

// One block for each tile of each head. More than 48 KB of shared memory has to be asked for.
template <class Tiles, class Kernel, class... Arguments>
void launch(Kernel kernel, Shape shape, cudaStream_t stream, Arguments... arguments) {
  const int heads = shape.heads, tiles = (shape.seq - 1) / Tiles::rows + 1;
  const dim3 blocks(heads < 8 ? heads : 8, tiles, (heads + 7) / 8);
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Tiles));
  kernel<<<blocks, threads, sizeof(Tiles), stream>>>(arguments..., shape);
  if (const auto error = cudaGetLastError()) throw std::runtime_error(cudaGetErrorString(error));
}

Shape checked_shape(int heads, int seq, int dim, float scale, bool causal) {
  const bool valid = (dim == 64 || dim == 128) && heads > 0 && seq > 0 && scale > 0;
  if (!valid) throw std::invalid_argument("dim must be 64 or 128; heads, seq and scale above 0");
  return {heads, seq, scale, causal};
}

void forward(const bf16* q, const bf16* k, const bf16* v, bf16* o, float* lse, int heads, int seq,
             int dim, float scale, bool causal, cudaStream_t stream = nullptr) {
  const Shape shape = checked_shape(heads, seq, dim, scale, causal);
  if (dim == 64) launch<ForwardTiles<64>>(attend<64>, shape, stream, q, k, v, o, lse);
  if (dim == 128) launch<ForwardTiles<128>>(attend<128>, shape, stream, q, k, v, o, lse);
}
