// clang-format off
{% include "prelude.cuh" %}
{% include "attention/blend.cuh" %}
{% include "attention/fragment.cuh" %}
{% include "attention/output.cuh" %}
// clang-format on
// ==== Merges the partial results of key splits, in a fixed order.
//
// A few neighbouring lanes, `sharers`, produce four columns of one row. Each merges its share of the
// splits; then they merge with each other.

// Weighted values and the sum of their weights, relative to exp(top).
struct Partial {
  float top, sum, values[4];

  DEV void merge(const Partial& other) {
    const Blend blend = blend_into(top, other.top);
    sum = blend(sum, other.sum);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = blend(values[i], other.values[i]);
  }

  DEV Partial of_lane(int distance) const {
    Partial other = {shuffle_xor(top, distance), shuffle_xor(sum, distance)};
#pragma unroll
    for (int i = 0; i < 4; ++i) other.values[i] = shuffle_xor(values[i], distance);
    return other;
  }
};

DEV Partial load_partial(const Params& p, i64 index, int column) {
  const auto stats = load_global<Words<2>>(p.partial_stats + 8 * index);
  const auto values = load_global<Words<4>>(p.partials + 4 * (index * COLUMNS + column));
  Partial partial = {as_float(stats.word[0]), as_float(stats.word[1])};
#pragma unroll
  for (int i = 0; i < 4; ++i) partial.values[i] = as_float(values.word[i]);
  return partial;
}

extern "C" __global__ void __launch_bounds__(THREADS) combine_splits(const __grid_constant__ Params p) {
  constexpr int FOURS = COLUMNS / 4, IN_FLIGHT = 4;
  const int thread = block_index() * THREADS + thread_index(), sharers = p.sharers.value;
  const int share = thread % p.sharers, four = thread / p.sharers;
  const int row = four / FOURS, column = four % FOURS * 4;
  const int splits = row < p.rows ? p.splits : 0;
  await_previous_kernel();

  const Partial nothing = {minus_infinity()};
  Partial total = nothing;
  for (int first = share; first < splits; first += IN_FLIGHT * sharers) {
    Partial partials[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int split = first + i * sharers;
      partials[i] = split < splits ? load_partial(p, i64(row) * splits + split, column) : nothing;
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) total.merge(partials[i]);
  }
  for (int distance = 1; distance < sharers; distance *= 2) total.merge(total.of_lane(distance));
  if (share != 0 || row >= p.rows) return;

  if (p.stats && column == 0) {
    store_global(p.stats + 8 * i64(row), total.top);
    store_global(p.stats + 8 * i64(row) + 4, total.sum);
  }
  if (p.lse && column == 0) store_global(p.lse + 4 * i64(row), log_sum_exp(total.top, total.sum));
  const float normaliser = total.sum == 0.f ? 0.f : p.v_scale / total.sum;
  const float* x = total.values;
  const int head = row / p.queries;
  Output<Element, OUT_ALIGNED>{p.out, p.len_q, HEAD_DIM_V}.store_four(
      p.out.row(head / p.heads, head % p.heads, row % p.queries), column,
      {x[0] * normaliser, x[1] * normaliser, x[2] * normaliser, x[3] * normaliser});
}
