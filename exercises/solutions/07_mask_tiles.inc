  for (const Range key : keys) {
    from_all = {std::max(from_all.begin, key.begin), std::min(from_all.end, key.end)};
    if (key.end <= key.begin) continue;
    from_any = {std::min(from_any.begin, key.begin), std::max(from_any.end, key.end)};
  }
// NEXT BLANK
  const auto [from_all, from_any] = keys;
  if (from_all.begin <= rows.begin && rows.end <= from_all.end) return Visibility::hidden;
  if (from_any.end <= rows.begin || rows.end <= from_any.begin) return Visibility::whole;
