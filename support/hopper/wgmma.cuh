// Hopper's matrix instruction. A warpgroup, four warps in step, starts a 64 × N × 16 matmul and
// goes on with other work. Each warp gets 16 rows of the result, as a fragment.
#pragma once
#include "support/gpu/fragment.cuh"

namespace flash::TARGET::hopper {

template <int N>
using Accumulator = Fragment<16, N>;

// Starting a group of matmuls. Until `wait_for` returns, nothing else may touch their registers.
DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving any use of x across this point.
template <int N>
DEVICE void pin(float (&x)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(x[i])::"memory");
}

// Groups finish in order: this waits until only the `younger` groups started after C's remain.
template <int younger, int N>
DEVICE void wait_for(Accumulator<N>& C) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(younger) : "memory");
  pin(C.x);
}

// PTX wants each of C's registers by name, so the instruction is spelled once for each N.
// clang-format off
#define NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_48 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NAMES_64 NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_80 NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NAMES_96 NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_112 NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define NAMES_128 NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_192 NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
                            ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define NAMES_256 NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108" \
                            ",%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120" \
                            ",%121,%122,%123,%124,%125,%126,%127"
#define EIGHT(i) "+f"(c[i]), "+f"(c[(i) + 1]), "+f"(c[(i) + 2]), "+f"(c[(i) + 3]), \
                 "+f"(c[(i) + 4]), "+f"(c[(i) + 5]), "+f"(c[(i) + 6]), "+f"(c[(i) + 7])
#define REGISTERS_32 EIGHT(0), EIGHT(8)
#define REGISTERS_48 REGISTERS_32, EIGHT(16)
#define REGISTERS_64 REGISTERS_48, EIGHT(24)
#define REGISTERS_80 REGISTERS_64, EIGHT(32)
#define REGISTERS_96 REGISTERS_80, EIGHT(40)
#define REGISTERS_112 REGISTERS_96, EIGHT(48)
#define REGISTERS_128 REGISTERS_112, EIGHT(56)
#define REGISTERS_192 REGISTERS_128, EIGHT(64), EIGHT(72), EIGHT(80), EIGHT(88)
#define REGISTERS_256 REGISTERS_192, EIGHT(96), EIGHT(104), EIGHT(112), EIGHT(120)

#define WGMMA_OF(TYPE, N, ADD, OPERANDS, ...)                                            \
  asm volatile("{.reg .pred add; setp.ne.b32 add, " ADD ", 0;"                           \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE           \
               " {" NAMES_##N "}, " OPERANDS ";}" : REGISTERS_##N : __VA_ARGS__)
#define WGMMA(...)                                                                       \
  if constexpr (std::is_same_v<T, bf16>) WGMMA_OF("bf16", __VA_ARGS__);                  \
  else WGMMA_OF("f16", __VA_ARGS__)

// c = a b, or c += a b. `b` describes a tile in shared memory; `a` does too, or is four registers.
// `a_down` and `b_down` say that the sum runs down that tile's columns, not along its rows.
#define DEFINE_WGMMA(N, I0, I1, I2, I3, I4, I5, I6)                                      \
  template <class T, int a_down, int b_down>                                             \
  DEVICE void wgmma(float (&c)[N / 2], uint64_t a, uint64_t b, int add) {                \
    WGMMA(N, I0, I1 "," I2 ", add, 1, 1," I3 "," I4,                                     \
          "r"(add), "l"(a), "l"(b), "n"(a_down), "n"(b_down));                           \
  }                                                                                      \
  template <class T, int, int b_down>                                                    \
  DEVICE void wgmma(float (&c)[N / 2], const uint32_t* a, uint64_t b, int add) {         \
    WGMMA(N, I0, "{" I1 "," I2 "," I3 "," I4 "}," I5 ", add, 1, 1," I6,                  \
          "r"(add), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(b_down));    \
  }
DEFINE_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
DEFINE_WGMMA(48, "%24", "%25", "%26", "%27", "%28", "%29", "%30")
DEFINE_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
DEFINE_WGMMA(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46")
DEFINE_WGMMA(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54")
DEFINE_WGMMA(112, "%56", "%57", "%58", "%59", "%60", "%61", "%62")
DEFINE_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
DEFINE_WGMMA(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102")
DEFINE_WGMMA(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134")
// clang-format on

}  // namespace flash::TARGET::hopper
