// ---- The blocks of BLOCK_K keys that a tile visits, from the last to the first.

// What a block needs from the mask tensor. HIDING is for the one block of a tile that sees nothing.
enum Need : u32 { NOTHING, BITS, VALUES, HIDING };

// One word: the first key, a multiple of 16, and what is known of the block in the low bits.
struct Block {
  static constexpr u32 LAST = 4;
  u32 word;

  DEV int key() const { return word & ~15u; }
  DEV Need need() const { return Need(word % 4); }
  DEV bool is_last() const { return word & LAST; }
};

// All the blocks that hold some of `keys`. There is always one, though it may be hidden.
struct BlockRange {
  int last_key, count;

  DEV explicit BlockRange(Interval keys) {
    const int last = max(keys.end - 1, 0) / BLOCK_K;
    last_key = last * BLOCK_K;
    count = max(last - keys.start / BLOCK_K, 0) + 1;
  }

  DEV int key(int index) const { return last_key - index * BLOCK_K; }
};
