#include "attention/schedule.cuh"
#include "attention/tasks.cuh"

// ---- The producer of `hopper_forward`, but on a cache: one thread, which picks tiles and starts every load.

// {% if SPLIT %}
DEV int split_of(const Job& job) { return job.split; }
// {% else %}
constexpr bool SPLIT = false;
DEV int split_of(const Job&) { return 0; }
// {% endif %}

constexpr int Q_ARRIVALS = 1, KEY_ARRIVALS = 1;

DEV void prefetch_maps(const Params& p) {
  tma_prefetch_map(p.q), tma_prefetch_map(p.k), tma_prefetch_map(p.v);
}

// Of K or V, whose heads each serve a `group` of the queries'.
DEV Box key_box(const Job& job, Block block, const Divisor& group) {
  const int key = loaded_key(block, job);
  return job.sequence.box(KEYS, job.head * PACK / group, key);
}

// Of Q or the output. A box of several heads has their axis before that of the rows.
DEV Box query_box(const Params& p, const Job& job, int row) {
  const Box box = job.sequence.box(QUERIES, job.head * PACK, query_of(p, row));
  return PACKS_HEADS ? Box{box.column, box.head, box.row, box.batch} : box;
}

// A job's blocks, in the order that it takes them. A split that is left none takes one past the last key,
// which the rules hide.
template <bool FROM_FIRST_KEY>
struct Route {
  Walk walk;
  int first, count;

  DEV Route(const Params& p, const Job& job, Interval keys)
      : walk(p, job, job.head, keys, anchor_of(keys)),
        first(split_of(job)),
        count(SPLIT ? max((walk.count - first + int(splits(p)) - 1) / splits(p), 1) : walk.count) {}

  DEV Block at(const Params& p, const Job& job, int index) const {
    if (SPLIT && first >= walk.count) return {u32(job.sequence.keys + 15) & ~15u};
    index = first + index * int(splits(p));
    return walk[FROM_FIRST_KEY ? walk.count - 1 - index : index];
  }
};

template <bool FROM_FIRST_KEY, bool Q_FREES_EARLY>
class Producer {
 public:
  DEV explicit Producer(const Params& params) : p(params) {}

  // V runs one block behind K, which is the order in which the consumers want them.
  DEV void run() {
    Box v_box = {};
    for (int round = 0;; ++round) {
      if (!Q_FREES_EARLY && round > 0) load_v(v_box);
      const Task job = start_tile(round == 0 ? block_index() : next_index(p, round));
      if (!job.exists()) break;
      const Route<FROM_FIRST_KEY> route(p, job, keys_of_tile(p, job));
      int index = 0;
      Block upcoming = route.at(p, job, 0);  // read a step ahead, as a list is in global memory
#pragma unroll 1
      do {
        Block block = upcoming;
        if (index == route.count - 1) {
          block.word |= Block::LAST;
        } else {
          upcoming = route.at(p, job, index + 1);
          if (SCANNED && upcoming.need() == NOTHING) block.word |= Block::BEFORE_CLEAR;
          block.word |= stretch_flag(block.start(), upcoming.start());
        }
        load_k(job, block);
        if (index > 0 || Q_FREES_EARLY && round > 0) load_v(v_box);
        v_box = key_box(job, block, p.group_v);
      } while (++index < route.count);
    }
    if (Q_FREES_EARLY) load_v(v_box);
    end_values(v_ring);
  }

 private:
  const Params& p;
  QRing q_ring;
  KRing k_ring;
  VRing v_ring;
  BiasRing bias_ring;

  DEV Task start_tile(int index) {
    const int tile = index / splits(p);
    Task job = {padded_job(p, tile, index % splits(p))};
    if (tile < tile_count(p)) {
      job = {with_lengths(p, job)};
    } else {
      job.sequence.keys = -1;
    }
    q_ring.await_free();
    store_shared(task_address(q_ring), job);
    if (job.exists()) {
      fill<BLOCK_Q, K_COLUMNS>(q_ring, p.q, query_box(p, job, job.row));
    } else {
      barrier_arrive_expecting(q_ring.full(), 0);
    }
    return job;
  }

  DEV void load_k(const Job& job, Block block) {
    k_ring.await_free();
    store_shared(block_address(k_ring), block);
    fill<BLOCK_K, K_COLUMNS>(k_ring, p.k, key_box(job, block, p.group_k));
    // {% if BIAS_SHARED %}
    if (block.need() == VALUES) {
      bias_ring.await_free();
      fill<BLOCK_Q, BLOCK_K>(bias_ring, p.bias, {block.start(), job.row, job.head, job.sequence.batch});
    }
    // {% endif %}
  }

  DEV void load_v(const Box& box) {
    v_ring.await_free();
    announce_values(v_ring);
    fill<BLOCK_K, V_COLUMNS>(v_ring, p.v, box);
  }

  template <int ROWS, int COLUMNS, class AnyRing>
  static DEV void fill(AnyRing& ring, const TensorMap& map, Box box) {
    barrier_arrive_expecting(ring.full(), Panels<ROWS>::bytes(COLUMNS));
    Panels<ROWS>{ring.data()}.template load<COLUMNS>(map, box, ring.full());
    ring.advance();
  }
};
