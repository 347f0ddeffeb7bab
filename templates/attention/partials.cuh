#include "attention/finish.cuh"

// ---- Merging the partial results of key splits, in a fixed order. A few neighbouring lanes, `sharers`,
// produce four columns of one row. Each merges its share of the splits; then they merge with each other.

// Weighted values and the sum of their weights, relative to exp(row_max).
struct Partial {
  static constexpr bool NOTES_ROUNDING = false;
  float row_max, sum, values[4];

  DEV float max_of(int) const { return row_max; }
  DEV float sum_of(int) const { return sum; }

  DEV void merge(const Partial& other) {
    const Blend blend = blend_into(row_max, other.row_max);
    sum = blend(sum, other.sum);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = blend(values[i], other.values[i]);
  }

  DEV Partial of_lane(int distance) const {
    Partial other = {shuffle_xor(row_max, distance), shuffle_xor(sum, distance)};
#pragma unroll
    for (int i = 0; i < 4; ++i) other.values[i] = shuffle_xor(values[i], distance);
    return other;
  }
};

DEV Partial load_partial(const Params& p, i64 index, int column) {
  const auto stats = load_global<Words<2>>(p.partial_stats + 8 * index);
  const auto values = load_global<Words<4>>(p.partials + 4 * (index * PART_COLUMNS + column));
  Partial partial = {as_float(stats.word[0]), as_float(stats.word[1])};
#pragma unroll
  for (int i = 0; i < 4; ++i) partial.values[i] = as_float(values.word[i]);
  return partial;
}

// The whole warp must ask together. The row's results are those from `first_part` on.
DEV Partial merge_partials(const Params& p, i64 first_part, int splits, int column, int share, int sharers) {
  constexpr int IN_FLIGHT = CACHED ? 8 : 4;
  const Partial nothing = {minus_infinity()};
  Partial total = nothing;
  for (int first = share; first < splits; first += IN_FLIGHT * sharers) {
    Partial partials[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int split = first + i * sharers;
      partials[i] = split < splits ? load_partial(p, first_part + split, column) : nothing;
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) total.merge(partials[i]);
  }
  for (int distance = 1; distance < sharers; distance *= 2) total.merge(total.of_lane(distance));
  return total;
}

DEV void store_merged(const Params& p, const ThreadRows<1>& rows, int column, const Partial& total) {
  float factor[1];
  finish_rows(p, rows, total, column == 0, factor);
  const float* x = total.values;
  const Output<Element, OUT_ALIGNED> out = {p.out, rows.sequence.queries(p), HEAD_DIM_V};
  out.store_four(rows.address(p.out, 0), column,
                 {x[0] * factor[0], x[1] * factor[0], x[2] * factor[0], x[3] * factor[0]});
}
