// ---- The order of tiles. A tile is TILE_ROWS rows of one head.

struct Tile {
  int row, head, batch;
};

// Where rows may see unequal numbers of columns, long tiles go first, so that short ones fill the last
// wave. That is done within sections of heads whose columns fit in L2 together. The first may be
// narrower, and the last, the tail, wider.
DEV Tile tile_at(const Params& p, int index) {
  int block = index % p.row_blocks, head = index / p.row_blocks;
  if constexpr (BOUNDED_AFTER || MASKED) {
    const int blocks = p.row_blocks.value, lead = p.lead_heads.value;
    Divisor width = head < lead ? p.lead_heads : p.section_heads;
    int first = head < lead ? 0 : head - (head - lead) % p.section_heads;
    if (BY_KEYS && head >= p.tail_start) width = p.tail_heads, first = p.tail_start;
    const int within = index - first * blocks;
    block = BY_KEYS ? within / width : blocks - 1 - within / width;
    head = first + within % width;
  }
  // Neighbours are the heads of a batch entry, or the batch entries that share a head's mask.
  const int minor = head % p.neighbours, major = head / p.neighbours;
  return MASKED && p.batch_first ? Tile{block * TILE_ROWS, major, minor}
                                 : Tile{block * TILE_ROWS, minor, major};
}
