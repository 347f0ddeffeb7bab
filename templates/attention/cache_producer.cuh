#include "ptx/copy.cuh"
#include "attention/pages.cuh"
#include "attention/span_jobs.cuh"
#include "attention/tasks.cuh"
#include "ptx/streaming.cuh"

// ---- The producer of a warpgroup kernel on a cache.
//
// Its first warp picks the jobs, and gathers Q row by row, so that a tile may hold any number of heads. That
// warp also announces a tensor copy for each BOX_ROWS keys, and LOADING_WARPS take turns to start them. Pages
// too small for that are gathered like Q, a part of the block by each of the PRODUCER_WARPS. Either way, keys
// that are not to be read arrive as zeros.

constexpr bool GATHERS = PRODUCER_WARPS > 1;
constexpr int WARP_KEYS = BLOCK_K / PRODUCER_WARPS, RUNS = WARP_KEYS / BOX_ROWS;
// Each lane of a warp that gathers arrives when its copies have landed, and one more once its stores are
// done.
constexpr int Q_ARRIVALS = 33, KEY_ARRIVALS = GATHERS ? 33 * PRODUCER_WARPS : 1;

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

DEV void arrive_after_gathering(u32 barrier) {
  barrier_arrive_after_copies(barrier);
  barrier_arrive_if(barrier, lane_index() == 0);
}

template <bool FROM_FIRST_KEY>
class CacheProducer {
 public:
  DEV CacheProducer(const Params& params, int own_warp)
      : p(params), jobs(params, block_index()), warp(own_warp) {}

  // V runs one block behind K, which is the order in which the consumers want them.
  DEV void run() {
    while (true) {
      const Task job = start_job();
      if (!job.exists()) break;
      const int head = head_of(p, job, 0), step = FROM_FIRST_KEY ? BLOCK_K : -BLOCK_K;
      int key = FROM_FIRST_KEY ? job.first_key : job.end_key - BLOCK_K;
      // The table is asked a block ahead.
      Places upcoming;
      upcoming.look_up(p, job.sequence, key + own_keys());
#pragma unroll 1
      for (int left = (job.end_key - job.first_key) / BLOCK_K; left > 0; --left, key += step) {
        const Keys keys = {upcoming, job.sequence.keys - key, head};
        if (left > 1) upcoming.look_up(p, job.sequence, key + step + own_keys());
        load_block(keys, key | (left == 1 ? Block::LAST : 0));
        load_owed_values();
        owed = keys;
      }
      // Finding the next job takes several trips to memory.
      load_owed_values();
    }
    commit_copies();
    await_copies<0>();
  }

 private:
  using Places = KeyPlaces<RUNS, BOX_ROWS>;
  static constexpr int PRODUCERS_BARRIER = 7;

  struct Keys {
    Places places;
    int left;       // from the block's first to the sequence's end
    int head = -1;  // of the queries
  };

  const Params& p;
  const Jobs jobs;
  const int warp;
  int round = 0;
  Keys owed;
  QRing q_ring;
  KRing k_ring;

  DEV int own_keys() const { return GATHERS ? warp * WARP_KEYS : 0; }

  DEV Task next_task() {
    Task job = {};
    while (job.parts == 0) {
      const int index = round == 0 ? block_index() : uniform(lane_index() == 0 ? next_index(p, round) : 0);
      ++round;
      if (!jobs.has(index)) return job.sequence.keys = -1, job;
      job = {jobs.at(p, index)};
    }
    return job;
  }

  // The other warps have read a task before its slot can be freed, as that takes their first keys.
  DEV Task start_job() {
    if (warp == 0) {
      const Task job = next_task();
      q_ring.await_free();
      if (lane_index() == 0) store_shared(task_address(q_ring), job);
      if (job.exists()) gather_queries(job);
      arrive_after_gathering(q_ring.full());
    }
    LOADING_WARPS > 1 ? sync_named(PRODUCERS_BARRIER, 32 * LOADING_WARPS) : sync_warp();
    const Task job = load_shared<Task>(task_address(q_ring));
    q_ring.advance();
    return job;
  }

  DEV void gather_queries(const Job& job) const {
    const Panels<BLOCK_Q> slot = {q_ring.data()};
#pragma unroll 1
    for (int first = 0; first < BLOCK_Q; first += 32) {
      const int row = job.row + first + lane_index(), query = query_of(p, row);
      const auto rows_in = [&](const Tensor& tensor) {
        const char* own = job.sequence.row(QUERIES, tensor, head_of(p, job, row), query);
        return RowAddresses<32>{query < job.sequence.queries(p) ? own : nullptr};
      };
      // {% if LATENT %}
      gather_rows<HEAD_DIM_V>(slot, first, rows_in(p.q_latent));
      // {% endif %}
      gather_rows<HEAD_DIM>(after_latent(slot), first, rows_in(p.q));
    }
  }

  template <int ROWS>
  static DEV Panels<ROWS> after_latent(Panels<ROWS> slot) {
    return {slot.panel(LATENT ? panels_for(HEAD_DIM_V) : 0)};
  }

  DEV void load_block(const Keys& keys, u32 word) {
    const Panels<BLOCK_K> slot = {k_ring.data()};
    if (keys.places.has_bad_page(p)) word |= Block::BAD_PAGE;
    k_ring.await_free();
    if (is_leader()) store_shared(block_address(k_ring) + sizeof(Block) * warp, word);
    fill<K_BYTES>(k_ring, [&] {
      if (LATENT) load<HEAD_DIM_V>(slot, p.v, p.v_units, keys, keys.head / p.group_v, k_ring.full());
      load<HEAD_DIM>(after_latent(slot), p.k, p.k_units, keys, keys.head / p.group_k, k_ring.full());
    });
  }

  // {% if LATENT %}
  DEV void load_owed_values() const {}
  // {% else %}
  VRing v_ring;

  DEV void load_owed_values() {
    if (owed.head < 0) return;
    v_ring.await_free();
    fill<V_BYTES>(v_ring, [&] {
      load<HEAD_DIM_V>({v_ring.data()}, p.v, p.v_units, owed, owed.head / p.group_v, v_ring.full());
    });
    owed.head = -1;
  }
  // {% endif %}

  // The lane whose arrival publishes the block's word.
  DEV bool is_leader() const { return GATHERS ? lane_index() == 0 : warp == 0 && elect_one(); }

  template <int BYTES, class AnyRing, class Load>
  DEV void fill(AnyRing& ring, Load load) const {
    if (!GATHERS && is_leader()) barrier_arrive_expecting(ring.full(), BYTES);
    load();
    if (GATHERS) arrive_after_gathering(ring.full());
    ring.advance();
  }

  template <int COLUMNS>
  DEV void load(Panels<BLOCK_K> to, const Tensor& tensor, const int (&)[2], const Keys& keys, int head,
                u32) const {
    gather_rows<COLUMNS>(to, own_keys(), keys.places.in(p, tensor, head));
  }

  // Like a packed batch's, the map's rows end where each copy says. `units` lead there from a page and a row.
  template <int COLUMNS>
  DEV void load(Panels<BLOCK_K> to, const TensorMap& map, const int (&units)[2], const Keys& keys, int head,
                u32 barrier) const {
    const KeyPlace& own = keys.places.own[0];
    const int count = own.exists(p) ? min(keys.left - BOX_ROWS * lane_index(), BOX_ROWS) : 0;
    const int end = count > 0 ? own.page * units[0] + (own.row + count) * units[1] : 0;
#pragma unroll 2
    for (int first = 0; first < RUNS; first += LOADING_WARPS) {
      const int run = first + warp;
      Box box = {0, PACKED_MAP_ROWS - shuffle(count, run), head, shuffle(end, run)};
      if (run >= RUNS || !elect_one()) continue;
      // Keys that are read once would push the partial results out of L2.
#pragma unroll
      for (int i = 0; i < panels_for(COLUMNS); ++i, box.column += PANEL_COLUMNS)
        (READS_ONCE ? tma_load_once : tma_load)(to.from_row(BOX_ROWS * run).panel(i), map, box, barrier);
    }
  }
};
