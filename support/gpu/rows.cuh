// How softmax.cu shares a row among a group of threads, and moves it at the speed of memory.
//
// Memory is fastest when each thread moves a chunk of 16 aligned bytes, and neighbouring threads
// move neighbouring chunks. A row can start and end anywhere, so we use vector loads for its
// aligned middle, and scalar loads for its ends. For 4 threads and 45 floats:
//
//   column   0 1  2     6     10    14    18    22    26    30    34    38     42 43 44
//            . .  [....][....][....][....][....][....][....][....][....][....]  .  .  .
//   thread   0 1    0     1     2     3     0     1     2     3     0     1     2  3  0
#pragma once
#include <algorithm>
#include <array>
#include <climits>

#include "support/gpu/gpu.cuh"

namespace flash::TARGET {

inline constexpr int vector_bytes = 16, ends_per_thread = 2, largest_group = 1024;

// A group is a whole block, or else a power-of-two part of a warp, so short rows share a warp.
struct Groups {
  int size, per_block;
  int rank_bits;     // the low bits of a thread's number, which give its rank in its group
  bool heads_first;  // whether the next group takes the next head, rather than the next row
};

// Groups just large enough to hold a row of `output` at `chunks` chunks a thread, if any is.
inline Groups form_groups(const Softmax& p, const Output& output, int chunks,
                          const View<const uint8_t>& mask = {}) {
  constexpr int block_of_short_rows = 128;
  const int width = vector_bytes / size_of(p.dtype);
  const auto first = int64_t(reinterpret_cast<uintptr_t>(output.data) / size_of(p.dtype));
  const bool aligned = (first | output.batch | output.head | output.row | p.seq_k) % width == 0;
  const int ends = aligned ? 0 : std::min(p.seq_k, 2 * (width - 1));
  const int wanted = std::max(ceil_div(p.seq_k / width, chunks), ceil_div(ends, ends_per_thread));
  const int rank_bits = std::bit_width(unsigned(std::clamp(wanted, 1, largest_group) - 1));
  if (wanted <= warp_size) return {1 << rank_bits, block_of_short_rows >> rank_bits, rank_bits};
  // Heads that share a mask run together, so that it is still in the cache for all but the first.
  const int whole_warps = std::min(ceil_div(wanted, warp_size) * warp_size, largest_group);
  return {whole_warps, 1, rank_bits, /*heads_first=*/mask.data && mask.head == 0};
}

// Where warps leave their results for one another. The max and the sum each have their own place,
// or a fast warp's sum could overwrite a max that a slow warp has yet to read.
enum class Reduce { max, sum };
using WarpResults = float[2][warp_size];

inline Grid grid_of(const Softmax& p, Groups groups) {
  const int64_t rows = int64_t{p.batch} * p.heads * p.seq;
  return {ceil_div(rows, groups.per_block), groups.size * groups.per_block, sizeof(WarpResults)};
}

// Reduces x over each group of `lanes` lanes. Partners swap at distances 1, 2, 4, ..., so that
// every lane ends up with the result.
template <Reduce how>
DEVICE float across_lanes(float x, int lanes) {
  UNROLL for (int distance = 1; distance < warp_size; distance *= 2) {
    if (distance >= lanes) continue;
    const float other = __shfl_xor_sync(all_lanes, x, distance);
    x = how == Reduce::max ? fmaxf(x, other) : x + other;
  }
  return x;
}

template <Reduce how>
DEVICE float across_group(float x, Groups groups) {
  constexpr float none = how == Reduce::max ? -INFINITY : 0;
  float* of_warp = shared_memory<WarpResults>()[int(how)];
  x = across_lanes<how>(x, groups.size);
  if (groups.size <= warp_size) return x;
  if (lane() == 0) store_shared(&of_warp[warp()], x);
  __syncthreads();  // every warp's result is there
  const bool is_a_warp = lane() < groups.size / warp_size;
  return across_lanes<how>(is_a_warp ? load_shared(&of_warp[lane()]) : none, warp_size);
}

// Some of a thread's share of its row: `Chunks` of its chunks, from number `first` on, and then
// `Scalars` of the elements at the row's ends.
template <int Chunks, int Scalars>
struct Part {
  int first = 0;
};
template <int Chunks>
using Held = Part<Chunks, ends_per_thread>;  // what stays in registers from load to store
using Extra = Part<1, 0>;                    // a chunk beyond that, in a very long row

template <size_t N>
using Floats = std::array<float, N>;

template <size_t N>
DEVICE Floats<N> operator*(float factor, Floats<N> x) {
  UNROLL for (size_t i = 0; i < N; ++i) x[i] *= factor;
  return x;
}

// N elements, packed into registers as they were in memory.
template <class Element, int N>
struct alignas(N * sizeof(Element)) Packed {
  std::array<uint32_t, N * sizeof(Element) / sizeof(uint32_t)> words;

  DEVICE Element operator[](int i) const { return std::bit_cast<std::array<Element, N>>(words)[i]; }
};

// A part as it was loaded. Nothing waits for a load until its element is used, so all of a part's
// loads are in flight together.
template <class Element, int Width, int Chunks, int Scalars>
struct Loaded {
  static constexpr int size = Chunks * Width + Scalars;
  std::array<Packed<Element, Width>, Chunks> chunks;
  std::array<Element, Scalars> scalars;

  DEVICE float operator[](int i) const {
    if (Scalars > 0 && i >= Chunks * Width) return to_float(scalars[i - Chunks * Width]);
    return to_float(chunks.data()[i / Width][i % Width]);  // plain [] draws a false GCC warning
  }
};

// One thread's view of its group's row, in every tensor. Its chunks are aligned in `output`.
template <class T>
class ThreadRow {
 public:
  static constexpr int width = vector_bytes / sizeof(T);

  DEVICE ThreadRow(const Softmax& p, const Output& output, Groups groups)
      : threads_(groups.size), rank_(int(threadIdx.x) & ((1 << groups.rank_bits) - 1)) {
    const uint64_t n = uint64_t{blockIdx.x} * groups.per_block + (threadIdx.x >> groups.rank_bits);
    const unsigned inner = groups.heads_first ? p.heads : p.seq;
    const unsigned outer = groups.heads_first ? p.seq : p.heads;
    batch_ = int(n / inner / outer);
    head_ = int(n / inner % outer);
    row_ = int(n % inner);
    if (groups.heads_first) std::swap(head_, row_);

    // The last block's spare groups get an empty row, since their lanes must join in the shuffles.
    length_ = unsigned(batch_) < unsigned(p.batch) ? p.seq_k : 0;
    visible_ = p.causal ? std::clamp(row_ + 1 + (p.seq_k - p.seq), 0, length_) : length_;
    const auto first_byte = reinterpret_cast<uintptr_t>(address<T>(output, batch_, head_, row_));
    begin_ = std::min(int(-first_byte % vector_bytes / sizeof(T)), length_);
    end_ = begin_ + (length_ - begin_) / width * width;
  }

  DEVICE bool has_chunk(int chunk) const { return chunk_column(chunk) < end_; }

  // What lies past the end, or in a chunk that the causal mask hides, is not read and comes as 0.
  template <class Element = T, class Stored, int Chunks, int Scalars>
  DEVICE auto load(const View<Stored>& view, Part<Chunks, Scalars> part) const {
    using Piece = Packed<Element, width>;
    const Element* from = address<Element>(view, batch_, head_, row_);
    Loaded<Element, width, Chunks, Scalars> loaded = {};
    // An input may be aligned differently from the output. A mask that heads share often is.
    const auto first_byte = reinterpret_cast<uintptr_t>(from + begin_);
    if (view.column == 1 && first_byte % sizeof(Piece) == 0) {
      read<Piece>(loaded.chunks, from, 1, part.first);
    } else if (view.column == 1 && first_byte % sizeof(uint32_t) == 0) {
      read<uint32_t>(loaded.chunks, from, 1, part.first);
    } else {
      read<Element>(loaded.chunks, from, view.column, part.first);
    }
    UNROLL for (int i = 0; i < Scalars; ++i) {
      const int column = scalar_column(i);
      if (column < visible_) loaded.scalars[i] = load_global(from + column * view.column);
    }
    return loaded;
  }

  // Which elements are hidden: by `mask` if there is one, by the causal mask, or by the row's end.
  template <int Chunks, int Scalars>
  DEVICE auto load_mask(Part<Chunks, Scalars> part, const View<const uint8_t>& mask = {}) const {
    using Bytes = std::conditional_t<width == sizeof(uint64_t), uint64_t, uint32_t>;
    Loaded<uint8_t, width, Chunks, Scalars> flags = {};
    if (mask.data) flags = load<uint8_t>(mask, part);
    std::array<bool, flags.size> is_hidden;
    UNROLL for (int c = 0; c < Chunks; ++c) {
      auto bytes = std::bit_cast<Bytes>(flags.chunks[c]);
      const int visible = std::max(visible_in(part.first + c), 0);
      if (visible < width) bytes |= ~Bytes{0} << CHAR_BIT * visible;
      UNROLL for (int i = 0; i < width; ++i) {
        is_hidden[c * width + i] = bytes & Bytes{UCHAR_MAX} << CHAR_BIT * i;
      }
    }
    UNROLL for (int i = 0; i < Scalars; ++i) {
      is_hidden[Chunks * width + i] = flags.scalars[i] || scalar_column(i) >= visible_;
    }
    return is_hidden;
  }

  template <int Chunks, int Scalars, size_t N>
  DEVICE void store(const Output& output, Part<Chunks, Scalars> part, const Floats<N>& x) const {
    T* to = address<T>(output, batch_, head_, row_);
    UNROLL for (int c = 0; c < Chunks; ++c) {
      if (!has_chunk(part.first + c)) break;
      const Packed<T, width> chunk = rounded<width>(&x[c * width]);
      const int column = chunk_column(part.first + c);
      if (output.column == 1) {
        store_global(reinterpret_cast<Packed<T, width>*>(to + column), chunk);
      } else {
        UNROLL for (int i = 0; i < width; ++i) {
          store_global(to + (column + i) * output.column, chunk[i]);
        }
      }
    }
    if constexpr (Scalars > 0) {
      const Packed<T, Scalars> scalars = rounded<Scalars>(&x[Chunks * width]);
      UNROLL for (int i = 0; i < Scalars; ++i) {
        const int column = scalar_column(i);
        if (column < length_) store_global(to + column * output.column, scalars[i]);
      }
    }
  }

 private:
  DEVICE int chunk_column(int chunk) const { return begin_ + (chunk * threads_ + rank_) * width; }
  DEVICE int visible_in(int chunk) const { return std::min(end_, visible_) - chunk_column(chunk); }
  DEVICE int scalar_column(int i) const {
    const int nth = i * threads_ + rank_;
    return nth < begin_ ? nth : nth + (end_ - begin_);
  }

  // Reads each chunk one Unit at a time, `step` Units apart.
  template <class Unit, class Chunk, size_t Chunks>
  DEVICE void read(std::array<Chunk, Chunks>& to, const auto* from, int64_t step, int first) const {
    UNROLL for (int c = 0; c < int{Chunks}; ++c) {
      const auto* start = reinterpret_cast<const Unit*>(from + chunk_column(first + c) * step);
      if (visible_in(first + c) <= 0) continue;
      std::array<Unit, sizeof(Chunk) / sizeof(Unit)> units;
      UNROLL for (int i = 0; i < int{units.size()}; ++i) units[i] = load_global(start + i * step);
      to[c].words = std::bit_cast<decltype(Chunk::words)>(units);
    }
  }

  template <int N>
  DEVICE static Packed<T, N> rounded(const float* values) {
    Packed<T, N> chunk;
    UNROLL for (size_t w = 0; w < chunk.words.size(); ++w) {
      if constexpr (is_fp32<T>) {
        chunk.words[w] = std::bit_cast<uint32_t>(values[w]);
      } else {
        chunk.words[w] = pack<T>(values[2 * w], values[2 * w + 1]);
      }
    }
    return chunk;
  }

  int threads_, rank_;
  int batch_, head_, row_;
  int length_, visible_;  // the causal mask hides columns [visible_, length_)
  int begin_, end_;       // the columns that lie in whole chunks
};

}  // namespace flash::TARGET
