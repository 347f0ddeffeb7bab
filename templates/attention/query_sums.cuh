// ---- The fp32 sums of dQ that tiles of keys add to. For each block of queries they hold a fragment of
// each of eight warps. Two warpgroups halve the block's rows or, where the head dim is wide, its columns.

constexpr int DQ_FLOATS = DQ_COLUMNS / 2, DQ_FRAGMENT_BYTES = 32 * 4 * DQ_FLOATS;
constexpr bool HALVES_COLUMNS = BLOCK_Q == 64;

DEV char* fragment_address(const Params& p, u32 block, int warp) {
  return p.sums + (8 * u64(block) + warp) * DQ_FRAGMENT_BYTES;
}

// Where a lane's elements i to i + 3 are in a fragment.
DEV int four_offset(int i) { return 128 * i + 16 * lane_index(); }
