// ---- The running softmax of a warp's 16 rows. A weight is exp(score - top), where `top` is a score
// that the row has seen. It is raised only when weights would grow too large, so most blocks of
// keys need neither shuffles nor a rescaled output.

// The position of a query row among the row statistics.
DEV i64 stats_index(const Params& p, const Rows& rows, int half) {
  return i64(rows.batch * p.heads + rows.head[half]) * p.len_q + rows.index[half];
}

struct Softmax {
  // `observe` raises the top once a weight would pass 2^HEADROOM.
  static constexpr float HEADROOM = 8.f;
  // A lane's weights in one block may sum to this: each then fits its type, and the output fits fp32.
  static constexpr float SUM_LIMIT = SAME<Element, F16> ? 0x1p15f : 0x1p30f;
  // Past this, the rounding of `offset` shows in the weights, and in the end overflows them.
  static constexpr float HUGE_TOP = 0x1p14f;

  float top[2];     // in natural units; minus infinity until the row has seen a key
  float offset[2];  // what the exponential adds: -top in powers of two
  float sum[2];     // of this lane's weights
  bool unsettled;   // some row's top is missing or huge, so every block must be observed

  DEV void reset() {
#pragma unroll
    for (int half = 0; half < 2; ++half) top[half] = minus_infinity(), offset[half] = sum[half] = 0.f;
    unsettled = true;
  }

  // Raises the tops to cover these scores. Returns whether the output must shrink by `shrink`.
  template <int N>
  DEV bool observe(float (&s)[N], float& gain, float (&shrink)[2]) {
    float most[2] = {fmaxf(s[0], s[1]), fmaxf(s[2], s[3])};
#pragma unroll
    for (int i = 4; i < N; ++i) most[half_of(i)] = fmaxf(most[half_of(i)], s[i]);
    const float excess =
        fmaxf(fmaf(most[0], gain * LOG2_E, offset[0]), fmaf(most[1], gain * LOG2_E, offset[1]));
    if (!unsettled && !any_lane(excess > HEADROOM)) return false;

    bool huge = false, missing = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float raised = fmaxf(top[half], rounded_product(quad_max(most[half]), gain));
      shrink[half] = top[half] == minus_infinity() ? 1.f : exp2_fast((top[half] - raised) * LOG2_E);
      sum[half] *= shrink[half];
      top[half] = raised;
      offset[half] = reference(half) * -LOG2_E;
      huge |= fabsf(reference(half)) > HUGE_TOP;
      missing |= raised == minus_infinity();
    }
    unsettled = any_lane(huge || missing);
    if (any_lane(huge)) subtract_tops(s, gain);
    return any_lane(shrink[0] != 1.f || shrink[1] != 1.f);
  }

  DEV float weight(float score, float gain, int half) const {
    return exp2_fast(fmaf(score, gain * LOG2_E, offset[half]));
  }

  // Rounds the kept weights into the operand of the product with V, and leaves the scores intact. Scores
  // that were not `observed` may be too large: then it returns false, and has added nothing.
  template <int N>
  DEV bool weigh(const float (&s)[N], float gain, const Kept<N>& kept,
                 u32 (&weights)[N * sizeof(Element) / 4], bool observed) {
    float added[2];
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const int half = half_of(i);
      const float first = weight(s[i], gain, half), second = weight(s[i + 1], gain, half);
      added[half] = (i < 4 ? first : added[half] + first) + second;
      set_pair(weights, i, kept[i] ? first : 0.f, kept[i + 1] ? second : 0.f);
    }
    if (!observed && any_lane(fmaxf(added[0], added[1]) > SUM_LIMIT)) return false;
    sum[0] += added[0], sum[1] += added[1];
    return true;
  }

  // Completes the sums. `normaliser` turns the weighted values into the output: 0 for an empty row.
  DEV void finish(float (&normaliser)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sum[half] = quad_sum(sum[half]);
      normaliser[half] = sum[half] == 0.f ? 0.f : 1.f / sum[half];
    }
  }

  // After `finish`: stores one of the lane's rows at `index` of the (top, sum) pairs at `stats`.
  DEV void store(char* stats, i64 index, int half) const {
    store_global(stats + 8 * index, top[half]);
    store_global(stats + 8 * index + 4, sum[half]);
  }

  // After `finish`: stores the row statistics and the log-sum-exp, as far as the caller wants them.
  DEV void store_stats(const Params& p, const Rows& rows) const {
    if (!p.stats && !p.lse || lane_index() % 4 != 0) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (rows.index[half] >= p.len_q) continue;
      const i64 index = stats_index(p, rows, half);
      if (p.stats) store(p.stats, index, half);
      if (p.lse) store_global(p.lse + 4 * index, log_sum_exp(top[half], sum[half]));
    }
  }

 private:
  DEV float reference(int half) const { return top[half] == minus_infinity() ? 0.f : top[half]; }

  // The slow and exact way: the largest score becomes exactly 0, whatever its size.
  template <int N>
  DEV void subtract_tops(float (&s)[N], float& gain) {
#pragma unroll
    for (int i = 0; i < N; ++i) s[i] = rounded_product(s[i], gain) - reference(half_of(i));
    offset[0] = offset[1] = 0.f;
    gain = 1.f;
  }
};
