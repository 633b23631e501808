    for (int i = 0; i < rows; ++i) {
      for (int d = 0; d < dim; ++d) delta[i] += dO(i, d) * O(i, d);
    }
// NEXT BLANK
      Tile P = multiply(Q, transposed(K), in.scale);  // S, for now
      Tile dS = multiply(dO, transposed(V));          // dP, for now
      for (int i = 0; i < rows; ++i) {
        for (int j = 0; j < keys; ++j) {
          P(i, j) = std::exp(P(i, j) - lse(i, 0));
          dS(i, j) = P(i, j) * (dS(i, j) - delta[i]);
        }
      }
      out.dv.add(first_key, multiply(transposed(P), dO));
      out.dq.add(first_row, multiply(dS, K, in.scale));
      out.dk.add(first_key, multiply(transposed(dS), Q, in.scale));
