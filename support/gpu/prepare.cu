// Cuts a problem into work tiles for one kernel. If the mask needs tables, small kernels run ahead
// of that one to write them. Each of those gives one warp to each tile or strip.
#include <array>

#include "support/gpu/mask.cuh"
#include "support/gpu/split.cuh"
#include "support/gpu/tile.cuh"

namespace flash::TARGET {
namespace {

constexpr int warps = 4;

// What one warp works on: item number `index` of all, which is `item` of its table.
struct Assignment {
  int64_t index, item;
  int table, batch, kv_head;

  DEVICE Assignment(const Problem& p, int64_t items)
      : index(int64_t{blockIdx.x} * warps + warp()),
        item(index % items),
        table(int(index / items)),
        batch(table / p.tables.heads),
        kv_head(table % p.tables.heads) {}
};

void launch_for_each(void (*kernel)(Problem), int64_t items, const Problem& p, Call& call) {
  launch(kernel, {ceil_div(p.tables.count() * items, warps), warps * warp_size}, call, p);
}

// ---- Each key's ranges and bias, and each key tile's summary

DEVICE HiddenRows from_other_lane(HiddenRows rows, int distance) {
  const auto get = [&](int x) { return __shfl_xor_sync(all_lanes, x, distance); };
  return {{get(rows.a.begin), get(rows.a.end)}, {get(rows.b.begin), get(rows.b.end)}};
}

__global__ void describe_keys(const __grid_constant__ Problem p) {
  const MaskTables& tables = p.tables;
  const auto [index, tile, table, batch, kv_head] = Assignment(p, p.key_tiles);
  if (table >= tables.count()) return;
  const int64_t keys = p.key_tiles * p.Bc;

  KeySummary summary;
  for (int key = int(tile) * p.Bc + lane(); key < (tile + 1) * p.Bc; key += warp_size) {
    const HiddenRows rows = hidden_rows(p, batch, kv_head, key, CountedRead{});
    if (tables.ranges) store_global(tables.ranges + table * keys + key, rows);
    summary.add(rows);
    for (int n = 0; n < tables.bias_heads; n++) {
      const int head = kv_head * p.group + n;
      const float bias = key < p.seq_k ? bias_at(p, batch, head, 0, key, CountedRead{}) : 0;
      store_global(tables.key_bias + (table * tables.bias_heads + n) * keys + key,
                   p.in_units_of_S(bias));
      if (bias != 0) summary.from_any = HiddenRows::all();  // so that the tile is never `whole`
    }
  }
  for (int distance = 1; distance < warp_size; distance *= 2) {
    summary.merge(
        {from_other_lane(summary.from_all, distance), from_other_lane(summary.from_any, distance)});
  }
  if (lane() != 0 || !tables.summaries) return;
  store_global(&tables.summaries[index].from_all, summary.from_all);
  store_global(&tables.summaries[index].from_any, summary.from_any);
}

// ---- A dense mask's tiles. One whose elements are not all the same counts as partial.

// Reads a tile one `Piece` at a time, and stops soon after it meets a difference.
template <class Piece, class Bits>
DEVICE bool all_same(Matrix<const Bits> tile) {
  constexpr int per_piece = sizeof(Piece) / sizeof(Bits), loads_in_flight = 8;
  const int across = tile.columns / per_piece, pieces = tile.rows * across;
  const Bits first = load_global(tile.data);
  for (int start = 0; start < pieces; start += loads_in_flight * warp_size) {
    bool same = true;
    UNROLL for (int n = 0; n < loads_in_flight; n++) {
      const int i = std::min(start + n * warp_size + lane(), pieces - 1);
      const Bits* at =
          tile.data + i / across * tile.row_stride + i % across * per_piece * tile.column_stride;
      const Piece piece = load_global(reinterpret_cast<const Piece*>(at));
      const auto elements = std::bit_cast<std::array<Bits, per_piece>>(piece);
      UNROLL for (int e = 0; e < per_piece; e++) same &= elements[e] == first;
    }
    if (!__all_sync(all_lanes, same)) return false;
  }
  return true;
}

template <class Bits, class Stored>
DEVICE bool is_uniform(const View<Stored>& view, int batch, int head, Range rows, Range keys) {
  const Matrix<const Bits> tile = {address<Bits>(view, batch, head, rows.begin, keys.begin),
                                   view.row, view.column, rows.end - rows.begin,
                                   keys.end - keys.begin};
  return tile.in_chunks() ? all_same<Chunk>(tile) : all_same<Bits>(tile);
}

DEVICE Visibility seen_through_flags(const Problem& p, int batch, int head, Range rows,
                                     Range keys) {
  if (!p.dense_flags) return Visibility::whole;
  if (!is_uniform<uint8_t>(p.hidden, batch, head, rows, keys)) return Visibility::partial;
  const uint8_t flag = load_global(address<uint8_t>(p.hidden, batch, head, rows.begin, keys.begin));
  return flag_hides(p, flag) ? Visibility::hidden : Visibility::whole;
}

DEVICE Visibility seen_through_bias(const Problem& p, int batch, int head, Range rows, Range keys) {
  if (!p.dense_bias) return Visibility::whole;
  const bool uniform = p.bias16.data ? is_uniform<uint16_t>(p.bias16, batch, head, rows, keys)
                                     : is_uniform<uint32_t>(any_bias(p), batch, head, rows, keys);
  const float bias = bias_at(p, batch, head, rows.begin, keys.begin, CountedRead{});
  if (uniform && bias == 0) return Visibility::whole;
  bool hides = uniform && bias <= hiding_bias;
  for (int row = rows.begin + lane(); hides && bias != -INFINITY && row < rows.end;
       row += warp_size) {
    hides = sees_ordinary_key(p, batch, head, row, CountedRead{});
  }
  return __all_sync(all_lanes, hides) ? Visibility::hidden : Visibility::partial;
}

// A kv head's query heads share one table, so a tile on which they disagree is partial.
__global__ void classify_dense_tiles(const __grid_constant__ Problem p) {
  const auto [index, tile, table, batch, kv_head] =
      Assignment(p, int64_t{p.row_tiles} * p.key_tiles);
  if (table >= p.tables.count()) return;
  const int row_tile = int(tile / p.key_tiles), key_tile = int(tile % p.key_tiles);
  const Range rows = {row_tile * p.Br, std::min((row_tile + 1) * p.Br, p.seq)};
  const Range keys = {key_tile * p.Bc, std::min((key_tile + 1) * p.Bc, p.seq_k)};
  const bool per_head = (p.hidden.data && p.hidden.head) || (any_bias(p).data && any_bias(p).head);
  const bool skipped = p.seen_through_ranges(table, row_tile, key_tile) == Visibility::hidden;

  Visibility result = Visibility::hidden;
  for (int n = 0; !skipped && n < (per_head ? p.group : 1); n++) {
    const int head = kv_head * p.group + n;
    const Visibility seen = std::min(seen_through_flags(p, batch, head, rows, keys),
                                     seen_through_bias(p, batch, head, rows, keys));
    result = n == 0 || seen == result ? seen : Visibility::partial;
  }
  if (lane() == 0) store_global(p.tables.dense + index, result);
}

// ---- The order of the strips

__global__ void count_visible_tiles(const __grid_constant__ Problem p) {
  const Assignment my(p, p.strips);
  if (my.table >= p.tables.count()) return;
  const Strip whole = p.as_if_causal(int(my.item));
  Strip result = {whole.tile, p.steps, 0, 0};
  for (int part = 0; part < std::abs(p.stride); part++) {
    const WorkTile work = {{0, 0, 0, my.table}, whole, part};
    VisibleTiles tiles(p, work);
    while (const Step step = tiles.next()) {
      result.begin = std::min(result.begin, step.tile);
      result.end = std::max(result.end, step.tile + 1);
      result.visible++;
    }
  }
  if (lane() == 0) store_global(p.order(my.table, /*sorted=*/false) + my.item, result);
}

// A strip's rank is the number of strips that go before it.
__global__ void rank_strips(const __grid_constant__ Problem p) {
  const Assignment my(p, p.strips);
  if (my.table >= p.tables.count()) return;
  const Strip *counted = p.order(my.table, /*sorted=*/false), mine = load_global(counted + my.item);
  int rank = 0;
  for (int other = lane(); other - lane() < p.strips; other += warp_size) {
    const int length = other < p.strips ? load_global(&counted[other].visible) : -1;
    const bool before = length == mine.visible ? other < my.item : length > mine.visible;
    rank += __popc(__ballot_sync(all_lanes, before));
  }
  if (lane() == 0) store_global(p.order(my.table, /*sorted=*/true) + rank, mine);
}

// ---- Wrong cu_seqlens, which the host cannot see without waiting for the GPU

// After a pass, each thread looks at one sequence. A warp that finds one wrong overwrites all of
// the results with NaN: O and LSE, or dQ, dK and dV.
template <class T>
__global__ void spoil(const __grid_constant__ Attention p, Output o_or_dq, Output dk, Output dv) {
  const int s = std::min(int(blockIdx.x * blockDim.x + threadIdx.x), p.sequences - 1);
  if (__all_sync(all_lanes, is_in_order(p, s, CountedRead{}))) return;
  const auto fill = [&](const Output& to, int heads, int rows, int columns, auto nan) {
    ROLLED for (int64_t n = lane(); n < int64_t{heads} * rows; n += warp_size) {
      auto* row = address<decltype(nan)>(to, 0, int(n / rows), int(n % rows));
      ROLLED for (int c = 0; c < columns; c++) store_global(row + c * to.column, nan);
    }
  };
  fill(o_or_dq, p.heads, p.seq, p.dim, round_to<T>(NAN));
  if (!dk.data) return fill({p.lse, 0, p.seq, 1}, p.heads, p.seq, 1, NAN);
  fill(dk, p.kv_heads, p.seq_k, p.dim, round_to<T>(NAN));
  fill(dv, p.kv_heads, p.seq_k, p.dim, round_to<T>(NAN));
}

// ---- On the host

void write_tables(Problem& p, Call& call) {
  MaskTables& tables = p.tables;
  const Input bias = any_bias(p);
  const bool has_ranges =
      p.ranges.data || p.cu_seqlens_k || is_per_key(bias) || is_per_key(p.hidden);
  const bool has_key_bias = bias.data && !p.dense_bias, has_dense = has_dense_mask(p);
  if (!has_ranges && !has_key_bias && !has_dense) return;

  const auto varies = [&](auto along) {
    return (p.ranges.data && along(p.ranges)) || (bias.data && along(bias)) ||
           (p.hidden.data && along(p.hidden));
  };
  tables.batches = varies([](auto view) { return view.batch; }) ? p.batch : 1;
  tables.heads = varies([](auto view) { return view.head; }) ? p.kv_heads : 1;
  if (has_key_bias) tables.bias_heads = bias.head ? p.group : 1;
  const size_t key_tiles = size_t(tables.count()) * p.key_tiles;

  if (has_ranges) tables.ranges = call.take<HiddenRows>(key_tiles * p.Bc);
  if (has_ranges) tables.summaries = call.take<KeySummary>(key_tiles);
  if (has_key_bias) tables.key_bias = call.take<float>(key_tiles * p.Bc * tables.bias_heads);
  if (has_ranges || has_key_bias) launch_for_each(describe_keys, p.key_tiles, p, call);
  if (has_dense) {
    tables.dense = call.take<Visibility>(key_tiles * p.row_tiles);
    launch_for_each(classify_dense_tiles, int64_t{p.row_tiles} * p.key_tiles, p, call);
  }
  if (has_ranges && p.strips > 1) {
    tables.orders = call.take<Strip>(size_t(tables.count()) * 2 * p.strips);
    launch_for_each(count_visible_tiles, p.strips, p, call);
    launch_for_each(rank_strips, p.strips, p, call);
  }
}

// What one head's main loop reads: K and V, or Q and dO with any sum for dQ.
int64_t loop_bytes(const Problem& p, const Tiling& tiling) {
  const int64_t length = p.loop == Loop::over_keys ? p.seq_k : p.seq;
  return length * p.dim * (2 * size_of(p.dtype) + tiling.sum_bytes);
}

// How many blocks share a main loop. None is left with so little that merging would cost more.
int count_parts(const Problem& p, const Tiling& tiling) {
  constexpr int fewest_rows = 512;
  constexpr int64_t cache_bytes = 4 << 20;
  if (!tiling.may_split) return 1;
  if (p.loop == Loop::over_keys) {
    const int heads = p.fold ? p.kv_heads : p.heads;
    const int64_t wanted = tiling.blocks_at_once / (int64_t{p.batch} * heads * p.strips);
    const int fewest_keys = std::clamp(p.seq_k / 8, 256, 512);
    const int most = has_few_rows(p) ? std::max(p.seq_k / fewest_keys, 1) : 1;
    return std::max(int(std::min<int64_t>(wanted, most)), tiling.fewest_parts);
  }
  const int64_t strips = int64_t{p.batch} * p.kv_heads * p.strips;
  // Parts that are added up as they go take no more memory, but a block's heads must share L2.
  const auto wants_more = [&](int parts) {
    const bool fits = !tiling.sum_bytes || p.group / parts * loop_bytes(p, tiling) <= cache_bytes;
    return 2 * strips * parts < 5 * tiling.blocks_at_once || !fits;
  };
  int parts = 1;
  for (int more = 2; more <= p.group && wants_more(parts); more++) {
    if (p.group % more == 0 && int64_t{p.group / more} * p.seq >= fewest_rows) parts = more;
  }
  return parts;
}

// Strips of equal length need no mixing. Unequal ones do, to give each block a few work tiles of
// falling length at the end, so long as all that the mixed heads read can stay in L2.
int count_mixed_heads(const Problem& p, const Tiling& tiling) {
  constexpr int64_t cache_bytes = 32 << 20;
  if (!p.causal && !p.tables.count()) return 1;
  const int64_t kv_head_bytes = loop_bytes(p, tiling) * (p.loop == Loop::over_keys ? 1 : p.group);
  const int64_t fit = cache_bytes * (p.heads_in_batch / p.kv_heads) / kv_head_bytes;
  const int64_t enough =
      std::max<int64_t>(tiling.tiles_to_even_out * tiling.blocks_at_once / p.strips, 1);
  return int(std::min({int64_t{p.batch} * p.heads_in_batch, std::max<int64_t>(fit, 1), enough}));
}

}  // namespace

void check_sequences(const Attention& p, Call& call, const Gradients& g) {
  constexpr int threads = warps * warp_size;
  const auto kernel = with_type(p.dtype, []<class T>(T) { return spoil<T>; });
  const Grid grid = {ceil_div(p.sequences, threads), threads};
  launch(kernel, grid, call, p, g.dq.data ? g.dq : p.o, g.dk, g.dv);
}

Problem prepare_problem(const Attention& attention, Tiling tiling, Call& call) {
  Problem p = {attention, tiling.loop, tiling.Br, tiling.Bc};
  const bool over_keys = p.loop == Loop::over_keys;
  p.fold = tiling.fold;
  p.row_mask = p.fold - 1;
  const uint32_t period = (1U << std::min(p.fold ? p.fold : 16, 16)) - 1;
  p.fold_bits = period | period << 16;
  p.fold_copies = 0xffff / period;
  p.row_tiles = ceil_div(rows_to_cover(p, p.fold), p.Br);
  p.key_tiles = ceil_div(p.seq_k, p.Bc);
  p.strips = over_keys ? p.row_tiles : p.key_tiles;
  if (tiling.by_sequence) p.strips = p.seq / p.Br + p.sequences + 2;  // see `find_sequence`
  p.steps = over_keys ? p.key_tiles : p.row_tiles;

  p.group = p.heads / p.kv_heads;
  p.parts = count_parts(p, tiling);
  p.block_heads = over_keys ? 1 : p.group / p.parts;
  // If that still leaves half of the GPU idle, a kernel that adds up its parts splits the rows too.
  const int64_t spare = tiling.blocks_at_once / (int64_t{p.batch} * p.heads * p.strips);
  const int row_parts = tiling.sum_bytes ? std::max(std::min(int(spare), p.steps / 4), 1) : 1;
  p.parts *= row_parts;
  const PartsShape shape(p);
  p.heads_in_batch = (p.fold ? p.kv_heads : shape.heads) * p.parts;
  const int64_t work_tiles = int64_t{p.batch} * p.heads_in_batch * p.strips;
  if (work_tiles > max_length) call.fail(Status::bad_input, "over 2^30 tiles: split the batch");
  p.work_tiles = int(work_tiles);
  if (p.parts > 1 && !tiling.sum_bytes) {
    const size_t rows = shape.all_rows(p.batch) * p.parts;
    p.part_sums = call.take<float>(rows * shape.columns);
    if (over_keys) p.part_softmax = call.take<float2>(rows);
  }

  p.dense_bias = has_dense_bias(p);
  p.dense_flags = is_dense(p.hidden);
  p.bias_in_chunks = p.bias16.data && is_in_chunks<bf16>(p.bias16, p.seq_k) && !p.dense_flags;
  p.mask_scales = p.dense_bias || has_odd_scale(p);
  p.softmax_scale = p.mask_scales ? 1 : p.scale;
  // Keys run from the first and rows from the last. Those ends of the causal triangle are common to
  // all blocks, which then read the same tiles at the same time. But a bias for each head and key
  // is usually ALiBi, and then starting from the last key meets the largest scores first.
  p.stride = !over_keys ? -row_parts : has_alibi(p) ? -p.parts : p.parts;
  if (!tiling.by_sequence) write_tables(p, call);
  p.only_shape = !p.mask_scales && !p.tables.count();
  p.mixed_heads = count_mixed_heads(p, tiling);
  p.by_head = has_dense_mask(p) && p.tables.batches == 1 && p.tables.heads > 1;
  return p;
}

}  // namespace flash::TARGET
