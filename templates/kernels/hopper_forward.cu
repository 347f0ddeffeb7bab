#include "attention/dropout.cuh"
#include "attention/finish.cuh"
#include "attention/scores.cuh"
#include "attention/softmax.cuh"
// {% if CACHED %}
#include "attention/cache_producer.cuh"
// {% else %}
#include "attention/producer.cuh"
// {% endif %}
// {% if INVARIANT or FP8 %}
#include "attention/stretch_panels.cuh"
// {% endif %}
// {% if FP8 %}
#include "attention/fp8_scales.cuh"
#include "attention/fp8_softmax.cuh"
#include "attention/transposer.cuh"
// {% endif %}

// clang-format off
{% set products = [
  {"n": BLOCK_K, "a_in_registers": Q_REGS, "transposed": false, "adds": false, "used": true},
  {"n": BLOCK_K, "a_in_registers": Q_REGS, "transposed": false, "adds": true, "used": true},
  {"n": HEAD_DIM_V, "a_in_registers": true, "transposed": true, "adds": true,
   "used": not (FP8 and Q_REGS and BLOCK_K == HEAD_DIM_V)},
] -%}
{% include "ptx/wgmma.cuh" %}
// clang-format on

// ==== Attention forward on sm_90.
//
// Notation: S = Q K^T are the scores, P their weights, O += P V the output. A tile is BLOCK_Q query
// rows, in which PACK heads alternate; a block is BLOCK_K keys. Each SM runs one thread block, which takes
// tile after tile. With SPLIT, a job is every `splits`-th block of a tile, and leaves a partial result for
// `combine_splits`. On a cache, the schedule says which jobs do so, for `finish_spans`. With
// STRETCHED, a job ends each stretch of keys much as it ends a tile.
//
// Roles: the first warpgroup holds the producer, which picks tiles and starts every load. Each
// further warpgroup, a consumer, owns 64 rows of the tile. It issues S of one block together with
// P V of the block before, then computes weights while the others' products run. With FP8, the
// first warpgroup's other warps transpose V.
//
// Protocol: Q, K and V each go through a Ring, and with BIAS_SHARED so do the mask's values. With
// PINGPONG, consumers issue their products in turn, passing the turn on through named barrier 1 + group.

constexpr int GROUPS = BLOCK_Q / 64;
constexpr int DIM_STEPS = ceil_div(K_COLUMNS, 16);

// {% if FP8 %}
using TileSoftmax = Fp8Softmax;
using ValueRing = TransposedRing;
using ScoresForm = E4M3;
using ValuesForm = E4M3;
DEV u64 values_operand(u32 at, int step) { return Transposed{at}.operand(step); }
// {% else %}
using TileSoftmax = TrustingSoftmax;
using ValueRing = VRing;
using ScoresForm = Flag<false>;
using ValuesForm = Flag<true>;
DEV u64 values_operand(u32 at, int step) { return Panels<BLOCK_K>{at}.rows_operand(step); }
// {% endif %}
constexpr int KEY_STEPS = BLOCK_K / (FP8 ? 32 : 16);

// The softmax is quickest if the first block has a row's highest scores, and trained models give those to
// the first keys. But a bias or a window favours the last, and beside a high max fp16 and fp8 lose small
// weights.
constexpr bool FROM_FIRST_KEY = INVARIANT || SAME<Element, Bf16> && !FP8 && !BIASED && !BOUNDED_BEFORE;
// Whether the rules may hide a tile's highest blocks from a whole warpgroup, which then sits them out.
constexpr bool SITS_OUT = !MASKED && !SPLIT && (GROUPS > 2 || GROUPS == 2 && (BOUNDED_AFTER || PACKED));

// With one Q slot that is read to the end, the next Q must not hold up a tile's last V.
constexpr bool Q_FREES_EARLY = Q_REGS || Q_STAGES > 1;

// The query after the last of ROWS rows.
template <int ROWS>
DEV int end_query(const Params& p, int row) {
  // {% if CACHED %}
  return query_of(p, row + ROWS - 1) + 1;
  // {% else %}
  return query_of(p, row) + ROWS / PACK;
  // {% endif %}
}

class Consumer {
 public:
  DEV Consumer(const Params& params, int warp) : p(params), group(warp / 4), warp_row(16 * warp) {}

  DEV void run() {
    // {% if INVARIANT or FP8 %}
    EarlierValues::Local::Room room;
    earlier = EarlierValues::of_warp(warp_row, room);
    // {% endif %}
    if (!CACHED && group == GROUPS - 1) pass_turn();
    Task job = await_job();
    // On a cache, all of a thread block's tiles may lie past their sequences' queries.
    if (CACHED && !job.exists()) return;
    if (CACHED && group == GROUPS - 1) pass_turn();
    sit_out(idle_before(job), false);
    first_scores(job);
    while (true) {
      attend(job);
      // {% if STRETCHED %}
      if (block.ends_stretch() && !is_at_last_block(highest_start(job))) {
        next_stretch(job);
        continue;
      }
      // {% endif %}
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
  ValueRing v_ring;
  BiasRing bias_ring;

  u32 q[Q_REGS ? 4 * DIM_STEPS : 1];
  float s[BLOCK_K / 2], o[HEAD_DIM_V / 2];
  u32 weights[4 * KEY_STEPS];
  TileSoftmax softmax;
  // {% if FP8 %}
  Fp8Scales scales;
  // {% endif %}
  // {% if INVARIANT or FP8 %}
  StretchSums stretches;
  EarlierValues earlier;
  DEV const StretchSums& totals() const { return stretches; }
  // {% else %}
  DEV const TrustingSoftmax& totals() const { return softmax; }
  // {% endif %}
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
    const Interval keys = keys_of_job(p, job);
    const int first = query_of(p, job.row + 64 * group), anchor = anchor_of(keys);
    const int last = min(end_query<64>(p, job.row + 64 * group), sequence.queries(p)) - 1;
    const int end = visible_keys(p, sequence, last).end;
    const int start = BlockRange({anchor, first < sequence.queries(p) ? end : 0}, anchor).origin;
    if (CACHED) return clamp(start, keys.start, keys.end - BLOCK_K);
    const BlockRange all(keys);
    return INVARIANT && BOUNDED_BEFORE ? max(start, all.start(all.count - 1)) : start;
  }

  DEV int idle_blocks(const Job& job) const {
    if constexpr (!SITS_OUT) return 0;
    Job own = job;
    own.sequence = job.sequence.from_params(p);
    const Interval keys = keys_of_job(p, own);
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
    unmasked = keys_of_all(p, job.sequence, first, end_query<16>(p, job.row + warp_row) - 1);
    dropout = Dropout(p, job.sequence, job.head);
    softmax.reset();
    // {% if INVARIANT or FP8 %}
    stretches.reset();
    // {% endif %}
    // {% if FP8 %}
    scales.begin_tile(p, rows_of(job));
    scales.begin_stretch(p, rows_of(job), block.start());
    // {% endif %}
    max_scores.reset();
    clear(o);
    prepare_scores(job);
  }

  DEV bool is_at_last_block(int last_start) const {
    return FROM_FIRST_KEY && SITS_OUT ? block.start() == last_start : block.is_last();
  }

  // {% if INVARIANT or FP8 %}
  DEV void end_stretch() {
    // {% if FP8 %}
    scales.end_stretch(softmax);
    // {% endif %}
    stretches.count(softmax);
  }
  // {% endif %}

  // {% if STRETCHED %}
  // Its first product goes out with the last of the stretch before.
  DEV void next_stretch(const Job& job) {
    issue_scores(job);
    issue_values();
    pass_turn();
    end_stretch();
    // {% if QUANTISED %}
    read_block();
    scales.begin_stretch(p, rows_of(job), block.start());
    // {% endif %}
    receive_scores<1>();
    prepare_scores(job);
    receive_values();
    if (query_of(p, job.row + warp_row) < job.sequence.queries(p)) stretches.keep(o, earlier.ready());
    softmax.reset();
    clear(o);
  }
  // {% endif %}

  // The softmax's slow paths lie outside the inner loop, where each jump over one would cost a percent.
  DEV void attend(const Job& job) {
    const int last_start = highest_start(job);
    TileSoftmax::Sums sums = {};
#pragma unroll 1
    while (true) {
      softmax.settle(s, gain, kept, weights, o, sums);
#pragma unroll 1
      do {
        softmax.count(sums);
        if (SCANNED && block.is_before_clear() && !block.ends_stretch()) {
          step<false>(job);
        } else {
          if (is_at_last_block(last_start) || block.ends_stretch()) return;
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
    // {% if FP8 %}
    gain = scales.apply(s);
    // {% else %}
    gain = scale_gain;
    // {% endif %}
    if (CACHED && block.has_bad_page()) gain = not_a_number();
    gain = transform_scores(p, s, gain, where, apply_mask, [&] { return !is_whole; }, [] {});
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

  DEV void read_block() { block = block_in(k_ring); }

  // A mask's loads go first: issuing products blocks until they have all but run.
  template <bool MASKS = MASKED>
  DEV void issue_scores(const Job& job) {
    await_keys(k_ring);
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
    wgmma_set(s, rows(0), keys.columns_operand(0), ScoresForm{});
#pragma unroll
    for (int step = 1; step < DIM_STEPS; ++step)
      wgmma_add(s, rows(step), keys.columns_operand(step), ScoresForm{});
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
    await_keys(v_ring);
    pin(o);
    pin(weights);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < KEY_STEPS; ++step)
      wgmma_add(o, weights + 4 * step, values_operand(v_ring.data(), step), ValuesForm{});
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
    if (CACHED) fence_async_proxy();
    Task job = load_shared<Task>(task_address(q_ring));
    job.row = uniform(job.row), job.sequence.keys = uniform(job.sequence.keys);
    // {% if PACKED %}
    job.sequence.query_count = uniform(job.sequence.query_count);
    // {% endif %}
    // {% if CACHED %}
    job.first_key = uniform(job.first_key), job.end_key = uniform(job.end_key),
    job.parts = uniform(job.parts);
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
    // {% if INVARIANT or FP8 %}
    end_stretch();
    // {% endif %}
    // {% if FP8 %}
    scales.end_tile(p, rows_of(job), stretches);
    // {% endif %}
    // {% if CACHED %}
    finish_share(p, job, rows_of(job), totals(), normaliser);
    // {% elif SPLIT %}
    leave_partial_stats(p, job, rows_of(job), softmax, normaliser);
    // {% else %}
    finish_rows(p, rows_of(job), totals(), true, normaliser);
    // {% endif %}
    if (MAX_SCORES) max_scores.store(p, rows_of(job));
  }

  DEV void store_output(const Job& job) {
    // {% if INVARIANT or FP8 %}
    stretches.complete(o, earlier);
    // {% endif %}
    // {% if CACHED %}
    store_share(p, job, rows_of(job), 0, o, normaliser);
    // {% elif SPLIT %}
    leave_partial_values(p, job, rows_of(job), 0, o, normaliser);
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
    prefetch_maps(p);
    QRing::init(4 * GROUPS, Q_ARRIVALS);
    KRing::init(4 * GROUPS, KEY_ARRIVALS);
    // {% if FP8 %}
    VRing::init(TRANSPOSING_WARPS);
    TransposedRing::init(4 * GROUPS, TRANSPOSING_WARPS);
    // {% else %}
    VRing::init(4 * GROUPS, KEY_ARRIVALS);
    // {% endif %}
    if (BIAS_SHARED) BiasRing::init(4 * GROUPS);
    barrier_init_fence();
  }
  sync_block();
  await_previous_kernel();
  // {% if not CACHED %}
  if (PACKED && block_index() >= tile_count(p)) return;
  // {% endif %}
  const int warp = uniform(thread_index() / 32);
  if (warp < 4) {
    if constexpr (GROUPS > 1) shrink_registers<PRODUCER_REGISTERS>();
    // {% if FP8 %}
    if (warp > 0) return transpose_values(warp - 1);
    // {% endif %}
    // {% if CACHED %}
    if (warp < LOADING_WARPS) CacheProducer<FROM_FIRST_KEY>(p, warp).run();
    // {% else %}
    if (warp == 0 && elect_one()) Producer<FROM_FIRST_KEY, Q_FREES_EARLY>(p).run();
    // {% endif %}
  } else {
    if constexpr (GROUPS > 1) grow_registers<CONSUMER_REGISTERS>();
    Consumer(p, warp - 4).run();
  }
}
