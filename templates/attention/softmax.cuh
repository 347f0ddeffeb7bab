#include "attention/dropout.cuh"
#include "attention/fragment.cuh"
#include "attention/scores.cuh"

// ---- The running softmax of a warp's 16 rows. A weight is exp(score - row_max), where `row_max` is a
// score that the row has seen. It is raised only when weights would grow too large, so most blocks of keys
// need neither shuffles nor a rescaled output.
//
// A warp takes the slow paths together, but only the rows that need one change in it. So a row's bits
// depend on its own scores alone.

// For each of a lane's two rows, the sum of its weights in one block: of all, and of those that dropout
// keeps.
struct BlockSums {
  float all[2], kept[2];
};

struct Softmax {
  // How far a score may lie above the max. A key that dominates its row then becomes the max, and weighs
  // exactly 1, which rounding leaves as it is.
  static constexpr float HEADROOM = 2.f;
  static constexpr bool NOTES_ROUNDING = false;

  float row_max[2];  // in natural units; minus infinity until the row has seen a key
  float offset[2];   // what the exponential adds: -row_max, in powers of two but for fp32
  float sum[2];      // of this lane's weights
  bool unsettled;    // some row's max is missing or does not fold, so every block must be observed

  DEV void reset() {
#pragma unroll
    for (int half = 0; half < 2; ++half) row_max[half] = minus_infinity(), offset[half] = sum[half] = 0.f;
    unsettled = true;
  }

  // Raises each max that these scores pass by more than `headroom`, and readies them for the exponential.
  // Returns whether the output must shrink by `shrink`. If it `traps`, a row with no max is not unsettled,
  // but gets an offset that overflows any weight. A max is set `lift` below its score.
  template <int N>
  DEV bool observe(float (&s)[N], float& gain, float (&shrink)[2], float headroom = HEADROOM,
                   bool traps = false, float lift = 0.f) {
    float most[2] = {fmaxf(s[0], s[1]), fmaxf(s[2], s[3])};
#pragma unroll
    for (int i = 4; i < N; ++i) most[half_of(i)] = fmaxf(most[half_of(i)], s[i]);
    const auto rises = [&](int half) { return rounded_product(most[half], gain) - row_max[half] > headroom; };
    if (!unsettled && !any_lane(rises(0) || rises(1))) return false;

    bool unfolded = false, missing = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      most[half] = quad_max(most[half]);
      const float highest = rounded_product(most[half], gain);
      const float raised = !rises(half) ? row_max[half] : lift == 0.f ? highest : highest - lift;
      shrink[half] = row_max[half] == minus_infinity() ? 1.f : exp2_fast((row_max[half] - raised) * LOG2_E);
      sum[half] = rounded_product(sum[half], shrink[half]);
      row_max[half] = raised;
      offset[half] = SAME<Element, F32> ? -reference(half) : reference(half) * -LOG2_E;
      unfolded |= !SAME<Element, F32> && !folds(reference(half));
      if (traps && raised == minus_infinity()) offset[half] = 0x1.fffffep127f;
      missing |= !traps && raised == minus_infinity();
    }
    unsettled = any_lane(missing || unfolded);
    if (!SAME<Element, F32> && any_lane(unfolded)) subtract_maxima(s, gain);
    return any_lane(shrink[0] != 1.f || shrink[1] != 1.f);
  }

  // A mask may hide block after block from a row, as those of an earlier document. A trap needs a gain below
  // ln 2.
  static DEV bool may_trap(float gain) { return MASKED && !BIASED && gain < 0.69f; }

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
      set_pair<Element>(weights, i, first_kept, second_kept);
    }
    return sums;
  }

  DEV void count(const BlockSums& sums) { sum[0] += sums.all[0], sum[1] += sums.all[1]; }

  // The totals that `finish_rows` takes. The whole warp must ask together.
  DEV float max_of(int half) const { return row_max[half]; }
  DEV float sum_of(int half) const { return quad_sum(sum[half]); }
  DEV float exact_sum_of(int half) const { return quad_sum(sum[half]); }

 private:
  DEV float reference(int half) const { return row_max[half] == minus_infinity() ? 0.f : row_max[half]; }

  // Leaves only the exponential itself to do. For a row whose max folds, the arithmetic stays the usual.
  template <int N>
  DEV void subtract_maxima(float (&s)[N], float& gain) {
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

// {% if TRUSTING %}
// ---- A softmax that looks for maxima only in a tile's first block, and exponentiates the others on trust.
//
// A key that dominates its row then has some large weight, which the product with V takes rounded. Were
// the output divided by the unrounded sum, it would be off by that whole rounding, and backward would
// magnify that. So where a lane's weights are heavy beside its earlier ones, it notes what rounding adds
// to them. The row statistics keep the unrounded sum.

struct TrustingSoftmax : Softmax {
  // A lane's weights in one block may sum to this: each then fits its type, and the output fits fp32.
  static constexpr float SUM_LIMIT = SAME<Element, F16> ? 0x1p15f : 0x1p30f;
  // Just past the limit, so that a row which must raise its max is sure to ask for the block again.
  static constexpr float HEADROOM = SAME<Element, F16> ? 10.5f : 21.f;
  // Weights are heavy from this many times the earlier ones on. Below it, the other keys move the output
  // by more than a rounding, so that it has a rounding error of its own.
  static constexpr float HEAVY = 64.f;
  static constexpr bool NOTES_ROUNDING = true;
  using Sums = BlockSums;

  u32 surplus;  // what rounding has added to this lane's heavy weights in each row, as a pair of Bf16
  // A block that sums to no more than this is neither heavy nor past the limit. Below zero it stands for
  // `unsettled`, which spares a register.
  float alarm;

  DEV void reset() {
    Softmax::reset();
    surplus = 0, alarm = -1.f;
  }

  // Whether a block that was exponentiated on trust may be counted as it is.
  DEV bool is_usual(const BlockSums& sums) const { return !passes(sums, alarm); }

  // Makes right the weights and sums of a tile's first block, or of one that is not usual.
  template <int N, int COLUMNS>
  DEV void settle(float (&s)[N], float gain, const Kept<N>& kept, u32 (&weights)[N / 2], float (&o)[COLUMNS],
                  BlockSums& sums) {
    unsettled = any_lane(alarm < 0.f);
    // Going this way with dropout spares the usual path the sums of the kept weights.
    if (unsettled || DROPOUT || passes(sums, SUM_LIMIT)) {
      float shrink[2];
      if (observe(s, gain, shrink, HEADROOM, may_trap(gain))) {
        scale_rows(o, shrink);
        surplus = pack_pair<Bf16>(surplus_of(0) * shrink[0], surplus_of(1) * shrink[1]);
      }
      sums = exponentiate(s, gain, kept, weights);
      alarm = unsettled ? -1.f : HEAVY;
      if (!passes(sums, HEAVY)) return;
    }
    surplus = pack_pair<Bf16>(surplus_with(sums, weights, 0), surplus_with(sums, weights, 1));
    const float least = fminf(sum[0] + sums.all[0], sum[1] + sums.all[1]);
    if (!unsettled) alarm = fminf(heavy_from(least), SUM_LIMIT);
  }

  // All that a block needs, for a kernel that does not keep the slow paths out of its loop.
  template <int N, int COLUMNS>
  DEV void weigh(float (&s)[N], float gain, const Kept<N>& kept, u32 (&weights)[N / 2], float (&o)[COLUMNS]) {
    BlockSums sums = {};
    if (is_usual(sums)) sums = exponentiate(s, gain, kept, weights);
    if (!is_usual(sums)) settle(s, gain, kept, weights, o, sums);
    count(sums);
  }

  DEV float sum_of(int half) const { return quad_sum(sum[half] + surplus_of(half)); }

 private:
  static DEV bool passes(const BlockSums& sums, float bound) {
    return any_lane(fmaxf(sums.all[0], sums.all[1]) > bound);
  }

  // Some lane of the row has the max, which weighs 1.
  static DEV float heavy_from(float earlier) { return HEAVY * fmaxf(earlier, 1.f); }

  DEV float surplus_of(int half) const { return to_float(Bf16{u16(surplus >> 16 * half)}); }

  template <int WORDS>
  DEV float surplus_with(const BlockSums& sums, const u32 (&weights)[WORDS], int half) const {
    float firsts = -sums.kept[half], seconds = 0.f;
#pragma unroll
    for (int i = half; i < WORDS; i += 2) {
      firsts += to_float(Element{u16(weights[i])});
      seconds += to_float(Element{u16(weights[i] >> 16)});
    }
    return surplus_of(half) + (sums.all[half] > heavy_from(sum[half]) ? firsts + seconds : 0.f);
  }
};
// {% endif %}

// The true largest score of a lane's two rows, which `row_max` need not be. It is kept only with MAX_SCORES.
struct MaxScores {
  float most[2];

  DEV void reset() { most[0] = most[1] = minus_infinity(); }

  template <int N>
  DEV void note(const float (&s)[N], float gain) {
    if constexpr (MAX_SCORES) {
      float own[2] = {s[0], s[2]};
#pragma unroll
      for (int i = 1; i < N; ++i) own[half_of(i)] = fmaxf(own[half_of(i)], s[i]);
#pragma unroll
      for (int half = 0; half < 2; ++half) most[half] = fmaxf(most[half], own[half] * gain);
    }
  }

  // Raises the maximum of each row's head.
  DEV void store(const Params& p, const Rows& rows) const {
    // {% if MAX_SCORES %}
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float of_row = quad_max(most[half]);
      if (lane_index() % 4 == 0 && rows.index[half] < rows.sequence.queries(p) && of_row > minus_infinity())
        atomic_max_global(p.max_scores.row(rows.sequence.batch, rows.head[half], 0), of_row);
    }
    // {% endif %}
  }
};
