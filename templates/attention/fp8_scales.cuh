#include "attention/scores.cuh"
#include "attention/stretch_sums.cuh"

// ---- What the operands of 8-bit products stand for. A tile has one scale of its scores, which is its gain
// unless a softcap needs it sooner. With QUANTISED, each stretch of Q, K and V has a scale, and K lacks its
// mean.

class Fp8Scales {
 public:
  DEV void begin_tile(const Params& p, const Rows& rows) {
    of_tile = SOFTCAP ? p.gain : p.prescale * p.gain * scale_of_head(p, rows.sequence, rows.head[0]);
    // {% if QUANTISED %}
    of_tile *= of_stretch(p.q_stretches, rows, rows.head[0], min(rows.index[0], p.len_q - 1));
    // {% endif %}
  }

  DEV void begin_stretch(const Params& p, const Rows& rows, int key) {
    // {% if QUANTISED %}
    of_keys = of_stretch(p.k_stretches, rows, rows.head[0] / p.group_k, key);
    of_values = of_stretch(p.v_stretches, rows, rows.head[0] / p.group_v, key);
    // {% endif %}
  }

  // Returns the gain, which must be positive.
  template <int N>
  DEV float apply(float (&s)[N]) const {
    const float scale = QUANTISED ? of_tile * of_keys : of_tile;
    if (QUANTISED || SOFTCAP || scale > 0x1p-80f && scale < 0x1p80f) return scale;
#pragma unroll
    for (int i = 0; i < N; ++i) s[i] *= scale;
    return 1.f;
  }

  // Values that are some times too small are as right beside weights that are that much too small.
  DEV void end_stretch(Softmax& softmax) const {
#pragma unroll
    for (int half = 0; QUANTISED && half < 2; ++half)
      softmax.row_max[half] += LN_2 * (int(as_bits(of_values) >> 23) - 127), softmax.sum[half] /= of_values;
  }

  DEV void end_tile(const Params& p, const Rows& rows, StretchSums& sums) const {
    // {% if QUANTISED %}
    if (!SINKS && !p.stats && !p.lse) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i64 index = rows.sequence.stats_index(p, rows.head[half], min(rows.index[half], p.len_q - 1));
      sums.shift(half, load_global<float>(p.mean_scores + 4 * index));
    }
    // {% endif %}
  }

 private:
  float of_tile, of_keys, of_values;

  static DEV float of_stretch(const Tensor& scales, const Rows& rows, int head, int row) {
    return load_global<float>(scales.row(rows.sequence.batch, head, stretch_of(row)));
  }
};
