#include "attention/panels.cuh"
#include "attention/stretch_sums.cuh"

// ---- Where a consumer of `hopper_forward` keeps the weighted values of its earlier stretches: in its warp's
// rows of the O_PANELS that the output passes through, and what does not fit there in local memory.

struct EarlierValues {
  static constexpr int FOURS = HEAD_DIM_V / 8, LOCAL_FOURS = clamp(FOURS - 4 * O_PANELS, 0, FOURS);
  using Local = LocalValues<4 * (LOCAL_FOURS > 0 ? LOCAL_FOURS : 1)>;

  Local local;
  Panels<BLOCK_Q> panels;

  static DEV EarlierValues of_warp(int warp_row, Local::Room& room) {
    return {Local::in(room), Panels<BLOCK_Q>{shared_base() + O_AT}.from_row(warp_row)};
  }

  // Once TMA has read the tile before.
  DEV const EarlierValues& ready() const {
    if (O_SHARED) tma_await_store_reads(), sync_warp();
    return *this;
  }

  DEV Floats<4> load(int index) const {
    return index < LOCAL_FOURS ? local.load(index) : load_shared<Floats<4>>(address(index - LOCAL_FOURS));
  }
  DEV void store(int index, Floats<4> values) const {
    index < LOCAL_FOURS ? local.store(index, values) : store_shared(address(index - LOCAL_FOURS), values);
  }

  DEV u32 address(int index) const { return panels.panel(index / 4) + 16 * (index % 4 * 32 + lane_index()); }
};
