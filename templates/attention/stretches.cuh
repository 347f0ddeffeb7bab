// ---- Stretches. A row's keys may be summed in stretches that depend only on their positions. Each has a
// softmax of its own and starts from nothing, and they are merged in fp32.

// {% if FP8 %}
// Here they keep the sums short that 8-bit products add to, and a leading key from flushing far keys'
// weights.
DEV int stretch_of(int key) { return key / STRETCH; }
// {% else %}
// With INVARIANT they are merged in order, by the job that computes them or else by `finish_spans`. Short
// ones let a short sequence spread over the SMs, and long ones cost a long sequence few merges. So 2 of
// STRETCH keys come first, then 7 of twice that, and then all have four times as many.
constexpr int SHORTER_STRETCHES = 9;

DEV int stretch_of(int key) {
  return min(key / STRETCH, min(key / (2 * STRETCH) + 1, key / (4 * STRETCH) + 5));
}

DEV int stretch_start(int index) { return STRETCH * max(index, max(2 * (index - 1), 4 * (index - 5))); }
// {% endif %}
