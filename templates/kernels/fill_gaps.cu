#include "attention/gaps.cuh"
#include "attention/job.cuh"

// ==== Ends a call on a packed batch. Rows that no sequence has get the results of a row that sees nothing.
// If the offsets are malformed, every result becomes NaN.

// An SM holds two thread blocks, so the assembler need not spill for the sake of more.
extern "C" __global__ void __launch_bounds__(THREADS, 2) fill_gaps(const __grid_constant__ Params p) {
  await_previous_kernel();
  const Census found = census(p);
  if (!found.is_malformed && !found.has_gaps) return;
  const float value = found.is_malformed ? not_a_number() : 0.f;

  for_each_gap(p, QUERIES, found.is_malformed, [&](int row) {
    fill_row<ALIGNED>(p.of_queries, 0, p.heads, p.query_width, row, value);
    fill_stats(p, Sequence::padded(p, 0), row, value);
  });
  // {% if BACKWARD %}
  for_each_gap(p, KEYS, found.is_malformed, [&](int row) {
    fill_row<ALIGNED>(p.k_grad, 0, p.heads_k, p.query_width, row, value);
    fill_row<ALIGNED>(p.v_grad, 0, p.heads_v, p.value_width, row, value);
  });
  // {% endif %}
  if (found.is_malformed) spoil_head_results(p);
}
