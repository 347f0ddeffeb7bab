// ---- From a fragment of scores S and of dP, the gradient of their weights, to P and dS.

// The statistics of a fragment whose rows are queries.
struct StatsOfRows {
  RowStatistics rows[2];

  // A row past the last takes the last one's.
  DEV void load(const Params& p, int batch, int head, int first_row) {
#pragma unroll
    for (int i = 0; i < 6; ++i) {
      const int row = min(first_row + row_of(i % 2), p.len_q - 1);
      rows[i % 2].of[i / 2] = load_global<float>(statistic_address(p, batch, head, row, Statistic(i / 2)));
    }
  }

  DEV void preload(Statistic) {}
  DEV bool has_tops() const { return any_lane(rows[0].of[TOP] != 0.f || rows[1].of[TOP] != 0.f); }

  // Calls `use(i, value)` for each element.
  template <int N, class Use>
  DEV void each(Statistic kind, Use use) const {
#pragma unroll
    for (int i = 0; i < N; ++i) use(i, rows[half_of(i)].of[kind]);
  }

  // Calls `use(i, offset, top)`.
  template <int N, class Use>
  DEV void each_with_top(Use use) const {
    each<N>(OFFSET, [&](int i, float offset) { use(i, offset, rows[half_of(i)].of[TOP]); });
  }
};

// Those of a fragment whose columns are queries, from a block's groups in shared memory. `preload`
// reads the first EARLY groups ahead of `each`, as loads are slow while products run.
template <int EARLY>
struct StatsOfColumns {
  static constexpr int SHARE = ceil_div(BLOCK_COLUMNS, 32);
  u32 at;
  Words<SHARE> tops;  // this lane's share of all
  Floats<4> early[EARLY ? EARLY : 1];

  DEV explicit StatsOfColumns(u32 address) : at(address) {
    const int column = lane_index() * SHARE % BLOCK_COLUMNS;
    tops = load_shared<Words<SHARE>>(at + column / 16 * GROUP_BYTES + 64 * TOP + column % 16 * 4);
  }

  DEV void preload(Statistic kind) {
#pragma unroll
    for (int group = 0; group < EARLY; ++group) early[group] = four(kind, group);
  }

  DEV bool has_tops() const {
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < SHARE; ++i) bits |= tops.word[i];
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

  // It may pass over groups with no tops. That branch also keeps this rare path from taking many registers.
  template <int N, class Use>
  DEV void each_with_top(Use use) const {
#pragma unroll
    for (int group = 0; group < N / 8; ++group) {
      const Floats<4> own_tops = four(TOP, group);
      const float* x = own_tops.x;
      if (!SAME<Element, F32> && !any_lane(as_bits(x[0]) | as_bits(x[1]) | as_bits(x[2]) | as_bits(x[3])))
        continue;
      const Floats<4> offsets = four(OFFSET, group);
#pragma unroll
      for (int i = 0; i < 8; ++i) use(8 * group + i, offsets.x[ordinal_of(i)], own_tops.x[ordinal_of(i)]);
    }
  }

  DEV Floats<4> four(Statistic kind, int group) const {
    return load_shared<Floats<4>>(at + group * GROUP_BYTES + 64 * kind + lane_index() % 4 * 16);
  }
};

// A wide head dim is summed in pieces, whose order differs between kernels. In fp32 that would show in the
// weight of a key that dominates its row, so a score within a few roundings of the top is taken for the
// top's own. A bias hides how large those roundings are.
constexpr bool RECOGNISES_TOP = SAME<Element, F32> && HEAD_DIM > 128 && SAME<Mask, Bool>;

// Turns scaled scores into weights, before dropout. `where()` is the fragment's Place, which most blocks
// never ask for. The offsets must be preloaded.
template <int N, class Where, class Stats>
DEV void restore_weights(const Params& p, float (&s)[N], float gain, Block block, Where where,
                         BlockMask<N>& mask, const Stats& stats, bool has_tops) {
  if (MASKED && block.need() != NOTHING) mask.apply(p, block.need(), where(), s, gain);
  if (block.is_edge()) {
    const Place place = where();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Interval visible = visible_columns(p, place.row + row_of(half), place.keys);
      hide_outside(s, half, {visible.start - place.column, visible.end - place.column});
    }
  }
  if (SAME<Element, F32> || has_tops) {
    // Otherwise scores go back to their own units, so that a query with no top keeps its bits.
    constexpr bool SCALES_ALL = SAME<Element, F32> || BY_KEYS;
#pragma unroll
    for (int i = 0; SCALES_ALL && i < N; ++i) s[i] = rounded_product(s[i], gain);
    if (SCALES_ALL) gain = 1.f;
    constexpr float SLACK = SAME<Element, F32> ? 0.f : 1.f;
    const float inverse = 1.f / gain;
    stats.template each_with_top<N>([&](int i, float offset, float top) {
      // The score may have been summed in another order than forward's. The bound keeps its weight near 1.
      float excess = fminf((SCALES_ALL ? s[i] : rounded_product(s[i], gain)) - top, SLACK - offset * LN_2);
      if (RECOGNISES_TOP && fabsf(excess) <= 0x1p-21f * fabsf(top)) excess = 0.f;
      if (SCALES_ALL || top != 0.f) s[i] = SCALES_ALL ? excess : excess * inverse;
    });
  }
  stats.template each<N>(OFFSET,
                         [&](int i, float offset) { s[i] = exp2_fast(fmaf(s[i], gain * LOG2_E, offset)); });
}

// Takes dP back through dropout, and subtracts delta, which must be preloaded. Times P, that is dS.
template <int N, class Stats>
DEV void center(const Params& p, float (&dp)[N], const Kept<N>& kept, const Stats& stats) {
  stats.template each<N>(
      DELTA, [&](int i, float delta) { dp[i] = fmaf(kept[i] ? dp[i] : 0.f, kept_gain(p), -delta); });
}

// Leaves the left operands of the gradients' products: with MAKES_C the kept weights, and with MAKES_A
// dS before the scale. `await_dp()` is called as late as can be. A softcap needs dP first, as masks
// overwrite its slope.
template <int N, class Where, class Stats, class Await>
DEV void differentiate(const Params& p, float (&s)[N], float (&dp)[N], u32* weights, u32* ds, Block block,
                       Where where, BlockMask<N>& mask, Stats& stats, bool has_tops, const Kept<N>& kept,
                       Await await_dp) {
  const auto center_dp = [&] {
    stats.preload(DELTA);
    await_dp();
    center(p, dp, kept, stats);
  };
  const float gain = scale_scores(p, s);
  if constexpr (MAKES_A && SOFTCAP) {
    center_dp();
#pragma unroll
    for (int i = 0; i < N; ++i) dp[i] *= fmaf(-s[i], s[i], 1.f);
    stats.preload(OFFSET);
  }
  restore_weights(p, s, gain, block, where, mask, stats, has_tops);
  if constexpr (MAKES_A && !SOFTCAP) center_dp();
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    if constexpr (MAKES_C) set_pair(weights, i, kept[i] ? s[i] : 0.f, kept[i + 1] ? s[i + 1] : 0.f);
    if constexpr (MAKES_A) set_pair(ds, i, s[i] * dp[i], s[i + 1] * dp[i + 1]);
  }
}
