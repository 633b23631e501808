// Choosing a back end for a workload, and putting the workload where that back end runs.
#pragma once
#include "support/cli/workload.h"

namespace flash::cli {

// `simple` runs on the GPU if there is one, and otherwise on the emulator.
inline bool is_gpu(Backend b) {
  return b == Backend::cuda || b == Backend::hopper || (b == Backend::simple && find_gpu().present);
}
inline const Device& device_of(Backend backend) { return is_gpu(backend) ? find_gpu() : host(); }

// Host addresses are enough for planning, because their copies on the GPU are aligned alike.
inline Plan plan_passes(const SoftmaxWorkload& w, Launch launch) {
  return plan_forward(w.p, launch);
}
inline Plan plan_passes(const AttentionWorkload& w, Launch launch) {
  Plan first = plan_forward(w.p, launch);
  if (!first.status || !has_backward(w.g)) return first;
  Plan second = plan_backward(w.p, w.g, launch);
  if (!second.status) return second;

  // hopper may take one pass and leave the other to cuda. Then cuda runs both.
  Plan& both = first.backend == Backend::hopper ? second : first;
  launch.backend = both.backend;
  both.workspace_bytes = std::max(plan_forward(w.p, launch).workspace_bytes,
                                  plan_backward(w.p, w.g, launch).workspace_bytes);
  return both;
}

// One back end for both passes, and workspace for the larger. The workload may be dry.
Plan plan(const auto& w, Backend backend) {
  const bool automatic = backend == Backend::automatic;
  if (!automatic && !is_gpu(backend)) return plan_passes(w, {.backend = backend});
  const char* fix = automatic ? "" : "; use --backend cpu or emulated";
  Plan on_gpu = {{Status::no_device, find_gpu().description + fix}};
  if (find_gpu().present) on_gpu = plan_passes(w, {.on_gpu = true, .backend = backend});
  if (on_gpu.status || !automatic) return on_gpu;
  const Plan on_cpu = plan_passes(w, {.backend = Backend::cpu});
  return {on_cpu.status, Backend::cpu, on_gpu.status.message, on_cpu.workspace_bytes};
}

// A workload as the library is to see it: on the GPU if the plan says so, and with a workspace.
template <class AnyWorkload>
struct Staged {
  Staged(AnyWorkload& w, const Plan& plan)
      : p(w.p),
        g(w.g),
        workspace(device_of(plan.backend).allocate(plan.workspace_bytes)),
        launch{is_gpu(plan.backend), plan.backend, nullptr, workspace.get(), plan.workspace_bytes} {
    if (!launch.on_gpu) return;
    w.memory.upload();
    const auto to_gpu = [&](auto*&... pointer) { ((pointer = w.memory.on_gpu(pointer)), ...); };
    if constexpr (is_attention<decltype(p)>) {
      to_gpu(p.q.data, p.k.data, p.v.data, p.o.data, p.lse, p.bias16.data);
      to_gpu(p.ranges.data, p.bias.data, p.hidden.data, p.cu_seqlens_q, p.cu_seqlens_k);
      to_gpu(g.d_o.data, g.dq.data, g.dk.data, g.dv.data, g.d_lse);
    } else {
      to_gpu(p.x.data, p.y.data, p.hidden.data, g.dy.data, g.dx.data);
    }
  }

  decltype(AnyWorkload::p) p;
  decltype(AnyWorkload::g) g;
  Buffer workspace;
  Launch launch;
};

}  // namespace flash::cli
