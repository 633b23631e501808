// A twin in plain C++ of each wrapper in support/gpu/ptx.cuh: read these to learn exactly what the
// instructions do. The twins of its launch functions come last.
#pragma once
#include <algorithm>
#include <climits>

#include "support/emulator/cuda.h"
#include "support/gpu/gpu.cuh"

namespace flash::emulated {

inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

template <class T>
uint32_t pack(float low, float high) {
  return round_to<T>(low).bits | uint32_t{round_to<T>(high).bits} << 16;
}

inline int opaque(int x) { return x; }

// One load or store of 1, 2, 4, 8 or 16 bytes, which must be aligned to its size.
template <class T>
SELF_REPORTING T load_global(const T* from, Site site = {}) {
  record(Access::global_read, from, sizeof(T), site);
  return *from;
}
template <class T>
SELF_REPORTING T load_shared(const T* from, Site site = {}) {
  record(Access::shared, from, sizeof(T), site);
  return *from;
}
template <class T>
SELF_REPORTING void store_global(T* to, std::type_identity_t<T> value, Site site = {}) {
  record(Access::global_write, to, sizeof(T), site);
  *to = value;
}
template <class T>
SELF_REPORTING void store_shared(T* to, std::type_identity_t<T> value, Site site = {}) {
  record(Access::shared_write, to, sizeof(T), site);
  *to = value;
}

// cp.async: starts to copy 16 bytes, or to write 16 zeros without reading if `present` is false.
SELF_REPORTING inline void copy_async(void* shared, const void* global, bool present = true,
                                      Site site = {}) {
  record(Access::shared_write, shared, sizeof(uint4), site);
  if (present) record(Access::global_read, global, sizeof(uint4), site);
  std::memset(shared, nan_byte, sizeof(uint4));
  copies_in_flight().push_back({shared, present ? global : nullptr});
}

// cp.async.commit_group: the copies started since the last commit become a group.
inline void commit_copies() {
  for (AsyncCopy& copy : copies_in_flight()) ++copy.commits;
}

// cp.async.wait_group: all of this thread's groups but the newest `InFlight` have landed. It says
// nothing of other threads' copies; that takes a barrier as well.
template <int InFlight = 0>
SELF_REPORTING void wait_for_copies(Site site = {}) {
  if (is_left_out(site)) return;
  constexpr uint4 zeros = {};
  for (const auto& [shared, global, commits] : copies_in_flight()) {
    if (commits > InFlight) std::memcpy(shared, global ? global : &zeros, sizeof zeros);
  }
  std::erase_if(copies_in_flight(), [](const AsyncCopy& copy) { return copy.commits > InFlight; });
}

inline void wait_for_all_copies(Site site = {}) {
  commit_copies();
  wait_for_copies<0>(site);
}

// Like `meet`, for an instruction that needs all 32 lanes.
template <class Operands>
std::span<Operands*> meet_all_lanes(Operands& mine, Site site = {}) {
  const std::span<Operands*> lanes = meet(mine, site, whole_warp);
  if (std::ranges::count(lanes, nullptr) > 0) fault("mma and ldmatrix need all 32 lanes of a warp");
  return lanes;
}

// ldmatrix.x4: loads four 8 × 8 matrices of 16-bit elements. Lane 8 m + r gives the address of
// row r of matrix m. Lane 4 r + c gets elements 2 c and 2 c + 1 of row r of each matrix, or of
// column r if `Transposed`.
template <bool Transposed>
[[gnu::noinline]] SELF_REPORTING void load_matrices(uint32_t (&matrices)[4], const void* row,
                                                    Site site = {}) {
  record(Access::shared, row, sizeof(uint4), site);
  struct {
    uint32_t* matrices;
    uint16_t row[8];
  } mine = {matrices, {}};
  std::memcpy(mine.row, row, sizeof mine.row);  // before the lanes meet: this is no barrier
  const auto lanes = meet_all_lanes(mine, site);
  if (lanes.empty()) return;
  for (int m = 0; m < 4; ++m) {
    const auto at = [&](int r, int c) -> uint32_t {
      return Transposed ? lanes[8 * m + c]->row[r] : lanes[8 * m + r]->row[c];
    };
    for (int lane = 0; lane < warp_size; ++lane) {
      const int r = lane / 4, c = lane % 4;
      lanes[lane]->matrices[m] = at(r, 2 * c) | at(r, 2 * c + 1) << 16;
    }
  }
}

inline constexpr bool mma_reads_tf32 = true;

// The sanitizers would spend most of their time here, on arrays of a fixed size.
template <int K>
__attribute__((no_sanitize("address", "undefined", "thread"))) void multiply_into(
    float (&__restrict C)[16][8], float (&A)[16][K], float (&B)[K][8]) {
  for (int k = 0; k < K; ++k) {
    for (int m = 0; m < 16; ++m) {
      for (int n = 0; n < 8; ++n) C[m][n] += A[m][k] * B[k][n];
    }
  }
}

// mma.sync: C += A B, where C is 16 × 8 floats, A is 16 × K and B is K × 8. K is 16 for a 16-bit
// T, and 8 for float. support/gpu/matmul.cuh draws which lane holds what.
template <class T>
[[gnu::noinline]] void mma(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  struct {
    float* c;
    const uint32_t* a;
    uint32_t b[2];
  } mine = {c, a, {b0, b1}};
  const auto lanes = meet_all_lanes(mine);
  if (lanes.empty()) return;
  if (settings.observer) settings.observer->on_event(Observer::mma);

  constexpr int K = 8 * per_register<T>;
  const auto input = [](uint32_t bits, int i) {
    return operand_element<T>(is_fp32<T> ? to_tf32(bits) : bits, i);
  };
  float A[16][K], B[K][8], AB[16][8] = {};
  for (int lane = 0; lane < warp_size; ++lane) {
    for (int half = 0; half < 2; ++half) {
      for (int i = 0; i < per_register<T>; ++i) {
        const int k = half * K / 2 + lane % 4 * per_register<T> + i;
        A[lane / 4][k] = input(lanes[lane]->a[2 * half], i);
        A[lane / 4 + 8][k] = input(lanes[lane]->a[2 * half + 1], i);
        B[k][lane / 4] = input(lanes[lane]->b[half], i);
      }
    }
  }
  multiply_into(AB, A, B);
  for (int lane = 0; lane < warp_size; ++lane) {
    for (int i = 0; i < 4; ++i) lanes[lane]->c[i] += AB[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

// Here an `mma` is a meeting of the whole warp, so there is nothing left to wait for.
inline void done_reading() {}

inline size_t shared_memory_limit(Call&) { return settings.shared_memory_limit; }

template <class Shared>
Shared& shared_memory() {
  return *reinterpret_cast<Shared*>(shared_bytes());
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, Call& call, const Arguments&... arguments) {
  if (grid.blocks > INT_MAX) call.fail(Status::bad_input, "over 2^31 tiles: split the batch");
  if (!call.running()) return;
  const LaunchShape shape = {unsigned(grid.blocks), unsigned(grid.threads), grid.shared_bytes};
  call.status = run_grid(shape, call.launch.traffic, [&] { kernel(arguments...); });
}

}  // namespace flash::emulated
