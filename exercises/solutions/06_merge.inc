  const float m = std::max(a.lse, b.lse);
  if (m == -INFINITY) return both;
  const float weight_a = std::exp(a.lse - m), weight_b = std::exp(b.lse - m);
  const float l = weight_a + weight_b;
  for (size_t d = 0; d < a.O.size(); ++d) both.O[d] = (weight_a * a.O[d] + weight_b * b.O[d]) / l;
  both.lse = m + std::log(l);
