#include "attention/fragment.cuh"

// ==== Adds up the fp32 parts of one or two results in a fixed order, and rounds them. A thread takes four
// columns. The second result's thread blocks follow the first's.

extern "C" __global__ void __launch_bounds__(THREADS) sum_parts(const __grid_constant__ Params p) {
  const int of_first = ceil_div(p.count[0], THREADS), own = block_index() >= of_first;
  const int index = (block_index() - own * of_first) * THREADS + thread_index();
  await_previous_kernel();
  if (index >= p.count[own]) return;
  Floats<4> sums = {};
#pragma unroll 8
  for (int part = 0; part < p.part_count[own]; ++part) {
    const auto terms = load_global<Floats<4>>(p.parts[own] + 16 * (i64(part) * p.count[own] + index));
#pragma unroll
    for (int i = 0; i < 4; ++i) sums.x[i] += terms.x[i];
  }
  const int row = index / p.fours[own], matrix = row / p.rows[own];
  const Output<Element, ALIGNED> result = {p.result[own], int(p.rows[own]), p.width[own]};
  char* start = p.result[own].row(matrix / p.heads[own], matrix % p.heads[own], row % p.rows[own]);
  result.store_four(start, index % p.fours[own] * 4, sums);
}
