#include "ptx/copy.cuh"
#include "attention/pages.cuh"
#include "attention/tasks.cuh"
#include "ptx/streaming.cuh"

// ---- How a producer on a cache finds and loads its blocks. A `KeyWalk` gives a job's `Keys`, a block at a
// time, and asks the table well before it needs the answer.

constexpr bool GATHERS = PRODUCER_WARPS > 1;

DEV void prefetch_maps(const Params& p) {
  // {% if PRODUCER_WARPS == 1 %}
  tma_prefetch_map(p.k), tma_prefetch_map(p.v);
  // {% endif %}
}

// Eight lanes take a row of each panel.
template <int COLUMNS, int TILE, int ROWS>
DEV void gather_rows(Panels<TILE> to, int first_row, const RowAddresses<ROWS>& rows) {
  const int chunk = lane_index() % 8;
#pragma unroll 2
  for (int row = lane_index() / 8; row < ROWS; row += 4) {
    const char* from = rows[row];
    const u32 at = (first_row + row) * PANEL_ROW_BYTES + (chunk ^ (first_row + row) % 8) * 16;
#pragma unroll
    for (int i = 0; i < panels_for(COLUMNS); ++i) {
      const bool exists = from && i * PANEL_COLUMNS + 8 * chunk < COLUMNS;
      copy_async<16>(to.panel(i) + at, from + i * PANEL_ROW_BYTES + 16 * chunk, exists);
    }
  }
}

// {% if PRODUCER_WARPS > 1 %}
constexpr int WARP_KEYS = BLOCK_K / PRODUCER_WARPS;

// A warp's part of a block.
struct Keys {
  KeyPlaces<WARP_KEYS> places;

  DEV bool has_bad_page(const Params& p) const { return places.has_bad_page(p); }

  template <int COLUMNS, bool OF_V>
  DEV void load(const Params& p, Panels<BLOCK_K> to, int head, int warp, u32) const {
    gather_rows<COLUMNS>(to, warp * WARP_KEYS, places.in(p, OF_V ? p.v : p.k, head));
  }
};

template <int STEP>
class KeyWalk {
 public:
  DEV KeyWalk(const Params& p, const Sequence& sequence, int key, int warp) : own(warp * WARP_KEYS) {
    upcoming.places.look_up(p, sequence, key + own);
  }

  DEV Keys next(const Params& p, const Sequence& sequence, int key, int blocks_left) {
    const Keys keys = upcoming;
    if (blocks_left > 1) upcoming.places.look_up(p, sequence, key + STEP + own);
    return keys;
  }

 private:
  const int own;
  Keys upcoming;
};
// {% else %}
// A tensor copy takes a run of keys. Each lane has a run, so that one look at the table serves several
// blocks.
constexpr int RUNS = BLOCK_K / BOX_ROWS, BLOCKS_A_LOOK = 32 / RUNS;

// Like a packed batch's, a map's rows end where each copy says.
struct Keys {
  int first_row, ends[2];  // of this lane's run, in the maps of K and V
  u32 bad_lanes;
  int first_lane;  // of the block

  DEV bool has_bad_page(const Params&) const { return bad_lanes >> first_lane << 32 - RUNS; }

  template <int COLUMNS, bool OF_V>
  DEV void load(const Params& p, Panels<BLOCK_K> to, int head, int warp, u32 barrier) const {
#pragma unroll 2
    for (int first = 0; first < RUNS; first += LOADING_WARPS) {
      const int run = first + warp;
      Box box = {0, shuffle(first_row, first_lane + run), head, shuffle(ends[OF_V], first_lane + run)};
      if (RUNS % LOADING_WARPS != 0 && run >= RUNS || !elect_one()) continue;
      // Keys that are read once would push the partial results out of L2.
#pragma unroll
      for (int i = 0; i < panels_for(COLUMNS); ++i, box.column += PANEL_ELEMENTS)
        (READS_ONCE ? tma_load_once : tma_load)(to.from_row(BOX_ROWS * run).panel(i), OF_V ? p.v : p.k, box,
                                                barrier);
    }
  }
};

template <int STEP>
class KeyWalk {
 public:
  DEV KeyWalk(const Params& p, const Sequence& sequence, int key, int) {
    upcoming.look_up(p, sequence, key - BEFORE);
    keys.first_lane = LAST_LANE;
  }

  DEV Keys next(const Params& p, const Sequence& sequence, int key, int blocks_left) {
    if (keys.first_lane != LAST_LANE) {
      keys.first_lane += STEP / BOX_ROWS;
      return keys;
    }
    const KeyPlace own = upcoming.own[0];
    if (blocks_left > BLOCKS_A_LOOK) upcoming.look_up(p, sequence, key + BLOCKS_A_LOOK * STEP - BEFORE);
    const int count =
        own.exists(p) ? min(sequence.keys - key + BEFORE - BOX_ROWS * lane_index(), BOX_ROWS) : 0;
    // The units lead to a map's row from a page and a row.
    const auto end = [&](const int (&units)[2]) {
      return count > 0 ? own.page * units[0] + (own.row + count) * units[1] : 0;
    };
    keys = {
        PACKED_MAP_ROWS - count, {end(p.k_units), end(p.v_units)}, ballot(own.is_bad(p)), BEFORE / BOX_ROWS};
    return keys;
  }

 private:
  // The keys of a look that lie before the block which is walked first, and the first lane of the one walked
  // last.
  static constexpr int BEFORE = STEP > 0 ? 0 : (BLOCKS_A_LOOK - 1) * BLOCK_K;
  static constexpr int LAST_LANE = STEP > 0 ? (BLOCKS_A_LOOK - 1) * RUNS : 0;

  KeyPlaces<BLOCKS_A_LOOK * RUNS, BOX_ROWS> upcoming;
  Keys keys;
};
// {% endif %}
