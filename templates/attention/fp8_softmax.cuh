#include "ptx/fp8.cuh"
#include "attention/softmax.cuh"

// ---- A softmax whose weights are E4M3 numbers, from 2^-9 to 448. Like the trusting one, it looks for maxima
// only in a first block, and where a weight may saturate. The highest score that it finds weighs 32.

struct Fp8Softmax : Softmax {
  static constexpr float LIFT = 5.f * LN_2, LARGEST = 448.f;
  // Just past the largest weight, so that a row which must raise its max is sure to ask for the block again.
  static constexpr float HEADROOM = 6.11f;

  // `peak` is the largest sum of eight weights, which costs far less than the largest weight.
  struct Sums {
    float all[2], peak;
  };

  // Below zero it stands for `unsettled`.
  float alarm;

  DEV void reset() {
    Softmax::reset();
    alarm = -1.f;
  }

  DEV bool is_usual(const Sums& sums) const { return !any_lane(sums.peak > alarm); }

  template <int N>
  DEV Sums exponentiate(const float (&s)[N], float gain, const Kept<N>&, u32 (&weights)[N / 4]) const {
    Sums sums;
#pragma unroll
    for (int i = 0; i < N / 8; ++i) {
      const int half = i % 2, step = i / 2;
      float eight[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) eight[j] = weight(s[16 * step + j / 2 * 4 + 2 * half + j % 2], gain, half);
      weights[4 * step + half] = pack_e4m3(eight[0], eight[1], eight[2], eight[3]);
      weights[4 * step + 2 + half] = pack_e4m3(eight[4], eight[5], eight[6], eight[7]);
      float sum = eight[0];
#pragma unroll
      for (int j = 1; j < 8; ++j) sum += eight[j];
      sums.all[half] = step == 0 ? sum : sums.all[half] + sum;
      sums.peak = i == 0 ? sum : fmaxf(sums.peak, sum);
    }
    return sums;
  }

  DEV void count(const Sums& sums) { sum[0] += sums.all[0], sum[1] += sums.all[1]; }

  template <int N, int COLUMNS>
  DEV void settle(float (&s)[N], float gain, const Kept<N>& kept, u32 (&weights)[N / 4], float (&o)[COLUMNS],
                  Sums& sums) {
    unsettled = any_lane(alarm < 0.f);
    float shrink[2];
    if (observe(s, gain, shrink, HEADROOM, may_trap(gain), LIFT)) scale_rows(o, shrink);
    sums = exponentiate(s, gain, kept, weights);
    alarm = unsettled ? -1.f : LARGEST;
  }
};
