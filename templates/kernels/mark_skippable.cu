#include "attention/summary.cuh"

// ==== Writes a byte for each block of queries: whether a mask's fills may be skipped in it. Every tile
// of keys needs that of every block, so it is found once, ahead of their lists.

extern "C" __global__ void __launch_bounds__(THREADS) mark_skippable(const __grid_constant__ Params p) {
  const int row_block = block_index() % p.row_blocks, plane = block_index() / p.row_blocks;
  const int head = plane % p.heads, batch = plane / p.heads;
  await_previous_kernel();
  const bool skippable = can_skip_fills(p, region_of(p, batch, head, row_block * BLOCK_Q));
  if (thread_index() == 0) store_global(p.skippable.row(batch, head, row_block), u8(skippable));
}
