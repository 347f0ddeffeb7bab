// ---- The rules, for rows that are queries or, with BY_KEYS, keys. A row past the last sees nothing.

DEV int row_count(const Params& p, int keys) { return BY_KEYS ? keys : p.len_q; }

DEV Interval visible_columns(const Params& p, int row, int keys) {
  if (row >= row_count(p, keys)) return {};
  // clang-format off
  return visible_{{ "queries" if BY_KEYS else "keys" }}(p, row, keys);
  // clang-format on
}

// The columns that some of `count` rows from `first` on see.
DEV Interval columns_of_any(const Params& p, int first, int count, int keys) {
  const int last = max(min(first + count, row_count(p, keys)) - 1, first);
  return {visible_columns(p, first, keys).start, visible_columns(p, last, keys).end};
}

// The columns that all of them see.
DEV Interval columns_of_all(const Params& p, int first, int count, int keys) {
  if (first + count > row_count(p, keys)) return {};
  return {visible_columns(p, first + count - 1, keys).start, visible_columns(p, first, keys).end};
}

// Whether a block has any of `columns`.
DEV bool touches(Interval columns, int start) {
  return max(start, columns.start) < min(start + BLOCK_COLUMNS, columns.end);
}
