// What a kernel is given, and which part of it each block does.
//
// The scores of one head are cut into tiles of Br rows × Bc keys. A block takes one "work tile": a
// row of those tiles, with a main loop over the keys, or a column, with a loop over the rows. Each
// step takes one tile. The loop skips those that the mask hides, so work tiles differ in length.
//
//            keys →                     . hidden: skipped
//     rows   + . . .                    # whole: needs no mask
//       ↓    # + . .                    + partial: some scores are hidden, or have a bias
//            # # + .   ← one work tile, of three steps
#pragma once
#include <cfloat>

#include "support/common/mask.h"
#include "support/gpu/gpu.cuh"

namespace flash::TARGET {

enum class Loop { over_keys, over_rows };

// One query head of one batch, with its kv head and the number of its mask's tables.
struct Head {
  int batch, head, kv_head, table;
};

// A whole row or column of tiles. A work tile is one strip of one head.
struct alignas(16) Strip {
  int tile;        // the tile of rows or keys that stays fixed
  int begin, end;  // no tile of the main loop outside [begin, end) is visible
  int visible;     // how many are
};

struct WorkTile : Head, Strip {
  int part;  // see split.cuh
};

// Any mask but the causal one is first written out as tables, by prepare.cu. There is one set for
// each batch and kv head that has a mask of its own. A table that is not needed is null.
struct MaskTables {
  int batches = 0, heads = 0, bias_heads = 0;
  HiddenRows* ranges = nullptr;     // [table][key]
  KeySummary* summaries = nullptr;  // [table][key tile]
  float* key_bias = nullptr;        // [table][bias head][key], in the units of S
  Visibility* dense = nullptr;      // [table][row tile][key tile], by a dense mask's values
  Strip* orders = nullptr;          // [table][causal order, then longest first][rank]

  HOST_DEVICE int count() const { return batches * heads; }
};

// The caller's problem (the sizes, tensors and masks of flash.h), as prepare.cu has cut it up.
struct Problem : Attention {
  Loop loop;
  int Br, Bc, row_tiles, key_tiles;
  int first_row;  // of row tile 0: negative if it is the first tile that is ragged, not the last
  int strips, steps;  // strips in a head, and tiles in a strip
  int stride;         // from one tile of a block's loop to the next: 1, `parts`, or minus either

  int parts;         // how many blocks share a strip's main loop: see split.cuh
  float* part_sums;  // their O, or their dK and dV
  float2* part_softmax;

  // With few rows, as in decoding, the query heads that share a kv head are folded into one, so
  // that K and V are read once for them all. Each gets `fold` rows of it, a power of two.
  int fold;                         // 0 if the heads are not folded
  int row_mask;                     // takes a folded row to its own head's: fold - 1
  uint32_t fold_bits, fold_copies;  // see `hide`

  int group;           // query heads for each kv head
  int block_heads;     // query heads that one work tile covers
  int heads_in_batch;  // query heads or kv heads, by the loop, times `parts`
  int mixed_heads;     // see `work_tile`
  bool by_head;        // whether all batches of a head go together, since they share a dense mask
  int work_tiles;

  // The softmax is of softmax_scale · S. Normally that is just `scale`, at no cost. But a scale of
  // zero or less would turn -inf into NaN or +inf, and a dense bias must be added after scaling.
  // Then every tile counts as partial, `apply_mask` does the scaling, and softmax_scale is 1.
  float softmax_scale;
  bool mask_scales;
  bool only_shape;  // a partial tile needs nothing but `hide_by_shape`
  bool dense_bias, dense_flags;
  bool bias_in_chunks;  // the only dense mask is a 16-bit bias, in whole and aligned 16-byte chunks
  MaskTables tables;

  // The work goes head by head, so that the running blocks share their inputs through the L2 cache.
  // Long work tiles go first, and short ones fill the gaps. The last few heads are mixed, which
  // saves all of their short tiles for the end. With heads A to D, of which two are mixed, and
  // strips ranked from the longest, 0, to the shortest, 2, the order is
  //
  //     A0 A1 A2   B0 B1 B2   C0 D0 C1 D1 C2 D2
  //
  // Under ranges, only the mixed heads' strips are sorted by length. The others keep the causal
  // mask's order, in which neighbours run together, and those often read the same tiles.
  DEVICE WorkTile work_tile(int index) const {
    const int first_mixed = batch * heads_in_batch - mixed_heads;
    const int past = index - first_mixed * strips;
    const int flat_head = past < 0 ? index / strips : first_mixed + past % mixed_heads;
    const int rank = past < 0 ? index % strips : past / mixed_heads;

    const int b = by_head ? flat_head % batch : flat_head / heads_in_batch;
    const int n = by_head ? flat_head / batch : flat_head % heads_in_batch;
    const int part = parts > 1 ? n % parts : 0;  // division is slow, and seldom needed here
    const int own = (std::abs(stride) > 1 ? n / std::abs(stride) : n) * block_heads;
    const int head = fold ? own * group : own;
    const Head h = head_at(b, head);
    Strip strip = as_if_causal(rank);
    if (tables.orders) strip = load_global(order(h.table, /*sorted=*/past >= 0) + rank);
    return {h, strip, part};
  }

  DEVICE Head head_at(int b, int head) const {
    const int kv_head = head / group;
    const int table =
        (tables.batches > 1 ? b : 0) * tables.heads + (tables.heads > 1 ? kv_head : 0);
    return {b, head, kv_head, table};
  }

  // Where a row of a work tile belongs. One that only pads the fold gets a `row` of seq or more.
  struct Place {
    int head, row;
  };
  DEVICE Place unfold(const Head& h, int row) const {
    if (!fold) return {h.head, row};
    const int n = row >> (__ffs(fold) - 1);
    return {h.head + n, n < group ? row & row_mask : seq};
  }

  DEVICE Strip as_if_causal(int rank) const {
    return {loop == Loop::over_keys ? strips - 1 - rank : rank, 0, steps};
  }
  DEVICE Strip* order(int table, bool sorted) const {
    return tables.orders + (int64_t{table} * 2 + sorted) * strips;
  }

  // A key's bias is divided by the scale before it joins S. One that is too large for that, such as
  // the lowest float, is moved beyond `huge` instead, which keeps the order and can be undone.
  static constexpr float huge = 0x1p126F;
  DEVICE float in_units_of_S(float bias) const {
    const float divided = bias / softmax_scale;
    return fabsf(divided) <= huge ? divided : copysignf(huge + fabsf(bias) / 2, bias);
  }

  // LSE = scale m + log l, unless m is such a bias.
  DEVICE float lse_of(float m, float l) const {
    const bool moved = tables.bias_heads > 0 && fabsf(m) > huge;
    const float bias = copysignf(fminf(2 * (fabsf(m) - huge), FLT_MAX), m);
    return (moved ? bias : m * softmax_scale) + __logf(l);
  }

  // What the causal mask and the ranges leave of a tile.
  DEVICE Visibility seen_through_ranges(int table, int row_tile, int key_tile) const {
    KeySummary keys;
    if (tables.summaries) {
      const KeySummary& stored = tables.summaries[int64_t{table} * key_tiles + key_tile];
      keys = {load_global(&stored.from_all), load_global(&stored.from_any)};
    } else {  // the triangle's edge is straight, so the first and last keys are enough
      keys.add(hidden_by_shape(*this, key_tile * Bc));
      keys.add(hidden_by_shape(*this, key_tile * Bc + Bc - 1));
    }
    const int row = first_row + row_tile * Br;
    if (fold) return keys.seen_from({0, seq});
    return keys.seen_from({std::max(row, 0), std::min(row + Br, seq)});
  }
};

// One step of a main loop. It is false once the loop is over.
struct Step {
  int tile = -1;
  bool partial = false;  // the tile must go through `apply_mask`
  bool dense = false;    // which must read a dense mask's values
  bool huge = false;     // and then through `HugeRows`
  DEVICE explicit operator bool() const { return tile >= 0; }
};

// A work tile's visible tiles, in order. All lanes of a warp must call `next` together: they
// classify 32 tiles at a time, so a long hidden stretch costs almost nothing.
class VisibleTiles {
 public:
  // After its first tile, a loop may `jump` over some others, which then come last.
  DEVICE VisibleTiles(const Problem& p, const WorkTile& work, int jump = 0)
      : p(p), work(work), jump(jump) {
    first = p.stride > 0 ? work.begin : work.end - 1;  // some loops run backwards: see prepare.cu
    // If the loop is split among blocks, tile n goes to part n % parts, so move on to this part's.
    const int parts = std::abs(p.stride);
    if (parts > 1) first += (work.part % parts - first % parts + p.stride) % parts;
    first -= warp_size * p.stride;  // since `next` begins by moving on
  }

  // A loop over the rows also gives a function that says which tiles have huge ones.
  template <class Function = std::nullptr_t>
  DEVICE Step next(Function has_huge_rows = nullptr) {
    while (visible == 0) {
      first += warp_size * p.stride;
      if (!in_strip(first)) return {};
      const Step mine = classify(tile_at(first + lane() * p.stride));
      visible = __ballot_sync(all_lanes, bool(mine));
      if constexpr (!std::is_null_pointer_v<Function>) {
        huge = __ballot_sync(all_lanes, mine && has_huge_rows(mine.tile));
      }
      partial = __ballot_sync(all_lanes, mine.partial) | huge;
      dense = __ballot_sync(all_lanes, mine.dense);
    }
    const int bit = __ffs(int(visible)) - 1;
    visible &= visible - 1;
    const bool all_biased = p.tables.key_bias && !p.tables.summaries;
    return {tile_at(first + bit * p.stride), (partial >> bit & 1) || all_biased,
            bool(dense >> bit & 1), bool(huge >> bit & 1)};
  }

 private:
  DEVICE bool in_strip(int tile) const { return work.begin <= tile && tile < work.end; }

  DEVICE int tile_at(int place) const {
    if (jump == 0 || place == work.begin || place >= work.end) return place;
    return place + jump < work.end ? place + jump : place + jump - (work.end - work.begin - 1);
  }

  DEVICE Step classify(int tile) const {
    if (!in_strip(tile)) return {};
    const int row_tile = p.loop == Loop::over_keys ? work.tile : tile;
    const int key_tile = p.loop == Loop::over_keys ? tile : work.tile;
    const int64_t entry = (int64_t{work.table} * p.row_tiles + row_tile) * p.key_tiles + key_tile;
    const Visibility values =
        p.tables.dense ? load_global(p.tables.dense + entry) : Visibility::whole;
    const Visibility seen = std::min(values, p.seen_through_ranges(work.table, row_tile, key_tile));
    if (seen == Visibility::hidden) return {};
    return {tile, p.mask_scales || seen == Visibility::partial, values == Visibility::partial};
  }

  const Problem& p;
  const WorkTile& work;
  int jump, first;  // the place that bit 0 of these four describes
  uint32_t visible = 0, partial = 0, dense = 0, huge = 0;  // visited tiles leave `visible`
};

// Tokens after the last packed sequence may hold anything, even NaN, so they are loaded as zeros.
DEVICE int real_tokens(const Problem& p, const int32_t* cu_seqlens, int length) {
  return cu_seqlens ? std::clamp(load_global(cu_seqlens + p.sequences), 0, length) : length;
}
DEVICE int real_rows(const Problem& p) { return real_tokens(p, p.cu_seqlens_q, p.seq); }
DEVICE int real_keys(const Problem& p) { return real_tokens(p, p.cu_seqlens_k, p.seq_k); }

inline bool has_dense_bias(const Attention& p) { return any_bias(p).data && any_bias(p).row != 0; }
inline bool has_alibi(const Attention& p) {
  return any_bias(p).data && any_bias(p).head && !any_bias(p).row;
}
inline bool has_dense_mask(const Attention& p) { return has_dense_bias(p) || is_dense(p.hidden); }
inline bool has_odd_scale(const Attention& p) { return !(p.scale > 0x1p-60F && p.scale < 0x1p60F); }
inline bool has_few_rows(const Attention& p) { return p.seq <= p.seq_k / 8; }

// How many keys an average row sees, as far as the host can tell.
inline int keys_per_row(const Attention& p) {
  const int keys = p.causal ? p.seq_k - std::min(p.seq, p.seq_k) / 2 : p.seq_k;
  return p.cu_seqlens_k ? keys / p.sequences : keys;
}

// The forward's `fold`. A mask that differs from one query head to the next rules it out.
inline int fold_of(const Attention& p) {
  const bool suits = p.heads > p.kv_heads && p.seq <= 64 && has_few_rows(p) && !p.cu_seqlens_q;
  return suits && !has_dense_mask(p) && !has_alibi(p) ? int(std::bit_ceil(unsigned(p.seq))) : 0;
}
// How many rows the tiles of one head must cover.
inline int rows_to_cover(const Attention& p, int fold) {
  return fold ? p.heads / p.kv_heads * fold : p.seq;
}

// What prepare.cu needs to know of a kernel.
struct Tiling {
  Loop loop;
  int Br, Bc;
  int blocks_at_once;     // on the whole GPU, roughly
  int sum_bytes = 0;      // for each element of Q, if the kernel adds up its parts in memory
  bool may_split = true;  // whether the kernel can store a part of a result
  int fewest_parts = 1;
  int fold = 0;               // see Problem
  int team = 1;               // warps that own the same rows or keys
  int tiles_to_even_out = 4;  // how many work tiles of falling length each block should end with
  bool by_sequence = false;   // whether each packed sequence starts a new tile
};

// Takes the workspace for the tables and the parts, and starts the kernels that fill the tables.
Problem prepare_problem(const Attention& attention, Tiling tiling, Call& call);

}  // namespace flash::TARGET
