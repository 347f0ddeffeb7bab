#include "ptx/matrix.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/tma.cuh"
#include "attention/fragment.cuh"

// ---- Tiles as TMA writes and warpgroup products read them: panels of [rows][64] 16-bit
// values, side by side, each aligned to 1024 bytes. Chunk c of row r, of 16 bytes, is at c ^ r % 8.

constexpr int PANEL_COLUMNS = 64, PANEL_ROW_BYTES = 128;

// The elements of Q, K or V in a panel's row.
// {% if FP8 %}
constexpr int PANEL_ELEMENTS = 128;
// {% else %}
constexpr int PANEL_ELEMENTS = 64;
// {% endif %}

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
    for (int i = 0; i < panels_for(COLUMNS); ++i, box.column += PANEL_ELEMENTS)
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

// ---- A ring of SLOTS buffers at AT, filled by one producer thread and read by consumer warps. Each
// slot has two barriers at BARRIERS_AT: `full` (the producer and its bytes) and `free` (every warp).
// Each thread keeps its own position in the ring.

template <int AT, int SLOT_BYTES, int SLOTS, int BARRIERS_AT>
struct Ring {
  u32 slot = 0, parity = 0;

  // The position after `count` slots.
  static DEV Ring at(u32 count) { return {count % SLOTS, count / SLOTS % 2}; }

  static DEV void init(int consumer_warps, int producers = 1) {
#pragma unroll
    for (u32 slot = 0; slot < SLOTS; ++slot) {
      barrier_init(Ring{slot}.full(), producers);
      barrier_init(Ring{slot}.free(), consumer_warps);
    }
  }

  DEV u32 data() const { return shared_base() + AT + slot * SLOT_BYTES; }
  DEV u32 full() const { return shared_base() + BARRIERS_AT + 16 * slot; }
  DEV u32 free() const { return full() + 8; }

  // On the first lap this returns at once.
  DEV void await_free() const { barrier_wait(free(), parity ^ 1); }
  DEV void await_full() const { barrier_wait(full(), parity); }

  // The whole warp must be done with the slot.
  DEV void release() {
    barrier_arrive_if(free(), lane_index() == 0);
    advance();
  }

  // For a slot that lanes read themselves. Their loads may still be queued when the barrier is
  // reached, and only a proxy fence keeps TMA from overtaking them.
  DEV void release_after_loads() {
    fence_async_proxy();
    sync_warp();
    release();
  }

  // Passes over a slot unread. Every lane must have seen it full before it can be filled again.
  DEV void skip() {
    await_full();
    sync_warp();
    release();
  }

  DEV void advance() {
    if (++slot == SLOTS) slot = 0, parity ^= 1;
  }
};
