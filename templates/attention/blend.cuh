// ---- Adding sums over different keys, each of which is relative to exp(top) of its own.

struct Blend {
  float own, theirs;

  DEV float operator()(float own_sum, float their_sum) const { return own_sum * own + their_sum * theirs; }
};

// Raises `top` to cover `their_top`. Equal tops may both be minus infinity.
DEV Blend blend_into(float& top, float their_top) {
  const float raised = fmaxf(top, their_top);
  const auto factor = [&](float from) { return from == raised ? 1.f : exp2_fast((from - raised) * LOG2_E); };
  const Blend blend = {factor(top), factor(their_top)};
  top = raised;
  return blend;
}
