// The forward's schedule for long packed sequences, in which each sequence starts a new tile.
//
// Under ranges, tiles lie on one grid for the whole array, so they straddle sequences, and a strip
// has partial tiles at both ends. Here every sequence is tiled as if it were alone. That takes
// fewer steps, far fewer of them are partial, and no kernel has to write tables first.
#pragma once
#include "support/gpu/mask.cuh"
#include "support/hopper/pipeline.cuh"

namespace flash::TARGET::hopper {

// A work tile's rows and keys are counted from these first ones.
struct alignas(16) Sequence {
  int first_row, first_key, seq, seq_k;
  bool causal;
  int row_mask = -1;
};

// The tokens before the first sequence and those after the last count as two more, which see no
// keys. So with n sequences, s runs from 0 to n + 1.
DEVICE int first_token(const Problem& p, const int32_t* cu_seqlens, int length, int s) {
  if (s == 0) return 0;
  return s > p.sequences + 1 ? length : std::clamp(load_global(cu_seqlens + s - 1), 0, length);
}

// The host does not know the lengths. So sequence s takes the strips from first_row / Br + s on,
// which gives it enough, and at most one to spare. This renumbers `strip` within its sequence.
DEVICE Sequence find_sequence(const Problem& p, int& strip) {
  const auto row = [&](int s) { return first_token(p, p.cu_seqlens_q, p.seq, s); };
  const auto key = [&](int s) { return first_token(p, p.cu_seqlens_k, p.seq_k, s); };
  const int s = last_where(p.sequences + 2, [&](int s) { return row(s) / p.Br + s <= strip; });
  strip -= row(s) / p.Br + s;
  const int keys = s == 0 || s > p.sequences ? 0 : std::max(key(s + 1) - key(s), 0);
  return {row(s), key(s), row(s + 1) - row(s), keys, p.causal};
}

struct SequenceSchedule : Schedule {
  Sequence sequences[length];  // one for each work tile

  DEVICE void write(const Problem& p, auto next_index, bool /*jumps*/) {
    unsigned n = 0, t = 0;
    for (int taken = 0, index; (index = next_index(taken)) < p.work_tiles; taken++) {
      WorkTile work = p.work_tile(index);
      const Sequence sequence = find_sequence(p, work.tile);
      const int row = work.tile * p.Br;
      if (row >= sequence.seq) continue;  // a spare strip
      works[n % length] = work;
      if (lane() == 0) sequences[n % length] = sequence;
      n++;
      // Rows that see no key still take one step, which gives them their zeros.
      const int last = std::max(last_key(sequence, row + p.Br - 1), 0) / p.Bc;
      for (int i = 0; i <= last; i++) {
        const int tile = i == 0 ? 0 : last + 1 - i;  // the first keys, and then the nearest
        const bool partial = (tile + 1) * p.Bc - 1 > last_key(sequence, row);
        add(t++, PackedStep::of({tile, partial}, i == last), 0);
      }
    }
    add(t, PackedStep::of({}, true), 0);
  }
};

}  // namespace flash::TARGET::hopper
