// Bounds on who can see whom in one kv head. They only save time: within them the reference still
// asks its own definition of the masks, and so a sparse problem costs no more than its band.
#pragma once
#include <algorithm>
#include <vector>

#include "flash.h"

namespace flash::reference {

struct Span {
  int begin = 0, end = 0;

  int size() const { return std::max(end - begin, 0); }
  // Cuts off either end that `gap` covers.
  void trim(Span gap) {
    if (gap.begin <= begin) begin = std::max(begin, gap.end);
    if (gap.end >= end) end = std::min(end, gap.begin);
  }
};

struct Reach {
  std::vector<Span> rows, keys;  // the rows that may see each key, and the keys for each row

  Reach(const Attention& p, int batch, int kv_head) : keys(p.seq) {
    for (int j = 0; j < p.seq_k; j++) rows.push_back(rows_for(p, batch, kv_head, j));
    // A row's keys run from the first whose rows end after it, to the last whose rows begin by it.
    for (int i = 0, j = 0; i < p.seq; i++) {
      while (j < p.seq_k && (rows[j].size() == 0 || rows[j].end <= i)) j++;
      keys[i].begin = j;
    }
    for (int i = p.seq - 1, j = p.seq_k; i >= 0; i--) {
      while (j > 0 && (rows[j - 1].size() == 0 || rows[j - 1].begin > i)) j--;
      keys[i].end = j;
    }
  }

  static Span rows_for(const Attention& p, int batch, int kv_head, int j) {
    Span span = {0, p.seq};
    int keys_end = p.seq_k;
    if (const int32_t* starts = p.cu_seqlens_k) {
      const int64_t next = std::upper_bound(starts, starts + p.sequences + 1, j) - starts;
      if (next == 0 || next > p.sequences) return {};
      span = {p.cu_seqlens_q[next - 1], p.cu_seqlens_q[next]};
      keys_end = starts[next];
    }
    if (p.causal) span.trim({0, span.end - (keys_end - j)});
    if (!p.ranges.data) return span;

    const View<const int32_t> r = p.ranges;
    const int32_t* key = r.data + batch * r.batch + kv_head * r.head + j * r.row;
    const auto c = [&](int n) { return key[n * r.column]; };
    const bool whole_gaps = p.range_columns == (p.causal ? 2 : 4);
    span.trim({c(0), whole_gaps ? c(1) : p.seq});
    if (!p.causal) span.trim(whole_gaps ? Span{c(2), c(3)} : Span{0, c(1)});
    return span;
  }
};

}  // namespace flash::reference
