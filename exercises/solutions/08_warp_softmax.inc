  float scores[per_lane];
  float m = -INFINITY;
  for (int i = 0; i < per_lane; ++i) {
    const int column = i * warp_size + lane();
    scores[i] = column < length ? load_global(x + column) : -INFINITY;
    m = fmaxf(m, scores[i]);
  }
  for (int bits = 1; bits < warp_size; bits *= 2) {
    m = fmaxf(m, __shfl_xor_sync(all_lanes, m, bits));
  }
  float l = 0;
  for (int i = 0; i < per_lane; ++i) l += expf(scores[i] - m);
  for (int bits = 1; bits < warp_size; bits *= 2) {
    l += __shfl_xor_sync(all_lanes, l, bits);
  }
  for (int i = 0; i < per_lane; ++i) {
    const int column = i * warp_size + lane();
    if (column < length) store_global(y + column, expf(scores[i] - m) / l);
  }
