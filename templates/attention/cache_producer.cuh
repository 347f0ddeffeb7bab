#include "attention/cache_keys.cuh"
#include "attention/span_jobs.cuh"

// ---- The producer of a warpgroup kernel on a cache.
//
// Its first warp picks the jobs, and gathers Q row by row, so that a tile may hold any number of heads. That
// warp also announces a tensor copy for each BOX_ROWS keys, and LOADING_WARPS take turns to start them. Pages
// too small for that are gathered like Q, a part of the block by each of the PRODUCER_WARPS. Either way, keys
// that are not to be read arrive as zeros.

// Each lane of a warp that gathers arrives when its copies have landed, and one more once its stores are
// done.
constexpr int Q_ARRIVALS = 33, KEY_ARRIVALS = GATHERS ? 33 * PRODUCER_WARPS : 1;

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
      const int head = head_of(p, job, 0);
      head_k = head / p.group_k, head_v = head / p.group_v;
      int key = FROM_FIRST_KEY ? job.first_key : job.end_key - BLOCK_K;
      KeyWalk<STEP> walk(p, job.sequence, key, warp);
      Keys before;
#pragma unroll 1
      for (int blocks = (job.end_key - job.first_key) / BLOCK_K, left = blocks; left > 0;
           --left, key += STEP) {
        const Keys keys = walk.next(p, job.sequence, key, left);
        load_block(keys, key | (left == 1 ? Block::LAST : stretch_flag(key, key + STEP)));
        if (left < blocks) load_values(before);
        before = keys;
      }
      // Finding the next job takes several trips to memory.
      load_values(before);
    }
    // {% if FP8 %}
    if (is_leader()) end_values(v_ring);
    // {% endif %}
    commit_copies();
    await_copies<0>();
  }

 private:
  static constexpr int STEP = FROM_FIRST_KEY ? BLOCK_K : -BLOCK_K, PRODUCERS_BARRIER = 7;

  const Params& p;
  const Jobs jobs;
  const int warp;
  int round = 0, head_k, head_v;
  QRing q_ring;
  KRing k_ring;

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
      gather_rows<K_COLUMNS>(after_latent(slot), first, rows_in(p.q));
    }
  }

  template <int ROWS>
  static DEV Panels<ROWS> after_latent(Panels<ROWS> slot) {
    return {slot.panel(LATENT ? panels_for(HEAD_DIM_V) : 0)};
  }

  DEV void load_block(const Keys& keys, u32 word) {
    const Panels<BLOCK_K> slot = {k_ring.data()};
    if (keys.has_bad_page(p)) word |= Block::BAD_PAGE;
    k_ring.await_free();
    if (is_leader()) store_shared(block_address(k_ring) + sizeof(Block) * warp, word);
    fill<K_BYTES>(k_ring, [&] {
      if (LATENT) keys.load<HEAD_DIM_V, true>(p, slot, head_v, warp, k_ring.full());
      keys.load<K_COLUMNS, false>(p, after_latent(slot), head_k, warp, k_ring.full());
    });
  }

  // {% if LATENT %}
  DEV void load_values(const Keys&) const {}
  // {% else %}
  VRing v_ring;

  DEV void load_values(const Keys& keys) {
    v_ring.await_free();
    if (FP8 && is_leader()) announce_values(v_ring);
    fill<V_BYTES>(v_ring,
                  [&] { keys.load<V_COLUMNS, true>(p, {v_ring.data()}, head_v, warp, v_ring.full()); });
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
};
