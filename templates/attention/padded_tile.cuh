// ---- Reading a tile whose rows are `pitch` bytes apart, an odd multiple of 16, so that no two of
// eight rows share a bank. These give a lane's address for loading 16 rows by 32 bytes as four
// matrices, in either order.

DEV u32 down_then_across(u32 tile, int pitch, int down, int across) {
  return tile + lane_index() % 16 * pitch + lane_index() / 16 * 16 + (16 * down * pitch + 32 * across);
}

DEV u32 across_then_down(u32 tile, int pitch, int down, int across) {
  const int row = lane_index() / 16 * 8 + lane_index() % 8;
  return tile + row * pitch + lane_index() / 8 % 2 * 16 + (16 * down * pitch + 32 * across);
}
