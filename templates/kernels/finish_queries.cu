#include "attention/query_sums.cuh"
#include "attention/sequence.cuh"

// ==== Scales and rounds the sums of dQ. A thread block takes a block of queries, from the last to the
// first, as L2 still holds the last.

extern "C" __global__ void __launch_bounds__(THREADS) finish_queries(const __grid_constant__ Params p) {
  const int block = block_count() - 1 - block_index(), matrix = block / p.row_blocks,
            warp = thread_index() / 32;
  const int row = block % p.row_blocks * BLOCK_Q + 16 * (HALVES_COLUMNS ? warp % 4 : warp);
  await_previous_kernel();
  float dq[DQ_FLOATS];
#pragma unroll
  for (int i = 0; i < DQ_FLOATS; i += 4) {
    const auto four = load_global<Floats<4>>(fragment_address(p, block, warp) + four_offset(i));
#pragma unroll
    for (int j = 0; j < 4; ++j) dq[i + j] = four.x[j];
  }
  const float factors[2] = {p.scale, p.scale};
  const Sequence sequence = Sequence::at(p, matrix / p.heads);
  const Output<Element, true> q_grad = {p.q_grad, sequence.queries(p), HEAD_DIM};
  q_grad.store_fragment(rows_of_head(sequence, matrix % p.heads, row), HALVES_COLUMNS ? warp / 4 * 64 : 0, dq,
                        factors);
}
