// Answers written against version 0.1.0 include the GPU helpers by this name.
#pragma once
#include "support/gpu/gpu.cuh"

#ifndef __CUDACC__
namespace flash::emulated {

inline void require_all_lanes(unsigned mask) {
  if (mask != whole_warp) fault("a shuffle or a vote must name all 32 lanes");
}

#ifndef JUDGE_ENTRY  // the judge has its own
template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  T old;
#pragma omp atomic capture
  {
    old = *address;
    *address += value;
  }
  return old;
}
#endif

template <int K>
void add_product(float (&C)[16][8], float (&A)[16][K], float (&B)[K][8]) {
  multiply_into(C, A, B);
}

}  // namespace flash::emulated
#endif
