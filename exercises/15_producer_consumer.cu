// Exercise 15: the handshake between a producer and its consumers.    make exercise N=15
// Read first: chapter 9 of NOTES.md, and hopper.cu as far as `produce`. Do exercise 14 before this.
//
// The arithmetic is written, for a head size of 64. You write all that makes it safe: one thread
// asks TMA for the tiles, and three warpgroups use them, with no __syncthreads between the two.
// Step t uses the buffers K[t % stages] and V[t % stages]. You have these from hopper.cu:
//
//     barrier.init(n)                    Each of its phases will take n arrivals.
//     barrier.arrive()                   One arrival, for each thread that calls it.
//     barrier.arrive_and_expect(bytes)   The same, but the phase also waits for that many bytes.
//     barrier.wait(phase)                Waits until that phase has ended. The first is phase 0.
//     tile.start_loading(map, row, head, barrier)   TMA fills the tile, and counts its bytes there.
//
// Budget: one __syncthreads for each block, and some wgmma must run while a later tile is on its
// way. The emulator makes every copy and matmul as late as it may be, so no mistake hides behind
// timing.
#include <cuda.h>
#include <cuda_bf16.h>

#include <cassert>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <stdexcept>

namespace lesson {  // which keeps hopper.cu's `forward` apart from ours
#include "hopper.cu"

constexpr int dim = 64;

// One thread runs this. The consumers have 64 rows of Q each, and read it at every step.
__device__ void my_producer(Shared<dim>& s, const Problem& p, Work work) {
  s.q_full.arrive_and_expect(sizeof s.Q);
  for (int i = 0; i < consumers<dim>; ++i) {
    s.Q[i].start_loading(p.q, work.first_row + 64 * i, work.head, s.q_full);
  }
  // Load K and V from work.first_key(t) on, for each step t below work.steps.
  // YOUR CODE: about 7 lines
  // END
}

__device__ void my_consumer(Shared<dim>& s, const Problem& p, Work work, int me) {
  const int first_row = work.first_row + 64 * me;
  Fragment<Bc> S;
  Fragment<dim> O = {};
  Weights P;
  Softmax softmax;
  for (int t = 0; t < work.steps; ++t) {
    // YOUR CODE: about 2 lines
    // END
    start_scores(S, s.Q[me], s.K[t % stages]);
    wgmma_wait();
    pin(S);
    mask(S, first_row, work.first_key(t), p);
    softmax.absorb(P, S, O, p.scale);
    start_output(O, P, s.V[t % stages]);
    // YOUR CODE: about 2 lines
    // END
    pin(O);
  }
  store<dim>(O, softmax, p, work.head, first_row);
}

__global__ void __launch_bounds__(512) pipelined(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char aligned_memory[];
  auto& s = *reinterpret_cast<Shared<dim>*>(aligned_memory);
  const Work work(p, Br<dim>);
  if (work.head >= p.heads) return;
  // Get s.q_full, s.full[] and s.empty[] ready for all threads, and for TMA.
  // YOUR CODE: about 7 lines
  // END
  const int warpgroup = __shfl_sync(0xffffffff, threadIdx.x / 128, 0);
  if (threadIdx.x == 0) my_producer(s, p, work);
  if (warpgroup > 0) my_consumer(s, p, work, warpgroup - 1);
}

}  // namespace lesson

void forward(const __nv_bfloat16* q, const __nv_bfloat16* k, const __nv_bfloat16* v,
             __nv_bfloat16* o, float* lse, int heads, int seq, int dim, float scale, bool causal) {
  assert(dim == lesson::dim);
  lesson::launch<lesson::dim>(lesson::pipelined, q, k, v, o, lse, heads, seq, scale, causal,
                              nullptr);
}

// Hint: step t is the (t / stages)-th use of its stage, so that is the phase of both its barriers.
// The producer waits for the use before, if there was one. A wgmma goes on reading V until it has
// been waited for. Count who arrives at `empty`: each thread, each warp, or each warpgroup.
