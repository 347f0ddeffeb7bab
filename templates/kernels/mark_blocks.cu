// ==== Turns a block mask's lists into a byte for each of its blocks: 0, 1 if it is partial, or 2 if it is
// full. A warp takes a row of blocks. What is out of range in a list is passed over.

DEV void mark(const Params& p, char* states, const char* count_at, const char* indices, i64 stride,
              u8 state) {
  const int count = min(load_global<int>(count_at), p.listed);
  sync_warp();
  for (int i = lane_index(); i < count; i += 32) {
    const u32 column = load_global<int>(indices + i * stride);
    if (column < u32(p.columns)) store_global(states + column, state);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) mark_blocks(const __grid_constant__ Params p) {
  const int index = block_index() * (THREADS / 32) + thread_index() / 32;
  const int row = index % p.rows, head = index / p.rows % p.heads, batch = index / p.rows / p.heads;
  await_previous_kernel();
  if (index >= p.count) return;
  char* states = p.block_states.row(batch, head, row);
  for (int column = lane_index(); column < p.columns; column += 32) store_global(states + column, u8(0));
  mark(p, states, p.partial_counts.row(batch, head, row), p.partial_blocks.row(batch, head, row),
       p.partial_blocks.column_stride, 1);
  mark(p, states, p.full_counts.row(batch, head, row), p.full_blocks.row(batch, head, row),
       p.full_blocks.column_stride, 2);
}
