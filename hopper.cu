// flash.cu's forward pass, with the copies, the matmuls and the softmax all running at once. Read
// flash.cu first. This file stands alone too, and needs an H100 or H200:
//
//     nvcc -gencode arch=compute_90a,code=sm_90a -c hopper.cu    or    make judge KERNEL=hopper.cu
//
// A block is made of warpgroups, of four warps each. The first is the producer, which only asks the
// copy engine (TMA) for tiles. The others are consumers, and each of them owns 64 rows. K and V
// pass between them through a ring of three stages, each with a barrier for either direction:
//
//                           ┌─────────┐  "full": its bytes have arrived   ┌────────────┐
//     ┌──────────┐   TMA    │  K0 V0  │ ────────────────────────────────▶ │ consumer 0 │
//     │ producer │ ───────▶ │  K1 V1  │                                   │ consumer 1 │
//     └──────────┘          │  K2 V2  │                                   │ consumer 2 │
//           ▲               └─────────┘                                   └────────────┘
//           └──────────────────── "empty": every consumer is done with it ───────┘
#include <cuda.h>
#include <cuda_bf16.h>

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <stdexcept>

#ifndef IDEAS
#define IDEAS 2  // with 0 or 1, `./flash --ladder` shows what each of these is worth
#endif
constexpr bool stale_max = IDEAS >= 1, ping_pong = IDEAS >= 2;

// At dim 64 the softmax takes longer than the matmuls, and a third consumer fills the gap.
template <int D>
constexpr int consumers = D == 64 ? 3 : 2;
template <int D>
constexpr int Br = 64 * consumers<D>;
constexpr int Bc = 128, stages = 3;
constexpr float log2_e = 1.44269504F;
using bf16 = __nv_bfloat16;
#define UNROLL _Pragma("unroll")

struct Problem {
  CUtensorMap q, k, v;  // a tensor map tells TMA an array's address, sizes and tile
  bf16* o;
  float* lse;
  int heads, seq;
  float scale;  // times log2(e)
  bool causal;
};

// ---- The instructions

__device__ uint32_t offset(const void* shared) { return __cvta_generic_to_shared(shared); }

// An mbarrier. Unlike __syncthreads, it lets a thread arrive without waiting, or wait without
// arriving. A phase ends when all arrivals and all expected bytes have come, and the next begins.
struct Barrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(offset(this)), "r"(arrivals));
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(offset(this)) : "memory");
  }
  __device__ void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(offset(this)), "r"(bytes)
                 : "memory");
  }
  // Waits until that phase has ended. The barrier knows only whether its phase is even or odd,
  // which is enough, because nobody here can get two phases ahead.
  __device__ void wait(unsigned phase) {
    asm volatile(
        "{.reg .pred over; again: mbarrier.try_wait.parity.shared.b64 over, [%0], %1;"
        "@!over bra again;}" ::"r"(offset(this)),
        "r"(phase % 2)
        : "memory");
  }
};

// Starts to copy a tile, with flash.cu's swizzle, and with zeros for whatever is outside the array.
// `full` counts the bytes as they arrive.
__device__ void tma_load(void* to, const CUtensorMap& map, int column, int row, int head,
                         Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(offset(to)),
      "l"(&map), "r"(column), "r"(row), "r"(head), "r"(offset(&full))
      : "memory");
}

// A warpgroup's 64 rows of floats. Each warp has 16, spread over its lanes as in flash.cu.
template <int Columns>
using Fragment = float[2][Columns / 4];

// wgmma lists its result register by register: 8 columns of the upper row, then of the lower.
#define COLUMNS_8(C, c) "+f"(C[0][c]), "+f"(C[0][c + 1]), "+f"(C[1][c]), "+f"(C[1][c + 1])
#define COLUMNS_32(C, c) \
  COLUMNS_8(C, c), COLUMNS_8(C, c + 2), COLUMNS_8(C, c + 4), COLUMNS_8(C, c + 6)
#define FIRST_32_OPERANDS                                                  \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19," \
  "%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"

// Starts C = A Bᵀ, or adds that to C. A is 64 × 16, B is 128 × 16, and both are in shared memory.
// The last four operands say that neither is negated, and that neither is transposed.
__device__ void wgmma(Fragment<128>& C, uint64_t a, uint64_t b, bool add) {
  asm volatile(
      "{.reg .pred add; setp.ne.b32 add, %66, 0;"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" FIRST_32_OPERANDS
      ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,"
      "%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, %64, %65, add, 1, 1, 0, 0;}"
      : COLUMNS_32(C, 0), COLUMNS_32(C, 8), COLUMNS_32(C, 16), COLUMNS_32(C, 24)
      : "l"(a), "l"(b), "r"(int(add)));
}
// Starts to add A B to 64 columns of C, from the lane's c-th on. A is in registers, as for `mma`,
// and B is 16 × 64. The last four operands say to add, to negate neither, and to transpose B.
template <int N>
__device__ void wgmma(float (&C)[2][N], int c, const uint32_t (&a)[4], uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" FIRST_32_OPERANDS
               "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;"
               : COLUMNS_32(C, c), COLUMNS_32(C, c + 8)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}
// A run of wgmmas starts with a fence, so that they see what we last wrote to their registers.
__device__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
__device__ void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// The compiler does not know that a wgmma's result comes late. This pretends to write it here.
template <int N>
__device__ void pin(float (&C)[2][N]) {
  UNROLL for (int c = 0; c < N; ++c) asm volatile("" : "+f"(C[0][c]), "+f"(C[1][c])::"memory");
}

// A named barrier is a __syncthreads for only some threads: here two warpgroups, one of which
// waits while the other only arrives.
__device__ void bar_sync(int name) { asm volatile("bar.sync %0, 256;" ::"r"(name) : "memory"); }
__device__ void bar_arrive(int name) { asm volatile("bar.arrive %0, 256;" ::"r"(name) : "memory"); }

__device__ float ex2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ uint32_t pack(float left, float right) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(right), "f"(left));
  return pair;
}

// ---- The tiles

// The swizzle spans 128 bytes, so a tile is kept as panels of 64 columns. It repeats every 8 rows,
// and the hardware works it out from the address, so a panel must start at a multiple of 1024.
template <int Rows, int D>
struct alignas(1024) Tile {
  bf16 panels[D / 64][Rows][64];

  __device__ void start_loading(const CUtensorMap& map, int row, int head, Barrier& full) {
    UNROLL for (int p = 0; p < D / 64; ++p) tma_load(panels[p], map, 64 * p, row, head, full);
  }
  // How wgmma finds the operand that starts at (row, column). Distances are in units of 16 bytes.
  __device__ uint64_t descriptor(int row, int column) const {
    constexpr uint64_t swizzle_128_bytes = 1ULL << 62, eight_rows = (1024ULL / 16) << 32;
    const uint32_t within = 2 * (column / 64 * Rows * 64 + row * 64 + column % 64);
    return swizzle_128_bytes | eight_rows | (offset(this) / 16 + within / 16);
  }
};

template <int D>
struct Shared {
  Tile<64, D> Q[consumers<D>];
  Tile<Bc, D> K[stages], V[stages];
  Barrier q_full, full[stages], empty[stages];
};

// P, rounded to bf16: flash.cu's four pieces of an A, for each 16 keys.
using Weights = uint32_t[Bc / 16][4];

__device__ unsigned lane() { return threadIdx.x % 32; }
__device__ int row_of(int r) { return threadIdx.x % 128 / 32 * 16 + 8 * r + lane() / 4; }
__device__ int column_of(int c) { return 8 * (c / 2) + 2 * (lane() % 4) + c % 2; }

__device__ float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(0xffffffff, x, 1));
  return fmaxf(x, __shfl_xor_sync(0xffffffff, x, 2));
}
__device__ float quad_sum(float x) {
  x += __shfl_xor_sync(0xffffffff, x, 1);
  return x + __shfl_xor_sync(0xffffffff, x, 2);
}

// Starts S = Q Kᵀ.
template <int D>
__device__ void start_scores(Fragment<Bc>& S, const Tile<64, D>& Q, const Tile<Bc, D>& K) {
  wgmma_fence();
  UNROLL for (int k = 0; k < D; k += 16) wgmma(S, Q.descriptor(0, k), K.descriptor(0, k), k > 0);
  wgmma_commit();
}

// Starts O += P V.
template <int D>
__device__ void start_output(Fragment<D>& O, const Weights& P, const Tile<Bc, D>& V) {
  wgmma_fence();
  UNROLL for (int k = 0; k < Bc; k += 16) {
    UNROLL for (int n = 0; n < D; n += 64) wgmma(O, n / 4, P[k / 16], V.descriptor(k, n));
  }
  wgmma_commit();
}

// ---- The kernel

__device__ void mask(Fragment<Bc>& S, int first_row, int first_key, const Problem& p) {
  if (first_key + Bc <= (p.causal ? first_row : p.seq)) return;
  UNROLL for (int r = 0; r < 2; ++r) {
    const int last_key = p.causal ? first_row + row_of(r) : p.seq - 1;
    UNROLL for (int c = 0; c < Bc / 4; ++c) {
      if (column_of(c) > last_key - first_key) S[r][c] = -INFINITY;
    }
  }
}

// The online softmax of a lane's two rows. The result is the same under any m, so long as nothing
// overflows. So we first try the stale m that we have, which needs no search and no rescaling.
struct Softmax {
  float m[2] = {-FLT_MAX, -FLT_MAX};  // finite, since a row's first tile may be all hidden
  float l[2] = {};

  template <int N>
  __device__ void absorb(Weights& P, const Fragment<Bc>& S, float (&O)[2][N], float scale) {
    float sum[2];
    bool fits = stale_max && __all_sync(0xffffffff, m[0] > -FLT_MAX);  // once there is an m
    if (fits) {
      weigh(P, sum, S, scale);
      fits = __all_sync(0xffffffff, sum[0] + sum[1] < 65536);  // no weight exceeds their sum
    }
    if (!fits) {
      UNROLL for (int r = 0; r < 2; ++r) raise_max(r, S[r], O[r], scale);
      weigh(P, sum, S, scale);
    }
    l[0] += sum[0];
    l[1] += sum[1];
  }

  // P = 2^(scale S - m), and the sums of its rows.
  __device__ void weigh(Weights& P, float (&sum)[2], const Fragment<Bc>& S, float scale) const {
    UNROLL for (int c = 0; c < Bc / 4; c += 2) {
      UNROLL for (int r = 0; r < 2; ++r) {
        const float left = ex2(fmaf(scale, S[r][c], -m[r]));
        const float right = ex2(fmaf(scale, S[r][c + 1], -m[r]));
        sum[r] = c == 0 ? left + right : sum[r] + left + right;
        P[c / 4][c % 4 + r] = pack(left, right);
      }
    }
  }

  template <int N>
  __device__ void raise_max(int r, const float (&S)[Bc / 4], float (&O)[N], float scale) {
    float top = -INFINITY;
    UNROLL for (const float s : S) top = fmaxf(top, s);
    const float new_m = fmaxf(m[r], scale * quad_max(top));
    const float rescale = ex2(m[r] - new_m);
    m[r] = new_m;
    l[r] *= rescale;
    UNROLL for (float& element : O) element *= rescale;
  }
};

// A block's rows, and the tiles of keys that they see. The grid is flash.cu's. Tiles of rows are
// counted from the end, so the ragged one is the cheapest, and starts above row 0. Keys go from
// last to first too: near keys often score most, which suits a stale m.
struct Work {
  int head, first_row, steps;

  __device__ Work(const Problem& p, int rows) {
    head = 8 * blockIdx.z + blockIdx.x;
    first_row = p.seq - (blockIdx.y + 1) * rows;
    steps = ((p.causal ? first_row + rows : p.seq) - 1) / Bc + 1;
  }
  __device__ int first_key(int step) const { return (steps - 1 - step) * Bc; }
};

// Step t uses stage t % stages, in the phase t / stages of both its barriers.
template <int D>
__device__ void produce(Shared<D>& s, const Problem& p, Work work) {
  s.q_full.arrive_and_expect(sizeof s.Q);
  for (int i = 0; i < consumers<D>; ++i) {
    s.Q[i].start_loading(p.q, work.first_row + 64 * i, work.head, s.q_full);
  }
  for (int t = 0; t < work.steps; ++t) {
    const int stage = t % stages;
    if (t >= stages) s.empty[stage].wait(t / stages - 1);  // nobody still reads what was there
    s.full[stage].arrive_and_expect(sizeof s.K[0] + sizeof s.V[0]);
    s.K[stage].start_loading(p.k, work.first_key(t), work.head, s.full[stage]);
    s.V[stage].start_loading(p.v, work.first_key(t), work.head, s.full[stage]);
  }
}

template <int D>
__device__ void store(Fragment<D>& O, const Softmax& softmax, const Problem& p, int head,
                      int first_row) {
  UNROLL for (int r = 0; r < 2; ++r) {
    const float l = quad_sum(softmax.l[r]), inverse = __frcp_rn(l);
    if (first_row + row_of(r) < 0) continue;
    const size_t row = size_t(head) * p.seq + first_row + row_of(r);
    auto* pairs = reinterpret_cast<uint32_t*>(p.o + row * D + column_of(0));
    UNROLL for (int c = 0; c < D / 4; c += 2) {
      pairs[2 * c] = pack(inverse * O[r][c], inverse * O[r][c + 1]);  // every fourth pair is ours
    }
    if (lane() % 4 == 0) p.lse[row] = (softmax.m[r] + __log2f(l)) * (1 / log2_e);
  }
}

// One tile's P V is started together with the next tile's Q Kᵀ. With ping-pong the consumers take
// turns to do that, so that one's matmuls fall within the others' softmax:
//
//     consumer 0    │ O0 S1 │ softmax 1 │ O1 S2 │ softmax 2 │
//     consumer 1            │ O0 S1 │ softmax 1 │ O1 S2 │ softmax 2 │
template <int D>
__device__ void consume(Shared<D>& s, const Problem& p, Work work, int me) {
  const int first_row = work.first_row + 64 * me;
  const int my_turn = 1 + me, next_turn = 1 + (me + 1) % consumers<D>;  // 0 is __syncthreads's
  Fragment<Bc> S;
  Fragment<D> O = {};
  Weights P;
  Softmax softmax;

  if (ping_pong && me == consumers<D> - 1) bar_arrive(next_turn);  // consumer 0 goes first
  s.q_full.wait(0);
  s.full[0].wait(0);
  start_scores(S, s.Q[me], s.K[0]);
  wgmma_wait();
  for (unsigned t = 0; t < work.steps; ++t) {
    pin(S);
    pin(O);
    mask(S, first_row, work.first_key(t), p);
    softmax.absorb(P, S, O, p.scale);

    if (ping_pong) bar_sync(my_turn);
    start_output(O, P, s.V[t % stages]);  // O += P V
    if (const unsigned next = t + 1; next < work.steps) {
      s.full[next % stages].wait(next / stages);     // the next K and V have arrived
      start_scores(S, s.Q[me], s.K[next % stages]);  // S = Q Kᵀ
    }
    if (ping_pong) bar_arrive(next_turn);

    wgmma_wait();
    if (lane() == 0) s.empty[t % stages].arrive();  // this warp is done with this K and V
  }
  pin(O);
  store<D>(O, softmax, p, work.head, first_row);
}

// __grid_constant__ lets TMA read the maps where they are, among the kernel's arguments.
template <int D>
__global__ void __launch_bounds__(128 * (1 + consumers<D>), 1)
    attend(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char aligned_memory[];
  auto& s = *reinterpret_cast<Shared<D>*>(aligned_memory);
  const Work work(p, Br<D>);
  if (work.head >= p.heads) return;
  if (threadIdx.x == 0) {
    s.q_full.init(1);
    for (Barrier& full : s.full) full.init(1);                    // the producer
    for (Barrier& empty : s.empty) empty.init(4 * consumers<D>);  // each warp of each consumer
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // so that TMA sees them too
  }
  __syncthreads();  // the barriers are ready before anyone uses them

  // The shuffle changes nothing, but shows the compiler that all lanes agree, as wgmma needs.
  const int warpgroup = __shfl_sync(0xffffffff, threadIdx.x / 128, 0);
  // All threads start with equal shares of the SM's 65,536 registers. The producer gives most away.
  if (warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (threadIdx.x == 0) produce(s, p, work);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(D == 64 ? 160 : 232));
    consume(s, p, work, warpgroup - 1);
  }
}

// ---- The launch

// Only the driver can make a tensor map. We look its function up, so that a program with this file
// in it still starts on a machine that has no driver.
CUtensorMap tensor_map(const bf16* data, uint64_t heads, uint64_t seq, uint64_t dim,
                       uint32_t rows) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
  const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  const uint64_t sizes[] = {dim, seq, heads}, stride_bytes[] = {2 * dim, 2 * dim * seq};
  const uint32_t panel[] = {64, rows, 1}, steps[] = {1, 1, 1};
  CUtensorMap map;
  if (!encode || encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, const_cast<bf16*>(data), sizes,
                        stride_bytes, panel, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                        CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw std::runtime_error("a tensor map needs a Hopper GPU, and an array aligned to 16 bytes");
  }
  return map;
}

template <int D>
void launch(void (*kernel)(Problem), const bf16* q, const bf16* k, const bf16* v, bf16* o,
            float* lse, int heads, int seq, float scale, bool causal, cudaStream_t stream) {
  const auto map = [&](const bf16* data, int rows) {
    return tensor_map(data, heads, seq, D, rows);
  };
  const Problem p = {map(q, 64), map(k, Bc), map(v, Bc),     o,     lse,
                     heads,      seq,        scale * log2_e, causal};
  const dim3 blocks(heads < 8 ? heads : 8, (seq - 1) / Br<D> + 1, (heads + 7) / 8);
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared<D>));
  kernel<<<blocks, 128 * (1 + consumers<D>), sizeof(Shared<D>), stream>>>(p);
  if (const auto error = cudaGetLastError()) throw std::runtime_error(cudaGetErrorString(error));
}

void forward(const bf16* q, const bf16* k, const bf16* v, bf16* o, float* lse, int heads, int seq,
             int dim, float scale, bool causal, cudaStream_t stream = nullptr) {
  const bool valid = (dim == 64 || dim == 128) && heads > 0 && seq > 0 && scale > 0;
  if (!valid) throw std::invalid_argument("dim must be 64 or 128; heads, seq and scale above 0");
  if (dim == 64) launch<64>(attend<64>, q, k, v, o, lse, heads, seq, scale, causal, stream);
  if (dim == 128) launch<128>(attend<128>, q, k, v, o, lse, heads, seq, scale, causal, stream);
}
