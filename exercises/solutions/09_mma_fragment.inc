    const int column = first + 2 * seat;
    a[0] = load_pair(Q, dim, quad, column);
    a[1] = load_pair(Q, dim, quad + 8, column);
    a[2] = load_pair(Q, dim, quad, column + 8);
    a[3] = load_pair(Q, dim, quad + 8, column + 8);
    b0 = load_pair(K, dim, quad, column);
    b1 = load_pair(K, dim, quad, column + 8);
// NEXT BLANK
  for (int i = 0; i < 4; ++i) {
    const int row = quad + 8 * (i / 2), key = 2 * seat + i % 2;
    store_global(&S[row * 8 + key], c[i]);
  }
