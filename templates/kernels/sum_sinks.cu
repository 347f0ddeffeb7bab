#include "attention/statistics.cuh"

// ==== The gradient of the sinks. A sink is a score whose dP is 0, so each row adds -P delta.
//
// A thread block sums all rows of one head, in a fixed order.

DEV float sum_over_warp(float x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) x += shuffle_xor(x, distance);
  return x;
}

extern "C" __global__ void __launch_bounds__(THREADS) sum_sinks(const __grid_constant__ Params p) {
  const int head = block_index();
  await_previous_kernel();
  const float sink = load_global<float>(p.sinks.row(0, head, 0));

  // Sixteen neighbouring threads take a group of rows. Padding rows have a delta of 0.
  float sum = 0.f;
#pragma unroll 4
  for (int group = thread_index() / 16; group < p.groups; group += THREADS / 16) {
    const Sequence sequence = Sequence::padded(p, group / p.groups_a_head);
    const int row = group % p.groups_a_head * 16 + thread_index() % 16;
    const auto read = [&](Statistic kind) {
      return load_global<float>(statistic_address(p, sequence, head, row, kind));
    };
    const float weight = exp2_fast(fmaf(sink - read(ROW_MAX), LOG2_E, read(OFFSET))), delta = read(DELTA);
    if (delta != 0.f) sum = fmaf(-weight, delta, sum);
  }

  sum = sum_over_warp(sum);
  if (lane_index() == 0) store_shared(shared_base() + thread_index() / 32 * 4, sum);
  sync_block();
  static_assert(THREADS == 32 * 32);
  sum = sum_over_warp(load_shared<float>(shared_base() + 4 * lane_index()));
  if (thread_index() == 0) store_global(p.sinks_grad.row(0, head, 0), sum);
}
