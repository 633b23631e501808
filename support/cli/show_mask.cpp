// --show-mask: a picture of the first batch and head, by the KeySummary that the kernels use.
#include "support/cli/progress.h"
#include "support/cli/report.h"
#include "support/common/json.h"
#include "support/common/mask.h"

namespace flash::cli {
namespace {

constexpr int tile = 128;

// A dense mask or bias is judged by its values: a tile is whole only if they change no score in it.
Visibility dense_visibility(const Attention& p, Range rows, int first_key) {
  bool all_hidden = true, all_plain = true;
  for (int i = rows.begin; i < rows.end; i++) {
    const bool skips_low = is_dense(p.bias) && sees_ordinary_key(p, 0, 0, i);
    for (int j = first_key; j < std::min(first_key + tile, p.seq_k); j++) {
      const float bias = is_dense(p.bias) ? *address<float>(p.bias, 0, 0, i, j) : 0;
      const bool hidden = is_dense(p.hidden) && *address<uint8_t>(p.hidden, 0, 0, i, j);
      all_hidden = all_hidden && (hidden || bias <= (skips_low ? hiding_bias : -INFINITY));
      all_plain = all_plain && !hidden && bias == 0;
      if (!all_hidden && !all_plain) return Visibility::partial;
    }
  }
  return all_hidden ? Visibility::hidden : Visibility::whole;
}

// Down a column of tiles, the ranges' answer can change only where one of them begins or ends.
// Returns the next tile after `row` at which it may, or `rows`.
int end_of_run(const KeySummary& keys, int row, int rows) {
  int end = rows;
  for (const Range hidden : {keys.from_all.a, keys.from_all.b, keys.from_any.a, keys.from_any.b}) {
    for (const int edge : {hidden.begin / tile, hidden.end / tile}) {
      if (edge >= row) end = std::min(end, std::max(edge, row + 1));
    }
  }
  return end;
}

}  // namespace

std::string mask_text(const Attention& p, const Options& options) {
  constexpr int most_cells = 64;
  constexpr std::array symbols = {'.', '+', '#'};  // by Visibility
  const int rows = ceil_div(p.seq, tile), columns = ceil_div(p.seq_k, tile);
  const int zoom = ceil_div(std::max(rows, columns), most_cells);  // tiles along a cell's side
  const bool dense = is_dense(p.bias) || is_dense(p.hidden);
  Texts picture(ceil_div(rows, zoom), std::string(ceil_div(columns, zoom), ' '));
  std::array<int64_t, 3> counts = {};
  start_step("classifying the tiles");
  for (int column = 0; column < columns; column++) {
    show_share(double(column) / columns);
    KeySummary keys;
    for (int n = 0; n < tile; n++) keys.add(hidden_rows(p, 0, 0, column * tile + n));
    for (int row = 0, end = 0; row < rows; row = end) {
      const Range range = {row * tile, std::min((row + 1) * tile, p.seq)};
      Visibility seen = keys.seen_from(range);
      const bool look = dense && seen != Visibility::hidden;
      if (look) seen = std::min(seen, dense_visibility(p, range, column * tile));
      end = look ? row + 1 : end_of_run(keys, row, rows);
      counts[size_t(seen)] += end - row;
      for (int y = row / zoom; y <= (end - 1) / zoom; y++) {
        char& cell = picture[y][column / zoom];
        cell = cell == ' ' || cell == symbols[size_t(seen)] ? symbols[size_t(seen)] : '+';
      }
    }
  }

  const auto [skipped, partial, whole] = counts;
  Json json = Json().add("tile", tile).add("skipped", skipped).add("partial", partial);
  if (options.json) return json.add("whole", whole).text() + "\n";
  std::string text = concat("Tiles of ", tile, " x ", tile, " for batch 0, head 0: ", p.seq,
                            " rows down, ", p.seq_k, " keys across.\n");
  if (zoom > 1) text += concat("Each character stands for ", zoom, " x ", zoom, " tiles.\n");
  for (const std::string& row : picture) text += concat("\n  ", row);
  return text +
         concat("\n\n. skipped ", skipped, "   + partial ", partial, "   # whole ", whole, "\n");
}

}  // namespace flash::cli
