// ---- What happens to a score between Q K^T and the softmax. Scores stay unscaled where they can:
// their natural value is the fragment's times a positive `gain`, which the exponential applies for free.

// Applies the scale and the softcap. Returns the gain.
template <int N>
DEV float scale_scores(const Params& p, float (&s)[N]) {
  if constexpr (SOFTCAP || PRESCALE) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      s[i] *= p.prescale;
      if constexpr (SOFTCAP) s[i] = SAME<Element, F32> ? tanhf(s[i]) : tanh_fast(s[i]);
    }
  }
  return p.gain;
}

// How many of this lane's columns lie before `column`.
DEV int ordinals_before(int column) {
  column = max(column, 0);
  return column / 8 * 2 + clamp(column % 8 - lane_index() % 4 * 2, 0, 2);
}

// Hides the scores of one of the lane's rows that lie outside `columns`. Going through a bit mask
// costs about one instruction a score, where comparing with two bounds would cost three.
template <int N>
DEV void hide_outside(float (&s)[N], int half, Interval columns) {
  const int start = ordinals_before(columns.start), end = ordinals_before(columns.end);
#pragma unroll
  for (int from = 0; from < N / 2; from += 32) {
    const u32 visible = low_bits(max(end - from, 0)) & ~low_bits(max(start - from, 0));
#pragma unroll
    for (int i = 2 * from; i < 2 * from + 64 && i < N; ++i) {
      if (half_of(i) == half && !(visible & 1u << (ordinal_of(i) - from))) s[i] = minus_infinity();
    }
  }
}

// Applies the rules to the scores of the keys from `key` on. `keys` ends at the batch entry's
// count; those before its start are hidden too.
template <int N>
DEV void apply_rules(const Params& p, float (&s)[N], const Rows& rows, int key, Interval keys) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Interval visible = visible_keys(p, rows.index[half], keys.end);
    hide_outside(s, half, {max(visible.start, keys.start) - key, visible.end - key});
  }
}
