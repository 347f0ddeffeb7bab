#include "attention/sequence.cuh"

// ---- Tiles and blocks. A tile's rows are queries, and its blocks of keys are listed from the last to the
// first; or with BY_KEYS they are keys, and its blocks of queries are listed from the first.

constexpr Axis ROW_AXIS = BY_KEYS ? KEYS : QUERIES, COLUMN_AXIS = BY_KEYS ? QUERIES : KEYS;
constexpr int TILE_ROWS = BY_KEYS ? BLOCK_K : BLOCK_Q, BLOCK_COLUMNS = BY_KEYS ? BLOCK_Q : BLOCK_K;

struct QueryKey {
  int query, key;
};

DEV constexpr QueryKey query_and_key(int row, int column) {
  return {BY_KEYS ? column : row, BY_KEYS ? row : column};
}

// Where a tile's block or a fragment lies among the scores.
struct Place {
  Sequence sequence;
  int head;  // of the queries
  int row, column;

  DEV Rows rows() const { return rows_of_head(sequence, head, row, ROW_AXIS); }
};

struct Interval {
  int start, end;
};

DEV bool contains(Interval columns, int start, int count) {
  return start >= columns.start && start + count <= columns.end;
}

// Whether a block has any of `columns`.
DEV bool touches(Interval columns, int start) {
  return max(start, columns.start) < min(start + BLOCK_COLUMNS, columns.end);
}

// What a block needs from the mask tensor. HIDING is for the one block of a tile that sees nothing.
enum Need : u32 { NOTHING, BITS, VALUES, HIDING };

// One word: the first column, a multiple of 16, and what is known of the block in the low bits.
struct Block {
  static constexpr u32 BAD_PAGE = 1, LAST = 4, EDGE = 8, BEFORE_CLEAR = 8;
  u32 word;

  // {% if STRETCHED %}
  // Such blocks start at multiples of 32.
  static constexpr u32 ENDS_STRETCH = 16;
  DEV int start() const { return word & ~31u; }
  DEV bool ends_stretch() const { return word & ENDS_STRETCH; }
  // {% else %}
  DEV int start() const { return word & ~15u; }
  DEV bool ends_stretch() const { return false; }
  // {% endif %}
  DEV Need need() const { return Need(word % 4); }
  DEV bool is_last() const { return word & LAST; }
  // Whether the rules may hide some of it. Only backward marks that.
  DEV bool is_edge() const { return word & EDGE; }
  // Whether the next block needs nothing. Only forward marks that.
  DEV bool is_before_clear() const { return word & BEFORE_CLEAR; }
  // Whether some of its keys are in a page outside the cache. Such a call has no mask, and so no need.
  DEV bool has_bad_page() const { return word & BAD_PAGE; }
};

// All the blocks that hold some of `columns`. There is always one, though it may be hidden. They are counted
// from `anchor`, a multiple of 16 that none of the columns lies before.
struct BlockRange {
  int origin, count;

  DEV explicit BlockRange(Interval columns, int anchor = 0) {
    const int last = max(columns.end - anchor - 1, 0) / BLOCK_COLUMNS;
    count = max(last - (columns.start - anchor) / BLOCK_COLUMNS, 0) + 1;
    origin = anchor + (BY_KEYS ? last - count + 1 : last) * BLOCK_COLUMNS;
  }

  static DEV int start(int origin, int index) {
    return origin + index * (BY_KEYS ? BLOCK_COLUMNS : -BLOCK_COLUMNS);
  }
  DEV int start(int index) const { return start(origin, index); }
};

// ---- The rules. Each query sees one interval of keys, whose bounds never fall as the query rises.

// The key that a query is aligned with. It may lie outside the sequence.
DEV int diagonal_of(const Params& p, const Sequence& sequence, int query) {
  return BOTTOM_RIGHT ? query + sequence.keys - sequence.queries(p) : query;
}

// Cuts `seen` to the chunk that `key` is in. `shift` leads from keys to what `seen` counts.
DEV Interval within_chunk(const Params& p, Interval seen, int key, int shift = 0) {
  // {% if CHUNKED %}
  if (key < 0) return {};
  const int first = key - key % p.chunk + shift;
  return {max(seen.start, first), clamp(first + int(p.chunk.value), 0, seen.end)};
  // {% else %}
  return seen;
  // {% endif %}
}

DEV Interval visible_keys(const Params& p, const Sequence& sequence, int query) {
  const int keys = sequence.keys, diagonal = diagonal_of(p, sequence, query);
  const Interval window = {BOUNDED_BEFORE ? max(0, diagonal - p.keys_before) : 0,
                           BOUNDED_AFTER ? clamp(diagonal + p.keys_after + 1, 0, keys) : keys};
  return within_chunk(p, window, diagonal);
}

// The same rules, seen from a key.
DEV Interval visible_queries(const Params& p, const Sequence& sequence, int key) {
  const int queries = sequence.queries(p), diagonal = BOTTOM_RIGHT ? key - sequence.keys + queries : key;
  const Interval window = {BOUNDED_AFTER ? max(0, diagonal - p.keys_after) : 0,
                           BOUNDED_BEFORE ? clamp(diagonal + p.keys_before + 1, 0, queries) : queries};
  return within_chunk(p, window, key, diagonal - key);
}

// The keys that some query from `first` to `last` sees. The others are never loaded.
DEV Interval keys_of_any(const Params& p, const Sequence& sequence, int first, int last) {
  return {visible_keys(p, sequence, first).start, visible_keys(p, sequence, last).end};
}

// The keys that every query from `first` to `last` sees. Blocks within them need no mask.
DEV Interval keys_of_all(const Params& p, const Sequence& sequence, int first, int last) {
  return {visible_keys(p, sequence, last).start, visible_keys(p, sequence, first).end};
}

// ---- The rules for rows of either axis. A row past the last sees nothing.

DEV Interval visible_columns(const Params& p, const Sequence& sequence, int row) {
  if (row >= sequence.length(p, ROW_AXIS)) return {};
  return BY_KEYS ? visible_queries(p, sequence, row) : visible_keys(p, sequence, row);
}

// The columns that some of `count` rows from `first` on see.
DEV Interval columns_of_any(const Params& p, const Sequence& sequence, int first, int count) {
  const int last = max(min(first + count, sequence.length(p, ROW_AXIS)) - 1, first);
  return {visible_columns(p, sequence, first).start, visible_columns(p, sequence, last).end};
}

// The columns that all of them see.
DEV Interval columns_of_all(const Params& p, const Sequence& sequence, int first, int count) {
  if (first + count > sequence.length(p, ROW_AXIS)) return {};
  return {visible_columns(p, sequence, first + count - 1).start, visible_columns(p, sequence, first).end};
}
