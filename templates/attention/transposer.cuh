#include "ptx/bits.cuh"
#include "attention/tasks.cuh"

// ---- 8-bit products take V only with its keys along the rows of shared memory. So the producer's other
// warps transpose each block, from the ring that it arrives in to one that the consumers read.
//
// Of each 16 keys, a lane of a quad holds the weights of 2 l, 2 l + 1, 2 l + 8 and 2 l + 9, and a product
// takes them for 4 l to 4 l + 3. The keys go in that order, which is what transposing pairs of bytes gives
// anyway.

constexpr int TRANSPOSING_WARPS = 3, TRANSPOSED_ROW_BYTES = BLOCK_K == 64 ? 64 : 128;
using TransposedRing = Ring<TRANSPOSED_AT, HEAD_DIM_V * TRANSPOSED_ROW_BYTES, STAGES, TRANSPOSED_BARRIERS_AT>;

// A row for each dim, swizzled by its width.
struct Transposed {
  static constexpr int WIDTH = TRANSPOSED_ROW_BYTES;
  u32 at;

  DEV u32 chunk(int row, int index) const { return at + row * WIDTH + 16 * (index ^ row % 8 * WIDTH / 128); }

  // For keys 32 step to 32 step + 31.
  DEV u64 operand(int step) const {
    constexpr u32 SWIZZLE = WIDTH == 128 ? 1 : 2;
    return u64(SWIZZLE << 30 | 8 * WIDTH / 16) << 32 | (at % 0x40000 / 16 | 1 << 16) + 2 * step;
  }
};

// A warp takes so many times 16 dims of all keys at once. With many dims, their latency sets the pace.
constexpr int SIXTEENS = HEAD_DIM_V >= 192 && HEAD_DIM_V % 32 == 0 && BLOCK_K == 64 ? 2 : 1;

DEV void transpose_dims(Panels<BLOCK_K> from, Transposed to, int first) {
  constexpr int STEPS = BLOCK_K / 32;
  const int lane = lane_index();
  // A matrix has even dims in half of its rows and odd ones in the others, so that no two share a bank.
  const u32 firsts = lane < 16 ? 0x6420 : 0x7531, seconds = firsts ^ 0x1111;
  u32 pairs[SIXTEENS * STEPS][4];
#pragma unroll
  for (int part = 0; part < SIXTEENS * STEPS; ++part) {
    const int sixteen = first + part / STEPS;
    const u32 source = from.panel(sixteen / 8) + lane * PANEL_ROW_BYTES + 16 * (sixteen % 8 ^ lane % 8);
    load_matrices_transposed(pairs[part], source + 32 * (part % STEPS) * PANEL_ROW_BYTES);
  }
#pragma unroll
  for (int part = 0; part < SIXTEENS * STEPS; ++part) {
    const int row = 16 * (first + part / STEPS) + lane % 8 * 2 + (lane / 4 + lane / 8) % 2;
    u32 fours[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      fours[i] = pick_bytes(pairs[part][i / 2 * 2], pairs[part][i / 2 * 2 + 1], i % 2 ? seconds : firsts);
    store_matrices(to.chunk(row, 2 * (part % STEPS) + lane / 16), fours);
  }
}

DEV void transpose_values(int warp) {
  VRing from;
  TransposedRing to;
  while (true) {
    from.await_full();
    if (!load_shared<int>(has_values_address(from))) return;
    to.await_free();
#pragma unroll 1
    for (int sixteen = SIXTEENS * warp; sixteen < HEAD_DIM_V / 16; sixteen += SIXTEENS * TRANSPOSING_WARPS)
      transpose_dims({from.data()}, {to.data()}, sixteen);
    from.release_after_loads();
    barrier_arrive_if(to.full(), lane_index() == 0);
    to.advance();
  }
}
