#include "attention/statistics.cuh"

// ==== Prepares each query row for backward: its statistics, and `sums_width` zeros to add its dQ to, or
// else the flags of a kernel that clears those sums itself.
//
// LANES neighbouring lanes share a row of HEADS heads, which in a packed batch share the search for its
// sequence. Thread blocks run from the last row to the first, so that L2 holds what the next kernel wants
// first.

constexpr int BLOCK_GROUPS = THREADS / LANES / 16, ELEMENTS = VECTOR / sizeof(Element);

struct alignas(VECTOR) Vector {
  Element elements[ELEMENTS];
};

// Adds this lane's part of the output's row times its gradient's.
DEV void add_deltas(const Params& p, const SequenceRow& query, int first_head, float (&deltas)[HEADS]) {
  const char* out = query.sequence.row(QUERIES, p.out, first_head, query.index);
  const char* out_grad = query.sequence.row(QUERIES, p.out_grad, first_head, query.index);
#pragma unroll(HEADS == 1 ? 2 : 1)
  for (int column = thread_index() % LANES * ELEMENTS; column < p.head_dim_v; column += LANES * ELEMENTS) {
    Vector a[HEADS], b[HEADS];
#pragma unroll
    for (int h = 0; h < HEADS; ++h) {
      a[h] = load_global<Vector>(out + h * p.out.head_stride + column * p.out.column_stride);
      b[h] = load_global<Vector>(out_grad + h * p.out_grad.head_stride + column * p.out_grad.column_stride);
    }
#pragma unroll
    for (int h = 0; h < HEADS; ++h) {
#pragma unroll
      for (int i = 0; i < ELEMENTS; ++i)
        deltas[h] = fmaf(to_float(a[h].elements[i]), to_float(b[h].elements[i]), deltas[h]);
    }
  }
}

// {% if Element == "F32" %}
// How far rounding may set delta apart from the dP of a key whose value is the output. Few rows need it, so
// one lane reads the whole row again.
DEV float noise_of_delta(const Params& p, const SequenceRow& query, int head) {
  const char* out = query.sequence.row(QUERIES, p.out, head, query.index);
  const char* out_grad = query.sequence.row(QUERIES, p.out_grad, head, query.index);
  float magnitudes = 0.f;
#pragma unroll 2
  for (int column = 0; column < p.head_dim_v; column += ELEMENTS) {
    const auto a = load_global<Vector>(out + column * p.out.column_stride);
    const auto b = load_global<Vector>(out_grad + column * p.out_grad.column_stride);
#pragma unroll
    for (int i = 0; i < ELEMENTS; ++i) magnitudes += fabsf(to_float(a.elements[i]) * to_float(b.elements[i]));
  }
  return 0x1p-20f * magnitudes;
}
// {% endif %}

// Whether a pass adds to the sums of this row's group. Short sequences may be for a kernel that needs none.
DEV bool has_sums(const Params& p, const SequenceRow& query) {
  // {% if PACKED %}
  return query.index / 16 * 16 < query.sequence.query_count && query.sequence.longer_side() >= p.shortest;
  // {% else %}
  return true;
  // {% endif %}
}

// Left to itself, the assembler spills a packed batch's search to fit one more thread block.
extern "C" __global__ void __launch_bounds__(THREADS, PACKED ? 3 : 0)
    prepare_backward(const __grid_constant__ Params p) {
  const int unit = (block_count() - 1 - block_index()) * BLOCK_GROUPS + thread_index() / LANES / 16;
  const int matrix = unit / p.stats_groups * HEADS, group_in_head = unit % p.stats_groups;
  const int batch = matrix / p.heads_divisor, first_head = matrix % p.heads_divisor;
  const int padded_row = group_in_head * 16 + thread_index() / LANES % 16;
  const auto group_of = [&](int h) { return i64(matrix + h) * int(p.stats_groups) + group_in_head; };
  await_previous_kernel();
  const SequenceRow query = SequenceRow::of_padded(p, batch, padded_row);
  const bool exists = unit < p.units && query.index < query.sequence.queries(p);
  const auto index_of = [&](int h) { return query.sequence.stats_index(p, first_head + h, query.index); };

  if (block_index() == 0 && thread_index() < p.counter_count)
    store_global(p.counters + 4 * thread_index(), 0);
  const int sums_bytes = unit < p.units && has_sums(p, query) ? 64 * p.sums_width : 0;
  for (int at = 16 * (thread_index() % (16 * LANES)); at < sums_bytes; at += 256 * LANES) {
#pragma unroll
    for (int h = 0; h < HEADS; ++h) store_global(p.sums + group_of(h) * sums_bytes + at, Words<4>{});
  }

  // Each of the first lanes finishes one head.
  static_assert(HEADS <= LANES);
  const int own = thread_index() % LANES;
  const auto pair = exists && own < HEADS ? load_global<Floats<2>>(p.stats + 8 * index_of(own)) : Floats<2>{};
  float deltas[HEADS] = {}, delta = 0.f;
  if (exists) add_deltas(p, query, first_head, deltas);
#pragma unroll
  for (int h = 0; h < HEADS; ++h) {
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) deltas[h] += shuffle_xor(deltas[h], distance);
    if (h == own) delta = deltas[h];
  }
  if (unit >= p.units || own >= HEADS) return;
  if (p.has_flags && padded_row % 16 == 0) store_global(p.flags + 4 * group_of(own), 0);
  RowStatistics stats = RowStatistics::from_forward(pair);
  if (!stats.is_empty)
    stats.of[DELTA] = delta - (p.lse_grad ? load_global<float>(p.lse_grad + 4 * index_of(own)) : 0.f);
  // {% if Element == "F32" %}
  // A small gradient of the log-sum-exp must not pass for noise.
  if (pair.x[1] == 1.f && stats.of[DELTA] == delta)
    stats.of[OFFSET] = offset_holding(noise_of_delta(p, query, first_head + own));
  // {% endif %}
  const Sequence padded = Sequence::padded(p, batch);
#pragma unroll
  for (int kind = 0; kind < 3; ++kind)
    store_global(statistic_address(p, padded, first_head + own, padded_row, Statistic(kind)), stats.of[kind]);
}
