// clang-format off
{% include "prelude.cuh" %}
{% include "ptx/bits.cuh" %}
{% include "attention/summary.cuh" %}
{% include "attention/rules.cuh" %}
{% include "attention/blocks.cuh" %}
// clang-format on
// ==== Lists the blocks that a tile must visit, from a mask's summary and the rules.
//
// A thread block writes one list: a count, then that many Blocks. Tiles that must have equal lists
// share one, such as all heads under a mask that they share. Shared memory holds a word for each
// warp, then a byte for each row of the tile.

constexpr int WARPS = THREADS / 32;

struct Region {
  int batch, first_head, first_row, rows;  // rows alternate between `pack` heads
  int first_query, last_query, keys;
};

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

DEV u32 kinds_in(const Params& p, const Region& region, int key) {
  const int heads = p.mask_cells.head_stride ? p.pack.value : 1;
  u32 kinds = 0;
  for (int head = region.first_head; head < region.first_head + heads; ++head) {
#pragma unroll 4
    for (int cell_row = region.first_query / CELL; cell_row <= region.last_query / CELL; ++cell_row) {
      const char* cells = p.mask_cells.row(region.batch, head, cell_row);
#pragma unroll
      for (int offset = 0; offset < BLOCK_K; offset += CELL)
        kinds |= load_global<u8>(cells + min(key + offset, p.len_k - 1) / CELL);
    }
  }
  return kinds;
}

extern "C" __global__ void __launch_bounds__(THREADS) list_blocks(const __grid_constant__ Params p) {
  const int row_block = block_index() % p.row_blocks, plane = block_index() / p.row_blocks;
  const int head = plane % p.heads, batch = plane / p.heads;
  Region region = {batch, head * int(p.pack.value), row_block * BLOCK_Q};
  region.rows = min(BLOCK_Q, p.len_q * int(p.pack.value) - region.first_row);
  region.first_query = region.first_row / p.pack,
  region.last_query = (region.first_row + region.rows - 1) / p.pack;
  await_previous_kernel();

  region.keys = key_count(p, batch);
  const bool fills_count = ADDITIVE && !is_anchored(p, region);
  const BlockRange range(keys_of_any(p, region.first_query, region.last_query, region.keys));
  char* list = p.lists.row(batch, head, row_block);
  int count = 0;
  for (int first = 0; first < range.count; first += THREADS) {
    const int index = first + thread_index();
    u32 kinds = index < range.count ? kinds_in(p, region, range.key(index)) : 0;
    if (fills_count && kinds & HAS_FILL) kinds |= HAS_OPEN | HAS_VALUE;
    const u32 live = ballot(kinds & HAS_OPEN);
    const Prefix prefix = sum_over_warps(count_bits(live));
    if (kinds & HAS_OPEN) {
      const Need need = kinds & HAS_VALUE ? VALUES : kinds & HAS_CLOSED ? BITS : NOTHING;
      const int position = count + prefix.before + count_bits(live & low_bits(lane_index()));
      store_global(list + 4 + 4 * position, u32(range.key(index)) | need);
    }
    count += prefix.total;
  }
  if (thread_index() != 0) return;
  // Kernels expect a block even where all is hidden.
  if (count == 0) store_global(list + 4, u32(range.key(0)) | HIDING);
  store_global(list, max(count, 1));
}
