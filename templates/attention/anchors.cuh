// ---- Whether a mask's fills may be skipped in a tile of queries. A thread block decides that together.
// Shared memory holds a word for each warp, then a byte for each row of the tile.

constexpr int WARPS = THREADS / 32;

struct Region {
  int batch, first_head, first_row, rows;  // rows alternate between `pack` heads
  int first_query, last_query, keys;
};

DEV Region region_of(const Params& p, int batch, int head, int first_row) {
  const int pack = p.pack.value, rows = min(BLOCK_Q, p.len_q * pack - first_row);
  return {batch,
          head * pack,
          first_row,
          rows,
          first_row / p.pack,
          (first_row + rows - 1) / p.pack,
          key_count(p, batch)};
}

// The sum of each warp's `count` over the warps before this one, and over all.
struct Prefix {
  int before, total;
};

DEV Prefix sum_over_warps(int count) {
  if (lane_index() == 0) store_shared(shared_base() + thread_index() / 32 * 4, count);
  sync_block();
  Prefix prefix = {};
  if (lane_index() < WARPS) prefix.total = load_shared<int>(shared_base() + 4 * lane_index());
  prefix.before = sum_over_lanes(lane_index() < thread_index() / 32 ? prefix.total : 0);
  prefix.total = sum_over_lanes(prefix.total);
  sync_block();
  return prefix;
}

// Whether every row sees a key beside which a fill has no weight.
DEV bool is_anchored(const Params& p, const Region& region) {
  static_assert(BLOCK_Q <= THREADS);
  const u32 anchored_at = shared_base() + 4 * WARPS;
  store_shared(anchored_at + thread_index(), u8(thread_index() >= region.rows));
  sync_block();
#pragma unroll 4
  for (int item = thread_index(); item < region.rows * int(p.segments.value); item += THREADS) {
    const int segment = item % p.segments, row = region.first_row + item / p.segments, query = row / p.pack;
    const char* anchors = p.mask_anchors.row(region.batch, region.first_head + row % p.pack, query);
    const int anchor = load_global<u16>(anchors + segment * p.mask_anchors.column_stride);
    const bool visible = contains(visible_keys(p, query, region.keys), segment * SEGMENT + anchor, 1);
    if (anchor != NO_ANCHOR && visible) store_shared(anchored_at + row - region.first_row, u8(1));
  }
  sync_block();
  return sum_over_warps(any_lane(!load_shared<u8>(anchored_at + thread_index()))).total == 0;
}
