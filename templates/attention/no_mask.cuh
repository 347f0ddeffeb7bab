// ---- This kernel has no mask tensor.

using Mask = Bool;

template <int N, bool FETCH_VALUES>
struct TensorMask {
  DEV void fetch(const Params&, Need, const Rows&, int) {}
  DEV void apply(const Params&, Need, const Rows&, int, float (&)[N], float&) const {}
};
