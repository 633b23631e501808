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

struct Kernel {
  int dtype = 0;  // a flash::Dtype
  void (*forward)(const Arguments&) = nullptr, (*backward)(const Arguments&) = nullptr;
  bool names_backward = false;  // whatever its parameters are
};
extern const Kernel kernel;

// A call of ::backward finds this one only if the user has declared nothing of that name.
namespace absent {
struct Probe {};
void backward(Probe);
}  // namespace absent

// The functions for the first of the `Allowed` dtypes, one bit each, that the user's `forward`
// takes. Only that one is instantiated, since a template need not compile for the others.
template <int Allowed, class Forward, class Backward, class T, class... Others>
Kernel find_kernel() {
  using std::is_invocable_v;
  using In = const T*;
  Kernel found = {2 - sizeof...(Others), {}, {}, !is_invocable_v<Backward, absent::Probe>};
  if constexpr ((Allowed & 1) &&
                is_invocable_v<Forward, In, In, In, T*, float*, int, int, int, float, bool>) {
    found.forward = [](const Arguments& a) {
      Forward()(In(a.q), In(a.k), In(a.v), (T*)a.o, (float*)a.lse, a.heads, a.seq, a.dim, a.scale,
                a.causal);
    };
    if constexpr (is_invocable_v<Backward, In, In, In, In, const float*, In, T*, T*, T*, int, int,
                                 int, float, bool>) {
      found.backward = [](const Arguments& a) {
        Backward()(In(a.q), In(a.k), In(a.v), In(a.o), (const float*)a.lse, In(a.d_o), (T*)a.dq,
                   (T*)a.dk, (T*)a.dv, a.heads, a.seq, a.dim, a.scale, a.causal);
      };
    }
  } else if constexpr (sizeof...(Others) > 0) {
    return find_kernel<Allowed / 2, Forward, Backward, Others...>();
  }
  return found;
}

// This goes after the user's last line. Neither function has to exist.
#define JUDGE_CALLER(name) \
  [](auto... judged) -> decltype(name(judged...)) { return name(judged...); }
#define JUDGE_ENTRY(allowed)                                                                 \
  using namespace flash_judge::absent;                                                       \
  const auto judged_forward = JUDGE_CALLER(forward);                                         \
  const auto judged_backward = JUDGE_CALLER(::backward);                                     \
  const flash_judge::Kernel flash_judge::kernel =                                            \
      flash_judge::find_kernel<allowed, decltype(judged_forward), decltype(judged_backward), \
                               struct __nv_bfloat16, struct __half, float>();

}  // namespace flash_judge
