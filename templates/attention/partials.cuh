#include "attention/finish.cuh"

// ---- Merging the partial results of key splits, in a fixed order. A few neighbouring lanes, `sharers`,
// produce four columns of one row. Each merges its share of the splits; then they merge with each other.

// Weighted values and the sum of their weights, relative to exp(row_max).
// {% if INVARIANT %}
// Those of stretches, which one lane must merge in their order.
struct Partial {
  static constexpr bool NOTES_ROUNDING = true;
  RowSums sums;
  float values[4];

  static DEV Partial stats_at(const Params& p, i64 index) {
    return {load_global<RowSums>(p.partial_stats + sizeof(RowSums) * index)};
  }

  DEV float max_of(int) const { return sums.row_max; }
  DEV float sum_of(int) const { return sums.rounded; }
  DEV float exact_sum_of(int) const { return sums.sum; }
  DEV Blend merge_stats(const Partial& later) { return sums.merge(later.sums); }
};
// {% else %}
struct Partial {
  static constexpr bool NOTES_ROUNDING = false;
  float row_max, sum, values[4];

  static DEV Partial stats_at(const Params& p, i64 index) {
    const auto stats = load_global<Words<2>>(p.partial_stats + 8 * index);
    return {as_float(stats.word[0]), as_float(stats.word[1])};
  }

  DEV float max_of(int) const { return row_max; }
  DEV float sum_of(int) const { return sum; }
  DEV float exact_sum_of(int) const { return sum; }

  DEV Blend merge_stats(const Partial& other) {
    const Blend blend = blend_into(row_max, other.row_max);
    sum = blend(sum, other.sum);
    return blend;
  }

  DEV Partial of_lane(int distance) const {
    Partial other = {shuffle_xor(row_max, distance), shuffle_xor(sum, distance)};
#pragma unroll
    for (int i = 0; i < 4; ++i) other.values[i] = shuffle_xor(values[i], distance);
    return other;
  }
};
// {% endif %}

DEV void merge(Partial& total, const Partial& other) {
  const Blend blend = total.merge_stats(other);
#pragma unroll
  for (int i = 0; i < 4; ++i) total.values[i] = blend(total.values[i], other.values[i]);
}

DEV Partial load_partial(const Params& p, i64 index, int column) {
  Partial partial = Partial::stats_at(p, index);
  const auto values = load_global<Words<4>>(p.partials + 4 * (index * PART_COLUMNS + column));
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
    for (int i = 0; i < IN_FLIGHT; ++i) merge(total, partials[i]);
  }
  // {% if not INVARIANT %}
  for (int distance = 1; distance < sharers; distance *= 2) merge(total, total.of_lane(distance));
  // {% endif %}
  return total;
}

DEV void store_merged(const Params& p, const ThreadRows<1>& rows, int column, const Partial& total) {
  float factor[1];
  finish_rows(p, rows, total, column == 0, factor);
  const auto value = [&](int i) { return normalised(total.values[i], factor[0]); };
  const Output<Element, OUT_ALIGNED> out = {p.out, rows.sequence.queries(p), HEAD_DIM_V};
  out.store_four(rows.address(p.out, 0), column, {value(0), value(1), value(2), value(3)});
}
