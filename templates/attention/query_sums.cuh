// ---- The fp32 sums of dQ that tiles of keys add to. For each block of queries they hold a fragment of
// each of eight warps. Two warpgroups halve the block's rows or, where the head dim is wide, its columns.

constexpr int DQ_FLOATS = DQ_COLUMNS / 2, DQ_FRAGMENT_BYTES = 32 * 4 * DQ_FLOATS;
constexpr bool HALVES_COLUMNS = BLOCK_Q == 64;

// Which 16 of the block's rows a warp has.
DEV int group_of(int warp) { return HALVES_COLUMNS ? warp % 4 : warp; }

// In a packed batch a block may start at any group, and `block` counts those.
DEV char* fragment_address(const Params& p, u32 block, int warp) {
  if (!PACKED) return p.sums + (8 * u64(block) + warp) * DQ_FRAGMENT_BYTES;
  const u64 group = u64(block) + group_of(warp);
  return p.sums + (HALVES_COLUMNS ? 2 * group + warp / 4 : group) * DQ_FRAGMENT_BYTES;
}

// Where a lane's elements i to i + 3 are in a fragment.
DEV int four_offset(int i) { return 128 * i + 16 * lane_index(); }

// With LATE_CLEAR, sums are cleared only when they are first needed, and so start in L2 and not in memory.
// Each group of 16 queries has a flag for that.
enum Clearing { UNTOUCHED, CLAIMED, CLEARED };

DEV char* flag_address(const Params& p, u32 block, int group) {
  return p.flags + 4 * (u64(block) * (PACKED ? 1 : BLOCK_Q / 16) + group);
}
