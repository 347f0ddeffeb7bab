#include "ptx/overlap.cuh"
#include "attention/schedule.cuh"
#include "attention/spans.cuh"
// {% if INVARIANT %}
#include "attention/stretches.cuh"
// {% endif %}

// ---- The jobs of a call on a cache: one for each tile and head of each span. Lengths are read anew here, so
// a schedule only has to be right about each sequence's number of queries.

class Jobs {
 public:
  // `first` is the job that it will be asked for first.
  DEV Jobs(const Params& p, int first) {
    prefetch(p, first);
    const Tally tally = tally_of(p);
    of_short = tally.suits(p) ? tally.short_spans * int(p.span_tiles[SHORT]) * int(p.job_heads) : 0;
    count = tally.suits(p) ? tally.long_spans * int(p.span_tiles[LONG]) * int(p.job_heads) + of_short : 0;
  }

  DEV bool has(int index) const { return index < count; }

  // It has no `parts` if it has no rows, as when the span's queries end before its tile.
  DEV Job at(const Params& p, int index) const {
    // The lists take turns, so that a prompt's arithmetic hides the loads of single steps. The shorter half
    // of those comes last, where it lets all SMs end together.
    const int of_long = count - of_short, pairs = min(of_long, of_short / 2);
    const bool is_short = index < 2 * pairs ? index % 2 : index >= of_long + pairs;
    const int own = index < 2 * pairs ? index / 2 : index - (is_short ? of_long : pairs);
    const Divisor tiles = is_short ? p.span_tiles[SHORT] : p.span_tiles[LONG];
    const int tile = own / p.job_heads;
    const Span span =
        load_global<Span>((is_short ? p.spans[SHORT] : p.spans[LONG]) + sizeof(Span) * (tile / tiles));
    if (!span.names_a_sequence(p)) return {};

    const Sequence sequence = Sequence::at(p, span.batch);
    const i64 row = ((u32(span.index) + 1ll) * int(tiles) - 1 - tile % tiles) * BLOCK_Q;
    if (row >= sequence.queries(p) * int(packed_heads(p)) || !span.has_room_for(p, sequence.queries(p)))
      return {};
    Job job = {int(row), own % p.job_heads, 0, span.part, span.splits, 0, 0, sequence};
    take_share(job, BlockRange(keys_of_tile(p, job)), span.split);
    return job;
  }

 private:
  int of_short, count;

  // Each load on the way to a job's keys needs the one before. So a warp first asks for all that it can tell:
  // the lengths, and the span that the job has if all sequences take single steps.
  static DEV void prefetch(const Params& p, int index) {
    const int batch = 32 * lane_index(), span = index / p.job_heads / p.span_tiles[SHORT];
    if (span < p.most_spans[SHORT]) prefetch_to_l1(p.spans[SHORT] + sizeof(Span) * span);
    if (p.key_lengths && batch < p.sequences) prefetch_to_l1(p.key_lengths + 4 * batch);
    if (p.query_offsets && batch < p.sequences) prefetch_to_l1(p.query_offsets + 4 * batch);
  }

  // A split that is left no block takes one past the last key, which the rules hide.
  static DEV void take_share(Job& job, BlockRange all, int split) {
    const Interval own = share_of(all, job.parts, split);
    job.first_key = own.start < own.end ? own.start : ceil_div(job.sequence.keys, BLOCK_K) * BLOCK_K;
    job.end_key = job.first_key + max(own.end - own.start, BLOCK_K);
    job.part += INVARIANT && split > 0 ? job.parts - split : split;
  }

  // {% if INVARIANT %}
  // Only a row's first stretches can be merged apart from the rest. So the first split takes those, and each
  // other takes one, from the last and longest on.
  static DEV Interval share_of(BlockRange all, int splits, int split) {
    const int start = all.start(all.count - 1), end = all.origin + BLOCK_K;
    const int last = stretch_of(all.origin), alone = min(splits - 1, last - stretch_of(start));
    if (split == 0) return {start, min(stretch_start(last - alone + 1), end)};
    if (split > alone) return {};
    return {stretch_start(last - split + 1), min(stretch_start(last - split + 2), end)};
  }
  // {% else %}
  static DEV Interval share_of(BlockRange all, int splits, int split) {
    const int each = all.count / splits, longer = all.count % splits;
    const int start = all.start(all.count - 1 - split * each - min(split, longer));
    return {start, start + (each + (split < longer)) * BLOCK_K};
  }
  // {% endif %}
};
