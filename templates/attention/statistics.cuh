#include "attention/sequence.cuh"

// ---- What backward needs of each query row. A weight is exp2((score - row_max) log2(e) + offset).
// `row_max` is 0 unless the row's scores are too large to fold it into `offset`. `delta` is the sum of each
// weight times its gradient, less the gradient of the log-sum-exp.
//
// In the workspace, every 16 rows have 16 floats of each kind, ordered so that the four columns that a
// lane has of 16 are adjacent. Each head has `stats_groups` such groups. In a packed batch, its last eight
// are zeros.

enum Statistic { OFFSET, DELTA, ROW_MAX };

constexpr int GROUP_BYTES = 3 * 64;

DEV int within_group(int row) { return row % 8 / 2 * 16 + row % 16 / 8 * 8 + row % 2 * 4; }

DEV char* statistic_address(const Params& p, const Sequence& sequence, int head, int row, Statistic kind) {
  const int group = sequence.first_block(p, head, p.stats_groups.value) + row / 16;
  return p.prepared + i64(group) * GROUP_BYTES + 64 * kind + within_group(row);
}

// How many groups of a block are the sequence's own. In a packed batch the others are a neighbour's, and may
// be NaN.
DEV int groups_from(const Params& p, const Sequence& sequence, int first_row, int rows) {
  return PACKED ? ceil_div(min(sequence.queries(p) - first_row, rows), 16) : rows / 16;
}

// {% if Element == "F32" %}
// A row whose sum is exactly 1 has all its weight on one key. That key's dP then cancels delta but for their
// rounding errors, which dK would get times the query. Such a row's offset would be 0, so it holds a bound on
// those errors instead, scaled down until it changes no weight.
constexpr float NOISE_SCALE = 0x1p-64f, LARGEST_SCALED_NOISE = 0x1p-32f;

DEV float offset_holding(float noise) { return fminf(noise * NOISE_SCALE, LARGEST_SCALED_NOISE); }

// Negative if the offset holds none.
DEV float noise_in(float offset) {
  return offset <= LARGEST_SCALED_NOISE ? offset * (1.f / NOISE_SCALE) : -1.f;
}
// {% endif %}

// The three, with no delta yet, from forward's statistics of a row.
struct RowStatistics {
  float of[3];
  bool is_empty;

  static DEV RowStatistics from_forward(Floats<2> pair) {
    const float row_max = pair.x[0], sum = pair.x[1];
    RowStatistics stats = {};
    stats.is_empty = sum == 0.f;
    if (stats.is_empty) return stats;
    const bool folded = !SAME<Element, F32> && folds(row_max);
    stats.of[ROW_MAX] = folded ? 0.f : row_max;
    stats.of[OFFSET] = -fmaf(folded ? row_max : 0.f, LOG2_E, log2f(sum));
    return stats;
  }
};
