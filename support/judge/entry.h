// How the judge finds and calls the functions in the user's file, which this is compiled with.
#pragma once
#include <type_traits>

namespace flash_judge {

struct Arguments {
  void *q, *k, *v, *o, *lse, *d_o, *dq, *dk, *dv;
  int heads, seq, dim;
  float scale;
  bool causal;
};
using Pass = void (*)(const Arguments&);

struct Kernel {
  int dtype = 0;  // a flash::Dtype
  Pass forward = nullptr, backward = nullptr;
  bool names_backward = false;  // whatever its parameters are
};
extern const Kernel kernel;

// A call of ::backward finds this one only if the user has declared nothing of that name.
namespace absent {
struct Probe {};
void backward(Probe);
}  // namespace absent

template <class T, class Forward, class Backward>
Kernel kernel_for(int dtype) {
  using In = const T*;
  Kernel found = {.dtype = dtype, .names_backward = !std::is_invocable_v<Backward, absent::Probe>};
  if constexpr (std::is_invocable_v<Forward, In, In, In, T*, float*, int, int, int, float, bool>) {
    found.forward = [](const Arguments& a) {
      Forward()(In(a.q), In(a.k), In(a.v), (T*)a.o, (float*)a.lse, a.heads, a.seq, a.dim, a.scale,
                a.causal);
    };
  }
  if constexpr (std::is_invocable_v<Backward, In, In, In, In, const float*, In, T*, T*, T*, int,
                                    int, int, float, bool>) {
    found.backward = [](const Arguments& a) {
      Backward()(In(a.q), In(a.k), In(a.v), In(a.o), (const float*)a.lse, In(a.d_o), (T*)a.dq,
                 (T*)a.dk, (T*)a.dv, a.heads, a.seq, a.dim, a.scale, a.causal);
    };
  }
  return found;
}

// The first of the `Allowed` dtypes, one bit each, that the user's `forward` takes. Only that one
// is instantiated, since a template need not compile for the others.
template <int Allowed, class Bf16, class Fp16, class Forward, class Backward>
Kernel find_kernel(Forward /*forward*/, Backward /*backward*/) {
  constexpr auto takes = []<class T>(T* out) {
    return std::is_invocable_v<Forward, const T*, const T*, const T*, decltype(out), float*, int,
                               int, int, float, bool>;
  };
  if constexpr ((Allowed & 1) && takes((Bf16*)nullptr)) {
    return kernel_for<Bf16, Forward, Backward>(0);
  } else if constexpr ((Allowed & 2) && takes((Fp16*)nullptr)) {
    return kernel_for<Fp16, Forward, Backward>(1);
  } else if constexpr ((Allowed & 4) != 0) {
    return kernel_for<float, Forward, Backward>(2);
  } else {
    return {};
  }
}

// This goes after the user's last line. Neither function has to exist.
#define JUDGE_CALLER(name) \
  [](auto... judged) -> decltype(name(judged...)) { return name(judged...); }
#define JUDGE_ENTRY(allowed)                                                  \
  using namespace flash_judge::absent;                                        \
  const flash_judge::Kernel flash_judge::kernel =                             \
      flash_judge::find_kernel<allowed, struct __nv_bfloat16, struct __half>( \
          JUDGE_CALLER(forward), JUDGE_CALLER(::backward));

}  // namespace flash_judge
