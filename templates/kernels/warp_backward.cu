#include "attention/gradients.cuh"
#include "attention/pieces.cuh"
#include "attention/schedule.cuh"
// {% if FOLLOWS_PASS %}
#include "ptx/overlap.cuh"
// {% endif %}

// ==== Attention backward on warp products, from sm_80 on.
//
// Notation: of Q and K, `row_qk` is the one that has the tile's rows and `column_qk` the one that has a
// block's columns; likewise of V and dO. S = row_qk column_qk^T are the scores, P their weights,
// dP = row_vdo column_vdo^T and dS = P (dP - delta). With MAKES_DQK the kernel sums dS column_qk, which is
// dQ or dK. With MAKES_DV it sums dV = P dO. Every sum stays in one thread's registers, so the result always
// has the same bits. With ADDS_DQ, a tile of keys also makes each block's dQ, from a copy of dS in shared
// memory. Unless that is DQ_IS_WHOLE, it is added to sums in no fixed order, for `round_queries`.
//
// Roles: a thread block takes one chunk of the gradients' columns for one tile. Each warp owns ROW_TILES
// fragments of 16 rows. Passes need nothing of each other, so one that FOLLOWS_PASS runs beside that.

struct Route {
  Job job;
  Steps steps;

  DEV bool done() const { return steps.done(); }
  DEV void advance(const Params& p) { steps.advance(p, job); }
  DEV Place place(const Params&) const { return {job.sequence, steps.head, job.row, steps.block().start()}; }
};

template <int WIDTH, int N>
DEV void store_gradient(const Params& p, const Job& job, const Tensor& gradient, const Tensor& parts, int row,
                        int column, const float (&x)[N], float factor) {
  const float factors[2] = {factor, factor};
  with_destination<WIDTH>(p, job, gradient, parts, row, [&](const auto& output, const Rows& rows) {
    if constexpr (INTERLEAVED_OUTPUT) {
      output.store_interleaved(rows, column, x, factors);
    } else {
      output.store_fragment(rows, column, x, factors);
    }
  });
}

// {% if ADDS_DQ %}
constexpr int DS_PITCH = 2 * BLOCK_Q + 16;

// The next step's first barrier comes before the copy is written again.
DEV void share_ds(int warp, const u32 (&ds)[ROW_TILES][SCORES / 2]) {
  const u32 lane_at = shared_base() + DS_AT + (warp * WARP_ROWS + row_of(0)) * DS_PITCH + 2 * column_of(0);
#pragma unroll
  for (int t = 0; t < ROW_TILES; ++t) {
#pragma unroll
    for (int i = 0; i < SCORES / 2; ++i)
      store_shared(lane_at + (16 * t + i % 2 * 8) * DS_PITCH + i / 2 * 16, ds[t][i]);
  }
}

// dQ = dS K over the tile's keys. Warps take parts of 16 queries by DQ_COLUMNS in turns.
DEV void make_dq(const Params& p, const Place& place, int warp) {
  constexpr int GROUPS = BLOCK_Q / 16, PARTS = GROUPS * (CHUNK / DQ_COLUMNS);
  sync_block();
#pragma unroll 1
  for (int part = warp; part < PARTS; part += THREADS / 32) {
    const int group = part % GROUPS, query = place.column + 16 * group, column = part / GROUPS * DQ_COLUMNS;
    if (query >= place.sequence.queries(p)) continue;
    const u32 ds_at = shared_base() + DS_AT + 32 * group, k_at = shared_base() + ROW_QK_AT + 2 * column;
    float dq[DQ_COLUMNS / 2] = {};
#pragma unroll
    for (int keys = 0; keys < BLOCK_K / 16; ++keys) {
      u32 ds[4], k[4];
      load_matrices_transposed(ds, across_then_down(ds_at, DS_PITCH, keys, 0));
#pragma unroll
      for (int step = 0; step < DQ_COLUMNS / 16; ++step) {
        load_matrices_transposed(k, down_then_across(k_at, PITCH, keys, step));
        mma<Element>(dq + 8 * step, ds, k[0], k[1]);
        mma<Element>(dq + 8 * step + 4, ds, k[2], k[3]);
      }
    }
    if constexpr (DQ_IS_WHOLE) {
      const float factors[2] = {p.scale, p.scale};
      const Output<Element, DQ_ALIGNED> q_grad = {p.q_grad, place.sequence.queries(p), HEAD_DIM};
      q_grad.store_fragment(rows_of_head(place.sequence, place.head, query), column, dq, factors);
    } else {
      const i64 own = place.sequence.first_block(p, place.head, p.stats_groups.value) + query / 16;
      char* sums = p.sums + 64 * (own * CHUNK + column) + 4 * lane_index();
#pragma unroll
      for (int i = 0; i < DQ_COLUMNS / 2; ++i) add_to_global(sums + 128 * i, dq[i]);
    }
  }
}
// {% else %}
DEV void share_ds(int, const u32 (&)[ROW_TILES][SCORES * sizeof(Element) / 4]) {}
DEV void make_dq(const Params&, const Place&, int) {}
// {% endif %}

// Left to itself, the assembler spills fp32's split operands to fit one more thread block.
extern "C" __global__ void __launch_bounds__(THREADS, SAME<Element, F32>)
    warp_backward(const __grid_constant__ Params p) {
  const int warp = uniform(thread_index() / 32), slice = block_index() % SLICES;
  // {% if FOLLOWS_PASS %}
  see_older_results();
  let_next_kernel_start();
  // {% else %}
  await_previous_kernel();
  // {% endif %}
  const Job job = job_at(p, block_index() / SLICES);
  if (PACKED && block_index() / SLICES >= job_count(p)) return;
  Route route = {job, Steps(p, job)};
  Pieces<Route> pieces(p, route, slice);

  const int first_row = job.row + warp * WARP_ROWS;
  const Interval wanted = columns_of_any(p, job.sequence, first_row, WARP_ROWS);
  JobStats<0> job_stats[ROW_TILES];
#pragma unroll
  for (int t = 0; t < ROW_TILES; ++t) job_stats[t].load(p, job.sequence, job.head, first_row + 16 * t);
  float dqk[ROW_TILES][MAKES_DQK ? CHUNK / 2 : 8] = {}, dv[ROW_TILES][MAKES_DV ? CHUNK_V / 2 : 8] = {};

#pragma unroll 1
  for (; !route.done(); route.advance(p)) {
    const Block block = route.steps.block();
    const auto place_of = [&](int t) {
      return Place{job.sequence, route.steps.head, first_row + 16 * t, block.start()};
    };
    BlockMask<SCORES> mask[ROW_TILES];
#pragma unroll
    for (int t = 0; t < ROW_TILES; ++t) mask[t].fetch(p, block.need(), place_of(t));

    // A warp that sees nothing of the block only helps to load it.
    const bool computes = touches(wanted, block.start());
    float s[ROW_TILES][SCORES] = {}, dp[ROW_TILES][SCORES] = {};
    pieces.multiply(s, dp, warp, computes);
    if (computes) {
      const Dropout dropout(p, job.sequence, route.steps.head);
      u32 weights[ROW_TILES][SCORES * sizeof(Element) / 4], ds[ROW_TILES][SCORES * sizeof(Element) / 4];
#pragma unroll
      for (int t = 0; t < ROW_TILES; ++t) {
        const Place place = place_of(t);
        if (block.need() == BITS) mask[t].condense(place);
        auto stats = job_stats[t].of_block(pieces.current() + STATS_AT);
        differentiate(
            p, s[t], dp[t], weights[t], ds[t], marked(p, block, place), [&] { return place; }, mask[t], stats,
            stats.any_unfolded(), dropout.draw<SCORES>(p, place.row, place.column),
            [&] { add_weights_gradient(p, place, dp[t]); });
      }
      share_ds(warp, ds);
      if constexpr (MAKES_DV) add_values<PITCH_V>(dv, weights, pieces.current() + COLUMN_VDO_AT);
      if constexpr (MAKES_DQK) add_values<PITCH>(dqk, ds, pieces.current() + COLUMN_QK_AT);
    } else {
      share_ds(warp, {});
    }
    make_dq(p, place_of(0), warp);
  }

#pragma unroll
  for (int t = 0; t < ROW_TILES; ++t) {
    const int row = not_hoisted(thread_index()) / 32 * WARP_ROWS + 16 * t;
    if (MAKES_DQK)
      store_gradient<HEAD_DIM>(p, job, p.qk_grad, p.qk_parts, row, slice * CHUNK, dqk[t], p.scale);
    if (MAKES_DV)
      store_gradient<HEAD_DIM_V>(p, job, p.v_grad, p.v_parts, row, slice * CHUNK_V, dv[t], kept_gain(p));
  }
  // {% if FOLLOWS_PASS %}
  if (block_index() == block_count() - 1) await_previous_kernel();
  // {% endif %}
}
