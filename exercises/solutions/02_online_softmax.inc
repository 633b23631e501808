  for (int j = 0; j < x.rows; ++j) {
    const float score = x.read(j);
    if (score == -INFINITY) continue;  // it adds nothing, and m may still be -inf
    const float m_new = std::max(m, score);
    l = l * std::exp(m - m_new) + std::exp(score - m_new);
    m = m_new;
  }
