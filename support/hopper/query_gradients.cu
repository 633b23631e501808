// dQ in a kernel of its own, as in support/gpu/backward.cu. The block is the forward's, with dO
// beside Q. Each row's sum stays in registers, so it is added up in a fixed order.
#include "support/hopper/row_block.cuh"

namespace flash::TARGET::hopper {
namespace {

template <class T, int D, int Bc, Variant variant>
struct QueryGradients {
  using Block = RowBlock<T, D, 2, Bc, 2, variant>;
  Block& block;
  int me;

  DEVICE void run(const RowArguments& a) {
    const Problem& p = a.p;
    const HugeTable& huge_rows = a.backward.stats.huge_rows;
    if (blockIdx.x == 0) *a.backward.tiles_taken = 0;  // saves the next kernel a memset

    for (unsigned n = 0, t = 0;; n++) {
      block.k_ring.wait_full(t);
      if (!block.schedule.step(t)) return;
      const WorkTile& work = block.schedule.work(n);
      const Coordinates rows = {work.batch, work.head, Block::first_row(p, work)};
      const auto stats = a.backward.stats.find<T, D>(p, a.backward.g, rows);
      const auto& [Q, dO] = block.Q[me][n % Block::q_stages];
      block.q_ring[me].wait_full(n);

      Accumulator<D> dQ = {};
      for (bool last = false; !last; t++) {
        const auto &K = block.K[t % Block::stages], &V = block.V[t % Block::stages];
        Accumulator<Bc> P, dS;
        block.k_ring.wait_full(t);
        block.v_ring.wait_full(t);
        start_multiply_transposed<D>(P, Q.from(), K.from());    // S = Q Kᵀ
        start_multiply_transposed<D>(dS, dO.from(), V.from());  // dP = dO Vᵀ
        const PackedStep packed = block.schedule.step(t);
        const Step step = packed.step();
        last = packed.last();
        wait_for<1>(P);
        if (step.partial | stats.any_huge) {
          block.staging.mask(P, p, work, step, rows.row, step.tile * Bc);
          if (stats.any_huge) HugeRows(p, work, huge_rows).absorb(P, dQ, opaque(rows.row));
        }
        for_each(P, [&](int r, int c) {
          P(r, c) = fast_exp2(fmaf(P(r, c), p.softmax_scale * log2_e, -stats.lse2[r]));
        });
        pin(P.x);
        wait_for<0>(dS);
        block.v_ring.release(t);
        if (last) block.q_ring[me].release(n);
        for_each(dS, [&](int r, int c) { dS(r, c) = P(r, c) * (dS(r, c) - stats.delta[r]); });
        start_multiply_add<Bc>(dQ, Rounded<T, Bc>(dS), K.from());  // dQ += dS K
        wait_for<0>(dQ);
        block.k_ring.release(t);
      }
      if (stats.any_huge) HugeRows(p, work, huge_rows).normalize(dQ, rows.row);
      dQ *= p.scale;
      block.staging.write(dQ, a.result, rows);
    }
  }
};

}  // namespace

void query_gradients(const Attention& p, const GradientArguments& backward, Call& call) {
  with_type_and_size<64, 128, 192, 256>(p, [&]<class T, int D>() {
    constexpr int Bc = D <= 128 ? 128 : D == 192 ? 64 : 48;
    using Dense = QueryGradients<T, D, Bc, Variant::dense>;
    using Plain = QueryGradients<T, D, Bc, plain_or_dense<D>>;
    const auto run = has_dense_mask(p) ? launch_row_blocks<Dense> : launch_row_blocks<Plain>;
    run(p, backward.g.dq, call, backward);
  });
}

}  // namespace flash::TARGET::hopper
