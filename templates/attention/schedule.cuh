// ---- The order of tiles. A tile is BLOCK_Q query rows of one head.

struct Tile {
  int row, head, batch;
};

// Where later rows may see more keys, long tiles go first, so that short ones fill the last wave. That
// is done within sections of heads whose K and V fit in L2 together; the first may be narrower.
DEV Tile tile_at(const Params& p, int index) {
  int block = index % p.row_blocks, head = index / p.row_blocks;
  if constexpr (BOUNDED_AFTER || MASKED) {
    const int blocks = p.row_blocks.value, lead = p.lead_heads.value;
    const Divisor width = head < lead ? p.lead_heads : p.section_heads;
    const int first = head < lead ? 0 : head - (head - lead) % p.section_heads;
    const int within = index - first * blocks;
    block = blocks - 1 - within / width;
    head = first + within % width;
  }
  // Neighbours are the heads of a batch entry, or the batch entries that share a head's mask.
  const int minor = head % p.neighbours, major = head / p.neighbours;
  return MASKED && p.batch_first ? Tile{block * BLOCK_Q, major, minor} : Tile{block * BLOCK_Q, minor, major};
}
