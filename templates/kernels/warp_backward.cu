#include "attention/gradients.cuh"
#include "attention/warp_sums.cuh"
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
// fragments of 16 rows, whose scores COLUMN_WARPS warps share. Passes need nothing of each other, so one that
// FOLLOWS_PASS runs beside that.

struct Route {
  Job job;
  Steps steps;

  DEV bool done() const { return steps.done(); }
  DEV void advance(const Params& p) { steps.advance(p, job); }
  DEV Place place(const Params&) const { return {job.sequence, steps.head, job.row, steps.block().start()}; }
};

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

  const int first_row = job.row + first_row_of(warp);
  const Interval wanted = columns_of_any(p, job.sequence, first_row, WARP_ROWS);
  JobStats<0> job_stats[ROW_TILES];
#pragma unroll
  for (int t = 0; t < ROW_TILES; ++t) job_stats[t].load(p, job.sequence, job.head, first_row + 16 * t);
  WarpSums sums;

#pragma unroll 1
  for (; !route.done(); route.advance(p)) {
    const Block block = route.steps.block();
    const auto place_of = [&](int t) {
      return Place{job.sequence, route.steps.head, first_row + 16 * t, block.start() + first_column_of(warp)};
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
      Operands weights, ds;
#pragma unroll
      for (int t = 0; t < ROW_TILES; ++t) {
        const Place place = place_of(t);
        if (block.need() == BITS) mask[t].condense(place);
        auto stats = job_stats[t].of_block(pieces.current() + STATS_AT, first_column_of(warp));
        differentiate(
            p, s[t], dp[t], weights[t], ds[t], marked<SCORES>(p, block, place), [&] { return place; },
            mask[t], stats, stats.any_unfolded(), dropout.draw<SCORES>(p, place.row, place.column),
            [&] { add_weights_gradient(p, place, dp[t]); });
      }
      sums.take(warp, weights, ds, pieces.current());
    } else {
      sums.take_nothing(warp);
    }
    sums.end_step(p, {job.sequence, route.steps.head, job.row, block.start()}, warp, pieces.current());
  }

  sums.store(p, job, slice);
  // {% if FOLLOWS_PASS %}
  if (block_index() == block_count() - 1) await_previous_kernel();
  // {% endif %}
}
