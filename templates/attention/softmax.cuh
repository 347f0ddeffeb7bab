// ---- The running softmax of a warp's 16 rows. A weight is exp(score - top), where `top` is a score
// that the row has seen. It is raised only when weights would grow too large, so most blocks of
// keys need neither shuffles nor a rescaled output.
//
// A warp takes the slow paths together, but only the rows that need one change in it. So a row's bits
// depend on its own scores alone.

// The position of a query row among the row statistics.
DEV i64 stats_index(const Params& p, const Rows& rows, int half) {
  return i64(rows.batch * p.heads + rows.head[half]) * p.len_q + rows.index[half];
}

// For each of a lane's two rows, the sum of its weights in one block: of all, and of those that dropout
// keeps.
struct BlockSums {
  float all[2], kept[2];
};

struct Softmax {
  // How far a score may lie above the top. A key that dominates its row then becomes the top, and weighs
  // exactly 1, which rounding leaves as it is.
  static constexpr float HEADROOM = 2.f;

  float top[2];     // in natural units; minus infinity until the row has seen a key
  float offset[2];  // what the exponential adds: -top, in powers of two but for fp32
  float sum[2];     // of this lane's weights
  bool unsettled;   // some row's top is missing or does not fold, so every block must be observed

  DEV void reset() {
#pragma unroll
    for (int half = 0; half < 2; ++half) top[half] = minus_infinity(), offset[half] = sum[half] = 0.f;
    unsettled = true;
  }

  // Raises each top that these scores pass by more than `headroom`, and readies them for the exponential.
  // Returns whether the output must shrink by `shrink`. If it `traps`, a row with no top is not unsettled,
  // but gets an offset that overflows any weight. That needs a gain below ln 2.
  template <int N>
  DEV bool observe(float (&s)[N], float& gain, float (&shrink)[2], float headroom = HEADROOM,
                   bool traps = false) {
    float most[2] = {fmaxf(s[0], s[1]), fmaxf(s[2], s[3])};
#pragma unroll
    for (int i = 4; i < N; ++i) most[half_of(i)] = fmaxf(most[half_of(i)], s[i]);
    const auto rises = [&](int half) { return rounded_product(most[half], gain) - top[half] > headroom; };
    if (!unsettled && !any_lane(rises(0) || rises(1))) return false;

    bool unfolded = false, missing = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      most[half] = quad_max(most[half]);
      const float raised = rises(half) ? rounded_product(most[half], gain) : top[half];
      shrink[half] = top[half] == minus_infinity() ? 1.f : exp2_fast((top[half] - raised) * LOG2_E);
      sum[half] = rounded_product(sum[half], shrink[half]);
      top[half] = raised;
      offset[half] = SAME<Element, F32> ? -reference(half) : reference(half) * -LOG2_E;
      unfolded |= !SAME<Element, F32> && !folds(reference(half));
      if (traps && raised == minus_infinity()) offset[half] = 0x1.fffffep127f;
      missing |= !traps && raised == minus_infinity();
    }
    unsettled = any_lane(missing || unfolded);
    if (!SAME<Element, F32> && any_lane(unfolded)) subtract_tops(s, gain);
    return any_lane(shrink[0] != 1.f || shrink[1] != 1.f);
  }

  DEV float weight(float score, float gain, int half) const {
    if constexpr (SAME<Element, F32>)
      return exp2_fast((rounded_product(score, gain) + offset[half]) * LOG2_E);
    return exp2_fast(fmaf(score, gain * LOG2_E, offset[half]));
  }

  // Rounds the kept weights into the operand of the product with V, and leaves the scores intact.
  template <int N>
  DEV BlockSums exponentiate(const float (&s)[N], float gain, const Kept<N>& kept,
                             u32 (&weights)[N * sizeof(Element) / 4]) const {
    BlockSums sums;
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const int half = half_of(i);
      const auto add = [&](float& total, float x, float y) { total = (i < 4 ? x : total + x) + y; };
      const float first = weight(s[i], gain, half), second = weight(s[i + 1], gain, half);
      const float first_kept = kept[i] ? first : 0.f, second_kept = kept[i + 1] ? second : 0.f;
      add(sums.all[half], first, second);
      add(sums.kept[half], first_kept, second_kept);
      set_pair(weights, i, first_kept, second_kept);
    }
    return sums;
  }

  DEV void count(const BlockSums& sums) { sum[0] += sums.all[0], sum[1] += sums.all[1]; }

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

  // Leaves only the exponential itself to do. For a row whose top folds, the arithmetic stays the usual.
  template <int N>
  DEV void subtract_tops(float (&s)[N], float& gain) {
    static_assert(LN_2 * LOG2_E == 1.f);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool usual = folds(reference(half));
      const float before = usual ? 1.f : gain, after = usual ? gain * LOG2_E : LOG2_E;
      const float subtracted = usual ? 0.f : reference(half), added = usual ? offset[half] : 0.f;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (half_of(i) == half) s[i] = fmaf(rounded_product(s[i], before) - subtracted, after, added);
      }
      offset[half] = 0.f;
    }
    gain = LN_2;
  }
};
