// The tensor cores' instructions: ldmatrix, stmatrix, mma and wgmma.
//
// In all of them, a register of each lane makes up a matrix of 8 rows of 16 bytes: lane 4 r + c has
// bytes 4 c to 4 c + 3 of row r. flash.cu draws how such matrices make up an operand.
#include "support/emulator/instruction.h"

namespace flash::emulated {
namespace {

using Lanes = std::span<Step*>;
constexpr int warps_in_group = 4;

template <class Operands>
void meet_all_lanes(const Step& s, Operands& mine, auto work) {
  meet(mine, s.aligned(), [&](std::span<Operands*> lanes) {
    if (sm->warp->alive != whole_warp) {
      fault("At " + describe(s.aligned()) + ", mma and ldmatrix need all 32 lanes of a warp");
    }
    work(lanes);
  });
}

// ---- ldmatrix, stmatrix and movmatrix

// Lane 8 m + r gives the address of row r of matrix m. With .trans, registers hold the transpose.
template <bool is_store>
void move_matrices(Step& s) {
  struct Lane {
    uint16_t row[8], pairs[4][2];
  } mine = {};
  const int data = is_store, matrices = s.size(data);
  s.require(matrices == (s.has("x1")   ? 1
                         : s.has("x2") ? 2
                                       : 4),
            "It needs a register for each matrix.");
  char* row = this_lane() < 8 * matrices ? s.address(1 - data) : nullptr;
  if (row && !is_store) {  // before the lanes meet, because that is no barrier
    record(Access::shared, row, chunk_bytes, Origin{s.code});
    std::memcpy(mine.row, row, chunk_bytes);
  }
  for (int m = 0; is_store && m < matrices; ++m) std::memcpy(mine.pairs[m], &s.at(data, m), 4);
  meet_all_lanes(s, mine, [&, transposed = s.has("trans")](std::span<Lane*> lanes) {
    for (int r = 0; r < 8 * matrices; ++r) {
      for (int c = 0; c < 8; ++c) {
        const int down = transposed ? c : r % 8, across = transposed ? r % 8 : c;
        uint16_t& held = lanes[4 * down + across / 2]->pairs[r / 8][across % 2];
        is_store ? lanes[r]->row[c] = held : held = lanes[r]->row[c];
      }
    }
  });
  for (int m = 0; !is_store && m < matrices; ++m)
    s.at(data, m) = std::bit_cast<uint32_t>(mine.pairs[m]);
  if (row && is_store) {
    record(Access::shared_write, row, chunk_bytes, Origin{s.code});
    std::memcpy(row, mine.row, chunk_bytes);
  }
}

void transpose(Step& s) {
  auto mine = std::bit_cast<std::array<uint16_t, 4>>(s.at(1));  // a pair to give, and one to take
  meet_all_lanes(s, mine, [](auto lanes) {
    for (int i = 0; i < 64; ++i)
      (*lanes[i / 2])[2 + i % 2] = (*lanes[i % 8 * 4 + i / 16])[i / 8 % 2];
  });
  s.at(0) = std::bit_cast<uint64_t>(mine) >> 32;
}

// ---- mma

// A has 16 rows, and B has 8 columns. Both have up to 16 terms.
using Row = float __attribute__((vector_size(4 * sizeof(float))));
struct Product {
  float A[16][16], B[16][8], AB[16][8];

  // The sanitizers would spend most of their time here, on arrays of a fixed size.
  __attribute__((no_sanitize("address", "undefined"))) void multiply(int terms) {
    for (int m = 0; m < 16; m += 4) {
      Row sums[4][2] = {}, b[2];
      for (int k = 0; k < terms; ++k) {
        std::memcpy(b, B[k], sizeof b);
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) sums[i / 2][i % 2] += A[m + i / 2][k] * b[i % 2];
      }
      std::memcpy(AB[m], sums, sizeof sums);
    }
  }
  // Element i of a lane's four.
  float result(int lane, int i) const { return AB[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]; }
};

// Calls `body` with an input type that the compiler knows, and how many of it fill a register.
void with_input_type(const Step& s, auto body) {
  using Two = std::integral_constant<int, 2>;
  switch (s.type(1).kind) {
    case Type::bf16:
      return body([](uint64_t x, int i) { return Type{Type::bf16}.real(x, i); }, Two());
    case Type::f16:
      return body([](uint64_t x, int i) { return Type{Type::f16}.real(x, i); }, Two());
    default:
      return body([](uint64_t x, int) { return Type{Type::tf32}.real(x); },
                  std::integral_constant<int, 1>());
  }
}

// Calls put(row, term, value) for each element of an operand, whose registers go `down` matrices
// down and then across.
template <int down>
void for_each_element(Lanes lanes, int operand, auto put) {
  with_input_type(*lanes[0], [&](auto real, auto each) {
    const auto& slots = lanes[0]->instruction->operands[operand];
    for (int j = 0; j < int(slots.size()); ++j) {
      for (int lane = 0, slot = slots[j]; lane < lanes_per_warp; ++lane) {
        const uint64_t word = lanes[lane]->registers[slot];
        const int row = j % down * 8 + lane / 4, first = (j / down * 4 + lane % 4) * each;
        put(row, first, real(word, 0));
        if (each == 2) put(row, first + 1, real(word, 1));
      }
    }
  });
}

// D = sign A B + C for the 8 columns that are `block`-th in each lane's registers. They hold
// floats, or pairs of fp16. With no C, `from` is -1.
void add_product(Lanes lanes, const Product& product, int block, int from, float sign = 1) {
  const Instruction& in = *lanes[0]->instruction;
  const auto &d = in.operands[0], &c = in.operands[std::max(from, 0)];
  const Type f32 = {Type::f32}, f16 = {Type::f16};
  const bool is_wide = in.types[0].kind == Type::f32;
  const int first = is_wide ? 4 * block : 2 * block;
  for (int lane = 0; lane < lanes_per_warp; ++lane) {
    uint64_t* r = lanes[lane]->registers;
    float x[4];  // D's registers may be C's in another order
    for (int i = 0; i < 4; ++i) {
      const float old = from < 0  ? 0
                        : is_wide ? f32.real(r[c[first + i]])
                                  : f16.real(r[c[first + i / 2]], i % 2);
      x[i] = old + sign * product.result(lane, i);
    }
    for (int i = 0; i < (is_wide ? 4 : 2); ++i) {
      r[d[first + i]] =
          is_wide ? f32.round(x[i]) : f16.round(x[2 * i]) | f16.round(x[2 * i + 1], 1);
    }
  }
}

// mma.sync d, a, b, c, for all of the shapes m16n8kK.
void mma(Step& s) {
  meet_all_lanes(s, s, [&](Lanes lanes) {
    const int per_register = 4 / s.type(1).bytes;
    if (s.type(0).kind != s.type(3).kind) s.refuse("with C and D of different types");
    s.require(s.size(1) == 2 * s.size(2) && s.size(2) == s.instruction->k * s.type(1).bytes / 16 &&
                  s.size(2) <= 2 && s.size(0) == s.type(0).bytes && s.size(3) == s.size(0),
              "The operands do not fit its shape.");
    count_mma();
    Product product;
    for_each_element<2>(lanes, 1, [&](int m, int k, float x) { product.A[m][k] = x; });
    for_each_element<1>(lanes, 2, [&](int n, int k, float x) { product.B[k][n] = x; });
    product.multiply(4 * per_register * s.size(2));
    add_product(lanes, product, 0, 3);
  });
}

// ---- wgmma
//
// Each warp works out its 16 rows at once. For the monitor, though, it goes on reading shared
// memory and writing its accumulator until a wgmma.wait_group has seen it end.

// Calls put(row, term, value) for 8 rows of a matrix in shared memory, from `first` on. It is made
// of blocks of 8 lines, each as long as the swizzle. A line runs along the terms, or if the matrix
// is `transposed`, along the rows.
void read_described(const Step& s, uint64_t descriptor, bool transposed, int first, auto put) {
  const auto field = [&](int bit) { return uint32_t(descriptor >> bit & 0x3fff) * chunk_bytes; };
  const uint32_t line = descriptor >> 62 == 0 ? chunk_bytes : 256 >> (descriptor >> 62);
  const uint32_t leading = field(16), stride = field(32), row_byte = 2 * first;
  const bool is_plain = line == chunk_bytes;
  if (descriptor >> 49 & 7) s.refuse("with a base offset in its descriptor");
  const Origin origin = {s.code, Engine::wgmma, sm->warp->wgmma_agent};
  with_input_type(s, [&](auto real, auto each) {
    for (int half = 0; half < 2; ++half) {
      const uint32_t block =
          !transposed ? first / 8 * stride + half * (is_plain ? leading : chunk_bytes)
          : is_plain  ? first / 8 * stride + half * leading
                      : row_byte / line * leading + row_byte % line + half * stride;
      for (int i = 0; i < 8; ++i) {
        const char* chunk = swizzled(field(0) + block + i * line, line);
        record(Access::shared, chunk, chunk_bytes, origin);
        uint32_t words[4];
        std::memcpy(words, chunk, sizeof words);
        for (int j = 0; j < 4 * each; ++j) {
          put(transposed ? j : i, half * 4 * each + (transposed ? i : j),
              real(words[j / each], j % each));
        }
      }
    }
  });
}

// Notes which variables are the accumulator, as runs of neighbouring ones.
void claim_accumulator(Step& s) {
  Thread& thread = this_thread();
  s.require(thread.has_wgmma_fence,
            "A wgmma.fence is missing. One must come before the first wgmma.");
  const auto& slots = s.instruction->operands[0];
  const auto address = [&](size_t i) { return static_cast<char*>(s.variables[slots[i]].address); };
  for (size_t i = 0; i < slots.size() && slots[i] < s.variables.size();) {
    const char *begin = address(i), *end = begin;
    for (; i < slots.size() && slots[i] < s.variables.size() && address(i) == end; ++i) end += 4;
    auto known = std::ranges::find_if(thread.accumulators, [&](const Accumulator& other) {
      return other.begin == begin && other.end == end;
    });
    if (known == thread.accumulators.end()) known = thread.accumulators.insert(known, {begin, end});
    if (known->use) {
      fault("The wgmma at " + describe(s.code) + " adds to registers that were used at " +
                describe(known->use),
            "A wgmma.fence is missing between these two.");
    }
    known->group = sm->warp->wgmma_groups.size();
    known->wgmma = s.code;
  }
  s.records_outputs = false;
}

// wgmma d, a, b, whether to add to d, a's sign, b's sign, and whether each is transposed.
void wgmma(Step& s) {
  if (sm->settings.observer) claim_accumulator(s);
  meet_all_lanes(s, s, [&](Lanes lanes) {
    const bool a_is_shared = s.size(1) == 1, can_transpose = s.type(1).bytes == 2;
    const int blocks = s.instruction->n / 8;
    s.require(s.size(0) == blocks * s.type(0).bytes && (a_is_shared || s.size(1) == 4) &&
                  s.instruction->k * s.type(1).bytes == 32,
              "The operands do not fit its shape.");
    if (sm->warp->wgmma_agent == 0) sm->warp->wgmma_agent = sm->ordering.add_agent();
    count_mma();
    Product product;
    if (!a_is_shared)
      for_each_element<2>(lanes, 1, [&](int m, int k, float x) { product.A[m][k] = x; });
    for (int row = 0; a_is_shared && row < 16; row += 8) {
      read_described(s, s.at(1), can_transpose && s.at(6),
                     thread_in_block / lanes_per_warp % warps_in_group * 16 + row,
                     [&](int m, int k, float x) { product.A[row + m][k] = x; });
    }
    for (int block = 0; block < blocks; ++block) {
      read_described(s, s.at(2), can_transpose && s.at(6 + a_is_shared), 8 * block,
                     [&](int n, int k, float x) { product.B[k][n] = x; });
      product.multiply(s.instruction->k);
      add_product(lanes, product, block, s.word(3) ? 0 : -1, float(int(s.word(4) * s.word(5))));
    }
  });
}

void wgmma_fence(Step& /*step*/) {
  this_thread().has_wgmma_fence = true;
  for (Accumulator& accumulator : this_thread().accumulators) accumulator.use = nullptr;
}

void wgmma_commit(Step& s) {
  meet_all_lanes(s, s, [](Lanes /*lanes*/) {
    Clock& group = sm->warp->wgmma_groups.emplace_back();
    if (sm->warp->wgmma_agent != 0) sm->ordering.complete(group, sm->warp->wgmma_agent, now);
    sm->ordering.release(group, whole_warp);
    wake_all();
  });
}

// A group ends for all four warps together, which is why one thread may then release its buffers.
void wgmma_wait(Step& s) {
  meet_all_lanes(s, s, [&](Lanes /*lanes*/) {
    const size_t first = thread_in_block / lanes_per_warp & -warps_in_group;
    s.require(first + warps_in_group <= sm->warps.size(),
              "A warpgroup needs all of its four warps.");
    if (sm->warp->wgmma_groups.size() <= sm->warp->retired_groups + s.word(0)) return;
    const size_t retired = sm->warp->wgmma_groups.size() - s.word(0);
    for (const Warp& warp : std::span(sm->warps).subspan(first, warps_in_group)) {
      while (warp.wgmma_groups.size() < retired) wait_for("the rest of the warpgroup");
      sm->ordering.acquire(warp.wgmma_groups[retired - 1], whole_warp);
    }
    sm->warp->retired_groups = retired;
  });
}

constexpr const char* moves = "sync aligned m8n8 x1 x2 x4 trans shared* b16 ";
constexpr Opcode matrix_table[] = {
    {"ldmatrix", moves, move_matrices<false>},
    {"stmatrix", moves, move_matrices<true>},
    {"movmatrix", moves, transpose},
    {"mma", "sync aligned m16n8k4 m16n8k8 m16n8k16 row col f32 f16 bf16 tf32 ", mma},
    {"wgmma.mma_async", "sync aligned m64n* f32 f16 bf16 tf32 ", wgmma},
    {"wgmma.fence", "sync aligned ", wgmma_fence},
    {"wgmma.commit_group", "sync aligned ", wgmma_commit},
    {"wgmma.wait_group", "sync aligned ", wgmma_wait},
};

}  // namespace

constexpr std::span<const Opcode> matrix_opcodes = matrix_table;

}  // namespace flash::emulated
