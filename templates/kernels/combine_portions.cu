#include "ptx/overlap.cuh"
#include "attention/partials.cuh"
#include "attention/portions.cuh"

// ==== Merges the partial results of the sequences that have several portions. Each slot for a further
// portion has a thread for four columns of every row, so a sequence with more to merge has more threads to
// share that.

extern "C" __global__ void __launch_bounds__(THREADS) combine_portions(const __grid_constant__ Params p) {
  constexpr int FOURS = PART_COLUMNS / 4;
  see_older_results();
  const Portion portion = Portion::in_slot(p, block_index() / p.blocks_a_slot);
  const Sequence sequence = Sequence::at(p, portion.batch);
  int doublings = 0;
  while (doublings < 5 && 4 << doublings < portion.count) ++doublings;
  const int block = (portion.index - 1) * int(p.blocks_a_slot) + block_index() % p.blocks_a_slot;
  const int thread = block * THREADS + thread_index(), sharers = 1 << doublings, share = thread & sharers - 1;
  const int four = thread >> doublings, row = max(four, 0) / FOURS, column = four % FOURS * 4;
  const int head = row / p.queries, query = row % p.queries,
            splits = portion.index > 0 && head < int(p.heads) ? portion.count : 0;
  await_previous_kernel();
  if (!any_lane(splits > 0)) return;

  const Partial total = merge_partials(p, portion.first_part(p, head, query), splits, column, share, sharers);
  if (share == 0 && splits > 0) store_merged(p, {sequence, {head}, {query}}, column, total);
}
