// The ladder's steps are the lessons at the root, each included once for every setting of its
// IDEAS. The ladder_*.cu files do that, and are compiled for the GPU and for the emulator.
#pragma once
#include <vector>

#include "flash.h"

namespace flash::cli {

// The passes take contiguous [batch · heads, seq, dim] arrays. A step with no forward follows the
// forward of the step before it.
struct Step {
  using Pass = void (*)(const Attention& p, const Gradients& g, void* stream);
  const char *file, *idea;
  Pass forward = nullptr, backward = nullptr;
  Dtype dtype = Dtype::bf16;
};

namespace on_gpu {
std::vector<Step> simple_steps();
std::vector<Step> mma_steps();
std::vector<Step> hopper_steps();
}  // namespace on_gpu
namespace on_emulator {
std::vector<Step> simple_steps();
std::vector<Step> mma_steps();
std::vector<Step> hopper_steps();
}  // namespace on_emulator

// The emulator has one head size, which lets the compiler leave out the other.
inline constexpr int emulated_dim = 64;
#ifdef __CUDACC__
#define STEPS_TARGET on_gpu
#define STEPS_DIM p.dim
#else
#define STEPS_TARGET on_emulator
#define STEPS_DIM emulated_dim
#endif

// Becomes whichever type of pointer a lesson asks for.
struct Any {
  const void* pointer;
  template <class T>
  operator T*() const {
    return static_cast<T*>(const_cast<void*>(pointer));
  }
};

template <auto forward>
void call_forward(const Attention& p, const Gradients& /*g*/, void* stream) {
  forward(Any{p.q.data}, Any{p.k.data}, Any{p.v.data}, Any{p.o.data}, p.lse, p.batch * p.heads,
          p.seq, STEPS_DIM, p.scale, p.causal, Any{stream});
}

template <auto backward>
void call_backward(const Attention& p, const Gradients& g, void* stream) {
  backward(Any{p.q.data}, Any{p.k.data}, Any{p.v.data}, Any{p.o.data}, p.lse, Any{g.d_o.data},
           Any{g.dq.data}, Any{g.dk.data}, Any{g.dv.data}, p.batch * p.heads, p.seq, STEPS_DIM,
           p.scale, p.causal, Any{stream});
}

}  // namespace flash::cli
