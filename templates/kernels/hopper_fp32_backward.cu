#include "attention/fp32_products.cuh"
#include "attention/gradients.cuh"
#include "attention/schedule.cuh"
// {% if FOLLOWS_PASS %}
#include "ptx/overlap.cuh"
// {% endif %}

// ==== Attention backward in fp32 on sm_90.
//
// Notation: of Q and K, `row_qk` is the one that has the tile's rows and `column_qk` the one that has a
// block's columns; likewise of V and dO. S = row_qk column_qk^T are the scores, P their weights,
// dP = row_vdo column_vdo^T and dS = P (dP - delta). With MAKES_DQK the kernel sums dS column_qk, which is
// dQ or dK. With MAKES_DV it sums dV = P dO. Every sum has a fixed order.
//
// Roles: a thread block takes one tile. Its first warpgroup, the loader, reads the blocks and leaves their
// bf16 parts in shared memory. Each further warpgroup, a consumer, does the same once for its own 64 rows,
// and then computes those rows. Passes need nothing of each other, so one that FOLLOWS_PASS runs beside that.
//
// Protocol: `column_qk` and `column_vdo` each go through a Ring. With BY_KEYS, the slot of `column_qk` also
// carries the queries' statistics. Every warp works out the tile's steps for itself.

constexpr int STATS_BYTES = BLOCK_COLUMNS / 16 * GROUP_BYTES;

using QkRing = Ring<COLUMN_QK_AT, SplitTile<BLOCK_COLUMNS, HEAD_DIM>::BYTES, QK_STAGES, QK_BARRIERS_AT>;
using VdoRing = Ring<COLUMN_VDO_AT, SplitTile<BLOCK_COLUMNS, HEAD_DIM_V>::BYTES, VDO_STAGES, VDO_BARRIERS_AT>;

DEV u32 stats_address(const QkRing& ring) { return shared_base() + STATS_AT + ring.slot * STATS_BYTES; }

// In a packed batch, the groups past the sequence's own stay zero.
DEV Words<4> load_statistics(const Params& p, const Job& job, int head, int query) {
  const int at = 16 * thread_index(), own = groups_from(p, job.sequence, query, BLOCK_COLUMNS) * GROUP_BYTES;
  return load_global_if<16>(statistic_address(p, job.sequence, head, query, OFFSET) + at, at < own);
}

DEV void load_blocks(const Params& p, const Job& job) {
  QkRing qk_ring;
  VdoRing vdo_ring;
#pragma unroll 1
  for (Steps steps(p, job); !steps.done(); steps.advance(p, job)) {
    const int start = steps.block().start(), head = BY_KEYS ? steps.head : steps.head / p.group_k;
    const Words<4> stats = BY_KEYS ? load_statistics(p, job, head, start) : Words<4>{};
    load_block<HEAD_DIM>(qk_ring, {p, job.sequence, COLUMN_AXIS, p.column_qk, head, start}, [&] {
      if (BY_KEYS && 16 * thread_index() < STATS_BYTES)
        store_shared(stats_address(qk_ring) + 16 * thread_index(), stats);
    });
    load_block<HEAD_DIM_V>(vdo_ring, {p, job.sequence, COLUMN_AXIS, p.column_vdo, head, start}, [] {});
  }
}

template <int DIM>
DEV void store_gradient(const Params& p, const Job& job, int warp, const float (&x)[floats_for(DIM)],
                        float factor, const Tensor& gradient, const Tensor& parts) {
  const float factors[2] = {factor, factor};
  with_destination<DIM>(p, job, gradient, parts, not_hoisted(16 * warp),
                        [&](const auto& output, Rows rows) { output.store_fragment(rows, 0, x, factors); });
}

DEV void sum_gradients(const Params& p, const Job& job, int warp) {
  const int group = warp / 4, group_row = job.row + 64 * group, first_row = job.row + 16 * warp;
  JobStats<0> job_stats;
  job_stats.load(p, job.sequence, job.head, first_row);
  const auto rows_of = [&](const Tensor& tensor) {
    return SourceRows(p, job.sequence, ROW_AXIS, tensor, job.head, group_row);
  };
  const auto row_qk = load_own_rows<HEAD_DIM>(ROW_QK_AT, group, rows_of(p.row_qk));
  SplitTile<64, HEAD_DIM_V> row_vdo = {};
  if (MAKES_DQK) row_vdo = load_own_rows<HEAD_DIM_V>(ROW_VDO_AT, group, rows_of(p.row_vdo));

  const Interval wanted = columns_of_any(p, job.sequence, group_row, 64);
  QkRing qk_ring;
  VdoRing vdo_ring;
  float dqk[floats_for(HEAD_DIM)] = {}, dv[floats_for(HEAD_DIM_V)] = {};

#pragma unroll 1
  for (Steps steps(p, job); !steps.done(); steps.advance(p, job)) {
    const Block block = {uniform(steps.block().word)};
    if (!touches(wanted, block.start())) {
      qk_ring.skip(), vdo_ring.skip();
      continue;
    }
    const auto place = [&] { return Place{job.sequence, steps.head, not_hoisted(first_row), block.start()}; };
    BlockMask<SCORES> mask;
    mask.fetch(p, block.need(), place());
    float s[SCORES], dp[SCORES];
    set_scores(s, row_qk, qk_ring);

    if (block.need() == BITS) mask.condense(place());
    auto stats = job_stats.of_block(stats_address(qk_ring));
    const auto kept = Dropout(p, job.sequence, steps.head).draw<SCORES>(p, first_row, block.start());
    u32 weights[SCORES], ds[SCORES];
    differentiate(p, s, dp, weights, ds, marked<SCORES>(p, block, place()), place, mask, stats, true, kept,
                  [&] {
                    set_scores(dp, row_vdo, vdo_ring);
                    if (!MAKES_DV) vdo_ring.release();
                  });

    // In this order dP is spent before the parts of P take its registers.
    if constexpr (MAKES_DQK) add_values<HEAD_DIM, false>(dqk, ds, qk_ring);
    sync_warp();
    qk_ring.release();
    if constexpr (MAKES_DV) add_values<HEAD_DIM_V, false>(dv, weights, vdo_ring), vdo_ring.release();
  }

  if (MAKES_DV) store_gradient<HEAD_DIM_V>(p, job, warp, dv, kept_gain(p), p.v_grad, p.v_parts);
  if (MAKES_DQK) store_gradient<HEAD_DIM>(p, job, warp, dqk, p.scale, p.qk_grad, p.qk_parts);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    hopper_fp32_backward(const __grid_constant__ Params p) {
  if (thread_index() == 0) {
    QkRing::init(4 * CONSUMER_GROUPS, LOADING_WARPS);
    VdoRing::init(4 * CONSUMER_GROUPS, LOADING_WARPS);
  }
  sync_block();
  // {% if FOLLOWS_PASS %}
  see_older_results();
  let_next_kernel_start();
  // {% else %}
  await_previous_kernel();
  // {% endif %}
  if (PACKED && block_index() >= job_count(p)) return;
  const Job job = job_at(p, block_index());
  const int warp = uniform(thread_index() / 32);
  if (warp < LOADING_WARPS) {
    if constexpr (CONSUMER_GROUPS > 1) shrink_registers<LOADER_REGISTERS>();
    load_blocks(p, job);
    // {% if FOLLOWS_PASS %}
    if (block_index() == block_count() - 1) await_previous_kernel();
    // {% endif %}
  } else {
    if constexpr (CONSUMER_GROUPS > 1) grow_registers<CONSUMER_REGISTERS>();
    sum_gradients(p, job, warp - LOADING_WARPS);
  }
}
