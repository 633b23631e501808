// Causal attention on the CPU, against an installed libflash:
//   c++ -std=c++20 attention.cpp $(pkg-config --cflags --libs flash) && ./a.out
#include <flash.h>

#include <cstdio>
#include <vector>

int main() {
  constexpr int seq = 4, dim = 8;
  std::vector<float> qk(seq * dim), v(seq * dim), o(seq * dim), lse(seq);
  for (int j = 0; j < seq; ++j) v[j * dim] = j + 1;  // with Q = K = 0, O is a running mean of V

  flash::Attention problem{.seq = seq, .seq_k = seq, .dim = dim, .dtype = flash::Dtype::fp32};
  problem.scale = 1 / std::sqrt(float{dim});
  problem.causal = true;
  problem.q = problem.k = {.data = qk.data(), .row = dim, .column = 1};
  problem.v = {.data = v.data(), .row = dim, .column = 1};
  problem.o = {.data = o.data(), .row = dim, .column = 1};
  problem.lse = lse.data();

  flash::Launch launch;  // for a GPU, set on_gpu and stream, and allocate with cudaMalloc
  std::vector<char> workspace(flash::plan_forward(problem, launch).workspace_bytes);
  launch.workspace = workspace.data();
  launch.workspace_bytes = workspace.size();
  if (const flash::Status status = flash::forward(problem, launch); !status) {
    std::fprintf(stderr, "%s\n", status.message.c_str());
    return 1;
  }
  for (int i = 0; i < seq; ++i) std::printf("%g\n", o[i * dim]);  // 1, 1.5, 2, 2.5
}
