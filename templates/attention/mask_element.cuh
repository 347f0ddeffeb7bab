// ---- One element of a mask tensor, applied to its score.

DEV void apply_element(float& score, float, Bool attends) {
  if (!attends.bits) score = minus_infinity();
}
template <class Float>
DEV void apply_element(float& score, float gain, Float bias) {
  score = fmaf(score, gain, to_float(bias));
}
