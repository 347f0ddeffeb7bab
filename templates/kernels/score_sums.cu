#include "attention/gradients.cuh"
#include "attention/pieces.cuh"

// ==== Sums a function of each score over some of the axes (batch, head, query, key), in a fixed order:
//
//   WEIGHTS        the kept weights, for returning them
//   MASK_GRADIENT  dS, at the point where the mask is added
//   DELTA_TERMS    each kept weight times the gradient that the caller gave it, added to delta
//
// A thread block owns a tile by a block of the result. Its steps run through the summed axes, where
// several thread blocks may take them in turns. Each warp owns 16 rows. Where queries are summed, each
// warp leaves a part of its own for `sum_parts`.

enum Function { WEIGHTS, MASK_GRADIENT, DELTA_TERMS };

// A position in tiles and blocks. Each axis but the batch is either kept or summed, and has size 1 as the
// other.
struct Position {
  int batch, head, row, column;
};

DEV Position position_at(int index, const Divisor& heads, const Divisor& rows, const Divisor& columns) {
  const int strip = index / columns, matrix = strip / rows;
  return {matrix / heads, matrix % heads, strip % rows * TILE_ROWS, index % columns * BLOCK_COLUMNS};
}

struct Route {
  Position owned;
  u32 index;
  bool finished;

  DEV bool done() const { return finished; }

  DEV Place place(const Params& p) const {
    const Position summed = position_at(index, p.summed_heads, p.summed_rows, p.summed_columns);
    const int batch = p.kept_batches.offset(owned.batch) + p.summed_batches.offset(summed.batch);
    return {Sequence::at(p, batch), owned.head + summed.head, owned.row + summed.row,
            owned.column + summed.column};
  }

  DEV void advance(const Params& p) {
    index += p.splits.value;
    settle(p);
  }

  // Passes over what the rules hide.
  DEV void settle(const Params& p) {
#pragma unroll 1
    for (; !(finished = index >= p.steps); index += p.splits.value) {
      const Place at = place(p);
      if (touches(columns_of_any(p, at.sequence, at.row, TILE_ROWS), at.column)) return;
    }
  }
};

// Among the rows of all heads. A row past the last takes the last one's.
DEV i64 row_index(const Params& p, const Place& place, int half) {
  const Sequence& sequence = place.sequence;
  return sequence.stats_index(p, place.head, min(place.row + row_of(half), sequence.queries(p) - 1));
}

DEV StatsOfRows stats_of(const Params& p, const Place& place) {
  StatsOfRows stats;
  if constexpr (FUNCTION == WEIGHTS) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      stats.rows[half] =
          RowStatistics::from_forward(load_global<Floats<2>>(p.stats + 8 * row_index(p, place, half)));
  } else {
    stats.load(p, place.sequence, place.head, place.row);
  }
  return stats;
}

DEV void add_terms(const Params& p, const Place& place, const StatsOfRows& stats, float (&s)[SCORES],
                   float (&dp)[SCORES], float (&sums)[SCORES]) {
  BlockMask<SCORES> mask;
  const Block block = marked<SCORES>(p, {MASKED ? VALUES : NOTHING}, place);
  // {% if WIDE_BIASED_FP32 is defined %}
  restore_biased_weights(p, s, block, [&] { return place; }, mask, stats, [] {});
  // {% else %}
  const float gain = retransform_scores(p, s, block, [&] { return place; }, mask, [] {});
  restore_weights(s, gain, stats, stats.any_unfolded());
  // {% endif %}
  const auto kept = Dropout(p, place.sequence, place.head).draw<SCORES>(p, place.row, place.column);
  add_weights_gradient(p, place, dp);
  if constexpr (FUNCTION == MASK_GRADIENT && !NEEDS_DP) {
    // All else in dS cancels along a row, and would leave only its rounding errors.
#pragma unroll
    for (int i = 0; i < SCORES; ++i)
      dp[i] = p.lse_grad && s[i] != 0.f ? load_global<float>(p.lse_grad + 4 * row_index(p, place, half_of(i)))
                                        : 0.f;
  } else if constexpr (FUNCTION == MASK_GRADIENT) {
    center(p, dp, kept, stats);
  }
#pragma unroll
  for (int i = 0; i < SCORES; ++i) {
    if (FUNCTION == MASK_GRADIENT || kept[i]) sums[i] += FUNCTION == WEIGHTS ? s[i] : s[i] * dp[i];
  }
}

// Leaves each row's sum in its first column.
DEV void sum_columns(float (&sums)[SCORES]) {
#pragma unroll
  for (int i = 1; i < SCORES; ++i) {
    if (i != 2) sums[2 * half_of(i)] += sums[i];
  }
  sums[0] = quad_sum(sums[0]), sums[2] = quad_sum(sums[2]);
}

// Leaves each column's sum in the fragment's first row.
DEV void sum_rows(float (&sums)[SCORES]) {
#pragma unroll
  for (int i = 0; i < SCORES; ++i) {
    if (half_of(i) == 1) continue;
    sums[i] += sums[i + 2];
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) sums[i] += shuffle_xor(sums[i], distance);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) score_sums(const __grid_constant__ Params p) {
  const int warp = uniform(thread_index() / 32), split = block_index() % p.splits;
  const Position owned = position_at(block_index() / p.splits, p.kept_heads, p.kept_rows, p.kept_columns);
  await_previous_kernel();
  Route route = {owned, u32(split)};
  route.settle(p);
  Pieces<Route> pieces(p, route, 0);

  float sums[SCORES] = {};
#pragma unroll 1
  for (; !route.done(); route.advance(p)) {
    Place place = route.place(p);
    place.row += 16 * warp;
    const StatsOfRows stats = stats_of(p, place);
    const bool computes = touches(columns_of_any(p, place.sequence, place.row, 16), place.column);
    float s[1][SCORES] = {}, dp[1][SCORES] = {};
    pieces.multiply(s, dp, warp, computes);
    if (computes) add_terms(p, place, stats, s[0], dp[0], sums);
  }

  if (SUMS_COLUMNS) sum_columns(sums);
  if (SUMS_ROWS) sum_rows(sums);
  const int part = SUMS_ROWS ? split * (THREADS / 32) + warp : split;
  const Sequence sequence = Sequence::padded(p, owned.batch);
  const Rows rows =
      rows_of_head(sequence.in_part(part, p.batches), owned.head, SUMS_ROWS ? 0 : owned.row + 16 * warp);
  if constexpr (FUNCTION == DELTA_TERMS) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (lane_index() % 4 != 0 || rows.index[half] >= sequence.queries(p)) continue;
      char* delta = statistic_address(p, sequence, owned.head, rows.index[half], DELTA);
      store_global(delta, fmaf(sums[2 * half], p.factor, load_global<float>(delta)));
    }
  } else {
    const float factors[2] = {p.factor, p.factor};
    const Output<Result, ALIGNED> result = {p.result, SUMS_ROWS ? 1 : sequence.queries(p),
                                            SUMS_COLUMNS ? 1 : sequence.capacity(p, KEYS)};
    result.store_fragment(rows, owned.column, sums, factors);
  }
}
