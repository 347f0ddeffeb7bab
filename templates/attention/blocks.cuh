// ---- The blocks that a tile visits. A tile's rows are queries, and its blocks of keys are listed from
// the last to the first; or with BY_KEYS they are keys, and its blocks of queries are listed from the first.

constexpr int TILE_ROWS = BY_KEYS ? BLOCK_K : BLOCK_Q, BLOCK_COLUMNS = BY_KEYS ? BLOCK_Q : BLOCK_K;

// What a block needs from the mask tensor. HIDING is for the one block of a tile that sees nothing.
enum Need : u32 { NOTHING, BITS, VALUES, HIDING };

// One word: the first column, a multiple of 16, and what is known of the block in the low bits.
struct Block {
  static constexpr u32 LAST = 4, EDGE = 8, BEFORE_CLEAR = 8;
  u32 word;

  DEV int start() const { return word & ~15u; }
  DEV Need need() const { return Need(word % 4); }
  DEV bool is_last() const { return word & LAST; }
  // Whether the rules may hide some of it. Only backward marks that.
  DEV bool is_edge() const { return word & EDGE; }
  // Whether the next block needs nothing. Only forward marks that.
  DEV bool is_before_clear() const { return word & BEFORE_CLEAR; }
};

// All the blocks that hold some of `columns`. There is always one, though it may be hidden.
struct BlockRange {
  int origin, count;

  DEV explicit BlockRange(Interval columns) {
    const int last = max(columns.end - 1, 0) / BLOCK_COLUMNS;
    count = max(last - columns.start / BLOCK_COLUMNS, 0) + 1;
    origin = (BY_KEYS ? last - count + 1 : last) * BLOCK_COLUMNS;
  }

  static DEV int start(int origin, int index) {
    return origin + index * (BY_KEYS ? BLOCK_COLUMNS : -BLOCK_COLUMNS);
  }
  DEV int start(int index) const { return start(origin, index); }
};
