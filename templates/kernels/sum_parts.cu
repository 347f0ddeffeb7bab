#include "attention/fragment.cuh"

// ==== Adds up the fp32 parts of a result in a fixed order, and rounds it. A thread takes four columns.

extern "C" __global__ void __launch_bounds__(THREADS) sum_parts(const __grid_constant__ Params p) {
  const int index = block_index() * THREADS + thread_index();
  await_previous_kernel();
  if (index >= p.count) return;
  Floats<4> sums = {};
#pragma unroll 8
  for (int part = 0; part < p.part_count; ++part) {
    const auto terms = load_global<Floats<4>>(p.parts + 16 * (i64(part) * p.count + index));
#pragma unroll
    for (int i = 0; i < 4; ++i) sums.x[i] += terms.x[i];
  }
  const int row = index / p.fours, matrix = row / p.rows;
  const Output<Element, ALIGNED> result = {p.result, int(p.rows.value), p.width};
  result.store_four(p.result.row(matrix / p.heads, matrix % p.heads, row % p.rows), index % p.fours * 4,
                    sums);
}
