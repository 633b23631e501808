// Exercise 4: causal skipping, with a ragged tail.                    make exercise N=4
// Read first: NOTES.md, chapter 3, "Tiling", and chapter 5, "Masks as ranges".
//
// A GPU's tiles have a fixed size, so the last tile of keys is padded with zeros. Those filler keys
// must get no weight. And if `causal` is set, row i sees only the keys j <= i + seq_k - seq, so
// that the last row sees them all. With tiles of 4, seq = 6 and seq_k = 9:
//
//              key  0 1 2 3   4 5 6 7   8
//          row 0    # # # #   . . . .   . f f f       #  visible
//              1    # # # #   # . . .   . f f f       .  hidden
//              2    # # # #   # # . .   . f f f       f  filler
//              3    # # # #   # # # .   . f f f   <-  this tile need not even be loaded
//
//              4    # # # #   # # # #   . f f f
//              5    # # # #   # # # #   # f f f
//
// Budget: load no tile of keys that is hidden from all of the tile's rows.
#include "exercises/grader/grader.h"

namespace exercises {

void causal_tiles(const Inputs& in, bool causal, Tensor& o) {
  const int seq = in.q.rows, seq_k = in.k.rows, dim = in.q.columns;
  for (int first_row = 0; first_row < seq; first_row += tile_size) {
    const int rows = std::min(tile_size, seq - first_row);
    const Tile Q = in.q.load(first_row, rows);
    RunningOutput output(rows, dim);

    // Stop the loop below as early as you can.
    int key_end = seq_k;
    // YOUR CODE: about 1 line
    // END

    for (int first_key = 0; first_key < key_end; first_key += tile_size) {
      const Tile K = in.k.load_padded(first_key);
      const Tile V = in.v.load_padded(first_key);
      Tile S = multiply(Q, transposed(K), in.scale);  // rows × tile_size

      // Hide the scores that must not count.
      // YOUR CODE: about 6 lines
      // END
      output.absorb(S, V);
    }
    o.store(first_row, output.finish());
  }
}

}  // namespace exercises

int main() { exercises::grade_causal_tiles(exercises::causal_tiles); }

// Hint: a filler key's score is 0, and exp(0) is not 0. Which score does give a weight of 0? For
// key_end, ask which of the tile's rows sees furthest.
