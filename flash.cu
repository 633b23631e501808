// simple.cu's forward pass, on the tensor cores. This file stands alone, and needs an A100 or
// later:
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

// Compile with -DIDEAS=0, 1 or 2 to see what each idea is worth, as `./flash --ladder` does.
#ifndef IDEAS
#define IDEAS 3
#endif
constexpr bool swizzle = IDEAS >= 1;
constexpr bool overlap_copies = IDEAS >= 2;
constexpr int warp_rows = IDEAS >= 3 ? 32 : 16;

constexpr int warps = 4, threads = 32 * warps;
constexpr int Br = warps * warp_rows, Bc = 64;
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
using Pieces = uint32_t[4];  // a 16 × 16 square; a register holds two bf16

__device__ void mma(float* upper, float* lower, const Pieces& a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// PTX names a place in shared memory by a 32-bit offset.
__device__ uint32_t offset(const void* shared) { return __cvta_generic_to_shared(shared); }

// Fetches four pieces from shared memory. Lane 8n + r gives the address of row r of piece n.
__device__ void ldmatrix(Pieces& x, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(offset(row)));
}
__device__ void ldmatrix_trans(Pieces& x, const void* row) {  // transposes each piece on the way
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
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(right), "f"(left));
  return pair;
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
  // This lane's address for an ldmatrix of the 16 × 16 square at (row, column), in either order.
  __device__ uint4* down_first(int row, int column) {  // pieces 0 2 above 1 3
    return at(row + lane() % 16, column / 8 + lane() / 16);
  }
  __device__ uint4* across_first(int row, int column) {  // pieces 0 1 above 2 3
    return at(row + lane() % 8 + lane() / 16 * 8, column / 8 + lane() / 8 % 2);
  }
  // Neighbouring threads copy neighbouring chunks, so the loads coalesce. Rows past the end are 0.
  __device__ void start_loading(const bf16* head, int first_row, int seq) {
    const unsigned top = threadIdx.x / (D / 8), chunk = threadIdx.x % (D / 8);
    const bf16* from = head + size_t(first_row + top) * D + 8 * chunk;
    UNROLL for (int down = 0; down < Rows; down += threads / (D / 8)) {
      cp_async(at(top + down, chunk), from + down * D, int(top) + down < seq - first_row);
    }
    if (!overlap_copies) cp_async_wait_all();
  }
};

// A warp's matrix of floats. By the drawing above, a lane has one row in 8, and two columns in 8.
// It keeps them as a small matrix of its own, in which x[r][c] is at (row_of(r), column_of(c)).
template <int Rows, int Columns>
struct Fragment {
  static constexpr int rows = Rows / 8, columns = Columns / 4;
  float x[rows][columns] = {};

  __device__ float* operator[](int r) { return x[r]; }
};
__device__ int row_of(int r) { return 8 * r + lane() / 4; }
__device__ int column_of(int c) { return 8 * (c / 2) + 2 * (lane() % 4) + c % 2; }

// A row lives in a quad of four neighbouring lanes, so two shuffles combine it.
__device__ float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(0xffffffff, x, 1));
  return fmaxf(x, __shfl_xor_sync(0xffffffff, x, 2));
}
__device__ float quad_sum(float x) {
  x += __shfl_xor_sync(0xffffffff, x, 1);
  return x + __shfl_xor_sync(0xffffffff, x, 2);
}

// This warp's rows of A Bᵀ, as in S = Q Kᵀ. Each square of B that is fetched serves all of them.
template <int Rows, int N, int D>
__device__ auto multiply_transposed(Tile<Rows, D>& A, Tile<N, D>& B) {
  Fragment<Rows / warps, N> C;
  UNROLL for (int k = 0; k < D; k += 16) {
    Pieces a[C.rows / 2], b;
    UNROLL for (int r = 0; r < C.rows; r += 2) {
      ldmatrix(a[r / 2], A.down_first(warp() * (Rows / warps) + 8 * r, k));
    }
    UNROLL for (int c = 0; c < C.columns; c += 4) {  // 16 columns of C
      ldmatrix(b, B.across_first(4 * c, k));
      UNROLL for (int r = 0; r < C.rows; r += 2) {
        mma(&C[r][c], &C[r + 1][c], a[r / 2], b[0], b[1]);          // the square's upper half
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
      Pieces b;
      ldmatrix_trans(b, B.down_first(4 * k, 4 * c));
      UNROLL for (int r = 0; r < C.rows; r += 2) {
        const Pieces a = {pack(A[r][k], A[r][k + 1]), pack(A[r + 1][k], A[r + 1][k + 1]),
                          pack(A[r][k + 2], A[r][k + 3]), pack(A[r + 1][k + 2], A[r + 1][k + 3])};
        mma(&C[r][c], &C[r + 1][c], a, b[0], b[1]);          // the square's left half
        mma(&C[r][c + 2], &C[r + 1][c + 2], a, b[2], b[3]);  // and its right half
      }
    }
  }
}

// Rounds this lane's r-th row of factor × X, and stores it unless it is past the end.
template <int Rows, int D>
__device__ void store(bf16* head, Fragment<Rows, D>& X, int r, float factor, int row, int seq) {
  if (row >= seq) return;
  UNROLL for (int c = 0; c < X.columns; c += 2) {
    auto* pair = reinterpret_cast<uint32_t*>(head + size_t(row) * D + column_of(c));
    *pair = pack(factor * X[r][c], factor * X[r][c + 1]);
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
    const float new_m = fmaxf(m, scale * quad_max(top));
    const float rescale = ex2(m - new_m);
    m = new_m;
    l *= rescale;
    UNROLL for (float& element : O) element *= rescale;
    UNROLL for (float& s : S) {
      s = ex2(fmaf(scale, s, -m));
      l += s;
    }
  }
};

// Blocks start roughly in order. Eight heads go together, few enough for their K and V to stay in
// L2, and their tiles go in order of `rank`, which lets a kernel start its longest blocks first.
struct Work {
  int head, rank;
};
__device__ Work find_work(int heads) {
  const int tiles = gridDim.x / heads, first_head = blockIdx.x / tiles / 8 * 8;
  const int together = min(8, heads - first_head), n = blockIdx.x - first_head * tiles;
  return {first_head + n % together, n / together};
}
__host__ __device__ int count_tiles(int seq, int size) { return (seq - 1) / size + 1; }

template <int D>
struct ForwardTiles {
  Tile<Br, D> Q;
  Tile<Bc, D> K, V;
};

template <int D>
__global__ void __launch_bounds__(threads, D == 64 ? 3 : 2)
    attend(const bf16* q, const bf16* k, const bf16* v, bf16* o, float* lse, Shape shape) {
  extern __shared__ uint4 memory[];
  auto& [Q, K, V] = *reinterpret_cast<ForwardTiles<D>*>(memory);
  const auto [head, rank] = find_work(shape.heads);
  const size_t start = size_t(head) * shape.seq * D;
  const int first_row =
      (count_tiles(shape.seq, Br) - 1 - rank) * Br;  // the last rows see most keys
  const int warp_row = first_row + warp() * warp_rows;
  const int key_end = shape.causal ? min(first_row + Br, shape.seq) : shape.seq;

  Fragment<warp_rows, D> O;
  Softmax softmax[O.rows];
  Q.start_loading(q + start, first_row, shape.seq);
  K.start_loading(k + start, 0, shape.seq);
  for (int key = 0; key < key_end; key += Bc) {
    cp_async_wait_all();
    __syncthreads();  // K has arrived, and every warp is done with the last V
    V.start_loading(v + start, key, shape.seq);
    auto S = multiply_transposed(Q, K);  // S = Q Kᵀ
    mask(S, warp_row, key, shape);
    UNROLL for (int r = 0; r < S.rows; ++r) {  // m and l move on, O shrinks to match, S becomes P
      softmax[r].absorb(S.x[r], O.x[r], shape.scale * log2_e);
    }

    cp_async_wait_all();
    __syncthreads();  // V has arrived, and every warp is done with K
    if (key + Bc < key_end) K.start_loading(k + start, key + Bc, shape.seq);
    multiply_add(O, S, V);  // O += P V
  }

  UNROLL for (int r = 0; r < O.rows; ++r) {
    const int row = warp_row + row_of(r);
    const float l = quad_sum(softmax[r].l);
    store(o + start, O, r, 1 / l, row, shape.seq);
    if (row < shape.seq && lane() % 4 == 0) lse[start / D + row] = softmax[r].m / log2_e + logf(l);
  }
}

// ---- The launch

// One block for each tile of each head. More than 48 KB of shared memory has to be asked for.
template <class Tiles, class Kernel, class... Arguments>
void launch(Kernel kernel, int tile_size, Shape shape, cudaStream_t stream,
            Arguments... arguments) {
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Tiles));
  const int blocks = shape.heads * count_tiles(shape.seq, tile_size);
  kernel<<<blocks, threads, sizeof(Tiles), stream>>>(arguments..., shape);
}

template <int D>
void launch_forward(const bf16* q, const bf16* k, const bf16* v, bf16* o, float* lse, Shape shape,
                    cudaStream_t stream) {
  launch<ForwardTiles<D>>(attend<D>, Br, shape, stream, q, k, v, o, lse);
}

Shape checked_shape(int heads, int seq, int dim, float scale, bool causal) {
  if ((dim == 64 || dim == 128) && heads > 0 && seq > 0 && scale > 0) {
    return {heads, seq, scale, causal};
  }
  throw std::invalid_argument("dim must be 64 or 128, and heads, seq and scale must be positive");
}

void forward(const bf16* q, const bf16* k, const bf16* v, bf16* o, float* lse, int heads, int seq,
             int dim, float scale, bool causal, cudaStream_t stream = nullptr) {
  const Shape shape = checked_shape(heads, seq, dim, scale, causal);
  if (dim == 64) launch_forward<64>(q, k, v, o, lse, shape, stream);
  if (dim == 128) launch_forward<128>(q, k, v, o, lse, shape, stream);
}
