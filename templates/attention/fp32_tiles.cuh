#include "attention/panels.cuh"
#include "attention/thirds.cuh"

// ---- Tiles of fp32 for warpgroup products. Shared memory has them as three tiles of bf16 parts.

constexpr int CONSUMER_GROUPS = TILE_ROWS / 64, LOADING_WARPS = 4;
// Of a thread. With two consumers, they fill the register file.
constexpr int LOADER_REGISTERS = 56, CONSUMER_REGISTERS = 224;

// A tile's rows in global memory. Those past `count` are not read.
struct SourceRows {
  const char* first;
  i64 stride;
  int count;

  DEV SourceRows(const Params& p, const Sequence& sequence, Axis axis, const Tensor& tensor, int head,
                 int row)
      : first(sequence.row(axis, tensor, head, row)),
        stride(tensor.row_stride),
        count(sequence.length(p, axis) - row) {}
};

template <int ROWS, int DIM>
struct SplitTile {
  static constexpr int PANELS = panels_for(DIM), BYTES = THIRDS * Panels<ROWS>::bytes(DIM);
  u32 at;

  // These count on from the first panel, so that descriptors differ by constants.
  DEV u64 columns_operand(int part, int step) const {
    return Panels<ROWS>{at}.columns_operand(4 * PANELS * part + step);
  }
  DEV u64 rows_operand(int part, int panel, int step) const {
    return Panels<ROWS>{at}.rows_operand((PANELS * part + panel) * ROWS / 16 + step);
  }
  // Of the leading part.
  DEV u32 matrices(int first_row, int step) const {
    return (Panels<ROWS>{at}.from_row(first_row).matrices(0) ^ step % 4 * 32) +
           step / 4 * Panels<ROWS>::PANEL_BYTES;
  }

  // A warpgroup reads the rows, at most MOST_FLOATS a thread at a time, and stores their parts, with zeros
  // past their ends. It calls `await_room()` once its first loads are under way.
  template <int MOST_FLOATS, class Await>
  DEV void fill(const SourceRows& source, Await await_room) const {
    // Sixteen threads share a row of a panel, so each has the same columns of every eighth row.
    constexpr int ROUNDS = ceil_div(ROWS * PANELS / 2, MOST_FLOATS), EIGHTS = ROWS / 8 / ROUNDS;
    const int thread = not_hoisted(thread_index()), row = thread % 128 / 16, column = thread % 16 * 4;
    const char* from = source.first + row * source.stride + 4 * column;
    Panels<ROWS> to = {at + row * PANEL_ROW_BYTES + 16 * (column / 8 ^ row) + column % 8 * 2};
#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round) {
      Words<4> fours[EIGHTS][PANELS];
#pragma unroll
      for (int i = 0; i < EIGHTS; ++i, from += 8 * source.stride) {
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
          const bool has_columns = panel < DIM / PANEL_COLUMNS || column < DIM % PANEL_COLUMNS;
          const bool has_row = 8 * (EIGHTS * round + i) < source.count - row;
          fours[i][panel] = load_global_if<16>(from + 4 * PANEL_COLUMNS * panel, has_row && has_columns);
        }
      }
      if (round == 0) await_room();
#pragma unroll
      for (int i = 0; i < EIGHTS; ++i, to = to.from_row(8)) {
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) store_parts(to.panel(panel), fours[i][panel]);
      }
    }
    fence_async_proxy();
  }

 private:
  static DEV void store_parts(u32 to, const Words<4>& four) {
    Words<2> parts[THIRDS];
#pragma unroll
    for (int word = 0; word < 2; ++word)
      split_pair(as_float(four.word[2 * word]), as_float(four.word[2 * word + 1]),
                 [&](int part, u32 pair) { parts[part].word[word] = pair; });
#pragma unroll
    for (int part = 0; part < THIRDS; ++part) store_shared(to + part * BYTES / THIRDS, parts[part]);
  }
};

// The loader fills a ring's next slot with a block. `add_to_slot()` may store more there.
template <int DIM, class AnyRing, class AddToSlot>
DEV void load_block(AnyRing& ring, const SourceRows& source, AddToSlot add_to_slot) {
  constexpr int SPARE_REGISTERS = 32;
  const SplitTile<BLOCK_COLUMNS, DIM> block = {ring.data()};
  block.template fill<SPARE_REGISTERS>(source, [&] { ring.await_free(), add_to_slot(); });
  sync_warp();
  barrier_arrive_if(ring.full(), lane_index() == 0);
  ring.advance();
}

// A consumer loads the 64 rows that it owns into its place among those at `offset`.
template <int DIM>
DEV SplitTile<64, DIM> load_own_rows(int offset, int group, const SourceRows& source) {
  const SplitTile<64, DIM> tile = {shared_base() + offset + group * SplitTile<64, DIM>::BYTES};
  tile.template fill<64>(source, [] {});
  sync_named(1 + group, 128);
  return tile;
}
