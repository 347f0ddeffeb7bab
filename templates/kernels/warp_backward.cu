#include "attention/gradients.cuh"
#include "attention/pieces.cuh"
#include "attention/schedule.cuh"

// ==== Attention backward on warp products, from sm_80 on.
//
// Notation: of Q and K, `row_qk` is the one that has the tile's rows and `column_qk` the one that has a
// block's columns; likewise of V and dO. S = row_qk column_qk^T are the scores, P their weights,
// dP = row_vdo column_vdo^T and dS = P (dP - delta). With MAKES_DQK the kernel sums dS column_qk, which is
// dQ or dK. With MAKES_DV it sums dV = P dO. Every sum stays in one thread's registers, so the result always
// has the same bits.
//
// Roles: a thread block takes one chunk of the gradients' columns for one tile. Each warp owns ROW_TILES
// fragments of 16 rows.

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

// Left to itself, the assembler spills fp32's split operands to fit one more thread block.
extern "C" __global__ void __launch_bounds__(THREADS, SAME<Element, F32>)
    warp_backward(const __grid_constant__ Params p) {
  const int warp = uniform(thread_index() / 32), slice = block_index() % SLICES;
  await_previous_kernel();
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
    if (!computes) continue;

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
    if constexpr (MAKES_DV) add_values<PITCH_V>(dv, weights, pieces.current() + COLUMN_VDO_AT);
    if constexpr (MAKES_DQK) add_values<PITCH>(dqk, ds, pieces.current() + COLUMN_QK_AT);
  }

#pragma unroll
  for (int t = 0; t < ROW_TILES; ++t) {
    const int row = not_hoisted(thread_index()) / 32 * WARP_ROWS + 16 * t;
    if (MAKES_DQK)
      store_gradient<HEAD_DIM>(p, job, p.qk_grad, p.qk_parts, row, slice * CHUNK, dqk[t], p.scale);
    if (MAKES_DV)
      store_gradient<HEAD_DIM_V>(p, job, p.v_grad, p.v_parts, row, slice * CHUNK_V, dv[t], kept_gain(p));
  }
}
