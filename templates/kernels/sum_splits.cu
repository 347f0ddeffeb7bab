#include "attention/job.cuh"

// ==== Adds up the parts of a packed batch's split tiles in a fixed order, and rounds them.
//
// There is a thread block for each part. Those of one tile share its rows, and a thread takes four columns.

DEV void sum_rows(const Params& p, const Job& job, const Tensor& parts, const Tensor& gradient, int width) {
  const Axis axis = p.by_keys ? KEYS : QUERIES;
  const Share share = Share::of(job);
  const int rows = min(job.sequence.count(axis) - job.row, p.tile_rows), fours = ceil_div(width, 4);
  const Output<Element, ALIGNED> result = {gradient, 0, width};
  for (int at = share.split * THREADS + thread_index(); at < rows * fours; at += share.splits * THREADS) {
    const int row = at / fours, column = at % fours * 4;
    Floats<4> sums = {};
#pragma unroll 4
    for (int split = 0; split < share.splits; ++split) {
      const auto terms =
          load_global<Floats<4>>(parts.row(0, share.part - share.split + split, row) + 4 * column);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.x[i] += terms.x[i];
    }
    result.store_four(job.sequence.row(axis, gradient, job.head, job.row + row), column, sums);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) sum_splits(const __grid_constant__ Params p) {
  await_previous_kernel();
  if (block_index() >= census(p).parts) return;
  const Job job = load_global<Job>(p.split_jobs + sizeof(Job) * block_index());
  sum_rows(p, job, p.qk_parts, p.qk_grad, p.qk_width);
  sum_rows(p, job, p.v_parts, p.v_grad, p.v_width);
}
