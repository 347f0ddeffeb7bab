#include "ptx/overlap.cuh"
#include "attention/gaps.cuh"
#include "attention/partials.cuh"
#include "attention/spans.cuh"

// ==== Ends a call on a cache: merges the queries whose keys were split, and fills the rows that no sequence
// has. If lengths or offsets are malformed, or the schedule is of other queries, every result becomes NaN.
//
// Each thread block checks all sequences for itself, so none waits for another. It does so, and finds its
// first rows, while the jobs still run.

constexpr u32 MALFORMED = 1, GAPS = 2;

DEV u32 findings_of(const Params& p, int batch) {
  const Sequence sequence = Sequence::at(p, batch);
  const Stretch room(p.query_offsets, batch, p.len_q);
  const bool is_malformed = room.is_malformed || !p.clamps_lengths && sequence.has_malformed_keys(p) ||
                            sequence.queries(p) > p.max_len_q || sequence.keys > p.max_len_k ||
                            sequence.queries(p) != load_global<int>(p.planned_queries + 4 * i64(batch));
  const bool has_gap = sequence.queries(p) < room.count || batch == 0 && room.first > 0 ||
                       batch == p.sequences - 1 && room.first + room.count < p.len_q;
  return is_malformed * MALFORMED | has_gap * GAPS;
}

DEV u32 findings_of_all(const Params& p) {
  u32 found = p.sequences == 0 ? GAPS : 0;
  for (int batch = thread_index(); batch < p.sequences; batch += THREADS) found |= findings_of(p, batch);
  store_shared(shared_base() + 4 * (thread_index() / 32), or_over_lanes(found));
  sync_block();
  return or_over_lanes(load_shared<u32>(shared_base() + 4 * (lane_index() % (THREADS / 32))));
}

DEV void merge_queries(const Params& p, const Tally& tally) {
  constexpr int FOURS = PART_COLUMNS / 4;
  const int threads = block_count() * THREADS, fours = tally.merged * int(p.heads) * FOURS;
  // Lanes share a row's splits only while there are threads to spare.
  int doublings = 0;
  while (!INVARIANT && doublings < 5 && 4 << doublings < tally.most_splits &&
         fours <= threads >> doublings + 1)
    ++doublings;
  const int sharers = 1 << doublings, share = lane_index() % sharers;

  for (int warp = block_index() * THREADS + thread_index() / 32 * 32; warp < fours * sharers;
       warp += threads) {
    const int four = warp + lane_index() >> doublings, row = four / FOURS, column = four % FOURS * 4;
    const int head = row % p.heads;
    const Span query = four < fours ? load_global<Span>(p.merged + sizeof(Span) * (row / p.heads)) : Span{};
    const bool is_sound = query.names_a_sequence(p) && query.splits > 1 && u32(query.index) < u32(p.len_q) &&
                          query.has_room_for(p, query.index + 1);
    const Sequence sequence = is_sound ? Sequence::at(p, query.batch) : Sequence{};
    const i64 first_part = is_sound ? query.part + (query.index * int(p.heads) + head) * query.splits : 0;
    await_previous_kernel();
    const Partial total = merge_partials(p, first_part, is_sound ? query.splits : 0, column, share, sharers);
    if (is_sound && share == 0 && query.index < sequence.queries(p))
      store_merged(p, {sequence, {head}, {query.index}}, column, total);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 3) finish_spans(const __grid_constant__ Params p) {
  see_older_results();
  const Tally tally = tally_of(p);
  const u32 found = findings_of_all(p);
  const bool is_malformed = found & MALFORMED || !tally.suits(p);
  if (!is_malformed) merge_queries(p, tally);
  await_previous_kernel();
  if (!is_malformed && !found) return;

  const float value = is_malformed ? not_a_number() : 0.f;
  for (int batch = 0; batch < (p.query_offsets ? 1 : p.sequences); ++batch) {
    for_each_gap(p, QUERIES, is_malformed, [&](int row) {
      fill_row<OUT_ALIGNED>(p.out, batch, int(p.heads), HEAD_DIM_V, row, value);
      fill_stats(p, {batch}, row, value);
    });
  }
  if (is_malformed) spoil_head_results(p);
}
