#include "attention/job.cuh"

// ==== Ends a call on a packed batch. Rows that no sequence has get the results of a row that sees nothing.
// If the offsets are malformed, every result becomes NaN.
//
// A warp takes one row of all heads at a time.

DEV void fill_row(const Tensor& tensor, int heads, int width, int row, float value) {
  const Output<Element, ALIGNED> result = {tensor, 0, width};
  const int fours = ceil_div(width, 4);
  for (i64 at = lane_index(); at < i64(heads) * fours; at += 32)
    result.store_four(tensor.row(0, at / fours, row), at % fours * 4, {value, value, value, value});
}

template <class Fill>
DEV void for_each_gap(const Params& p, Axis axis, bool is_malformed, Fill fill) {
  constexpr int WARPS = THREADS / 32;
  const int rows = Sequence::padded(p, 0).count(axis);
  for (int row = block_index() * WARPS + thread_index() / 32; row < rows; row += block_count() * WARPS) {
    const SequenceRow at = is_malformed ? SequenceRow{} : SequenceRow::of(p, axis, 0, row);
    if (at.index >= at.sequence.count(axis)) fill(row);
  }
}

// An SM holds two thread blocks, so the assembler need not spill for the sake of more.
extern "C" __global__ void __launch_bounds__(THREADS, 2) fill_gaps(const __grid_constant__ Params p) {
  await_previous_kernel();
  const Census found = census(p);
  if (!found.is_malformed && !found.has_gaps) return;
  const float value = found.is_malformed ? as_float(0x7fffffff) : 0.f;

  for_each_gap(p, QUERIES, found.is_malformed, [&](int row) {
    fill_row(p.of_queries, p.heads, p.query_width, row, value);
    // {% if not BACKWARD %}
    for (int head = lane_index(); head < p.heads; head += 32) {
      const i64 index = Sequence::padded(p, 0).stats_index(p, head, row);
      if (p.stats) store_global(p.stats + 8 * index, Floats<2>{value + minus_infinity(), value});
      if (p.lse) store_global(p.lse + 4 * index, value + minus_infinity());
    }
    // {% endif %}
  });
  // {% if BACKWARD %}
  for_each_gap(p, KEYS, found.is_malformed, [&](int row) {
    fill_row(p.k_grad, p.heads_k, p.query_width, row, value);
    fill_row(p.v_grad, p.heads_v, p.value_width, row, value);
  });
  // {% endif %}
  const int thread = block_index() * THREADS + thread_index();
  for (int at = thread; found.is_malformed && at < p.head_result_count; at += block_count() * THREADS)
    store_global(p.head_results + 4 * i64(at), value);
}
