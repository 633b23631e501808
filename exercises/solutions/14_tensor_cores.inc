  UNROLL for (int r = 0; r < S.rows; ++r) {
    UNROLL for (int c = 0; c < S.columns; ++c) {
      const int row = first_row + row_of(r), key = first_key + column_of(c);
      if (key >= shape.seq || (shape.causal && key > row)) S[r][c] = -INFINITY;
    }
  }
// NEXT BLANK
  const int key_end = shape.causal ? min(block_row + Br, shape.seq) : shape.seq;
  Q.start_loading(q, block_row, shape.seq);
  K[0].start_loading(k, 0, shape.seq);
  V[0].start_loading(v, 0, shape.seq);
  for (int first_key = 0, buffer = 0; first_key < key_end; first_key += Bc, buffer ^= 1) {
    cp_async_wait_all();
    __syncthreads();  // this K and V have arrived, and every warp is done with the other buffers
    const int next_key = first_key + Bc;
    if (next_key < key_end) {
      K[buffer ^ 1].start_loading(k, next_key, shape.seq);
      V[buffer ^ 1].start_loading(v, next_key, shape.seq);
    }
    auto S = multiply_transposed(Q, K[buffer]);
    if (next_key >= key_end) hide(S, warp_row, first_key, shape);  // Br = Bc: only the last tile
    UNROLL for (int r = 0; r < S.rows; ++r) {
      softmax[r].absorb(S[r], O[r], shape.scale * log2_e);
    }
    multiply_add(O, S, V[buffer]);
  }
