// mask.h on the GPU: which tiles of scores are visible, and what a partial tile must go through.
#pragma once
#include "common/fragment.cuh"
#include "common/mask.h"

namespace flash::TARGET {

// Bit i is set if row `first_row + i` cannot see the key.
DEVICE uint32_t hidden_bits(HiddenRows key, int first_row) {
  const auto before = [&](int row) {
    return uint32_t((uint64_t{1} << std::min(std::max(row - first_row, 0), 32)) - 1);
  };
  return (before(key.a.end) & ~before(key.a.begin)) | (before(key.b.end) & ~before(key.b.begin));
}

// One head of one batch, and which of the Mask's tables describes it.
struct Head {
  int batch, head, kv_head, table;
};

struct Mask {
  Attention p;
  int Br, Bc;  // a tile's rows and keys
  int row_tiles, key_tiles;

  // The softmax is of scale · S. Normally that is p.scale, at no cost. But a scale of zero or less
  // would turn -inf into NaN or +inf, and a dense bias is added after scaling. Then every tile
  // counts as partial, `apply` does the scaling, and this is 1.
  float scale;
  bool scales_first;

  // Anything beyond causal is first written out, as one table for each batch and kv head that
  // differs. For plain causal and full attention there are none.
  int table_batches = 0, table_heads = 0;
  HiddenRows* hidden = nullptr;     // [table][key]
  KeySummary* summaries = nullptr;  // [table][key tile]
  float* key_bias = nullptr;        // [table][key], divided by `scale`

  HOST_DEVICE int tables() const { return table_batches * table_heads; }
  DEVICE int64_t entry(int table, int key) const { return int64_t{table} * key_tiles * Bc + key; }

  DEVICE Head head(int batch, int head, int kv_head) const {
    const int table =
        (table_batches > 1 ? batch : 0) * table_heads + (table_heads > 1 ? kv_head : 0);
    return {batch, head, kv_head, table};
  }

  DEVICE HiddenRows hidden_from(int table, int key) const {
    return hidden && key < p.seq_k ? hidden[entry(table, key)] : hidden_by_shape(p, key);
  }

  DEVICE Visibility visibility(int table, int row_tile, int key_tile) const {
    KeySummary keys;
    if (summaries) {
      keys = summaries[int64_t{table} * key_tiles + key_tile];
    } else {  // the triangle's edge is straight, so the first and last keys tell all
      keys.add(hidden_by_shape(p, key_tile * Bc));
      keys.add(hidden_by_shape(p, key_tile * Bc + Bc - 1));
    }
    const Visibility seen = keys.seen_from({row_tile * Br, std::min(row_tile * Br + Br, p.seq)});
    return seen == Visibility::whole && scales_first ? Visibility::partial : seen;
  }

  // Adds the bias to a warp's 16 rows × N keys of a partial tile, and sets hidden scores to -inf.
  template <int N>
  DEVICE void apply(Fragment<N>& S, Head h, int first_row, int first_key) const {
    if (scales_first) apply_dense<false>(S, h, first_row, first_key);
    if (key_bias) {
      const float* bias = key_bias + entry(h.table, first_key);
      UNROLL for (int i = 0; i < S.size; i++)
        S[i] += bias[column_of(i)];
    }
    // Of each 64 keys, a lane works out two keys' 16 rows, and hands the bits to those who need
    // them.
    UNROLL for (int chunk = 0; chunk < N; chunk += 64) {
      const int key = first_key + chunk + 2 * lane();
      const uint32_t mine = (hidden_bits(hidden_from(h.table, key), first_row) & 0xffff) |
                            hidden_bits(hidden_from(h.table, key + 1), first_row) << 16;
      if (!__any_sync(all_lanes, mine)) continue;
      UNROLL for (int i = chunk / 2; i < std::min(chunk + 64, N) / 2; i += 4) {
        const uint32_t bits = __shfl_sync(all_lanes, mine, (column_of(i) - chunk) / 2) >> row_of(0);
        UNROLL for (int e = 0; e < 4; e++) {
          if (bits >> (16 * (e % 2) + 8 * half_of(e)) & 1) S[i + e] = -INFINITY;
        }
      }
    }
  }

  // The same for Sᵀ, 16 keys × N rows. Here a lane's scores belong to just two keys.
  template <int N>
  DEVICE void apply_transposed(Fragment<N>& S, Head h, int first_row, int first_key) const {
    if (scales_first) apply_dense<true>(S, h, first_row, first_key);
    UNROLL for (int half = 0; half < 2; half++) {
      const int key = first_key + row_in_half(half);
      const HiddenRows rows = hidden_from(h.table, key);
      const float bias = key_bias ? key_bias[entry(h.table, key)] : 0;
      UNROLL for (int i = 0; i < S.size; i++) {
        if (half_of(i) != half) continue;
        const uint32_t bits = hidden_bits(rows, first_row + column_of(i / 16 * 16));
        S[i] = bits >> (8 * (i / 4) + i % 2) % 32 & 1 ? -INFINITY : S[i] + bias;
      }
    }
  }

  template <bool transposed, int N>
  DEVICE void apply_dense(Fragment<N>& S, Head h, int first_row, int first_key) const {
    // Filler rows and keys read the last real one's entry.
    const auto entry_of = [&](const auto& view, int i) {
      const int row = std::min(first_row + (transposed ? column_of(i) : row_of(i)), p.seq - 1);
      const int key = std::min(first_key + (transposed ? row_of(i) : column_of(i)), p.seq_k - 1);
      return view
          .data[h.batch * view.batch + h.head * view.head + row * view.row + key * view.column];
    };
    UNROLL for (int i = 0; i < S.size; i++)
      S[i] *= p.scale;
    if (is_dense(p.bias)) {
      UNROLL for (int i = 0; i < S.size; i++)
        S[i] += entry_of(p.bias, i);
    }
    if (is_dense(p.hidden)) {
      UNROLL for (int i = 0; i < S.size; i++)
        S[i] = entry_of(p.hidden, i) ? -INFINITY : S[i];
    }
  }
};

// Takes the workspace for the tables, if any are needed, and starts the kernel that fills them.
Mask prepare_mask(const Attention& p, int Br, int Bc, Call& call);

}  // namespace flash::TARGET
