#include "attention/dropout.cuh"
#include "attention/scores.cuh"
#include "attention/statistics.cuh"

// ---- From a fragment of scores S and of dP, the gradient of their weights, to P and dS.

// The statistics of a fragment whose rows are queries.
struct StatsOfRows {
  RowStatistics rows[2];

  // A row past the last takes the last one's.
  DEV void load(const Params& p, const Sequence& sequence, int head, int first_row) {
#pragma unroll
    for (int i = 0; i < 6; ++i) {
      const int row = min(first_row + row_of(i % 2), sequence.queries(p) - 1);
      rows[i % 2].of[i / 2] = load_global<float>(statistic_address(p, sequence, head, row, Statistic(i / 2)));
    }
  }

  DEV void preload(Statistic) {}
  DEV bool any_unfolded() const { return any_lane(rows[0].of[ROW_MAX] != 0.f || rows[1].of[ROW_MAX] != 0.f); }

  // Calls `use(i, value)` for each element.
  template <int N, class Use>
  DEV void each(Statistic kind, Use use) const {
#pragma unroll
    for (int i = 0; i < N; ++i) use(i, rows[half_of(i)].of[kind]);
  }

  // Calls `use(i, offset, row_max)`.
  template <int N, class Use>
  DEV void each_with_max(Use use) const {
    each<N>(OFFSET, [&](int i, float offset) { use(i, offset, rows[half_of(i)].of[ROW_MAX]); });
  }
};

// Those of a fragment whose columns are queries, from a block's groups in shared memory. `preload`
// reads the first EARLY groups ahead of `each`, as loads are slow while products run.
template <int EARLY>
struct StatsOfColumns {
  static constexpr int SHARE = ceil_div(BLOCK_COLUMNS, 32);
  u32 at;
  Words<SHARE> maxima;  // this lane's share of all
  Floats<4> early[EARLY ? EARLY : 1];

  // The fragment starts at `first_column` of the block.
  DEV explicit StatsOfColumns(u32 address, int first_column = 0)
      : at(address + first_column / 16 * GROUP_BYTES) {
    const int column = lane_index() * SHARE % BLOCK_COLUMNS;
    maxima = load_shared<Words<SHARE>>(address + column / 16 * GROUP_BYTES + 64 * ROW_MAX + column % 16 * 4);
  }

  DEV void preload(Statistic kind) {
#pragma unroll
    for (int group = 0; group < EARLY; ++group) early[group] = four(kind, group);
  }

  DEV bool any_unfolded() const {
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < SHARE; ++i) bits |= maxima.word[i];
    return any_lane(bits);
  }

  template <int N, class Use>
  DEV void each(Statistic kind, Use use) const {
#pragma unroll
    for (int group = 0; group < N / 8; ++group) {
      const Floats<4> values = group < EARLY ? early[group] : four(kind, group);
#pragma unroll
      for (int i = 0; i < 8; ++i) use(8 * group + i, values.x[ordinal_of(i)]);
    }
  }

  // It may pass over groups with no maxima. That branch also keeps this rare path from taking many registers.
  template <int N, class Use>
  DEV void each_with_max(Use use) const {
#pragma unroll
    for (int group = 0; group < N / 8; ++group) {
      const Floats<4> own_maxima = four(ROW_MAX, group);
      const float* x = own_maxima.x;
      if (!SAME<Element, F32> && !any_lane(as_bits(x[0]) | as_bits(x[1]) | as_bits(x[2]) | as_bits(x[3])))
        continue;
      const Floats<4> offsets = four(OFFSET, group);
#pragma unroll
      for (int i = 0; i < 8; ++i) use(8 * group + i, offsets.x[ordinal_of(i)], own_maxima.x[ordinal_of(i)]);
    }
  }

  DEV Floats<4> four(Statistic kind, int group) const {
    return load_shared<Floats<4>>(at + group * GROUP_BYTES + 64 * kind + lane_index() % 4 * 16);
  }
};

// A warp's statistics over a job: in registers if its rows are queries, or else brought by each block.
template <int EARLY>
struct JobStats {
  StatsOfRows of_rows;

  DEV void load(const Params& p, const Sequence& sequence, int head, int first_row) {
    if (ROW_AXIS == QUERIES) of_rows.load(p, sequence, head, first_row);
  }

  DEV auto of_block(u32 groups_at, int first_column = 0) const {
    if constexpr (ROW_AXIS == QUERIES) {
      return of_rows;
    } else {
      return StatsOfColumns<EARLY>(groups_at, first_column);
    }
  }
};

// The block, as an edge if the rules may hide some of a fragment of N scores a lane.
template <int N>
DEV Block marked(const Params& p, Block block, const Place& place) {
  const bool whole = contains(columns_of_all(p, place.sequence, place.row, 16), place.column, 2 * N);
  return {block.word | (whole ? 0 : Block::EDGE)};
}

// Transforms scores as forward did, and returns their gain. `where()` is the fragment's Place, which most
// blocks never ask for.
template <int N, class Where, class AtSlope, class AtInput = IgnoresInputs>
DEV float retransform_scores(const Params& p, float (&s)[N], Block block, Where where, BlockMask<N>& mask,
                             AtSlope at_slope, AtInput at_input = {}) {
  const auto apply_mask = [&](float& gain) {
    if (MASKED && block.need() != NOTHING) mask.apply(p, block.need(), where(), s, gain);
  };
  return transform_scores(
      p, s, p.gain, where, apply_mask, [&] { return block.is_edge(); }, at_slope, at_input);
}

// A wide head dim is summed in pieces, whose order differs between kernels. In fp32 that would show in the
// weight of a key that dominates its row, so a score within a few roundings of the max is taken for the
// max's own. Under a bias, `restore_biased_weights` does that.
// {% if Element == "F32" and HEAD_DIM_V > 128 %}
// A wide V cuts Q's head dim into pieces too.
constexpr bool RECOGNISES_MAX = !BIASED;
// {% else %}
constexpr bool RECOGNISES_MAX = SAME<Element, F32> && HEAD_DIM > 128 && !BIASED;
// {% endif %}

// Turns transformed scores into weights, before dropout. The offsets must be preloaded.
template <int N, class Stats>
DEV void restore_weights(float (&s)[N], float gain, const Stats& stats, bool any_unfolded) {
  if (SAME<Element, F32> || any_unfolded) {
    // Otherwise scores go back to their own units, so that a query with no max keeps its bits.
    constexpr bool SCALES_ALL = SAME<Element, F32> || COLUMN_AXIS == QUERIES;
#pragma unroll
    for (int i = 0; SCALES_ALL && i < N; ++i) s[i] = rounded_product(s[i], gain);
    if (SCALES_ALL) gain = 1.f;
    constexpr float SLACK = SAME<Element, F32> ? 0.f : 1.f;
    const float inverse = 1.f / gain;
    stats.template each_with_max<N>([&](int i, float offset, float row_max) {
      // The score may have been summed in another order than forward's. The bound keeps its weight near 1.
      float excess =
          fminf((SCALES_ALL ? s[i] : rounded_product(s[i], gain)) - row_max, SLACK - offset * LN_2);
      if (RECOGNISES_MAX && fabsf(excess) <= 0x1p-21f * fabsf(row_max)) excess = 0.f;
      if (SCALES_ALL || row_max != 0.f) s[i] = SCALES_ALL ? excess : excess * inverse;
    });
  }
  stats.template each<N>(OFFSET,
                         [&](int i, float offset) { s[i] = exp2_fast(fmaf(s[i], gain * LOG2_E, offset)); });
}

// {% if WIDE_BIASED_FP32 is defined %}
// Adding a bias rounds once more, while a function may magnify the score's own roundings.
// {% if SCORE_CODE is defined %}
constexpr float ROUNDINGS_OF_MAX = 0x1p-21f;
// {% else %}
constexpr float ROUNDINGS_OF_MAX = 0x1p-23f;
// {% endif %}

// `retransform_scores` and `restore_weights`, recognising the max under a bias. The roundings are those of
// the score before the bias, which may cancel it. A large bias may also bring other keys that near the max,
// so only a row that one key dominates is changed.
template <int N, class Where, class Stats, class AtSlope, class AtInput = IgnoresInputs>
DEV void restore_biased_weights(const Params& p, float (&s)[N], Block block, Where where, BlockMask<N>& mask,
                                const Stats& stats, AtSlope at_slope, AtInput at_input = {}) {
  float unbiased[N];
  const auto before_bias = [&] {
#pragma unroll
    for (int i = 0; i < N; ++i) unbiased[i] = s[i];
    at_slope();
  };
  const float gain = retransform_scores(p, s, block, where, mask, before_bias, at_input);
  // The weights then sum to less than sqrt(2), so all other scores lie at least 0.88 below the max.
  constexpr float DOMINATED_OFFSET = -0.5f, WIDEST_GAP = 0.5f;
  stats.template each_with_max<N>([&](int i, float offset, float row_max) {
    const float roundings = 0x1p-21f * fabsf(unbiased[i] * p.gain) + ROUNDINGS_OF_MAX * fabsf(row_max);
    s[i] = rounded_product(s[i], gain);
    if (offset > DOMINATED_OFFSET && fabsf(s[i] - row_max) <= fminf(roundings, WIDEST_GAP)) s[i] = row_max;
  });
  restore_weights(s, 1.f, stats, true);
}
// {% endif %}

// {% if Element == "F32" %}
template <int N>
DEV bool any_positive_offset(const StatsOfRows& stats) {
  return any_lane(fmaxf(stats.rows[0].of[OFFSET], stats.rows[1].of[OFFSET]) > 0.f);
}

// Each quad reads one group.
template <int N, int EARLY>
DEV bool any_positive_offset(const StatsOfColumns<EARLY>& stats) {
  const Floats<4> offsets = stats.four(OFFSET, lane_index() / 4 % (N / 8));
  return any_lane(fmaxf(fmaxf(offsets.x[0], offsets.x[1]), fmaxf(offsets.x[2], offsets.x[3])) > 0.f);
}

// Clears each dP - delta that is within the noise that its row's offset holds. Few rows hold any.
template <int N, class Stats>
DEV void drop_noise(float (&centered)[N], const Stats& stats) {
  if (!any_positive_offset<N>(stats)) return;
  stats.template each<N>(OFFSET, [&](int i, float offset) {
    if (fabsf(centered[i]) < noise_in(offset)) centered[i] = 0.f;
  });
}
// {% endif %}

// Takes dP back through dropout, and subtracts delta, which must be preloaded. Times P, that is dS.
template <int N, class Stats>
DEV void center(const Params& p, float (&dp)[N], const Kept<N>& kept, const Stats& stats) {
  stats.template each<N>(
      DELTA, [&](int i, float delta) { dp[i] = fmaf(kept[i] ? dp[i] : 0.f, kept_gain(p), -delta); });
  // {% if Element == "F32" %}
  drop_noise(dp, stats);
  // {% endif %}
}

// {% if SLOPE_CODE is defined or TABLE_GRAD_CODE is defined %}
// Takes a fragment's gradients back through the score function.
template <int N>
struct ThroughFunction {
  static constexpr bool HAS_WORK = true;
  float scores[N], grads[N];

  DEV void take_grads(const float (&dp)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) grads[i] = dp[i];
  }

  DEV void take_input(const Params& p, int i, const ScorePlace& at, float score, float& dp) {
    scores[i] = score;
    // {% if SLOPE_CODE is defined %}
    dp *= score_slope(p, at, score);
    // {% endif %}
  }

  // Where a key is hidden, the derivatives may be anything.
  static DEV float times(float weight, float grad) { return weight == 0.f ? 0.f : weight * grad; }

  DEV void add_to_tables(const Params& p, const float (&weights)[N], const Place& place) const {
    // {% if TABLE_GRAD_CODE is defined %}
    if (block_index() % SLICES != 0) return;
    GradientRuns runs;
#pragma unroll
    for (int turn = 0; turn < N; ++turn) {
      const int half = turn / (N / 2), i = turn % (N / 2) / 2 * 4 + 2 * half + turn % 2;
      const ScorePlace at = score_place(p, place.rows(), half, place.column + column_of(i));
      if (weights[i] != 0.f) add_table_terms(p, at, scores[i], weights[i] * grads[i], runs);
    }
    runs.finish();
    // {% endif %}
  }
};
// {% else %}
template <int N>
struct ThroughFunction {
  static constexpr bool HAS_WORK = false;

  DEV void take_grads(const float (&)[N]) {}
  template <class At>
  DEV void take_input(const Params&, int, const At&, float, float&) {}
  static DEV float times(float weight, float grad) { return weight * grad; }
  DEV void add_to_tables(const Params&, const float (&)[N], const Place&) const {}
};
// {% endif %}

// Whether dP is wanted before the weights are, and so the deltas before the offsets.
constexpr bool DP_FIRST = MAKES_DQK && (SOFTCAP || ThroughFunction<1>::HAS_WORK);

// Leaves the left operands of the gradients' products: with MAKES_DV the kept weights, and with MAKES_DQK
// dS before the scale. `await_dp()` is called as late as can be.
template <int N, class Where, class Stats, class Await>
DEV void differentiate(const Params& p, float (&s)[N], float (&dp)[N], u32* weights, u32* ds, Block block,
                       Where where, BlockMask<N>& mask, Stats& stats, bool any_unfolded, const Kept<N>& kept,
                       Await await_dp) {
  const auto center_dp = [&] {
    stats.preload(DELTA);
    await_dp();
    center(p, dp, kept, stats);
  };
  ThroughFunction<N> function;
  const auto at_input = [&](int i, const auto& at, float score) {
    function.take_input(p, i, at, score, dp[i]);
  };
  const auto at_slope = [&] {
    if constexpr (DP_FIRST) {
      center_dp();
      function.take_grads(dp);
      apply_slope(s, dp);
      stats.preload(OFFSET);
    }
  };
  // {% if WIDE_BIASED_FP32 is defined %}
  restore_biased_weights(p, s, block, where, mask, stats, at_slope, at_input);
  // {% else %}
  const float gain = retransform_scores(p, s, block, where, mask, at_slope, at_input);
  restore_weights(s, gain, stats, any_unfolded);
  // {% endif %}
  if constexpr (function.HAS_WORK) function.add_to_tables(p, s, where());
  if constexpr (MAKES_DQK && !DP_FIRST) center_dp();
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    if constexpr (MAKES_DV) set_pair<Element>(weights, i, kept[i] ? s[i] : 0.f, kept[i + 1] ? s[i + 1] : 0.f);
    if constexpr (MAKES_DQK)
      set_pair<Element>(ds, i, function.times(s[i], dp[i]), function.times(s[i + 1], dp[i + 1]));
  }
}
