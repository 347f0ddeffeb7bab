#include "ptx/bits.cuh"
#include "attention/mask.cuh"
#include "attention/rules.cuh"
// {% if SCORE_CODE is defined %}
#include "attention/functions.cuh"
// {% endif %}

// ---- What happens to a score between Q K^T and the softmax, in every kernel. Scores stay unscaled where
// they can: their natural value is the fragment's times a positive `gain`.

// Whether something may be added to the scores.
// {% if SCORE_CODE is defined %}
constexpr bool BIASED = true;
// {% else %}
constexpr bool BIASED = ALIBI || !SAME<Mask, Bool>;
// {% endif %}

// Whether the kernel's gain has all the scales, whatever they are.
// {% if FP8 %}
constexpr bool SCALES_GAIN = true;
// {% else %}
constexpr bool SCALES_GAIN = false;
// {% endif %}

// Which scores a fragment holds. They may lie outside the sequence, on either side.
struct Coordinates {
  Rows rows;
  int column;
  int first_key;  // forward hides the keys before it

  DEV Coordinates(const Rows& own_rows, int first_column, int hidden_before = 0)
      : rows(own_rows), column(first_column), first_key(hidden_before) {}
  DEV Coordinates(const Place& place) : Coordinates(place.rows(), place.column) {}

  DEV const Sequence& sequence() const { return rows.sequence; }
  // Of element i. The head is the query's.
  DEV int head(int i) const { return rows.head[half_of(i)]; }
  DEV QueryKey position(int i) const { return query_and_key(rows.index[half_of(i)], column + column_of(i)); }
};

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

// Forward drops the rows past the last, whatever they hold.
template <int N>
DEV void apply_rules(const Params& p, float (&s)[N], const Rows& rows, int key, int first_key) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Interval visible = visible_keys(p, rows.sequence, rows.index[half]);
    hide_outside(s, half, {max(visible.start, first_key) - key, visible.end - key});
  }
}

// {% if RECOMPUTES %}
// Backward sums over rows, so it hides those.
template <int N>
DEV void apply_rules(const Params& p, float (&s)[N], const Place& place) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Interval visible = visible_columns(p, place.sequence, place.row + row_of(half));
    hide_outside(s, half, {visible.start - place.column, visible.end - place.column});
  }
}
// {% endif %}

// Leaves the scores in natural units. Each lies a constant away from its row's first, which spares a
// conversion a score.
template <int N>
DEV void add_alibi(const Params& p, float (&s)[N], float& gain, const Coordinates& at) {
  // {% if ALIBI %}
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float slope = load_global<float>(p.alibi_slopes.row(at.sequence().batch, at.head(2 * half), 0));
    const QueryKey first = at.position(2 * half);
    const int past_diagonal = first.key - diagonal_of(p, at.sequence(), first.query);
    const float distance = ROW_AXIS == QUERIES ? past_diagonal : -past_diagonal;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (half_of(i) == half)
        s[i] = fmaf(-slope, fabsf(distance + (i / 4 * 8 + i % 2)), rounded_product(s[i], gain));
    }
  }
  gain = 1.f;
  // {% endif %}
}

// {% if SCORE_CODE is defined %}
// Leaves the scores in natural units. `at_input(i, place, score)` sees what the function is given.
template <int N, class AtInput>
DEV void apply_score_function(const Params& p, float (&s)[N], float& gain, const Coordinates& at,
                              AtInput at_input) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const ScorePlace place = score_place(p, at.rows, half_of(i), at.column + column_of(i));
    const float score = rounded_product(s[i], gain);
    at_input(i, place, score);
    s[i] = score_function(p, place, score);
  }
  // A bad page makes it NaN, which the function must not be able to hide.
  gain = CACHED ? fmaf(gain, 0.f, 1.f) : 1.f;
}
// {% endif %}

// What 8-bit queries and keys are multiplied by, on the device.
DEV float scale_of_head(const Params& p, const Sequence& sequence, int head) {
  float scale = 1.f;
  // {% if K_SCALES %}
  scale = load_global<float>(p.k_scales.row(sequence.batch, head / p.group_k, 0));
  // {% endif %}
  // {% if Q_SCALES %}
  scale *= load_global<float>(p.q_scales.row(sequence.batch, head / p.group_k, 0));
  // {% endif %}
  return scale;
}

struct IgnoresInputs {
  template <class... Input>
  DEV void operator()(Input...) const {}
};

// Applies the scale, the softcap, the score function, ALiBi, the masks and the rules, and returns the gain.
// `gain` is `p.gain`, from wherever the kernel keeps it. The kernel also supplies, to be called only where
// they are needed:
//   where()           the fragment's Coordinates, or in backward its Place, which converts to them
//   apply_mask(gain)  its way to bring in the mask tensor. A bias leaves a gain of 1
//   is_edge()         whether the rules may hide some of the fragment
//   at_slope()        called while `apply_slope` can read the scores, before masks overwrite them
//   at_input(...)     as for `apply_score_function`
template <int N, class Where, class ApplyMask, class IsEdge, class AtSlope, class AtInput = IgnoresInputs>
DEV float transform_scores(const Params& p, float (&s)[N], float gain, Where where, ApplyMask apply_mask,
                           IsEdge is_edge, AtSlope at_slope, AtInput at_input = {}) {
  if constexpr (SOFTCAP || PRESCALE && !SCALES_GAIN) {
    float prescale[2] = {p.prescale, p.prescale};
    // {% if K_SCALES or Q_SCALES %}
    const Coordinates at = where();
#pragma unroll
    for (int half = 0; half < 2; ++half) prescale[half] *= scale_of_head(p, at.sequence(), at.head(2 * half));
    // {% endif %}
#pragma unroll
    for (int i = 0; i < N; ++i) {
      s[i] *= prescale[half_of(i)];
      if constexpr (SOFTCAP) s[i] = SAME<Element, F32> ? tanhf(s[i]) : tanh_fast(s[i]);
    }
  }
  at_slope();
  // {% if SCORE_CODE is defined %}
  apply_score_function(p, s, gain, where(), at_input);
  // {% endif %}
  if constexpr (ALIBI) add_alibi(p, s, gain, where());
  apply_mask(gain);
  // {% if KEEPS is defined and not KEEP_IS_MASK %}
  const Coordinates own = where();
  apply_keep(p, s, own.rows, own.column);
  // {% endif %}
  if (is_edge()) {
    const auto at = where();
    if constexpr (RECOMPUTES) {
      apply_rules(p, s, at);
    } else {
      apply_rules(p, s, at.rows, at.column, at.first_key);
    }
  }
  return gain;
}

// {% if RECOMPUTES %}
// Multiplies the transformed scores' gradient by the derivative of the softcap.
template <int N>
DEV void apply_slope(const float (&s)[N], float (&ds)[N]) {
#pragma unroll
  for (int i = 0; SOFTCAP && i < N; ++i) ds[i] *= fmaf(-s[i], s[i], 1.f);
}
// {% endif %}
