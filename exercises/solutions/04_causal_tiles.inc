    if (causal) key_end = first_row + rows + seq_k - seq;  // the tile's last row sees furthest
// NEXT BLANK
      for (int i = 0; i < rows; ++i) {
        const int last_visible = causal ? first_row + i + seq_k - seq : seq_k - 1;
        for (int j = 0; j < tile_size; ++j) {
          if (first_key + j > last_visible) S(i, j) = -INFINITY;
        }
      }
