#include "attention/query_sums.cuh"
#include "attention/sequence.cuh"

// ==== Scales and rounds the sums of dQ. A thread block takes a block of queries, from the last to the
// first, as L2 still holds the last.

extern "C" __global__ void __launch_bounds__(THREADS) finish_queries(const __grid_constant__ Params p) {
  const int block = block_count() - 1 - block_index(), matrix = block / p.row_blocks,
            warp = thread_index() / 32;
  const int row = block % p.row_blocks * BLOCK_Q + 16 * group_of(warp);
  await_previous_kernel();
  const SequenceRow first = SequenceRow::of_padded(p, matrix / p.heads, row);
  const Sequence& sequence = first.sequence;
  // {% if PACKED %}
  if (first.index >= sequence.query_count || sequence.longer_side() < p.shortest) return;
  // {% endif %}
  const u32 place = PACKED ? block * (BLOCK_Q / 16) : block;
  const bool is_set = !LATE_CLEAR || load_global<int>(flag_address(p, place, group_of(warp))) == CLEARED;
  float dq[DQ_FLOATS];
#pragma unroll
  for (int i = 0; i < DQ_FLOATS; i += 4) {
    const auto four = load_global<Floats<4>>(fragment_address(p, place, warp) + four_offset(i));
#pragma unroll
    for (int j = 0; j < 4; ++j) dq[i + j] = is_set ? four.x[j] : 0.f;
  }
  const float factors[2] = {p.scale, p.scale};
  const Output<Element, true> q_grad = {p.q_grad, sequence.queries(p), HEAD_DIM};
  q_grad.store_fragment(rows_of_head(sequence, matrix % p.heads, first.index),
                        HALVES_COLUMNS ? warp / 4 * 64 : 0, dq, factors);
}
