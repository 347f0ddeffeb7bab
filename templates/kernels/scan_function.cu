#include "ptx/bits.cuh"
#include "attention/functions.cuh"
#include "attention/summary.cuh"

// ==== Writes the summary of a mask function, as `scan_mask` does of a tensor.
//
// Warps take cells in turns. Each lane asks the block mask about one of its warp's cells, and the warp then
// evaluates those that this leaves open. It holds a cell as fragments do, which is the order of the bits.

// Which cells get their bits. Kernels evaluate the function themselves in a block that has any other.
enum Stored { NONE, EVALUATED, ALL };

struct Cell {
  int batch, head, row, column;

  DEV Cell(const Params& p, int index) : column(index % p.cell_columns) {
    const int strip = index / p.cell_columns, matrix = strip / p.cell_rows;
    row = strip % p.cell_rows, head = matrix % p.heads, batch = matrix / p.heads;
  }

  DEV ScorePlace corner(const Params& p) const {
    return {batch, head, row * CELL, column * CELL, p.len_q, Sequence::at(p, batch).keys};
  }

  DEV void store_bits(const Params& p, int query, u32 bits) const {
    char* at = p.mask_bits.row(batch, head, query) + column * p.mask_bits.column_stride;
    store_global(at + lane_index() % 4 * 2, u16(bits));
  }
};

// Returns its kinds.
DEV u32 evaluate(const Params& p, const Cell& cell) {
  const ScorePlace corner = cell.corner(p);
  u32 existing = 0, kinds = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) existing |= (corner.key + column_of(i / 2 * 4 + i % 2) < p.len_k) << i;
#pragma unroll 1
  for (int query = corner.query + row_of(0); query < min(corner.query + CELL, p.rows); query += 8) {
    constexpr int COPIES = KEEP_IS_LONG ? 1 : 16;
    u32 bits = 0;
#pragma unroll COPIES
    for (int i = 0; i < 16; ++i) {
      ScorePlace at = corner;
      at.query = query, at.key += column_of(i / 2 * 4 + i % 2);
      bits |= (BLOCKS_ARE_CELLS ? keep_function(p, at) : keeps(p, at)) << i;
    }
    kinds |= (bits & existing ? HAS_OPEN : 0) | (~bits & existing ? HAS_CLOSED : 0);
    if (p.stored != NONE) cell.store_bits(p, query, bits & existing);
  }
  return or_over_lanes(kinds) | (p.stored == NONE ? LACKS_BITS : 0);
}

DEV void fill_bits(const Params& p, const Cell& cell, u32 bits) {
  for (int query = cell.row * CELL + row_of(0); query < min((cell.row + 1) * CELL, p.rows); query += 8)
    cell.store_bits(p, query, bits);
}

// Where a block is not whole cells, it tells of this one only if it has both of its corners.
DEV BlockState state_of(const Params& p, const Cell& cell) {
  const ScorePlace at = cell.corner(p);
  // {% if not BLOCKS_ARE_CELLS %}
  const int last_query = min(at.query + CELL, p.rows) - 1, last_key = min(at.key + CELL, p.len_k) - 1;
  if (at.query / p.block_queries != last_query / p.block_queries) return PARTIAL;
  if (at.key / p.block_keys != last_key / p.block_keys) return PARTIAL;
  // {% endif %}
  return block_state(p, at);
}

extern "C" __global__ void __launch_bounds__(THREADS) scan_function(const __grid_constant__ Params p) {
  const int warps = block_count() * (THREADS / 32),
            warp = block_index() * (THREADS / 32) + thread_index() / 32;
  const bool exists = warp + i64(lane_index()) * warps < p.cells;
  const Cell own(p, exists ? warp + lane_index() * warps : 0);
  await_previous_kernel();
  const BlockState state = state_of(p, own);
  u32 kinds = (state == FULL ? HAS_OPEN : HAS_CLOSED) | (p.stored == ALL ? 0 : LACKS_BITS);
#pragma unroll 1
  for (u32 left = ballot(exists && (state == PARTIAL || p.stored == ALL)); left; left &= left - 1) {
    const int lane = lowest_bit(left), theirs = shuffle(int(state), lane);
    const Cell cell(p, warp + lane * warps);
    if (theirs == PARTIAL) {
      const u32 found = evaluate(p, cell);
      if (lane == lane_index()) kinds = found;
    } else {
      fill_bits(p, cell, theirs == FULL ? ~0u : 0);
    }
  }
  if (exists) store_global(p.mask_cells.row(own.batch, own.head, own.row) + own.column, u8(kinds));
}
