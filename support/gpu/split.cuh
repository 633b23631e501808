// When there are too few work tiles to fill the GPU, several blocks share each one's main loop.
// In the forward, as in decoding, each block takes some of the keys. For dK and dV, each takes some
// of the query heads that share a kv head. Each leaves its part of the result in the workspace, in
// fp32, and split.cu then merges the parts in a fixed order.
#pragma once
#include "support/gpu/fragment.cuh"
#include "support/gpu/problem.cuh"

namespace flash::TARGET {

// Which of a kernel's results a part belongs to.
enum class Result { O = 0, dK = 0, dV = 1 };

// The parts are kept as [result, batch, heads, rows, part, columns], with the columns padded to a
// multiple of four.
struct PartsShape {
  int results, heads, rows, columns;

  HOST_DEVICE explicit PartsShape(const Problem& p)
      : results(p.loop == Loop::over_keys ? 1 : 2),
        heads(p.loop == Loop::over_keys ? p.heads : p.kv_heads),
        rows(p.loop == Loop::over_keys ? p.seq : p.seq_k),
        columns(ceil_div(p.dim, 4) * 4) {}
  HOST_DEVICE int64_t all_rows(int batch) const { return int64_t{batch} * results * heads * rows; }
};

// Where a row of this block's part is kept, counted in rows.
DEVICE int64_t part_index(const Problem& p, const WorkTile& work, Result which, Problem::Place at) {
  const PartsShape shape(p);
  const unsigned batch = int(which) * p.batch + work.batch;
  const unsigned head = batch * shape.heads + (p.loop == Loop::over_keys ? at.head : work.kv_head);
  return (int64_t{head} * shape.rows + at.row) * p.parts + work.part;
}

// Stores a warp's part of a result. A part of O needs its softmax's m and l too.
template <int Rows, int D>
DEVICE void store_part(const Problem& p, const WorkTile& work, Result which, int first_row,
                       const Fragment<Rows, D>& X, const OnlineSoftmax<Rows>* softmax = nullptr,
                       int first_column = 0) {
  const PartsShape shape(p);
  UNROLL for (int r = 0; r < X.lane_rows; r++) {
    const Problem::Place at = p.unfold(work, first_row + row_of(r));
    if (at.row >= shape.rows) continue;
    const int64_t index = part_index(p, work, which, at);
    if (softmax) store_global(p.part_softmax + index, {softmax->m[r], softmax->l[r]});
    float* line = p.part_sums + index * shape.columns + first_column;
    UNROLL for (int c = 0; c < X.lane_columns; c += 2) {
      if (first_column + column_of(c) >= p.dim) continue;
      store_global(reinterpret_cast<float2*>(line + column_of(c)), {X(r, c), X(r, c + 1)});
    }
  }
}

// Merges the parts, if there are any, into O and its LSE, or into dK and dV.
void merge_parts(const Problem& p, Call& call, const Output& first, const Output& second = {});

}  // namespace flash::TARGET
