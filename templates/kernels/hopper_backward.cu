// clang-format off
{% set columns = BLOCK_Q if BY_KEYS else BLOCK_K -%}
{% set products = [
  {"n": columns, "a_in_registers": false, "transposed": false, "adds": false, "used": true},
  {"n": columns, "a_in_registers": false, "transposed": false, "adds": true, "used": true},
  {"n": HEAD_DIM, "a_in_registers": true, "transposed": true, "adds": true, "used": true},
  {"n": HEAD_DIM_V, "a_in_registers": true, "transposed": true, "adds": true, "used": HEAD_DIM_V != HEAD_DIM},
  {"n": DQ_COLUMNS, "a_in_registers": false, "transposed": true, "adds": false, "used": true},
  {"n": DQ_COLUMNS, "a_in_registers": false, "transposed": true, "adds": true, "used": true},
] -%}
{% include "prelude.cuh" %}
{% include "ptx/bulk.cuh" %}
{% include "ptx/matrix.cuh" %}
{% include "ptx/mbarrier.cuh" %}
{% include "ptx/tma.cuh" %}
{% include "ptx/wgmma.cuh" %}
{% include "attention/differentiating.cuh" %}
{% include "attention/steps.cuh" %}
{% include "attention/panels.cuh" %}
{% include "attention/ring.cuh" %}
{% include "attention/query_sums.cuh" %}
// clang-format on
// ==== Attention backward on sm_90.
//
// Notation: S = A B^T are the scores, P their weights, dP = C D^T and dS = P (dP - delta). A and C have
// a tile's 128 rows, B and D a block's columns: they are Q, dO, K and V, or with BY_KEYS they are K, V, Q
// and dO. With MAKES_A the kernel computes dA += dS B, and with MAKES_C dC += P D. With ADDS_DQ a tile of
// keys also adds dS^T A to the sums of dQ, which saves a second pass but fixes no order.
//
// Roles: each SM runs one thread block, which takes tile after tile from a counter. One thread of the
// first warpgroup, the producer, starts every load. Two more warpgroups, the consumers, own 64 rows each.
//
// Protocol: A, B, C and D each go through a Ring. A's slot carries the Task, and B's the Step and the
// queries' statistics. With ADDS_DQ, all consumer warps fill a Ring with dS, transposed. Its product
// runs a step later, if need be in the next tile, so that neither warpgroup waits for the other. A step
// that is owed no product computes one all the same and drops it, as a second form of the step would spill.

constexpr int CONSUMER_WARPS = 8, SCORES = BLOCK_COLUMNS / 2;
constexpr int STATS_BYTES = BY_KEYS ? BLOCK_COLUMNS / 16 * GROUP_BYTES : 0;

using ARing = Ring<A_AT, A_BYTES, ADDS_DQ ? 2 : 1, A_BARRIERS_AT>;
using BRing = Ring<B_AT, B_BYTES, B_STAGES, B_BARRIERS_AT>;
using CRing = Ring<C_AT, 0, 1, C_BARRIERS_AT>;
using DRing = Ring<D_AT, D_BYTES, D_STAGES, D_BARRIERS_AT>;
using DsRing = Ring<DS_AT, DS_BYTES, 2, DS_BARRIERS_AT>;

enum Kind { NONE_LEFT, ALL_HIDDEN, HAS_STEPS };

struct alignas(16) Task {
  Job job;
  Kind kind;
};

struct alignas(16) Step {
  Block block;
  u32 query_block;  // among those of all heads
  int head;
};

constexpr u32 NO_BLOCK = ~0u;
constexpr Step NOTHING_OWED = {Block{}, NO_BLOCK};

// Tasks alternate between two places, so that one can still be read once its A is released.
DEV u32 task_address(u32 tiles) { return shared_base() + TASKS_AT + tiles % 2 * sizeof(Task); }
DEV u32 step_address(const BRing& ring) { return shared_base() + STEPS_AT + ring.slot * 32; }
DEV u32 dropout_address(const BRing& ring) { return step_address(ring) + sizeof(Step); }
DEV u32 stats_address(const BRing& ring) { return shared_base() + STATS_AT + ring.slot * STATS_BYTES; }

class Producer {
 public:
  DEV explicit Producer(const Params& params) : p(params) {}

  DEV void run() {
#pragma unroll 1
    for (int index = block_index(); index < p.jobs;
         index = block_count() + atomic_add_global(p.counter, 1), ++tiles) {
      const Job job = job_at(p, index);
      Steps route(p, job);
      announce({job, route.done() ? ALL_HIDDEN : HAS_STEPS});
      const bool loads = !route.done();
      load_rows<HEAD_DIM>(ARing::at(tiles), p.a, job, loads);
      if (!loads) load_c(job, false);
#pragma unroll 1
      for (bool is_first = true; !route.done(); is_first = false, ++steps) {
        Step step = {route.block(), 0, route.head};
        route.advance(p, job);
        if (route.done()) step.block.word |= Block::LAST;
        load_columns(job, step);
        // The tile before holds on to C for longer than to these slots.
        if (is_first) load_c(job, true);
      }
    }
    announce({Job{}, NONE_LEFT});
    barrier_arrive_expecting(ARing::at(tiles).full(), 0);
  }

 private:
  const Params& p;
  u32 tiles = 0, steps = 0;

  DEV void announce(const Task& task) {
    ARing::at(tiles).await_free();
    store_shared(task_address(tiles), task);
  }

  DEV void load_c(const Job& job, bool loads) {
    if (!MAKES_A) return;
    CRing::at(tiles).await_free();
    load_rows<HEAD_DIM_V>(CRing::at(tiles), p.c, job, loads);
  }

  template <int DIM, class AnyRing>
  static DEV void load_rows(AnyRing ring, const TensorMap& map, const Job& job, bool loads) {
    barrier_arrive_expecting(ring.full(), loads ? Panels<TILE_ROWS>::bytes(DIM) : 0);
    const Box box = {0, job.tile.row, job.tile.head, job.tile.batch};
    if (loads) Panels<TILE_ROWS>{ring.data()}.template load<DIM>(map, box, ring.full());
  }

  DEV void load_columns(const Job& job, Step step) {
    using Tile = Panels<BLOCK_COLUMNS>;
    const int batch = job.tile.batch, start = step.block.start();
    const Box box = {0, start, BY_KEYS ? step.head : step.head / p.group_k, batch};
    if (!contains(columns_of_all(p, job.tile.row, TILE_ROWS, job.keys), start, BLOCK_COLUMNS))
      step.block.word |= Block::EDGE;
    step.query_block = (batch * p.heads + step.head) * p.query_blocks + u32(start) / BLOCK_Q;

    const BRing b = BRing::at(steps);
    b.await_free();
    store_shared(step_address(b), step);
    if (DROPOUT) store_shared(dropout_address(b), Dropout(p, batch, step.head));
    barrier_arrive_expecting(b.full(), Tile::bytes(HEAD_DIM) + STATS_BYTES);
    Tile{b.data()}.load<HEAD_DIM>(p.b, box, b.full());
    if constexpr (BY_KEYS) {
      // The consumers' loads of the last statistics have ended, as their products used them.
      if (!ADDS_DQ) fence_async_proxy();
      bulk_load(stats_address(b), p.prepared + u64(step.query_block) * STATS_BYTES, STATS_BYTES, b.full());
    }
    const DRing d = DRing::at(steps);
    d.await_free();
    barrier_arrive_expecting(d.full(), Tile::bytes(HEAD_DIM_V));
    Tile{d.data()}.load<HEAD_DIM_V>(p.d, box, d.full());
  }
};

class Consumer {
 public:
  DEV Consumer(const Params& params, int own_warp) : p(params), warp(own_warp) {}

  DEV void run() {
    if (ADDS_DQ) share_ds(ds_before());
#pragma unroll 1
    for (;; ++tiles) {
      ARing::at(tiles).await_full();
      const Kind kind = Kind(uniform(int(task().kind)));
      if (ADDS_DQ && before.block.is_last() && kind != HAS_STEPS) {
        issue_dq();
        wgmma_wait<0>();
        stage_dq();
        if (LATE_SEND) send_dq();
        // Or the assembler takes what follows for divergent, and keeps its addresses in vector registers.
        sync_warp();
        before = NOTHING_OWED;
      }
      if (kind == NONE_LEFT) break;
      clear(da), clear(dc);
      if (MAKES_A) CRing::at(tiles).await_full();
      if (kind == HAS_STEPS) {
        begin_tile();
#pragma unroll 1
        while (step()) continue;
      }
      if (LATE_SEND) send_dq();
      store_gradients();
      if (kind == ALL_HIDDEN) sync_warp(), ARing::at(tiles).release(), release_c();
    }
    tma_await_store_reads();
  }

 private:
  const Params& p;
  const int warp;
  u32 tiles = 0, steps = 0;
  Step before = NOTHING_OWED;   // the step whose dQ is owed
  u32 staged_block = NO_BLOCK;  // whose dQ is still to be sent

  float s[SCORES], dp[SCORES], da[MAKES_A ? HEAD_DIM / 2 : 1], dc[MAKES_C ? HEAD_DIM_V / 2 : 1],
      dq[DQ_FLOATS];
  u32 weights[SCORES / 2], ds[SCORES / 2];
  StatsOfRows row_stats;

  // Read when it is needed, to spare registers.
  DEV Task task() const { return load_shared<Task>(task_address(tiles)); }
  DEV int group() const { return warp / 4; }
  DEV u32 staging() const { return shared_base() + STAGING_AT + warp * STAGING_BYTES; }

  DEV auto stats_of(const BRing& b) const {
    if constexpr (BY_KEYS) {
      return StatsOfColumns<EARLY_STATS>(stats_address(b));
    } else {
      return row_stats;
    }
  }

  DEV void release_c() const {
    if (MAKES_A) CRing::at(tiles).release();
  }

  DEV void begin_tile() {
    const Job job = task().job;
    if (!BY_KEYS) row_stats.load(p, job.tile.batch, job.tile.head, job.tile.row + 16 * warp);
    if (BY_KEYS && KEY_LENGTHS)
      erase_keys<TILE_ROWS>(ARing::at(tiles).data(), CRing::at(tiles).data(), job.keys - job.tile.row);
    if (MAKES_A) pin(da);
    if (MAKES_C) pin(dc);
  }

  // Memory past a key length may hold anything, and 0 times NaN is NaN.
  template <int ROWS>
  DEV void erase_keys(u32 k_at, u32 v_at, int first_row) const {
    if (first_row >= ROWS) return;
    const int thread = 32 * warp + lane_index();
#pragma unroll 1
    for (int at = first_row * PANEL_ROW_BYTES + 16 * thread; at < ROWS * PANEL_ROW_BYTES;
         at += 16 * 32 * CONSUMER_WARPS) {
      for (int i = 0; i < panels_for(HEAD_DIM); ++i)
        store_shared(Panels<ROWS>{k_at}.panel(i) + at, Words<4>{});
      for (int i = 0; MAKES_A && i < panels_for(HEAD_DIM_V); ++i)
        store_shared(Panels<ROWS>{v_at}.panel(i) + at, Words<4>{});
    }
    fence_async_proxy();
    sync_named(1, 32 * CONSUMER_WARPS);
  }

  // ---- One block. Returns whether the tile has more.

  DEV bool step() {
    const BRing b = BRing::at(steps);
    const DRing d = DRing::at(steps);
    constexpr bool ERASES = KEY_LENGTHS && !BY_KEYS;
    Step now;
    const auto read_step = [&] {
      now = load_shared<Step>(step_address(b));
      now.block.word = uniform(now.block.word), now.query_block = uniform(now.query_block);
    };
    const auto where = [&] {
      const Job job = task().job;
      return Place{job.tile.batch, now.head, job.tile.row + 16 * warp, now.block.start(), job.keys};
    };
    BlockMask<SCORES> mask;

    b.await_full();
    if (MASKED || ERASES) read_step();
    if (MASKED && now.block.need() == BITS) mask.fetch(p, BITS, where());
    if (ERASES && now.block.is_edge()) {
      d.await_full();
      erase_keys<BLOCK_COLUMNS>(b.data(), d.data(), task().job.keys - now.block.start());
    }
    issue_scores<HEAD_DIM>(s, ARing::at(tiles).data(), b.data());
    if (LATE_SEND) send_dq();
    if (!MASKED && !ERASES) read_step();
    if (MASKED && now.block.need() == BITS) mask.condense(where());
    auto stats = stats_of(b);
    if (!MAKES_A || !SOFTCAP) stats.preload(OFFSET);
    d.await_full();
    if (MAKES_A) issue_scores<HEAD_DIM_V>(dp, CRing::at(tiles).data(), d.data());
    const bool has_tops = stats.has_tops();
    Kept<SCORES> kept;
    if (DROPOUT)
      kept = load_shared<Dropout>(dropout_address(b)).draw<SCORES>(p, where().row, now.block.start());

    wgmma_wait<MAKES_A>();
    pin(s);
    if (!ADDS_DQ && now.block.is_last()) ARing::at(tiles).release();
    differentiate(p, s, dp, weights, ds, now.block, where, mask, stats, has_tops, kept, [&] {
      pin(s);
      // A barrier's loop here also keeps the assembler from hoisting the wait above the exponentials.
      if (ADDS_DQ) ds_now().await_free();
      if (!ADDS_DQ && HOLD) b.await_full();
      wgmma_wait<0>();
      pin(dp);
      if (now.block.is_last()) release_c();
      if (!MAKES_C) DRing(d).release();
    });

    if (ADDS_DQ) store_ds();
    if (ADDS_DQ && LATE_DQ) share_ds(ds_now());
    if (ADDS_DQ && !LATE_DQ) issue_dq();
    if constexpr (MAKES_C) issue_gradient(dc, weights, d.data());
    if (ADDS_DQ && !LATE_DQ) share_ds(ds_now());
    if (ADDS_DQ && LATE_DQ) issue_dq();
    if constexpr (MAKES_A) issue_gradient(da, ds, b.data());
    if (ADDS_DQ) wgmma_wait<LATE_DQ ? 1 : 2>(), ds_before().release(), stage_dq();
    wgmma_wait<0>();
    BRing(b).release();
    if (MAKES_C) DRing(d).release();
    before = now, ++steps;
    return !now.block.is_last();
  }

  template <int DIM>
  DEV void issue_scores(float (&x)[SCORES], u32 rows_at, u32 columns_at) {
    const auto rows = Panels<TILE_ROWS>{rows_at}.from_row(64 * group());
    const Panels<BLOCK_COLUMNS> columns = {columns_at};
    wgmma_begin();
    wgmma_set(x, rows.columns_operand(0), columns.columns_operand(0), Flag<false>{});
#pragma unroll
    for (int i = 1; i < ceil_div(DIM, 16); ++i)
      wgmma_add(x, rows.columns_operand(i), columns.columns_operand(i), Flag<false>{});
    wgmma_commit();
  }

  template <int N>
  DEV void issue_gradient(float (&sums)[N], u32 (&left)[SCORES / 2], u32 columns_at) {
    pin(left);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < BLOCK_COLUMNS / 16; ++i)
      wgmma_add(sums, left + 4 * i, Panels<BLOCK_COLUMNS>{columns_at}.rows_operand(i), Flag<true>{});
    wgmma_commit();
  }

  // ---- dQ, from the dS of the step before.

  DEV DsRing ds_before() const { return DsRing::at(steps); }
  DEV DsRing ds_now() const { return DsRing::at(steps + 1); }

  DEV void store_ds() const {
    const u32 at = Panels<BLOCK_Q>{ds_now().data()}.transposed_matrices(warp);
#pragma unroll
    for (int i = 0; i < BLOCK_COLUMNS / 16; ++i)
      store_matrices_transposed(at + 16 * i * PANEL_ROW_BYTES, ds + 4 * i);
  }

  static DEV void share_ds(const DsRing& ring) {
    fence_async_proxy();
    sync_warp();
    barrier_arrive_if(ring.full(), lane_index() == 0);
  }

  DEV ARing keys_before() const { return ARing::at(tiles - before.block.is_last()); }

  DEV void issue_dq() {
    const DsRing ring = ds_before();
    ring.await_full();
    const auto rows = Panels<BLOCK_Q>{ring.data()}.from_row(HALVES_COLUMNS ? 0 : 64 * group());
    const Panels<BLOCK_K> keys = {Panels<BLOCK_K>{keys_before().data()}.panel(HALVES_COLUMNS ? group() : 0)};
    wgmma_begin();
    wgmma_set(dq, rows.columns_operand(0), keys.rows_operand(0), Flag<true>{});
#pragma unroll
    for (int i = 1; i < BLOCK_K / 16; ++i)
      wgmma_add(dq, rows.columns_operand(i), keys.rows_operand(i), Flag<true>{});
    wgmma_commit();
  }

  // Each warp stages its own fragment, and sends it to be added.
  DEV void stage_dq() {
    pin(dq);
    tma_await_store_reads();
    sync_warp();
    if (before.block.is_last()) keys_before().release();
#pragma unroll
    for (int i = 0; i < DQ_FLOATS; i += 4)
      store_shared(staging() + four_offset(i), Floats<4>{dq[i], dq[i + 1], dq[i + 2], dq[i + 3]});
    staged_block = before.query_block;
    if (!LATE_SEND) send_dq();
  }

  // With LATE_SEND this waits for the next product, by when the fence has nothing left to wait for.
  DEV void send_dq() {
    if (staged_block == NO_BLOCK) return;
    char* sums = fragment_address(p, staged_block, warp);
    staged_block = NO_BLOCK;
    fence_async_proxy();
    sync_warp();
    if (!elect_one()) return;
    bulk_add(sums, staging(), DQ_FRAGMENT_BYTES);
    tma_commit_stores();
  }

  // ---- Out of a tile.

  DEV void store_gradients() {
    const Job job = task().job;
    if constexpr (MAKES_C) store_gradient(job, dc, kept_gain(p), p.c_grad, p.c_grad_map);
    if constexpr (MAKES_A) store_gradient(job, da, p.scale, p.a_grad, p.a_grad_map);
  }

  template <int N>
  DEV void store_gradient(const Job& job, float (&x)[N], float factor, const Tensor& tensor,
                          const TensorMap& map) {
    const float factors[2] = {factor, factor};
    pin(x);
    if constexpr (SPLIT || Panels<16>::bytes(2 * N) > STAGING_BYTES) {
      gradient<2 * N, true>(p, tensor).store_fragment(gradient_rows(p, job, 16 * warp), 0, x, factors);
    } else {
      Panels<16>{staging()}.store(map, {0, job.tile.row + 16 * warp, job.tile.head, job.tile.batch}, x,
                                  factors);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_backward(const __grid_constant__ Params p) {
  if (thread_index() == 0) {
    tma_prefetch_map(p.a);
    tma_prefetch_map(p.b);
    tma_prefetch_map(p.c);
    tma_prefetch_map(p.d);
    ARing::init(CONSUMER_WARPS);
    BRing::init(CONSUMER_WARPS);
    CRing::init(CONSUMER_WARPS);
    DRing::init(CONSUMER_WARPS);
    DsRing::init(CONSUMER_WARPS, CONSUMER_WARPS);
    barrier_init_fence();
  }
  sync_block();
  await_previous_kernel();
  const int warp = uniform(thread_index() / 32);
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0 && elect_one()) Producer(p).run();
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer(p, warp - 4).run();
  }
}
