#include "attention/dropout.cuh"
#include "attention/finish.cuh"
#include "attention/panels.cuh"
#include "attention/schedule.cuh"
#include "attention/scores.cuh"
#include "attention/softmax.cuh"

// clang-format off
{% set products = [
  {"n": BLOCK_K, "a_in_registers": Q_REGS, "transposed": false, "adds": false, "used": true},
  {"n": BLOCK_K, "a_in_registers": Q_REGS, "transposed": false, "adds": true, "used": true},
  {"n": HEAD_DIM_V, "a_in_registers": true, "transposed": true, "adds": true, "used": true},
] -%}
{% include "ptx/wgmma.cuh" %}
// clang-format on

// ==== Attention forward on sm_90.
//
// Notation: S = Q K^T are the scores, P their weights, O += P V the output. A tile is BLOCK_Q query
// rows, in which PACK heads alternate; a block is BLOCK_K keys. Each SM runs one thread block, which takes
// tile after tile. With SPLIT, a job is every `splits`-th block of a tile, and leaves a partial result for
// `combine_splits`.
//
// Roles: one thread of the first warpgroup, the producer, picks tiles and starts every load. Each
// further warpgroup, a consumer, owns 64 rows of the tile. It issues S of one block together with
// P V of the block before, then computes weights while the others' products run.
//
// Protocol: Q, K and V each go through a Ring, and with BIAS_SHARED so do the mask's values. A Q slot
// also carries the Task and a K slot the Block, which is how consumers learn what comes next. With
// PINGPONG, consumers issue their products in turn, passing the turn on through named barrier 1 + group.

constexpr int GROUPS = BLOCK_Q / 64;
// {% if SPLIT %}
DEV int split_of(const Job& job) { return job.split; }
// {% else %}
constexpr bool SPLIT = false;
DEV int split_of(const Job&) { return 0; }
// {% endif %}
constexpr int DIM_STEPS = ceil_div(HEAD_DIM, 16);

// The softmax is quickest if the first block has a row's highest scores, and trained models give those to
// the first keys. But a bias or a window favours the last, and beside a high max fp16 loses small weights.
constexpr bool FROM_FIRST_KEY = SAME<Element, Bf16> && !BIASED && !BOUNDED_BEFORE;
// Whether the rules may hide a tile's highest blocks from a whole warpgroup, which then sits them out.
constexpr bool SITS_OUT = !MASKED && !SPLIT && (GROUPS > 2 || GROUPS == 2 && (BOUNDED_AFTER || PACKED));

using QRing = Ring<Q_AT, Q_BYTES, Q_STAGES, Q_BARRIERS_AT>;
using KRing = Ring<K_AT, K_BYTES, STAGES, K_BARRIERS_AT>;
using VRing = Ring<V_AT, V_BYTES, STAGES, V_BARRIERS_AT>;
using BiasRing = Ring<BIAS_AT, BIAS_BYTES, BIAS_STAGES, BIAS_BARRIERS_AT>;

// A job as a Q slot carries it. The count of keys is negative when none is left.
struct alignas(16) Task : Job {
  DEV bool exists() const { return sequence.keys >= 0; }
};

DEV u32 task_address(const QRing& ring) { return shared_base() + TASKS_AT + sizeof(Task) * ring.slot; }

DEV u32 block_address(const KRing& ring) { return shared_base() + BLOCKS_AT + sizeof(Block) * ring.slot; }

// Where a block is loaded from. Memory past a key length may hold anything, and 0 times NaN is NaN:
// so a block that would cross it is moved back, and the keys that it gains are hidden.
DEV int loaded_key(Block block, const Job& job) {
  return KEY_LENGTHS ? min(block.start(), job.sequence.keys - BLOCK_K) : block.start();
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

// A tile of several heads has few queries, whose windows often fit one block that starts where they do.
DEV int anchor_of(Interval keys) { return PACKS_HEADS && BOUNDED_BEFORE ? keys.start & ~15 : 0; }

// A job's blocks, in the order that it takes them. A split that is left none takes one past the last key,
// which the rules hide.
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

class Producer {
 public:
  DEV explicit Producer(const Params& params) : p(params) {}

  // V runs one block behind K, which is the order in which the consumers want them.
  DEV void run() {
    // With one Q slot that is read to the end, the next Q must not hold up a tile's last V.
    constexpr bool Q_FREES_EARLY = Q_REGS || Q_STAGES > 1;
    Box v_box = {};
    for (int round = 0;; ++round) {
      if (!Q_FREES_EARLY && round > 0) load_v(v_box);
      const Task job = start_tile(round == 0 ? block_index() : next_index(round));
      if (!job.exists()) break;
      const Route route(p, job, keys_of_tile(p, job));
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
        }
        load_k(job, block);
        if (index > 0 || Q_FREES_EARLY && round > 0) load_v(v_box);
        v_box = key_box(job, block, p.group_v);
      } while (++index < route.count);
    }
    if (Q_FREES_EARLY) load_v(v_box);
  }

 private:
  const Params& p;
  QRing q_ring;
  KRing k_ring;
  VRing v_ring;
  BiasRing bias_ring;

  // A fixed schedule deals tiles back and forth, which evens out falling lengths.
  DEV int next_index(int round) const {
    if (p.dynamic) return block_count() + atomic_add_global(p.counter, 1);
    return round * block_count() + (round % 2 ? block_count() - 1 - block_index() : block_index());
  }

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
      fill<BLOCK_Q, HEAD_DIM>(q_ring, p.q, query_box(p, job, job.row));
    } else {
      barrier_arrive_expecting(q_ring.full(), 0);
    }
    return job;
  }

  DEV void load_k(const Job& job, Block block) {
    k_ring.await_free();
    store_shared(block_address(k_ring), block);
    fill<BLOCK_K, HEAD_DIM>(k_ring, p.k, key_box(job, block, p.group_k));
    // {% if BIAS_SHARED %}
    if (block.need() == VALUES) {
      bias_ring.await_free();
      fill<BLOCK_Q, BLOCK_K>(bias_ring, p.bias, {block.start(), job.row, job.head, job.sequence.batch});
    }
    // {% endif %}
  }

  DEV void load_v(const Box& box) {
    v_ring.await_free();
    fill<BLOCK_K, HEAD_DIM_V>(v_ring, p.v, box);
  }

  template <int ROWS, int COLUMNS, class AnyRing>
  static DEV void fill(AnyRing& ring, const TensorMap& map, Box box) {
    barrier_arrive_expecting(ring.full(), Panels<ROWS>::bytes(COLUMNS));
    Panels<ROWS>{ring.data()}.template load<COLUMNS>(map, box, ring.full());
    ring.advance();
  }
};

class Consumer {
 public:
  DEV Consumer(const Params& params, int warp) : p(params), group(warp / 4), warp_row(16 * warp) {}

  DEV void run() {
    if (group == GROUPS - 1) pass_turn();
    Task job = await_job();
    sit_out(idle_before(job), false);
    first_scores(job);
    while (true) {
      attend(job);
      if (!Q_REGS) q_ring.release();
      // The next job comes only once this one's blocks are all loaded.
      const int idle = idle_after(job);
      const bool looks_ahead = CHAIN && idle == 0;
      Task next;
      if (looks_ahead) next = await_job();
      const bool chained = looks_ahead && next.exists();
      if (chained && idle_before(next) == 0) {
        // The next tile's first product goes out with this tile's last.
        issue_scores(next);
        issue_values();
        pass_turn();
        finish_tile(job);
        receive_scores<1>();
        if (Q_REGS) q_ring.release_after_loads();
        receive_values();
        store_output(job);
        begin_tile(next);
      } else {
        const bool in_turn = chained || idle > 0;
        if (in_turn) take_turn();
        issue_values();
        if (in_turn) pass_turn();
        finish_tile(job);
        receive_values();
        store_output(job);
        sit_out(idle, true);
        if (!looks_ahead) next = await_job();
        if (!next.exists()) break;
        sit_out(idle_before(next), chained);
        first_scores(next);
      }
      job = next;
    }
    if (O_SHARED) tma_await_store_reads();
  }

 private:
  const Params& p;
  const int group, warp_row;
  QRing q_ring;
  KRing k_ring;
  VRing v_ring;
  BiasRing bias_ring;

  u32 q[Q_REGS ? 4 * DIM_STEPS : 1];
  float s[BLOCK_K / 2], o[HEAD_DIM_V / 2];
  u32 weights[BLOCK_K / 4];
  TrustingSoftmax softmax;
  MaxScores max_scores;
  TensorMask<BLOCK_K / 2, false> mask;
  Dropout dropout;
  Kept<BLOCK_K / 2> kept;
  Block block;
  Interval unmasked;  // the keys that all of this warp's rows see
  float gain, normaliser[2];
  // In a register where one is free: read anew after each wait, it would hold up the exponentials.
  const float scale_gain = BIAS_SHARED || HEAD_DIM_V > 128 ? p.gain : uniform(p.gain);

  // ---- One tile, from its first scores to its last weights.

  // Where the highest block that this warpgroup computes starts. It always has one, even with no rows.
  DEV int highest_start(const Job& job) const {
    const Sequence sequence = job.sequence.from_params(p);
    const int first = query_of(p, job.row + 64 * group), anchor = anchor_of(keys_of_tile(p, job));
    const int end = visible_keys(p, sequence, min(first + 64 / PACK, sequence.queries(p)) - 1).end;
    return BlockRange({anchor, first < sequence.queries(p) ? end : 0}, anchor).origin;
  }

  DEV int idle_blocks(const Job& job) const {
    if constexpr (!SITS_OUT) return 0;
    Job own = job;
    own.sequence = job.sequence.from_params(p);
    const Interval keys = keys_of_tile(p, own);
    const BlockRange all(keys, anchor_of(keys));
    return min((all.origin - highest_start(job)) / BLOCK_K, all.count - 1);
  }
  DEV int idle_before(const Job& job) const { return FROM_FIRST_KEY ? 0 : idle_blocks(job); }
  DEV int idle_after(const Job& job) const { return FROM_FIRST_KEY ? idle_blocks(job) : 0; }

  DEV void sit_out(int blocks, bool turn_taken) {
#pragma unroll 1
    for (int i = 0; i < blocks; ++i) {
      if (i > 0 || !turn_taken) take_turn(), pass_turn();
      k_ring.skip();
      v_ring.skip();
    }
  }

  DEV void first_scores(const Job& job) {
    issue_scores(job);
    pass_turn();
    receive_scores<0>();
    if (Q_REGS) q_ring.release_after_loads();
    begin_tile(job);
  }

  DEV void begin_tile(const Job& job) {
    const int first = query_of(p, job.row + warp_row);
    unmasked = keys_of_all(p, job.sequence, first, first + 16 / PACK - 1);
    dropout = Dropout(p, job.sequence, job.head);
    softmax.reset();
    max_scores.reset();
    clear(o);
    prepare_scores(job);
  }

  // The softmax's slow paths lie outside the inner loop, where each jump over one would cost a percent.
  DEV void attend(const Job& job) {
    const int last_start = highest_start(job);
    BlockSums sums = {};
#pragma unroll 1
    while (true) {
      softmax.settle(s, gain, kept, weights, o, sums);
#pragma unroll 1
      do {
        softmax.count(sums);
        if (SCANNED && block.is_before_clear()) {
          step<false>(job);
        } else {
          if (FROM_FIRST_KEY && SITS_OUT ? block.start() == last_start : block.is_last()) return;
          step<MASKED>(job);
        }
        sums = softmax.exponentiate(s, gain, kept, weights);
      } while (softmax.is_usual(sums));
    }
  }

  // Even asking what a block needs costs a few percent, so a clear one has a form with no mask.
  template <bool MASKS>
  DEV void step(const Job& job) {
    issue_scores<MASKS>(job);
    issue_values();
    pass_turn();
    receive_scores<1, MASKS>();
    prepare_scores<MASKS>(job);
    receive_values();
  }

  DEV Rows rows_of(const Job& job) const {
    Job own = job;
    const int first_row = not_hoisted(job.row + warp_row);
    own.head = not_hoisted(job.head), own.sequence.batch = not_hoisted(job.sequence.batch);
    return rows_from(p, own, first_row);
  }

  // The scan's bits do not line up with a block that was moved.
  DEV Need need_of(const Job& job) const {
    return loaded_key(block, job) == block.start() ? block.need() : VALUES;
  }

  // Scaling, masking and dropout's draws touch neither O nor P, and so can overlap their product.
  template <bool MASKS = MASKED>
  DEV void prepare_scores(const Job& job) {
    const Rows rows = rows_of(job);
    const int key = loaded_key(block, job);
    const auto where = [&] {
      Coordinates at = {rows, key, KEY_LENGTHS ? block.start() : 0};
      at.rows.sequence = rows.sequence.from_params(p);
      return at;
    };
    const auto apply_mask = [&](float& gain) {
      if (MASKS && BIAS_SHARED && block.need() == VALUES) {
        add_shared_bias(gain);
      } else if (MASKS) {
        mask.apply(p, need_of(job), rows, key, s, gain);
      }
    };
    const bool is_whole = contains(unmasked, block.start(), BLOCK_K);
    gain = transform_scores(p, s, scale_gain, where, apply_mask, [&] { return !is_whole; }, [] {});
    max_scores.note(s, gain);
    const int row = job.row + warp_row;
    kept = key == block.start() ? dropout.draw<BLOCK_K / 2>(p, row, key)
                                : dropout.draw_singly<BLOCK_K / 2>(p, row, key);
  }

  DEV void add_shared_bias(float& gain) {
    const auto bias = Panels<BLOCK_Q>{bias_ring.data()}.from_row(warp_row);
    bias_ring.await_full();
#pragma unroll
    for (int step = 0; step < BLOCK_K / 16; ++step) {
      u32 pairs[4];
      load_matrices(pairs, bias.matrices(step));
#pragma unroll
      for (int i = 0; i < 8; ++i)
        s[8 * step + i] = fmaf(s[8 * step + i], gain, to_float(Element{u16(pairs[i / 2] >> i % 2 * 16)}));
    }
    gain = 1.f;
    bias_ring.release_after_loads();
  }

  // ---- Products.

  DEV void take_turn() const {
    if (PINGPONG) sync_named(1 + group, 256);
  }
  DEV void pass_turn() const {
    if (PINGPONG) arrive_named(group + 1 == GROUPS ? 1 : group + 2, 256);
  }

  DEV void read_block() { block = {uniform(load_shared<u32>(block_address(k_ring)))}; }

  // A mask's loads go first: issuing products blocks until they have all but run.
  template <bool MASKS = MASKED>
  DEV void issue_scores(const Job& job) {
    k_ring.await_full();
    if (MASKS) {
      read_block();
      mask.fetch(p, need_of(job), rows_of(job), block.start());
    }
    take_turn();
    // A wide Q's descriptors would not all fit the registers.
    const auto queries =
        Panels<BLOCK_Q>{q_ring.data()}.from_row(64 * (HEAD_DIM > 128 ? not_hoisted(group) : group));
    const Panels<BLOCK_K> keys = {k_ring.data()};
    const auto rows = [&](int step) {
      if constexpr (Q_REGS) {
        return q + 4 * step;
      } else {
        return queries.columns_operand(step);
      }
    };
    wgmma_begin();
    wgmma_set(s, rows(0), keys.columns_operand(0), Flag<false>{});
#pragma unroll
    for (int step = 1; step < DIM_STEPS; ++step)
      wgmma_add(s, rows(step), keys.columns_operand(step), Flag<false>{});
    wgmma_commit();
  }

  template <int PENDING, bool MASKS = MASKED>
  DEV void receive_scores() {
    if (!MASKS) read_block();
    wgmma_wait<PENDING>();
    pin(s);
    k_ring.release();
  }

  DEV void issue_values() {
    v_ring.await_full();
    const Panels<BLOCK_K> values = {v_ring.data()};
    pin(o);
    pin(weights);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < BLOCK_K / 16; ++step)
      wgmma_add(o, weights + 4 * step, values.rows_operand(step), Flag<true>{});
    wgmma_commit();
  }

  DEV void receive_values() {
    wgmma_wait<0>();
    pin(o);
    v_ring.release();
  }

  // ---- Into and out of a tile.

  DEV Task await_job() {
    q_ring.await_full();
    Task job = load_shared<Task>(task_address(q_ring));
    job.row = uniform(job.row), job.sequence.keys = uniform(job.sequence.keys);
    // {% if PACKED %}
    job.sequence.query_count = uniform(job.sequence.query_count);
    // {% endif %}
    if constexpr (Q_REGS) {
      const auto queries = Panels<BLOCK_Q>{q_ring.data()}.from_row(warp_row);
#pragma unroll
      for (int step = 0; step < DIM_STEPS; ++step) load_matrices(q + 4 * step, queries.matrices(step));
      pin(q);
    }
    return job;
  }

  DEV void finish_tile(const Job& job) {
    // {% if SPLIT %}
    leave_partial_stats(p, rows_of(job), job.split, softmax, normaliser);
    // {% else %}
    finish_rows(p, rows_of(job), softmax, true, normaliser);
    // {% endif %}
    if (MAX_SCORES) max_scores.store(p, rows_of(job));
  }

  DEV void store_output(const Job& job) {
    // {% if SPLIT %}
    leave_partial_values(p, rows_of(job), job.split, o, normaliser);
    // {% else %}
    if constexpr (O_SHARED) {
      const auto staging = Panels<BLOCK_Q>{shared_base() + O_AT}.from_row(warp_row);
      staging.store(p.out_map, query_box(p, job, job.row + warp_row), o, normaliser);
    } else {
      const Output<Element, true> out = {p.out, job.sequence.queries(p), HEAD_DIM_V};
      out.store_fragment(rows_of(job), 0, o, normaliser);
    }
    // {% endif %}
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_forward(const __grid_constant__ Params p) {
  if (thread_index() == 0) {
    tma_prefetch_map(p.q);
    tma_prefetch_map(p.k);
    tma_prefetch_map(p.v);
    QRing::init(4 * GROUPS);
    KRing::init(4 * GROUPS);
    VRing::init(4 * GROUPS);
    if (BIAS_SHARED) BiasRing::init(4 * GROUPS);
    barrier_init_fence();
  }
  sync_block();
  await_previous_kernel();
  if (PACKED && block_index() >= tile_count(p)) return;
  const int warp = uniform(thread_index() / 32);
  if (warp < 4) {
    if constexpr (GROUPS > 1) shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0 && elect_one()) Producer(p).run();
  } else {
    if constexpr (GROUPS > 1) grow_registers<CONSUMER_REGISTERS>();
    Consumer(p, warp - 4).run();
  }
}
