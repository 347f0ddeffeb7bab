#include "attention/sequence.cuh"

// ==== Scales and rounds the sums of dQ that `warp_backward` leaves. A warp takes a group of 16 queries,
// whose sums are a fragment: 32 lanes' floats for each element.

extern "C" __global__ void __launch_bounds__(THREADS, 1) round_queries(const __grid_constant__ Params p) {
  const int group = block_index() * (THREADS / 32) + thread_index() / 32, matrix = group / p.stats_groups;
  await_previous_kernel();
  if (group >= p.groups) return;
  const SequenceRow first = SequenceRow::of_padded(p, matrix / p.heads, group % p.stats_groups * 16);
  if (first.index >= first.sequence.queries(p)) return;
  const char* sums = p.sums + i64(group) * 64 * CHUNK + 4 * lane_index();
  float dq[CHUNK / 2];
#pragma unroll
  for (int i = 0; i < CHUNK / 2; ++i) dq[i] = load_global<float>(sums + 128 * i);
  const float factors[2] = {p.scale, p.scale};
  const Output<Element, ALIGNED> q_grad = {p.q_grad, first.sequence.queries(p), HEAD_DIM};
  q_grad.store_fragment(rows_of_head(first.sequence, matrix % p.heads, first.index), 0, dq, factors);
}
