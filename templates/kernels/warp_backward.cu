// clang-format off
{% include "prelude.cuh" %}
{% include "attention/differentiating.cuh" %}
{% include "attention/steps.cuh" %}
{% include "attention/pieces.cuh" %}
// clang-format on
// ==== Attention backward on warp products, from sm_80 on.
//
// Notation: S = A B^T are the scores, P their weights, dP = C D^T and dS = P (dP - delta). With MAKES_A
// the kernel computes dA += dS B, which is dQ or, with BY_KEYS, dK. With MAKES_C it computes dC += P D,
// which is dV. Every sum stays in one thread's registers, so the result always has the same bits.
//
// Roles: a thread block takes one chunk of the gradients' columns for one tile. Each warp owns ROW_TILES
// fragments of 16 rows.

struct Route {
  Job job;
  Steps steps;

  DEV bool done() const { return steps.done(); }
  DEV void advance(const Params& p) { steps.advance(p, job); }
  DEV Place place(const Params&) const {
    return {job.tile.batch, steps.head, job.tile.row, steps.block().start(), job.keys};
  }
};

template <class AnyOutput, int N>
DEV void store_gradient(const AnyOutput& output, const Rows& rows, int column, const float (&x)[N],
                        float factor) {
  const float factors[2] = {factor, factor};
  if constexpr (INTERLEAVED_OUTPUT) {
    output.store_interleaved(rows, column, x, factors);
  } else {
    output.store_fragment(rows, column, x, factors);
  }
}

// Left to itself, the assembler spills fp32's split operands to fit one more thread block.
extern "C" __global__ void __launch_bounds__(THREADS, SAME<Element, F32>)
    warp_backward(const __grid_constant__ Params p) {
  const int warp = uniform(thread_index() / 32), slice = block_index() % SLICES;
  await_previous_kernel();
  const Job job = job_at(p, block_index() / SLICES);
  Route route = {job, Steps(p, job)};
  Pieces<Route> pieces(p, route, slice);

  const int first_row = job.tile.row + warp * WARP_ROWS;
  const Interval wanted = columns_of_any(p, first_row, WARP_ROWS, job.keys);
  StatsOfRows row_stats[ROW_TILES];
#pragma unroll
  for (int t = 0; !BY_KEYS && t < ROW_TILES; ++t)
    row_stats[t].load(p, job.tile.batch, job.tile.head, first_row + 16 * t);
  float da[ROW_TILES][MAKES_A ? CHUNK / 2 : 8] = {}, dc[ROW_TILES][MAKES_C ? CHUNK_V / 2 : 8] = {};

#pragma unroll 1
  for (; !route.done(); route.advance(p)) {
    const Block block = route.steps.block();
    const auto place_of = [&](int t) {
      return Place{job.tile.batch, route.steps.head, first_row + 16 * t, block.start(), job.keys};
    };
    BlockMask<SCORES> mask[ROW_TILES];
#pragma unroll
    for (int t = 0; t < ROW_TILES; ++t) mask[t].fetch(p, block.need(), place_of(t));

    // A warp that sees nothing of the block only helps to load it.
    const bool computes = touches(wanted, block.start());
    float s[ROW_TILES][SCORES] = {}, dp[ROW_TILES][SCORES] = {};
    pieces.multiply(s, dp, warp, computes);
    if (!computes) continue;

    const Dropout dropout(p, job.tile.batch, route.steps.head);
    u32 weights[ROW_TILES][SCORES * sizeof(Element) / 4], ds[ROW_TILES][SCORES * sizeof(Element) / 4];
#pragma unroll
    for (int t = 0; t < ROW_TILES; ++t) {
      const Place place = place_of(t);
      if (block.need() == BITS) mask[t].condense(place);
      const auto differentiate_with = [&](auto stats) {
        differentiate(
            p, s[t], dp[t], weights[t], ds[t], marked(p, block, place), [&] { return place; }, mask[t], stats,
            stats.has_tops(), dropout.draw<SCORES>(p, place.row, place.column),
            [&] { add_weights_gradient(p, place, dp[t]); });
      };
      if constexpr (BY_KEYS) {
        differentiate_with(StatsOfColumns<0>(pieces.current() + STATS_AT));
      } else {
        differentiate_with(row_stats[t]);
      }
    }
    if constexpr (MAKES_C) add_values<PITCH_V>(dc, weights, pieces.current() + D_AT);
    if constexpr (MAKES_A) add_values<PITCH>(da, ds, pieces.current() + B_AT);
  }

#pragma unroll
  for (int t = 0; t < ROW_TILES; ++t) {
    const Rows rows = gradient_rows(p, job, not_hoisted(thread_index()) / 32 * WARP_ROWS + 16 * t);
    if (MAKES_A)
      store_gradient(gradient<HEAD_DIM, ALIGNED>(p, p.a_grad), rows, slice * CHUNK, da[t], p.scale);
    if (MAKES_C)
      store_gradient(gradient<HEAD_DIM_V, ALIGNED>(p, p.c_grad), rows, slice * CHUNK_V, dc[t], kept_gain(p));
  }
}
