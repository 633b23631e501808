// A block that owns rows of Q and loops over the keys, as the forward and dQ's kernel both do.
//
// Its warps have roles. The scheduler takes work tiles and scans their masks. The producer has TMA
// load each tile as soon as there is room for it. Each consumer warpgroup owns 64 rows, and does
// the arithmetic. Blocks are persistent: each SM has one, which runs until no work is left.
#pragma once
#include "support/hopper/host.cuh"
#include "support/hopper/sequences.cuh"
#include "support/hopper/stats.cuh"

namespace flash::TARGET::hopper {

// The persistent tile scheduler says which work tile a block takes n-th. Most come from an atomic
// counter, so a block that starts late, because another kernel held its SM, finds nothing left.
//
// But with only a few causal work tiles to a block, taking the longest that is left ends unevenly.
// Their lengths fall steadily, so dealing them left to right and back gives each block the same
// sum. The first blocks get the longest that way, and the last share the short ones by the counter.
// Here are eleven lengths and four blocks:
//
//     all by the counter    11 10  9  8        three are dealt to    11 10  9 |  5
//                            4  5  6  7                               6  7  8 |  4
//                            3  2  1                                          |  3, 2 and 1
//     sums                  18 17 16 15                              17 17 17 | 15
struct TileScheduler {
  int dealt_blocks = 0, dealt_tiles = 0;
  int* counter = nullptr;

  DEVICE int operator()(int n) const {
    const int me = int(blockIdx.x);
    if (me >= dealt_blocks) return dealt_tiles + take_next(counter);
    const int index = n * dealt_blocks + (n % 2 ? dealt_blocks - 1 - me : me);
    return index < dealt_tiles ? index : INT_MAX;
  }
};

// Of N work tiles, the i-th longest costs about N - i + c, where c stands for the keys that every
// row sees and for a tile's start and end. In R rounds, each of G blocks then gets
// R (N - R G / 2 + c). We choose the G for which that is the mean of all blocks.
inline TileScheduler deal_triangle(const Problem& p, int blocks) {
  constexpr int keys_of_overhead = 256;
  const int R = p.work_tiles / (2 * blocks) * 2;
  if (R == 0) return {};
  const double N = p.work_tiles, c = N * (p.seq_k - p.seq + keys_of_overhead) / p.seq;
  const double mean = N * (N / 2 + c) / blocks;
  const int G = int(std::clamp(2 * (N + c - mean / R) / R, 0.0, blocks - 1.0));
  return {G, R * G};
}

struct RowArguments {
  Inputs inputs;
  Destination result;
  Problem p;
  TileScheduler scheduler;
  L2Policy keys_policy;
  const float* alibi;          // the table of each key's bias, if the kernel adds it itself
  GradientArguments backward;  // for dQ's kernel
};

// The block's shared memory, and its producer. `row_inputs` is 1 for Q alone, and 2 for Q and dO.
template <class T, int D, int consumer_count, int keys, int row_inputs, Variant variant>
struct RowBlock {
  static constexpr int consumers = consumer_count, Br = consumers * warpgroup_rows, Bc = keys;
  static constexpr bool is_forward = row_inputs == 1, alibi = variant == Variant::alibi;
  // Above head size 128 the softmax counts for little, and so does the order of the keys.
  static constexpr bool jumps = is_forward && D <= 128;
  static constexpr bool by_sequence = variant == Variant::by_sequence;
  using RowTile = PanelTile<T, warpgroup_rows, D>;
  using KeyTile = PanelTile<T, Bc, D>;

  // As many buffers as fit: two for K and V, then a second for Q, then two more for K and V.
  // A lone consumer waits only for memory, which is fastest with three.
  static constexpr int room = (224 << 10) + 64 - sizeof(Staging<T, D, 4 * consumers, Bc, variant>);
  static constexpr int q_bytes = consumers * row_inputs * sizeof(RowTile);
  static constexpr int q_stages = 2 * q_bytes + 4 * sizeof(KeyTile) <= room ? 2 : 1;
  static constexpr bool four_fit = q_stages * q_bytes + 8 * sizeof(KeyTile) <= room;
  static constexpr int stages = consumers == 1 ? 3 : four_fit ? 4 : 2;
  // With two stages, K is released before its bias is read, so the bias needs a third buffer.
  static constexpr int bias_stages = alibi ? std::max(stages, 3) : 1;

  RowTile Q[consumers][q_stages][row_inputs];
  KeyTile K[stages], V[stages];
  Staging<T, D, 4 * consumers, Bc, variant> staging;
  alignas(16) float key_bias[bias_stages][Bc];  // for ALiBi
  Ring<q_stages> q_ring[consumers];             // used once for each work tile, which `n` counts
  Ring<stages> k_ring, v_ring;                  // used once for each step, which `t` counts
  std::conditional_t<by_sequence, SequenceSchedule, Schedule> schedule;
  int unread;  // see `fetch_ranges`

  // The sequence that work tile n belongs to. Normally there is just one, the whole head.
  DEVICE Sequence sequence(const Problem& p, unsigned n) const {
    if constexpr (by_sequence) return schedule.sequences[n % Schedule::length];
    return {0, 0, p.seq, p.seq_k, p.causal, p.row_mask};
  }

  // This warp's first row. Warps 0 to 3 are the producer's warpgroup.
  DEVICE static int first_row(const Problem& p, const WorkTile& work) {
    return p.first_row + work.tile * Br + 16 * (warp() - 4);
  }

  DEVICE void load_rows(const Problem& p, const InputMaps& maps, const WorkTile& work, unsigned n) {
    const int row = p.first_row + work.tile * Br;
    const int first_row = sequence(p, n).first_row + row;
    ROLLED for (int i = 0; i < consumers; i++) {
      const Problem::Place at = p.unfold(work, first_row + i * warpgroup_rows);
      const Coordinates from = query_at(p, {work.batch, at.head}, at.row);
      auto& tiles = Q[i][n % q_stages];
      q_ring[i].fill(n, sizeof tiles, [&](Barrier& landed) {
        tiles[0].load(maps.q, from, landed);
        if constexpr (row_inputs == 2) tiles[1].load(maps.d_o, from, landed);
      });
    }
  }

  // A consumer would wait long for a partial tile's ranges, so this brings them into the L1 cache.
  // It takes a real copy, of one word in each 32 bytes, because a prefetch stops at L2.
  DEVICE void fetch_ranges(const Problem& p, const WorkTile& work, int key) {
    for (int i = 2 * lane(); i < Bc; i += 2 * warp_size) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&unread)),
                   "l"(ranges_at(p, work, key + i)));
    }
  }

  // A new Q comes first if it has a buffer of its own, and later if it must wait for the old one's.
  DEVICE void produce(const RowArguments& a) {
    const Problem& p = a.p;
    const InputMaps& maps = a.inputs.for_this_block(p);
    schedule.follow(k_ring, [&](unsigned n, unsigned t, Step step, bool first) {
      const WorkTile& work = schedule.work(n);
      const int key = step.tile * Bc;
      const Coordinates from = key_at(p, work, sequence(p, n).first_key + key);
      const int row = work.tile * Br;
      if (first && !is_forward) {  // the consumers will read O, for δ, before they can start
        prefetch<T>(p.o, work, {row, std::min(row + Br, p.seq)}, {0, p.dim});
      }
      if (first && q_stages > 1) load_rows(p, maps, work, n);
      k_ring.fill(t, sizeof K[0] + alibi * sizeof key_bias[0], [&](Barrier& landed) {
        if (alibi)
          load_floats(key_bias[t % bias_stages], a.alibi + bias_entry(p, work) + key, landed);
        K[t % stages].load(maps.k, from, landed, a.keys_policy);
      });
      if (first && q_stages == 1) load_rows(p, maps, work, n);
      v_ring.fill(t, sizeof V[0], [&](Barrier& landed) {
        V[t % stages].load(maps.v, from, landed, a.keys_policy);
      });
      if (step.partial && p.tables.ranges) fetch_ranges(p, work, key);
      if (variant == Variant::dense && step.dense) prefetch_dense(p, work, row, key);
    });
    wait_for_all_copies();
  }
};

template <class Consumer, class Block = typename Consumer::Block>
__global__ __launch_bounds__((1 + Block::consumers) * warpgroup_size,
                             1) void row_kernel(const __grid_constant__ RowArguments a) {
  static_assert(sizeof(Block) <= 227 << 10);
  Block& block = shared_memory<Block>();
  if (threadIdx.x == 0) {
    for (auto& ring : block.q_ring) ring.init(1);
    block.schedule.ring.init(1);
    block.k_ring.init(Block::consumers);
    block.v_ring.init(Block::consumers);
    publish_shared_stores();
  }
  __syncthreads();
  if (const int role = warpgroup(); role == 0) {
    if (Block::consumers > 1) lower_registers<Block::consumers == 2 ? 40 : 32>();
    if (uniform(warp()) == 0) block.produce(a);
    if (uniform(warp()) == 1) block.schedule.write(a.p, a.scheduler, Block::jumps);
  } else {
    if (Block::consumers > 1) raise_registers<Block::consumers == 2 ? 232 : 160>();
    Consumer{block, role - 1}.run(a);
    wait_until_sent();
  }
}

// Runs the problem through blocks that have these consumers.
template <class Consumer, class Block = typename Consumer::Block>
Problem launch_row_blocks(const Attention& attention, const Output& result, Call& call,
                          const GradientArguments& backward = {}) {
  const int sms = sm_count(call);
  const Tiling tiling = {.loop = Loop::over_keys,
                         .Br = Block::Br,
                         .Bc = Block::Bc,
                         .blocks_at_once = sms,
                         .sum_bytes = 0,
                         .may_split = Block::is_forward,
                         .fold = Block::is_forward ? fold_of(attention) : 0,
                         .tiles_to_even_out = 2,
                         .by_sequence = Block::by_sequence};
  Problem p = prepare_problem(attention, tiling, call);
  const bool irregular = p.tables.count() || Block::by_sequence;
  const bool triangle = p.causal && p.seq <= p.seq_k && !p.fold && (Block::alibi || !irregular);
  // Three consumers make tiles of 192 rows, which seldom divide seq. So those start above row 0,
  // and the ragged tile is the one that sees the fewest keys.
  if (triangle && Block::consumers == 3) p.first_row = (p.seq - p.row_tiles * p.Br) / 16 * 16;
  const int blocks = std::min(p.work_tiles, sms);
  TileScheduler scheduler;
  // If all of K and V can stay in L2, all heads are mixed, and lengths fall through the whole list.
  const double kv_bytes = 4.0 * p.batch * p.kv_heads * p.seq_k * p.dim;
  const bool mixed = triangle && kv_bytes <= 16 << 20;
  if (mixed) {
    p.mixed_heads = p.batch * p.heads_in_batch;
    scheduler = deal_triangle(p, blocks);
  }
  // Zeroing the counter takes a microsecond, which is too much for a very short call.
  constexpr int few_steps = 24;
  if (p.work_tiles == blocks || (triangle && int64_t{p.work_tiles} * p.steps <= few_steps * sms)) {
    if (!mixed) p.mixed_heads = 1;
    scheduler = {blocks, p.work_tiles};
  } else {
    scheduler.counter = call.take<int>(1);
    zero(scheduler.counter, 1, call);
  }
  // With few rows, K and V are read once. Sparing what is in L2 saves writing that back, which is
  // worth a slightly slower stream if they are no more than a few times its size.
  const bool sparing = has_few_rows(p) && p.strips == 1 && kv_bytes <= 200 << 20;
  // The kernel that adds ALiBi itself takes the table away from `apply_mask`.
  const float* alibi = Block::alibi ? std::exchange(p.tables.key_bias, nullptr) : nullptr;
  const RowArguments arguments = {.inputs = inputs(p, backward.g.d_o, warpgroup_rows, call),
                                  .result = destination(result, like_q(p), call),
                                  .p = p,
                                  .scheduler = scheduler,
                                  .keys_policy = sparing ? L2Policy::evict_first : L2Policy::normal,
                                  .alibi = alibi,
                                  .backward = backward};
  const int threads = (1 + Block::consumers) * warpgroup_size;
  const Grid grid = {blocks, threads, sizeof(Block)};
  launch(row_kernel<Consumer>, grid, call, arguments);
  return p;
}

}  // namespace flash::TARGET::hopper
