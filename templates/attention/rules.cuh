// ---- Mask rules. Each query row sees one interval of keys, whose bounds never fall as the row rises.

struct Interval {
  int start, end;
};

// How many keys a batch entry has.
DEV int key_count(const Params& p, int batch) {
  if constexpr (KEY_LENGTHS) return clamp(load_global<int>(p.key_lengths + 4 * batch), 0, p.len_k);
  return p.len_k;
}

DEV Interval visible_keys(const Params& p, int row, int keys) {
  const int diagonal = BOTTOM_RIGHT ? row + keys - p.len_q : row;
  return {BOUNDED_BEFORE ? max(0, diagonal - p.keys_before) : 0,
          BOUNDED_AFTER ? clamp(diagonal + p.keys_after + 1, 0, keys) : keys};
}

// clang-format off
{% if BY_KEYS -%}
// The same rules, seen from one of the batch entry's keys.
DEV Interval visible_queries(const Params& p, int key, int keys) {
  const int diagonal = BOTTOM_RIGHT ? key - keys + p.len_q : key;
  return {BOUNDED_AFTER ? max(0, diagonal - p.keys_after) : 0,
          BOUNDED_BEFORE ? clamp(diagonal + p.keys_before + 1, 0, p.len_q) : p.len_q};
}

{% endif -%}  // clang-format on
// The keys that some row from `first` to `last` sees. The others are never loaded.
DEV Interval keys_of_any(const Params& p, int first, int last, int keys) {
  return {visible_keys(p, first, keys).start, visible_keys(p, last, keys).end};
}

// The keys that every row from `first` to `last` sees. Blocks within them need no mask.
DEV Interval keys_of_all(const Params& p, int first, int last, int keys) {
  return {visible_keys(p, last, keys).start, visible_keys(p, first, keys).end};
}

DEV bool contains(Interval keys, int start, int count) {
  return start >= keys.start && start + count <= keys.end;
}
