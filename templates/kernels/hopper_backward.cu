#include "ptx/bulk.cuh"
#include "attention/gradients.cuh"
#include "attention/panels.cuh"
#include "attention/query_sums.cuh"
#include "attention/schedule.cuh"
// {% if FOLLOWS_PASS %}
#include "ptx/overlap.cuh"
// {% endif %}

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
{% include "ptx/wgmma.cuh" %}
// clang-format on

// ==== Attention backward on sm_90.
//
// Notation: of Q and K, `row_qk` is the one that has the tile's 128 rows and `column_qk` the one that has a
// block's columns; likewise of V and dO. So the rows are Q and dO, or with BY_KEYS they are K and V.
//
//   S   = row_qk column_qk^T     the scores, whose weights are P
//   dP  = row_vdo column_vdo^T
//   dS  = P (dP - delta)
//   dV  += P dO                  with MAKES_DV
//   dQK += dS column_qk          with MAKES_DQK: the gradient of row_qk, dQ or dK
//   dQ  += dS^T K                with ADDS_DQ, in global memory, which saves a pass but fixes no order
//
// Roles: each SM runs one thread block, which takes tile after tile from a counter. One thread of the
// first warpgroup, the producer, starts every load. Two more warpgroups, the consumers, own 64 rows each.
// With LATE_CLEAR its next two warps take the steps in turns, and see that their sums of dQ are cleared.
//
// Protocol: each operand goes through a Ring. The slot of row_qk carries the Task, and that of column_qk the
// Step and the queries' statistics. With ADDS_DQ, all consumer warps fill a Ring with dS, transposed. Its
// product runs a step later, if need be in the next tile, so that neither warpgroup waits for the other. A
// step that is owed no product computes one all the same and drops it, as a second form of it would spill.

#include "attention/backward_producer.cuh"

constexpr int SCORES = BLOCK_COLUMNS / 2;

class Consumer {
 public:
  DEV Consumer(const Params& params, int own_warp) : p(params), warp(own_warp) {}

  DEV void run() {
    if (ADDS_DQ) share_ds(ds_before());
#pragma unroll 1
    for (;; ++tiles) {
      row_qk().await_full();
      const Kind kind = Kind(uniform(int(task().kind)));
      if (ADDS_DQ && before.block.is_last() && kind != HAS_STEPS) add_last_dq();
      if (kind == NONE_LEFT) break;
      clear(dqk), clear(dv);
      if (MAKES_DQK) row_vdo().await_full();
      if (kind == HAS_STEPS) {
        begin_tile();
#pragma unroll 1
        while (step()) continue;
      }
      if (LATE_SEND) send_dq();
      store_gradients();
      if (kind == ALL_HIDDEN) sync_warp(), row_qk().release(), release_row_vdo();
    }
    tma_await_store_reads();
  }

 private:
  const Params& p;
  const int warp;
  u32 tiles = 0, steps = 0;
  Step now = {};  // left unset, it would make the compiler clear dV twice
  ColumnQkRing column_qk;
  ColumnVdoRing column_vdo;
  Step before = NOTHING_OWED;   // the step whose dQ is owed
  u32 staged_block = NO_BLOCK;  // whose dQ is still to be sent

  float s[SCORES], dp[SCORES], dqk[MAKES_DQK ? HEAD_DIM / 2 : 1], dv[MAKES_DV ? HEAD_DIM_V / 2 : 1],
      dq[DQ_FLOATS];
  u32 weights[SCORES / 2], ds[SCORES / 2];
  JobStats<EARLY_STATS> job_stats;

  // Read when it is needed, to spare registers.
  DEV Task task() const { return load_shared<Task>(task_address(tiles)); }
  DEV int group() const { return warp / 4; }
  DEV u32 staging() const { return shared_base() + STAGING_AT + warp * STAGING_BYTES; }
  DEV RowQkRing row_qk() const { return RowQkRing::at(tiles); }
  DEV RowVdoRing row_vdo() const { return RowVdoRing::at(tiles); }

  DEV Place place() const {
    const Job job = task().job;
    return {job.sequence, now.head, job.row + 16 * warp, now.block.start()};
  }

  DEV void release_row_vdo() const {
    if (MAKES_DQK) row_vdo().release();
  }

  DEV void begin_tile() {
    const Job job = task().job;
    job_stats.load(p, job.sequence, job.head, job.row + 16 * warp);
    if (BY_KEYS && KEY_LENGTHS)
      erase_keys<TILE_ROWS>(row_qk().data(), row_vdo().data(), job.sequence.keys - job.row);
    if (MAKES_DQK) pin(dqk);
    if (MAKES_DV) pin(dv);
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
      for (int i = 0; MAKES_DQK && i < panels_for(HEAD_DIM_V); ++i)
        store_shared(Panels<ROWS>{v_at}.panel(i) + at, Words<4>{});
    }
    fence_async_proxy();
    sync_named(1, 32 * CONSUMER_WARPS);
  }

  // ---- One block. Returns whether the tile has more.

  DEV bool step() {
    BlockMask<SCORES> mask;
    receive_block(mask);
    issue_scores<HEAD_DIM>(s, row_qk().data(), column_qk.data());
    use_time_under_scores(mask);
    auto stats = job_stats.of_block(stats_address(column_qk));
    if (!DP_FIRST) stats.preload(OFFSET);
    issue_dp();
    const bool any_unfolded = stats.any_unfolded();
    const Kept<SCORES> kept = draw_dropout();

    receive_scores();
    differentiate(
        p, s, dp, weights, ds, now.block, [&] { return place(); }, mask, stats, any_unfolded, kept,
        [&] { receive_dp(); });

    issue_dv_and_dq();
    if constexpr (MAKES_DQK) issue_gradient(dqk, ds, column_qk.data());
    receive_gradients();
    before = now, ++steps;
    return !now.block.is_last();
  }

  // The Step is read once S is under way, unless something before that depends on it.
  static constexpr bool ERASES_COLUMNS = KEY_LENGTHS && !BY_KEYS, READS_EARLY = MASKED || ERASES_COLUMNS;

  DEV void read_step() {
    now = load_shared<Step>(step_address(column_qk));
    if (PACKED && group_of(warp) >= now.group_count()) now.query_block = NO_BLOCK;
    now.block.word = uniform(now.block.word), now.query_block = uniform(now.query_block);
  }

  DEV void receive_block(BlockMask<SCORES>& mask) {
    column_qk = ColumnQkRing::at(steps), column_vdo = ColumnVdoRing::at(steps);
    column_qk.await_full();
    if (READS_EARLY) read_step();
    if (MASKED && now.block.need() == BITS) mask.fetch(p, BITS, place());
    if (ERASES_COLUMNS && now.block.is_edge()) {
      column_vdo.await_full();
      erase_keys<BLOCK_COLUMNS>(column_qk.data(), column_vdo.data(),
                                task().job.sequence.keys - now.block.start());
    }
  }

  DEV void use_time_under_scores(BlockMask<SCORES>& mask) {
    if (LATE_SEND) send_dq();
    if (!READS_EARLY) read_step();
    if (MASKED && now.block.need() == BITS) mask.condense(place());
  }

  // A pass for dV alone has no dP, but needs dO all the same.
  DEV void issue_dp() {
    column_vdo.await_full();
    if (MAKES_DQK) issue_scores<HEAD_DIM_V>(dp, row_vdo().data(), column_vdo.data());
  }

  DEV Kept<SCORES> draw_dropout() const {
    if constexpr (!DROPOUT) return {};
    return load_shared<Dropout>(dropout_address(column_qk)).draw<SCORES>(p, place().row, now.block.start());
  }

  DEV void receive_scores() {
    wgmma_wait<MAKES_DQK>();
    pin(s);
    if (!ADDS_DQ && now.block.is_last()) row_qk().release();
  }

  DEV void receive_dp() {
    pin(s);
    // A barrier's loop here also keeps the assembler from hoisting the wait above the exponentials.
    if (ADDS_DQ) ds_now().await_free();
    if (!ADDS_DQ && HOLD) column_qk.await_full();
    wgmma_wait<0>();
    pin(dp);
    if (now.block.is_last()) release_row_vdo();
    if (!MAKES_DV) ColumnVdoRing(column_vdo).release();
  }

  DEV void issue_dv() {
    if constexpr (MAKES_DV) issue_gradient(dv, weights, column_vdo.data());
  }

  // With ADDS_DQ, this step's dS is handed on, and the dQ is that of the step before.
  DEV void issue_dv_and_dq() {
    if constexpr (!ADDS_DQ) {
      issue_dv();
    } else if constexpr (LATE_DQ) {
      store_ds(), share_ds(ds_now()), issue_dv(), issue_dq();
    } else {
      store_ds(), issue_dq(), issue_dv(), share_ds(ds_now());
    }
  }

  // dQ is staged while the products after it still run.
  DEV void receive_gradients() {
    if (ADDS_DQ) wgmma_wait<LATE_DQ ? 1 : 2>(), ds_before().release(), stage_dq();
    wgmma_wait<0>();
    ColumnQkRing(column_qk).release();
    if (MAKES_DV) ColumnVdoRing(column_vdo).release();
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

  DEV RowQkRing keys_before() const { return RowQkRing::at(tiles - before.block.is_last()); }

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

  // Where no step follows that would compute it.
  DEV void add_last_dq() {
    issue_dq();
    wgmma_wait<0>();
    stage_dq();
    if (LATE_SEND) send_dq();
    // Or the assembler takes what follows for divergent, and keeps its addresses in vector registers.
    sync_warp();
    before = NOTHING_OWED;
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
    if constexpr (MAKES_DV) store_gradient(job, dv, kept_gain(p), p.v_grad, p.v_parts, p.v_grad_map);
    if constexpr (MAKES_DQK) store_gradient(job, dqk, p.scale, p.qk_grad, p.qk_parts, p.qk_grad_map);
  }

  template <int N>
  DEV void store_gradient(const Job& job, float (&x)[N], float factor, const Tensor& gradient,
                          const Tensor& parts, const TensorMap& map) {
    const float factors[2] = {factor, factor};
    pin(x);
    if (leaves_part(p, job) || Panels<16>::bytes(2 * N) > STAGING_BYTES) {
      with_destination<2 * N>(
          p, job, gradient, parts, not_hoisted(16 * warp),
          [&](const auto& output, const Rows& rows) { output.store_fragment(rows, 0, x, factors); });
    } else {
      Panels<16>{staging()}.store(map, job.sequence.box(ROW_AXIS, job.head, job.row + 16 * warp), x, factors);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_backward(const __grid_constant__ Params p) {
  if (thread_index() == 0) {
    tma_prefetch_map(p.row_qk);
    tma_prefetch_map(p.column_qk);
    tma_prefetch_map(p.row_vdo);
    tma_prefetch_map(p.column_vdo);
    RowQkRing::init(CONSUMER_WARPS);
    ColumnQkRing::init(CONSUMER_WARPS + LATE_CLEAR);
    RowVdoRing::init(CONSUMER_WARPS);
    ColumnVdoRing::init(CONSUMER_WARPS);
    DsRing::init(CONSUMER_WARPS, CONSUMER_WARPS + LATE_CLEAR);
    barrier_init_fence();
  }
  sync_block();
  // {% if FOLLOWS_PASS %}
  // Passes need nothing of each other, so only one thread block waits for the one before, at its end.
  see_older_results();
  let_next_kernel_start();
  // {% else %}
  await_previous_kernel();
  // {% endif %}
  const int warp = uniform(thread_index() / 32);
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    // In any other order, or with a divergent branch in `clear_sums`, the producer loses its uniform
    // registers.
    if (LATE_CLEAR && (warp == 1 || warp == 2)) clear_sums(p, warp - 1);
    if (LATE_CLEAR) sync_warp();
    if (warp == 0 && elect_one()) Producer(p).run();
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer(p, warp - 4).run();
    // {% if FOLLOWS_PASS %}
    if (block_index() == 0) await_previous_kernel();
    // {% endif %}
  }
}
