#include "ptx/bits.cuh"
#include "attention/rules.cuh"
#include "attention/summary.cuh"

// ==== Lists the blocks that a tile must visit, from a mask's summary and the rules.
//
// A thread block writes one list: a count, then that many Blocks. Tiles that must have equal lists
// share one, such as all heads under a mask that they share.

DEV u32 kinds_in(const Params& p, const Region& region, int key) {
  const int heads = p.mask_cells.head_stride ? p.pack.value : 1;
  u32 kinds = 0;
  for (int head = region.first_head; head < region.first_head + heads; ++head) {
#pragma unroll 4
    for (int cell_row = region.first_query / CELL; cell_row <= region.last_query / CELL; ++cell_row) {
      const char* cells = p.mask_cells.row(region.sequence.batch, head, cell_row);
#pragma unroll
      for (int offset = 0; offset < BLOCK_K; offset += CELL)
        kinds |= load_global<u8>(cells + min(key + offset, region.sequence.capacity(p, KEYS) - 1) / CELL);
    }
  }
  return kinds;
}

extern "C" __global__ void __launch_bounds__(THREADS) list_blocks(const __grid_constant__ Params p) {
  const int row_block = block_index() % p.row_blocks, plane = block_index() / p.row_blocks;
  const int head = plane % p.heads, batch = plane / p.heads, row = row_block * TILE_ROWS;
  await_previous_kernel();

  Region region = region_of(p, batch, head, BY_KEYS ? 0 : row);
  bool fills_count = ADDITIVE && !BY_KEYS && !can_skip_fills(p, region);
  const BlockRange range(BY_KEYS ? columns_of_any(p, region.sequence, row, TILE_ROWS)
                                 : keys_of_any(p, region.sequence, region.first_query, region.last_query));
  char* list = p.lists.row(batch, head, row_block);
  int count = 0;
  for (int first = 0; first < range.count; first += THREADS) {
    const int index = first + thread_index(), start = range.start(index);
    if (BY_KEYS && index < range.count) {
      region = region_of(p, batch, head, start);
      fills_count = ADDITIVE && !load_global<u8>(p.skippable.row(batch, head, start / BLOCK_Q));
    }
    u32 kinds = index < range.count ? kinds_in(p, region, BY_KEYS ? row : start) : 0;
    if (fills_count && kinds & HAS_FILL) kinds |= HAS_OPEN | HAS_VALUE;
    const u32 live = ballot(kinds & HAS_OPEN);
    const Prefix prefix = sum_over_warps(count_bits(live));
    if (kinds & HAS_OPEN) {
      const Need if_closed = kinds & LACKS_BITS ? VALUES : BITS;
      const Need need = kinds & HAS_VALUE ? VALUES : kinds & HAS_CLOSED ? if_closed : NOTHING;
      const int position = count + prefix.before + count_bits(live & low_bits(lane_index()));
      store_global(list + 4 + 4 * position, u32(start) | need);
    }
    count += prefix.total;
  }
  if (thread_index() != 0) return;
  // Forward expects a block even where all is hidden.
  if (count == 0) store_global(list + 4, u32(range.start(0)) | HIDING);
  store_global(list, max(count, p.fewest_blocks));
}
