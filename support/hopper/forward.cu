// The `hopper` forward: the lesson hopper.cu, for every head size and mask, in persistent blocks.
//
// The producer, in row_block.cuh, keeps K and V coming. A consumer starts O += P V for one tile
// together with S = Q Kᵀ for the next, and does that tile's softmax while the tensor cores serve
// the other consumers. This is ping-pong:
//
//     TMA            K2 V2           K3 V3           K4 V4
//     consumer 0     O0 S1 | softmax 1 | O1 S2 | softmax 2 | O2 S3 |
//     consumer 1           | O0 S1 | softmax 1 | O1 S2 | softmax 2 |
//
// The loop starts at a softmax. The pipeline never drains: a work tile's last O goes with the next
// one's first S.
#include "support/gpu/split.cuh"
#include "support/gpu/tile.cuh"
#include "support/hopper/row_block.cuh"

namespace flash::TARGET::hopper {
namespace {

// The softmax is the same under any m, so long as nothing overflows. So P is first made under the m
// that each row already has, with no search for a maximum and nothing to rescale. Only if a weight
// comes out too large is that thrown away, and the classic step taken.
struct LazySoftmax : OnlineSoftmax<16> {
  using OnlineSoftmax::OnlineSoftmax;
  bool has_max = false;  // whether every row of this warp has seen a key

  // Adds any bias to S, and makes P. If it returns false, l is unchanged and P is of no use.
  // The bias is added in each branch, so that its additions fill the gaps between exponentials.
  // Its offset is always 0, but hiding that stops the compiler from moving both above the branch.
  template <class T, int N>
  DEVICE bool absorb_under_old_max(Accumulator<N>& S, Rounded<T, N>& P, auto add_bias) {
    // A sum below this, and not NaN, keeps every weight in T, and leaves O room to grow.
    constexpr float too_large = std::is_same_v<T, fp16> ? 0x1p12F : 0x1p24F;
    if (!has_max) {
      add_bias(2 * opaque(0));  // even, so that pairs are still read together
      return false;
    }
    add_bias(0);
    float sum[2] = {};
    for_each_pair(S, [&](int r, int c) {
      const float left = weight(r, S(r, c)), right = weight(r, S(r, c + 1));
      sum[r] = c == 0 ? left + right : sum[r] + left + right;
      P.pairs[c + r] = pack<T>(left, right);
    });
    if (!__all_sync(all_lanes, sum[0] + sum[1] < too_large)) return false;
    l[0] += sum[0];
    l[1] += sum[1];
    return true;
  }

  template <bool biased, class T, int N, int D>
  DEVICE void absorb(Accumulator<N>& S, Rounded<T, N>& P, Accumulator<D>& O, auto add_bias) {
    // Testing `has_max` here too changes no result, but is 3% faster for large heads with no bias.
    if ((D <= 64 || biased || has_max) && absorb_under_old_max(S, P, add_bias)) return;
    OnlineSoftmax::absorb(S, O);
    P = Rounded<T, N>(S);
    has_max = __all_sync(all_lanes, fminf(m[0], m[1]) > -INFINITY);
  }
};

// One consumer warpgroup.
template <class T, int D, int consumers, int Bc, Variant variant>
struct Forward {
  using Block = RowBlock<T, D, consumers, Bc, 1, variant>;
  static constexpr int stages = Block::stages, q_stages = Block::q_stages;
  using KeyBias = ColumnValues<Block::alibi && consumers == 2 ? Bc / 4 : 0>;

  Block& block;
  int me;
  unsigned n = 0, t = 0;  // the block's work tiles so far, and its steps

  DEVICE void run(const RowArguments& a) {
    const PingPong<consumers> tensor_cores(me);
    Accumulator<Bc> S;
    start_QK(S, 0, 0, /*new_Q=*/true);

    for (PackedStep step = block.schedule.step(0); step; n++) {
      const WorkTile& work = block.schedule.work(n);
      LazySoftmax softmax(a.p.softmax_scale);
      Accumulator<D> O = {};
      for (bool last = false; !last; t++) {
        last = step.last();
        Rounded<T, Bc> P;
        block.v_ring.wait_full(t);
        const KeyBias bias(block.key_bias[t % Block::bias_stages] + column_of(0));
        finish_QK(S, a.p, work, step);  // S = Q Kᵀ is now here, and masked
        // P = exp(S - m), and l += Σ P. O is rescaled only if m has to move.
        softmax.absorb<Block::alibi>(S, P, O, [&](int offset) {
          if (Block::alibi) for_each(S, [&](int r, int c) { S(r, c) += bias(c, offset); });
        });

        tensor_cores.wait_turn();
        start_multiply_add<Bc>(O, P, block.V[t % stages].from());  // O += P V
        if (stages > 2) block.k_ring.release(t);
        start_QK(S, n + last, t + 1, last);  // S = Q Kᵀ, for the next step
        tensor_cores.end_turn();

        if (last && q_stages > 1) block.q_ring[me].release(n);
        step = block.schedule.step(t + 1);
        wait_for<1>(O);  // but not for S
        block.v_ring.release(t);
      }
      write(O, softmax, a, work);
    }
    wait_for<0>(S);
  }

  // After the very last step there is no Q or K to wait for, and the result goes unused.
  DEVICE void start_QK(Accumulator<Bc>& S, unsigned next_n, unsigned next_t, bool new_Q) {
    block.k_ring.wait_full(next_t);
    if (new_Q && block.schedule.step(next_t)) block.q_ring[me].wait_full(next_n);
    start_multiply_transposed<D>(S, block.Q[me][next_n % q_stages][0].from(),
                                 block.K[next_t % stages].from());
  }

  // Waits for S, and masks it. With only two buffers for K, or one for Q, the producer is waiting
  // for this one, so it is released at once. Otherwise `run` does that when it has time to spare.
  DEVICE void finish_QK(Accumulator<Bc>& S, const Problem& p, const WorkTile& work,
                        PackedStep packed) {
    const Step step = packed.step();
    wait_for<0>(S);
    if (stages == 2) block.k_ring.release(t);
    if (packed.last() && q_stages == 1) block.q_ring[me].release(n);
    if (!step.partial) return;
    const int row = Block::first_row(p, work), key = step.tile * Bc;
    // `mask` would do the same, but only after several branches, whose cost shows on short rows.
    const bool only_shape = Block::by_sequence || p.only_shape;
    if (only_shape) return hide_by_shape(S, block.sequence(p, n), {opaque(row), key});
    block.staging.mask(S, p, work, step, row, key);
  }

  DEVICE void write(Accumulator<D>& O, OnlineSoftmax<16>& softmax, const RowArguments& a,
                    const WorkTile& work) {
    const Problem& p = a.p;
    const int row = uniform(Block::first_row(p, work));
    if (consumers == 3 && row < 0) return;  // this warp's rows all lie above row 0
    softmax.normalize(O);
    const bool folded = !Block::by_sequence && !Block::alibi && p.fold;
    if ((p.parts > 1) | folded) {  // as one branch, since each costs short rows over 1%
      if (folded && opaque(p.parts) == 1) return write_folded(O, softmax, a, {p, work, row});
      return store_part(p, work, Result::O, row, O, &softmax);
    }
    const Sequence sequence = block.sequence(p, n);
    const Coordinates to = {work.batch, work.head, sequence.first_row + row};
    const int end_row = sequence.first_row + sequence.seq;
    if (Block::by_sequence && to.row + 16 > end_row) {  // TMA would run on into the next sequence
      store_rows(Rounded<T, D>(O), {{}, p.o, end_row, p.dim}, to);
    } else {
      block.staging.write(O, a.result, to);
    }
    store_lse(p, work, to.row, softmax, end_row);
  }

  // TMA would write the rows that only pad the fold over the next group's heads.
  DEVICE static void write_folded(const Accumulator<D>& O, const OnlineSoftmax<16>& softmax,
                                  const RowArguments& a, Folded start) {
    store_rows(Rounded<T, D>(O), a.result, start);
    UNROLL for (int r = 0; r < 2; r++) {
      const auto [batch, head, row] = start + row_of(r);
      const float lse = a.p.lse_of(softmax.m[r], softmax.l[r]);
      if (row < a.p.seq) a.p.lse[lse_index(a.p, batch, head, row)] = lse;
    }
  }
};

template <class T, int D, int consumers, int Bc, Variant variant>
void run(const Attention& attention, Call& call) {
  const Problem p =
      launch_row_blocks<Forward<T, D, consumers, Bc, variant>>(attention, attention.o, call);
  merge_parts(p, call, p.o);
}

// With small heads the softmax takes longer than the matmuls, and a third consumer hides more of
// it. But its taller tiles waste more at the mask's edges, which only long rows make up for.
bool rows_are_long(const Attention& p) {
  return p.seq > 2 * warpgroup_rows && keys_per_row(p) >= 2048 && !p.ranges.data;
}

// In decoding a second consumer would have no rows, and would only keep K and V from being
// replaced. A lone one takes 16 KB of each in a step.
bool has_rows_for_one(const Attention& p) {
  return rows_to_cover(p, fold_of(p)) <= warpgroup_rows && !has_dense_mask(p);
}

// With tiles of its own, each packed sequence ends in a ragged one, which wastes too much of a
// short sequence. That kernel also never splits the keys among blocks, and never scales S itself.
bool tile_by_sequence(const Attention& p) {
  constexpr int shortest_mean = 384;
  const bool long_enough = p.cu_seqlens_q && p.seq / p.sequences >= shortest_mean;
  return long_enough && !has_few_rows(p) && !has_odd_scale(p);
}

}  // namespace

void forward(const Attention& p, Call& call) {
  require_supported(p, call);
  if (!call.status) return;
  // Each kernel takes as many keys in a step as there are registers and shared memory for.
  with_type_and_size<32, 64, 80, 96, 128, 192, 256>(p, [&]<class T, int D>() {
    constexpr int padded = ceil_div(D, panel_width) * panel_width;
    if constexpr (D <= 128) {
      const bool only_alibi = has_alibi(p) && !p.ranges.data && !p.hidden.data;
      if (only_alibi) return run<T, padded, padded == 64 ? 3 : 2, 128, Variant::alibi>(p, call);
      if (has_rows_for_one(p)) return run<T, padded, 1, 8192 / padded, Variant::plain>(p, call);
      constexpr int consumers = D < 128 ? 3 : 2, Bc = D == 80 || D == 96 ? 112 : 128;
      if constexpr (D == 64 || D == 128) {  // only the usual sizes, to keep the build short
        if (tile_by_sequence(p)) return run<T, D, consumers, Bc, Variant::by_sequence>(p, call);
      }
      const bool suits = !has_dense_mask(p) && (D != 64 || rows_are_long(p));
      if (suits) return run<T, D, consumers, Bc, Variant::plain>(p, call);
    }
    constexpr int Bc = D <= 128 ? 128 : D == 192 ? 112 : 80;
    run<T, padded, 2, Bc, Variant::dense>(p, call);
  });
}

}  // namespace flash::TARGET::hopper
