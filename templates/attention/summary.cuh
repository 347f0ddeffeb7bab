// ---- The summary of a mask tensor or function. It depends on the mask alone: not on rules, nor on any
// config.
//
// A cell is 64 rows by 64 keys; a segment is 8 cells side by side. Each part is a Tensor with the
// mask's own broadcasting:
//   mask_cells     a byte a cell: the kinds of element in it
//   mask_bits      8 bytes for each row of a cell: which keys attend, unless the cell has values
//   unmasked_keys  2 bytes for each row of a segment: a key that makes fills negligible, if one was seen

constexpr int CELL = 64, SEGMENT_CELLS = 8, SEGMENT = CELL * SEGMENT_CELLS;
constexpr u32 NO_KEY = 0xffff;

enum Kinds : u32 {
  HAS_OPEN = 1,     // true, or a number above the fills
  HAS_CLOSED = 2,   // false, minus infinity or a fill
  HAS_VALUE = 4,    // an open number that is not zero
  HAS_FILL = 8,     // a finite number so low that it is meant to hide
  LACKS_BITS = 16,  // of a mask function: the cell's bits were not stored
};

// {% if BLOCK_Q is defined and KEEPS is not defined %}
#include "attention/rules.cuh"

// ---- Whether a mask's fills may be skipped in a tile of queries. A thread block decides that together.
// Shared memory holds a word for each warp, then a byte for each row of the tile.

constexpr int WARPS = THREADS / 32;

struct Region {
  Sequence sequence;
  int first_head, first_row, rows;  // rows alternate between `pack` heads
  int first_query, last_query;
};

DEV Region region_of(const Params& p, int batch, int head, int first_row) {
  const Sequence sequence = Sequence::at(p, batch);
  const int pack = p.pack.value, rows = min(BLOCK_Q, sequence.queries(p) * pack - first_row);
  return {sequence, head * pack, first_row, rows, first_row / p.pack, (first_row + rows - 1) / p.pack};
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

// Whether no row is fully masked: each sees a key beside which a fill has no weight.
DEV bool can_skip_fills(const Params& p, const Region& region) {
  static_assert(BLOCK_Q <= THREADS);
  const u32 unmasked_at = shared_base() + 4 * WARPS;
  store_shared(unmasked_at + thread_index(), u8(thread_index() >= region.rows));
  sync_block();
#pragma unroll 4
  for (int item = thread_index(); item < region.rows * int(p.segments.value); item += THREADS) {
    const int segment = item % p.segments, row = region.first_row + item / p.segments, query = row / p.pack;
    const char* keys = p.unmasked_keys.row(region.sequence.batch, region.first_head + row % p.pack, query);
    const int key = load_global<u16>(keys + segment * p.unmasked_keys.column_stride);
    const bool visible = contains(visible_keys(p, region.sequence, query), segment * SEGMENT + key, 1);
    if (key != NO_KEY && visible) store_shared(unmasked_at + row - region.first_row, u8(1));
  }
  sync_block();
  return sum_over_warps(any_lane(!load_shared<u8>(unmasked_at + thread_index()))).total == 0;
}
// {% endif %}
