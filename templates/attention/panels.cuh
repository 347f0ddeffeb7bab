// ---- Tiles as the copy engine writes and warpgroup products read them: panels of [rows][64] 16-bit
// values, side by side, each aligned to 1024 bytes. Chunk c of row r, of 16 bytes, is at c ^ r % 8.

constexpr int PANEL_COLUMNS = 64, PANEL_ROW_BYTES = 128;

DEV constexpr int panels_for(int columns) { return ceil_div(columns, PANEL_COLUMNS); }

// A tile of ROWS rows, or its part from a multiple of 8 rows on.
template <int ROWS>
struct Panels {
  static constexpr int PANEL_BYTES = ROWS * PANEL_ROW_BYTES;
  u32 at;

  DEV Panels from_row(int row) const { return {at + row * PANEL_ROW_BYTES}; }
  DEV u32 panel(int index) const { return at + index * PANEL_BYTES; }

  // The operand for columns 16 step to 16 step + 15 of a product that sums along the rows.
  DEV u64 columns_operand(int step) const { return describe(step / 4 * PANEL_BYTES + step % 4 * 32, 16); }

  // The transposed operand for rows 16 step to 16 step + 15 of a product that sums down the columns.
  DEV u64 rows_operand(int step) const { return describe(step * 16 * PANEL_ROW_BYTES, PANEL_BYTES); }

  // This lane's address for moving the first 16 rows of those columns as four matrices.
  DEV u32 matrices(int step) const {
    const int row = lane_index() % 16, chunk = step % 4 * 2 + lane_index() / 16;
    return panel(step / 4) + row * PANEL_ROW_BYTES + (chunk ^ row % 8) * 16;
  }

  // The same, for four matrices that are transposed on the way.
  DEV u32 transposed_matrices(int step) const {
    const int row = lane_index() / 16 * 8 + lane_index() % 8, chunk = step % 4 * 2 + lane_index() / 8 % 2;
    return panel(step / 4) + row * PANEL_ROW_BYTES + (chunk ^ row % 8) * 16;
  }

  // Starts the loads of COLUMNS columns. They count on `barrier`, which must expect `bytes(COLUMNS)`.
  template <int COLUMNS>
  DEV void load(const TensorMap& map, Box box, u32 barrier) const {
#pragma unroll
    for (int i = 0; i < panels_for(COLUMNS); ++i, box.column += PANEL_COLUMNS)
      tma_load(panel(i), map, box, barrier);
  }

  static DEV constexpr int bytes(int columns) { return panels_for(columns) * PANEL_BYTES; }

  // A warp stores a fragment through its own 16 rows here, so there is no barrier between warps.
  template <int N>
  DEV void store(const TensorMap& map, Box box, const float (&x)[N], const float (&factor)[2]) const {
    tma_await_store_reads();
    sync_warp();
#pragma unroll
    for (int step = 0; step < ceil_div(N, 8); ++step) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = output_pair<Element>(x, factor, 4 * step + i);
      store_matrices(matrices(step), pairs);
    }
    fence_async_proxy();
    sync_warp();
    if (!elect_one()) return;
#pragma unroll
    for (int i = 0; i < panels_for(2 * N); ++i, box.column += PANEL_COLUMNS) tma_store(map, box, panel(i));
    tma_commit_stores();
  }

 private:
  // A matrix descriptor. Only its low word varies, so the compiler steps it with 32-bit sums.
  DEV u64 describe(int offset, int leading_bytes) const {
    constexpr u32 STRIDE_BYTES = 8 * PANEL_ROW_BYTES, SWIZZLE_128_BYTES = 1u << 30;
    const u32 low = (at % 0x40000 / 16 | leading_bytes / 16 << 16) + offset / 16;
    return u64(SWIZZLE_128_BYTES | STRIDE_BYTES / 16) << 32 | low;
  }
};
