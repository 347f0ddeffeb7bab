#include "attention/fragment.cuh"

// ==== Merges results of attention over disjoint keys, each weighed by its log-sum-exp. A thread produces
// four columns of one row. A part that saw no key may hold anything, and is not read.

DEV bool is_empty(float lse) { return fabsf(lse) == -minus_infinity(); }

DEV Floats<4> load_four(const char* row, const Params& p, int column) {
  Floats<4> four = {};
  if (column >= p.width) return four;
  if (p.is_aligned) {
    struct alignas(4 * sizeof(Part)) Four {
      Part x[4];
    };
    const Four raw = load_global<Four>(row + column * sizeof(Part));
#pragma unroll
    for (int i = 0; i < 4; ++i) four.x[i] = to_float(raw.x[i]);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + i < p.width)
        four.x[i] = to_float(load_global<Part>(row + (column + i) * p.outs.column_stride));
    }
  }
  return four;
}

extern "C" __global__ void __launch_bounds__(THREADS) merge_results(const __grid_constant__ Params p) {
  await_previous_kernel();
  const i64 thread = i64(block_index()) * THREADS + thread_index();
  if (thread >= i64(p.all_rows) * p.fours) return;
  const int at = thread / p.fours, column = thread % p.fours * 4;
  const int head = at % p.heads, row = at / p.heads % p.rows, batch = at / p.heads / p.rows;
  const char *lses = p.lses.row(batch, head, row), *outs = p.outs.row(batch, head, row);
  const auto lse_of = [&](int part) { return load_global<float>(lses + p.lse_parts.offset(part)); };

  float most = minus_infinity();
  for (int part = 0; part < p.parts; ++part) most = fmaxf(most, is_empty(lse_of(part)) ? most : lse_of(part));
  float sum = 0.f;
  Floats<4> total = {};
  for (int part = 0; part < p.parts; ++part) {
    if (is_empty(lse_of(part))) continue;
    const float weight = exp2_fast((lse_of(part) - most) * LOG2_E);
    const Floats<4> values = load_four(outs + p.out_parts.offset(part), p, column);
    sum += weight;
#pragma unroll
    for (int i = 0; i < 4; ++i) total.x[i] = fmaf(weight, values.x[i], total.x[i]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) total.x[i] = sum == 0.f ? 0.f : total.x[i] / sum;
  char* out = p.out.row(batch, head, row);
  p.is_aligned ? Output<Element, true>{p.out, 0, p.width}.store_four(out, column, total)
               : Output<Element, false>{p.out, 0, p.width}.store_four(out, column, total);
  if (column == 0 && p.lse.data) store_global(p.lse.row(batch, head, row), fmaf(log2f(sum), LN_2, most));
}
