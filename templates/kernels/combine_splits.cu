#include "attention/partials.cuh"

// ==== Merges the partial results of key splits, where every row has as many.

extern "C" __global__ void __launch_bounds__(THREADS) combine_splits(const __grid_constant__ Params p) {
  constexpr int FOURS = PART_COLUMNS / 4;
  const int thread = block_index() * THREADS + thread_index();
  const int share = thread % p.sharers, four = thread / p.sharers;
  const int row = four / FOURS, column = four % FOURS * 4;
  const int splits = row < p.rows ? p.splits : 0;
  await_previous_kernel();

  const Partial total = merge_partials(p, i64(row) * splits, splits, column, share, p.sharers.value);
  if (share != 0 || row >= p.rows) return;

  const int matrix = row / p.queries;
  const SequenceRow query = SequenceRow::of(p, QUERIES, matrix / p.heads, row % p.queries);
  if (PACKED && query.index >= query.sequence.queries(p)) return;
  store_merged(p, {query.sequence, {matrix % p.heads}, {query.index}}, column, total);
}
