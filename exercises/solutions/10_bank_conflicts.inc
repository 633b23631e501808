  return row * side + (column ^ row);  // (column + row) % side works too
