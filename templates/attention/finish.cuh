#include "attention/fragment.cuh"
#include "attention/sequence.cuh"

// ---- The end of a forward row: its splits are merged, and then it is finished, once.

// Adds sums over different keys, each of which is relative to exp(row_max) of its own.
struct Blend {
  float own, theirs;

  // Every kernel must round this alike.
  DEV float operator()(float own_sum, float their_sum) const {
    return fmaf(own_sum, own, rounded_product(their_sum, theirs));
  }
};

// Raises `row_max` to cover `their_max`. Equal maxima may both be minus infinity.
DEV Blend blend_into(float& row_max, float their_max) {
  const float raised = fmaxf(row_max, their_max);
  const auto factor = [&](float from) { return from == raised ? 1.f : exp2_fast((from - raised) * LOG2_E); };
  const Blend blend = {factor(row_max), factor(their_max)};
  row_max = raised;
  return blend;
}

// {% if INVARIANT or FP8 %}
// A row's weights in some stretches, relative to exp(row_max): their sum, and that which divides the output.
struct alignas(16) RowSums {
  float row_max, sum, rounded;

  DEV Blend merge(const RowSums& later) {
    const Blend blend = blend_into(row_max, later.row_max);
    sum = blend(sum, later.sum), rounded = blend(rounded, later.rounded);
    return blend;
  }
};
// {% endif %}

// Stores a row at `index` of the (row_max, sum) pairs at `stats`.
DEV void store_stats(char* stats, i64 index, float row_max, float sum) {
  store_global(stats + 8 * index, row_max);
  store_global(stats + 8 * index + 4, sum);
}

// {% if SPLIT and TRUSTING or CACHED and BLOCK_Q %}
#include "attention/job.cuh"

DEV i64 partial_index(const Params& p, const Job& job, const Rows& rows, int half) {
  // {% if CACHED %}
  return job.part + (rows.index[half] * int(p.heads) + rows.head[half]) * job.parts;
  // {% else %}
  return rows.sequence.stats_index(p, rows.head[half], rows.index[half]) * int(p.splits) + job.split;
  // {% endif %}
}

// Unless INVARIANT, a partial result has only the unrounded sum of its weights. So this gives the factors
// that take the weighted values from the rounded sum to that.
template <class Totals>
DEV void leave_partial_stats(const Params& p, const Job& job, const Rows& rows, const Totals& totals,
                             float (&factor)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float rounded = totals.sum_of(half), sum = totals.exact_sum_of(half);
    factor[half] = INVARIANT || !Totals::NOTES_ROUNDING ? 1.f : rounded == 0.f ? 0.f : sum / rounded;
    if (lane_index() % 4 != 0 || rows.index[half] >= rows.sequence.queries(p)) continue;
    const i64 index = partial_index(p, job, rows, half);
    // {% if INVARIANT %}
    store_global(p.partial_stats + sizeof(RowSums) * index, RowSums{totals.max_of(half), sum, rounded});
    // {% else %}
    store_stats(p.partial_stats, index, totals.max_of(half), sum);
    // {% endif %}
  }
}

template <int N>
DEV void leave_partial_values(const Params& p, const Job& job, const Rows& rows, int first_column,
                              const float (&x)[N], const float (&factor)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (rows.index[half] >= rows.sequence.queries(p)) continue;
    char* row =
        p.partials + 4 * (partial_index(p, job, rows, half) * PART_COLUMNS + first_column + column_of(0));
#pragma unroll
    for (int i = 2 * half; i < N; i += 4)
      store_global(row + i / 4 * 32, Floats<2>{x[i] * factor[half], x[i + 1] * factor[half]});
  }
}
// {% endif %}

// A sink is like one more split, whose one weight is 1 and has no value.
template <int N>
DEV void add_sinks(const Params& p, const ThreadRows<N>& rows, float (&row_max)[N], Blend (&blends)[N]) {
  // {% if SINKS %}
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float sink = load_global<float>(p.sinks.row(0, rows.head[i], 0));
    blends[i] = sink == minus_infinity() ? Blend{1.f, 0.f} : blend_into(row_max[i], sink);
  }
  // {% endif %}
}

// Gives the factors that turn the rows' weighted values into the output: 0 for an empty row. With
// `stores` it also leaves the row statistics and the log-sum-exp, as far as the caller wants them.
//
// `totals` covers all of the rows' keys. For row i it has `max_of(i)`, and relative to that `sum_of(i)`.
// If it NOTES_ROUNDING, that sum is of rounded weights, and the statistics take `exact_sum_of(i)`.
template <int N, class Totals>
DEV void finish_rows(const Params& p, const ThreadRows<N>& rows, const Totals& totals, bool stores,
                     float (&factor)[N]) {
  const bool wants_stats = p.stats || p.lse;
  float row_max[N], sum[N];
  Blend with_sink[N];
#pragma unroll
  for (int i = 0; i < N; ++i) row_max[i] = totals.max_of(i);
  add_sinks(p, rows, row_max, with_sink);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    sum[i] = SINKS ? with_sink[i](totals.sum_of(i), 1.f) : totals.sum_of(i);
    factor[i] = sum[i] == 0.f ? 0.f : (SINKS ? with_sink[i].own : 1.f) / sum[i];
  }
  if (Totals::NOTES_ROUNDING && wants_stats) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      sum[i] = SINKS ? with_sink[i](totals.exact_sum_of(i), 1.f) : totals.exact_sum_of(i);
  }
#pragma unroll
  for (int i = 0; OUT_SCALED && i < N; ++i) factor[i] *= p.out_scale;
  // {% if V_SCALES %}
#pragma unroll
  for (int i = 0; i < N; ++i)
    factor[i] *= load_global<float>(p.v_scales.row(rows.sequence.batch, rows.head[i] / p.heads_a_v_scale, 0));
  // {% endif %}

  if (!stores) return;
  // The lanes of a quad share a fragment's rows.
  if (!p.stats && !p.lse || N == 2 && lane_index() % 4 != 0) return;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (rows.index[i] >= rows.sequence.queries(p)) continue;
    const i64 index = rows.sequence.stats_index(p, rows.head[i], rows.index[i]);
    if (p.stats) store_stats(p.stats, index, row_max[i], sum[i]);
    if (p.lse) store_global(p.lse + 4 * index, fmaf(log2f(sum[i]), LN_2, row_max[i]));
  }
}

// {% if CACHED and BLOCK_Q %}
// A job on a cache finishes its rows, unless it has only a share of their keys.
template <class Totals>
DEV void finish_share(const Params& p, const Job& job, const Rows& rows, const Totals& totals,
                      float (&factor)[2]) {
  job.parts > 1 ? leave_partial_stats(p, job, rows, totals, factor)
                : finish_rows(p, rows, totals, true, factor);
}

template <int N>
DEV void store_share(const Params& p, const Job& job, const Rows& rows, int first_column, const float (&x)[N],
                     const float (&factor)[2]) {
  if (job.parts > 1) return leave_partial_values(p, job, rows, first_column, x, factor);
  const Output<Element, OUT_ALIGNED> out = {p.out, rows.sequence.queries(p), HEAD_DIM_V};
  out.store_fragment(rows, first_column, x, factor);
}
// {% endif %}
