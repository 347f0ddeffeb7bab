// ---- A softmax that looks for maxima only in a tile's first block, and exponentiates the others on trust.
//
// A key that dominates its row then has some large weight, which the product with V takes rounded. Were
// the output divided by the unrounded sum, it would be off by that whole rounding, and backward would
// magnify that. So where a lane's weights are heavy beside its earlier ones, it notes what rounding adds
// to them. The row statistics keep the unrounded sum.

struct TrustingSoftmax : Softmax {
  // A lane's weights in one block may sum to this: each then fits its type, and the output fits fp32.
  static constexpr float SUM_LIMIT = SAME<Element, F16> ? 0x1p15f : 0x1p30f;
  // Just past the limit, so that a row which must raise its top is sure to ask for the block again.
  static constexpr float HEADROOM = SAME<Element, F16> ? 10.5f : 21.f;
  // Weights are heavy from this many times the earlier ones on. Below it, the other keys move the output
  // by more than a rounding, so that it has a rounding error of its own.
  static constexpr float HEAVY = 64.f;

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
      // A mask may hide block after block from a row, as those of an earlier document.
      const bool traps = MASKED && SAME<Mask, Bool> && gain < 0.69f;
      if (observe(s, gain, shrink, HEADROOM, traps)) {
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

  // Completes the sums that make the output, and `with_stats` those of the row statistics.
  DEV void finish(float (&normaliser)[2], bool with_stats) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float rounded_sum = quad_sum(sum[half] + surplus_of(half));
      normaliser[half] = rounded_sum == 0.f ? 0.f : 1.f / rounded_sum;
    }
    if (with_stats) sum[0] = quad_sum(sum[0]), sum[1] = quad_sum(sum[1]);
  }

 private:
  static DEV bool passes(const BlockSums& sums, float bound) {
    return any_lane(fmaxf(sums.all[0], sums.all[1]) > bound);
  }

  // Some lane of the row has the top, which weighs 1.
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
