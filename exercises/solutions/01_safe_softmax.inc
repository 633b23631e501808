  float m = -INFINITY;
  for (int j = 0; j < x.rows; ++j) m = std::max(m, x.read(j));
  float l = 0;
  for (int j = 0; j < x.rows; ++j) l += std::exp(x.read(j) - m);
  for (int j = 0; j < x.rows; ++j) y.write(j, std::exp(x.read(j) - m) / l);
