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

 private:
  // A matrix descriptor. Only its low word varies, so the compiler steps it with 32-bit sums.
  DEV u64 describe(int offset, int leading_bytes) const {
    constexpr u32 STRIDE_BYTES = 8 * PANEL_ROW_BYTES, SWIZZLE_128_BYTES = 1u << 30;
    const u32 low = (at % 0x40000 / 16 | leading_bytes / 16 << 16) + offset / 16;
    return u64(SWIZZLE_128_BYTES | STRIDE_BYTES / 16) << 32 | low;
  }
};
