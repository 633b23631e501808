// See instructions.h. The tensor cores get small multiples of 1/4, whose sums are exact in any
// order. Every barrier, fence and wait here is needed, and the tests leave out each in turn.
#include <cuda.h>

#include "support/gpu/gpu.cuh"
#include "tests/instructions.h"

namespace flash::TARGET {
namespace {

constexpr int threads = 128, most_results = 300, tile_words = 4096;
constexpr int rows = 12, columns = 72;  // of each block's tensor, in 16-bit elements

struct Arguments {
  CUtensorMap maps[4];  // one for each swizzle
  uint32_t* tensors;
  InstructionResult* results;
};

// clang-format off
#define PTX(...) asm volatile(__VA_ARGS__)
#define NEEDED(...) if (!is_left_out(Site{})) PTX(__VA_ARGS__ : "memory")
// The operands %1 to %3 are random floats, and %4 to %6 are random bits.
#define SCALAR(text, constraint, T, tolerance) {                                               \
    const float reals[] = {real(), real(), real()}; \
    const uint32_t words[] = {bits(), bits(), bits()}; \
    T result;                                                                                  \
    PTX(text : constraint(result) : "f"(reals[0]), "f"(reals[1]), "f"(reals[2]), "r"(words[0]), "r"(words[1]), "r"(words[2])); \
    keep(std::bit_cast<uint32_t>(result), __LINE__, tolerance);                                \
  }
#define EXACT(text) SCALAR("{.reg .b32 x, y; .reg .b16 low, high; .reg .pred p;" text "}", "=r", uint32_t, 0)
#define ROUGH(text) SCALAR(text, "=f", float, 0x1p-10F)
#define PAIRS(type) "cvt.rn." type ".f32 x, %1, %2; cvt.rn." type ".f32 y, %2, %3;"
#define FOUR(constraint, x, i) constraint(x[i]), constraint(x[(i) + 1]), constraint(x[(i) + 2]), constraint(x[(i) + 3])
#define KEEP(x) for (const auto word : (x)) keep(std::bit_cast<uint32_t>(word), __LINE__)

struct Prober {
  const Arguments& arguments;
  uint32_t* tile;  // in shared memory, with an mbarrier after it
  uint32_t start = shared_address(tile), mbarrier = start + 4 * tile_words;
  uint32_t* tensor = arguments.tensors + blockIdx.x * rows * columns / 2;
  int kept = 0, drawn = 0;

  DEVICE uint32_t bits() { return uint32_t(random_bits(blockIdx.x * threads + threadIdx.x, drawn++)); }
  DEVICE float real() { return float(int(bits())) * 0x1p-28F; }
  DEVICE float quarter() { return float(int(bits() % 17) - 8) / 4; }
  template <class T>
  DEVICE uint32_t quarters() {
    const float low = quarter(), high = quarter();
    if constexpr (is_fp32<T>) return std::bit_cast<uint32_t>(low + 4) | (bits() & 0x1fff);  // bits that tf32 lacks
    else return pack<T>(low, high);
  }
  DEVICE void keep(uint32_t word, int line, float tolerance = 0) {
    InstructionResult& result = arguments.results[blockIdx.x * most_results + kept++];
    result.words[threadIdx.x] = word;
    if (threadIdx.x == 0) result.line = line;
    if (threadIdx.x == 0) result.tolerance = tolerance;
  }

  DEVICE void scalars() {
    EXACT("cvt.rn.bf16x2.f32 %0, %1, %2;")
    EXACT("cvt.rn.f16.f32 low, %1; cvt.rn.bf16.f32 high, %2; mov.b32 %0, {low, high};")
    EXACT(PAIRS("f16x2") "mov.b32 {low, high}, x; cvt.f32.f16 %0, high;")
    EXACT("cvt.rna.tf32.f32 %0, %1;")
    EXACT("cvt.rzi.s32.f32 x, %1; cvt.rni.s32.f32 y, %2; mad.lo.s32 %0, x, 100, y;")
    EXACT("cvt.rmi.f32.f32 x, %1; cvt.rn.f32.s32 y, %4; div.rn.f32 %0, y, %2; add.f32 %0, %0, x;")
    EXACT("fma.rn.f32 x, %1, %2, %3; max.f32 y, x, 0f3F800000; min.f32 %0, y, %3;")
    EXACT("abs.f32 x, %1; neg.f32 y, %2; mul.rn.f32 x, x, y; sub.rn.f32 %0, x, 1.5;")
    EXACT(PAIRS("f16x2") "add.rn.f16x2 x, x, y; mul.rn.f16x2 %0, x, y;")
    EXACT(PAIRS("bf16x2") "max.bf16x2 x, x, y; fma.rn.bf16x2 %0, x, y, y;")
    EXACT("and.b32 x, %5, 63; shl.b32 y, %4, x; shr.s32 x, %6, x; xor.b32 x, x, y; or.b32 %0, x, 0x10;")
    EXACT("shr.u32 x, %4, 3; min.s32 y, %5, %6; max.u32 x, x, y; sub.s32 %0, x, %6;")
    EXACT("prmt.b32 %0, %4, %5, %6;")
    EXACT("setp.lt.s32 p, %4, %5; selp.b32 x, 1, 2, p; setp.ge.f32 p, %1, %2; @!p add.s32 x, x, 4; mov.b32 %0, x;")
    EXACT("mov.u32 x, %%laneid; mov.u32 y, %%tid.x; again: add.s32 y, y, 7; setp.le.u32 p, y, 99; @p bra again; mul.lo.s32 %0, x, y;")
    EXACT("and.b32 y, %6, 31; shfl.sync.idx.b32 %0, %4, y, 0x181f, -1;")
    EXACT("shfl.sync.bfly.b32 x, %4, 9, 0x181f, -1; shfl.sync.down.b32 %0, x, 3, 0x101f, 0xffffffff;")
    EXACT("shfl.sync.up.b32 x|p, %4, 5, 0x1000, -1; selp.b32 %0, x, 7, p;")
    EXACT("elect.sync _|p, -1; selp.b32 %0, 1, 0, p;")
    EXACT("movmatrix.sync.aligned.m8n8.trans.b16 %0, %4;")
    keep(__syncthreads_count(bits() % 2) + 1000 * !__syncthreads_or(false), __LINE__);
    ROUGH("ex2.approx.ftz.f32 %0, %1;")
    ROUGH("abs.f32 %0, %1; lg2.approx.f32 %0, %0;")
    ROUGH("abs.f32 %0, %1; rsqrt.approx.f32 %0, %0; sqrt.approx.f32 %0, %0;")
    ROUGH("rcp.approx.ftz.f32 %0, %1;")
    ROUGH("tanh.approx.f32 %0, %1;")
  }

  // Every thread writes its share of the tile, and then all of it may be read in any way.
  template <class T>
  DEVICE void fill_tile() {
    __syncthreads();
    for (int i = int(threadIdx.x); i < tile_words; i += threads) tile[i] = quarters<T>();
    NEEDED("fence.proxy.async.shared::cta;" ::);
    __syncthreads();
  }

  DEVICE void moves() {
    fill_tile<bf16>();
    const uint32_t any_row = start + bits() % 1024 * 16, my_row = start + threadIdx.x * 16;
    uint32_t x[12];
    PTX("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : FOUR("=r", x, 0) : "r"(any_row) : "memory");
    PTX("ldmatrix.sync.aligned.x2.trans.m8n8.shared.b16 {%0, %1}, [%4];"
        "ldmatrix.sync.aligned.m8n8.x1.shared::cta.b16 {%2}, [%4];"
        "ld.shared.s8 %3, [%4+3];" : FOUR("=r", x, 4) : "r"(any_row) : "memory");
    PTX("{.reg .u64 wide; .reg .u32 narrow; cvta.to.shared.u64 wide, %4; cvt.u32.u64 narrow, wide;"
        "ld.shared.v4.b32 {%0, %1, %2, %3}, [narrow];}" : FOUR("=r", x, 8) : "l"(tile + bits() % 1024 * 4) : "memory");
    KEEP(x);
    NEEDED("bar.sync 1, 128;" ::);
    PTX("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};"
        "stmatrix.sync.aligned.m8n8.x2.shared.b16 [%4+2048], {%1, %2};"
        "st.shared.v2.b32 [%4+4096], {%0, %3}; red.shared.add.u32 [%4+4100], %1;" :: FOUR("r", x, 0), "r"(my_row) : "memory");
    PTX("{.reg .pred p; setp.ne.b32 p, %3, 0;"
        "cp.async.cg.shared.global.L2::128B [%0+6144], [%1], 16, %2;"
        "cp.async.ca.shared.global [%0+8192], [%1], 8, p; cp.async.commit_group;}"
        :: "r"(my_row), "l"(tensor + any_row / 16 % 64 * 4), "r"(threadIdx.x % 17), "r"(bits() % 2) : "memory");
    NEEDED("cp.async.wait_group 0;" ::);
    __syncwarp();
    for (int i = 0; i < 20; ++i) keep(tile[i / 4 * 512 + (threadIdx.x ^ 1) * 4 + i % 4], __LINE__);
  }

#define MMA(T, shape, C, operands) {                                                   \
    const uint32_t x[] = {quarters<T>(), quarters<T>(), quarters<T>(), quarters<T>(), quarters<T>(), quarters<T>()}; \
    uint32_t c[4];                                                                                 \
    for (uint32_t& word : c) word = quarters<C>() & (is_fp32<C> ? ~0x1fffU : ~0U);                 \
    PTX("mma.sync.aligned." shape " " operands ";" : FOUR("+r", c, 0) : FOUR("r", x, 0), "r"(x[4]), "r"(x[5])); \
    KEEP(c);                                                                                       \
  }
  DEVICE void mmas() {
    MMA(bf16, "m16n8k16.row.col.f32.bf16.bf16.f32", float, "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}")
    MMA(fp16, "m16n8k16.row.col.f32.f16.f16.f32", float, "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%3,%2,%1,%0}")
    MMA(fp16, "m16n8k16.row.col.f16.f16.f16.f16", fp16, "{%0,%1}, {%4,%5,%6,%7}, {%8,%9}, {%2,%3}")
    MMA(bf16, "m16n8k8.row.col.f32.bf16.bf16.f32", float, "{%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3}")
    MMA(fp16, "m16n8k8.row.col.f16.f16.f16.f16", fp16, "{%0,%1}, {%4,%5}, {%8}, {%0,%1}")
    MMA(float, "m16n8k8.row.col.f32.tf32.tf32.f32", float, "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}")
    MMA(float, "m16n8k4.row.col.f32.tf32.tf32.f32", float, "{%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3}")
  }

// With each swizzle. %8 and %9 are descriptors, and %10 to %13 are an A in registers.
#define WGMMA(T, Sum, constraint, shape, operands)                                                             \
  UNROLL for (uint64_t swizzle = 0; swizzle < 4; ++swizzle) {                                      \
    const uint64_t a = swizzle << 62 | uint64_t{1024 / 16} << 32 | 2048 / 16 << 16 | start / 16;   \
    const uint32_t x[] = {quarters<T>(), quarters<T>(), quarters<T>(), quarters<T>()};             \
    Sum d[8] = {1, 2, 3, 4, 5, 6, 7, 8};                                                           \
    UNROLL for (Sum& word : d) PTX("" : constraint(word) :: "memory");                             \
    begin_wgmma();                                                                                 \
    PTX("wgmma.mma_async.sync.aligned." shape " " operands ";" : FOUR(constraint, d, 0), FOUR(constraint, d, 4) \
        : "l"(a), "l"(a + 4096 / 16 + (swizzle == 1 ? 2 : 0)), FOUR("r", x, 0) : "memory");        \
    end_wgmma();                                                                                   \
    UNROLL for (Sum& word : d) PTX("" : constraint(word) :: "memory");                             \
    KEEP(d);                                                                                       \
  }
#define EIGHT "{%0,%1,%2,%3,%4,%5,%6,%7}, "
  static DEVICE void begin_wgmma() { NEEDED("wgmma.fence.sync.aligned;" ::); }
  static DEVICE void end_wgmma() {
    NEEDED("wgmma.commit_group.sync.aligned;" ::);
    NEEDED("wgmma.wait_group.sync.aligned 0;" ::);
  }
  DEVICE void wgmmas() {
    fill_tile<bf16>();
    WGMMA(bf16, float, "+f", "m64n16k16.f32.bf16.bf16", EIGHT "%8, %9, 1, 1, 1, 0, 0")
    WGMMA(bf16, float, "+f", "m64n16k16.f32.bf16.bf16", EIGHT "%8, %9, 0, -1, 1, 1, 0")
    WGMMA(bf16, float, "+f", "m64n16k16.f32.bf16.bf16", EIGHT "{%10,%11,%12,%13}, %9, 1, 1, -1, 1")
    fill_tile<fp16>();
    WGMMA(fp16, uint32_t, "+r", "m64n32k16.f16.f16.f16", EIGHT "%8, %9, 0, 1, 1, 0, 1")
    fill_tile<float>();
    WGMMA(float, float, "+f", "m64n16k8.f32.tf32.tf32", EIGHT "{%10,%11,%12,%13}, %9, 0, 1, 1")
  }

  // Boxes of 8 rows, which hang over the tensor's edges.
  DEVICE void boxes() {
    fill_tile<bf16>();
    if (threadIdx.x == 0) {
      PTX("mbarrier.init.shared.b64 [%0], 1;" :: "r"(mbarrier) : "memory");
      NEEDED("fence.proxy.async.shared::cta;" ::);
      NEEDED("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(mbarrier), "n"(8 * (48 + 32 + 64 + 128) + 48));
      PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0+4096], [%1], 48, [%2];"
          :: "r"(start), "l"(tensor + 4), "r"(mbarrier) : "memory");
      for (int i = 0; i < 4; ++i) {
        PTX("cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
            :: "r"(start + 1024 * i + (i == 2 ? 128 : 0)), "l"(&arguments.maps[i]), "r"(24 * i - 8), "r"(3 * i - 2), "r"(blockIdx.x), "r"(mbarrier) : "memory");
      }
    }
    __syncthreads();
    NEEDED("{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra again;}" :: "r"(mbarrier));
    for (int i = 0; i < 9; ++i) keep(tile[i * threads + threadIdx.x], __LINE__);
    if (threadIdx.x == 0) {
      PTX("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {32, 8, %2}], [%0+8192];"
          "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.tile.bulk_group [%1, {16, 0, %2}], [%0+9216];"
          "cp.async.bulk.global.shared::cta.bulk_group [%3], [%0+10240], 16;"
          "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%3+16], [%0+10256], 16;"
          :: "r"(start), "l"(&arguments.maps[3]), "r"(blockIdx.x), "l"(tensor) : "memory");
      NEEDED("cp.async.bulk.commit_group;" ::);
      NEEDED("cp.async.bulk.wait_group 0;" ::);
    }
    __syncthreads();
    for (int i = 0; i < 4; ++i) {
      uint32_t word;
      PTX("ld.global.cg.u32 %0, [%1];" : "=r"(word) : "l"(tensor + (i * threads + threadIdx.x) % (rows * columns / 2)) : "memory");
      keep(word, __LINE__);
    }
  }
};
// clang-format on

__global__ void __launch_bounds__(threads) probe(const __grid_constant__ Arguments arguments) {
  __shared__ __align__(1024) uint32_t tile[tile_words + 2];
  Prober prober = {arguments, tile};
  prober.scalars();
  prober.moves();
  prober.mmas();
  prober.wgmmas();
  prober.boxes();
}

template <class T>
T* upload(const std::vector<T>& values) {
  T* data = nullptr;
  cudaMalloc(&data, values.size() * sizeof(T));
  cudaMemcpy(data, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice);
  return data;
}

}  // namespace

std::vector<InstructionResult> run_instructions(int blocks) {
  std::vector<uint32_t> tensors(size_t(blocks) * rows * columns / 2);
  for (size_t i = 0; i < tensors.size(); ++i) {
    tensors[i] = (uint32_t(random_bits(0, i)) & 0x80ff80ff) | 0x3f003f00;  // two bf16s near ±1
  }
  std::vector<InstructionResult> results(size_t(blocks) * most_results);
  Arguments arguments = {.tensors = upload(tensors), .results = upload(results)};

  void* encode = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &encode, cudaEnableDefault);
#endif
  const uint64_t sizes[] = {columns - 3, rows, uint64_t(blocks)};
  const uint64_t strides[] = {uint64_t{2} * columns, uint64_t{2} * columns * rows};
  for (int i = 0; i < 4; ++i) {
    const uint32_t box[] = {i == 0 ? 24U : 8U << i, 8, 1}, steps[] = {1, 1, 1};
    reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(
        &arguments.maps[i], CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, arguments.tensors, sizes, strides,
        box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CUtensorMapSwizzle(i),
        CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }
  probe<<<blocks, threads>>>(arguments);
  cudaMemcpy(results.data(), arguments.results, results.size() * sizeof results[0],
             cudaMemcpyDeviceToHost);
  cudaFree(arguments.tensors);
  cudaFree(arguments.results);
  std::erase_if(results, [](const InstructionResult& result) { return result.line == 0; });
  return results;
}

}  // namespace flash::TARGET
