#include "attention/statistics.cuh"

// ==== Prepares each query row for backward: its statistics, and `sums_width` zeros to add its dQ to, or
// else the flags of a kernel that clears those sums itself.
//
// LANES neighbouring lanes share a row. Thread blocks run from the last row to the first, so that L2
// holds what the next kernel wants first.

constexpr int BLOCK_ROWS = THREADS / LANES, ELEMENTS = VECTOR / sizeof(Element);

struct alignas(VECTOR) Vector {
  Element elements[ELEMENTS];
};

// This lane's part of the output's row times its gradient's.
DEV float partial_delta(const Params& p, const Sequence& sequence, int head, int row) {
  const char* out = sequence.row(QUERIES, p.out, head, row);
  const char* out_grad = sequence.row(QUERIES, p.out_grad, head, row);
  float delta = 0.f;
#pragma unroll 2
  for (int column = thread_index() % LANES * ELEMENTS; column < p.head_dim_v; column += LANES * ELEMENTS) {
    const auto a = load_global<Vector>(out + column * p.out.column_stride);
    const auto b = load_global<Vector>(out_grad + column * p.out_grad.column_stride);
#pragma unroll
    for (int i = 0; i < ELEMENTS; ++i) delta = fmaf(to_float(a.elements[i]), to_float(b.elements[i]), delta);
  }
  return delta;
}

extern "C" __global__ void __launch_bounds__(THREADS) prepare_backward(const __grid_constant__ Params p) {
  const int first_group = (block_count() - 1 - block_index()) * (BLOCK_ROWS / 16);
  const int group = first_group + thread_index() / LANES / 16, matrix = group / p.stats_groups;
  const int batch = matrix / p.heads_divisor, head = matrix % p.heads_divisor;
  const int padded_row = group % p.stats_groups * 16 + thread_index() / LANES % 16;
  await_previous_kernel();
  const SequenceRow query = SequenceRow::of_padded(p, batch, padded_row);
  const Sequence& sequence = query.sequence;
  const int row = query.index;
  const bool exists = group < p.groups && row < sequence.queries(p);
  const i64 index = sequence.stats_index(p, head, row);

  if (block_index() == 0 && thread_index() < p.counter_count)
    store_global(p.counters + 4 * thread_index(), 0);
  // {% if PACKED %}
  // Short sequences may be for a kernel that needs no sums.
  const bool has_sums =
      group < p.groups && row / 16 * 16 < sequence.query_count && sequence.longer_side() >= p.shortest;
  for (int at = 16 * (thread_index() % (16 * LANES)); has_sums && at < 64 * p.sums_width; at += 256 * LANES)
    store_global(p.sums + i64(group) * 64 * p.sums_width + at, Words<4>{});
  // {% else %}
  const int sums_bytes = min(p.groups - first_group, BLOCK_ROWS / 16) * 64 * p.sums_width;
  for (int at = 16 * thread_index(); at < sums_bytes; at += 16 * THREADS)
    store_global(p.sums + i64(first_group) * 64 * p.sums_width + at, Words<4>{});
  // {% endif %}

  const auto pair = exists ? load_global<Floats<2>>(p.stats + 8 * index) : Floats<2>{};
  float delta = exists ? partial_delta(p, sequence, head, row) : 0.f;
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) delta += shuffle_xor(delta, distance);
  if (group >= p.groups || thread_index() % LANES != 0) return;
  if (p.has_flags && padded_row % 16 == 0) store_global(p.flags + 4 * i64(group), 0);
  RowStatistics stats = RowStatistics::from_forward(pair);
  if (!stats.is_empty)
    stats.of[DELTA] = delta - (p.lse_grad ? load_global<float>(p.lse_grad + 4 * index) : 0.f);
#pragma unroll
  for (int kind = 0; kind < 3; ++kind)
    store_global(statistic_address(p, Sequence::padded(p, batch), head, padded_row, Statistic(kind)),
                 stats.of[kind]);
}
