  for (int t = 0; t < work.steps; ++t) {
    const int stage = t % stages;
    if (t >= stages) s.empty[stage].wait(t / stages - 1);
    s.full[stage].arrive_and_expect(sizeof s.K[0] + sizeof s.V[0]);
    s.K[stage].start_loading(p.k, work.first_key(t), work.head, s.full[stage]);
    s.V[stage].start_loading(p.v, work.first_key(t), work.head, s.full[stage]);
  }
// NEXT BLANK
    s.q_full.wait(0);
    s.full[t % stages].wait(t / stages);
// NEXT BLANK
    wgmma_wait();
    if (lane() == 0) s.empty[t % stages].arrive();
// NEXT BLANK
  if (threadIdx.x == 0) {
    s.q_full.init(1);
    for (Barrier& full : s.full) full.init(1);
    for (Barrier& empty : s.empty) empty.init(4 * consumers<dim>);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();
