#include "attention/sequence.cuh"

// ---- Filling the rows that no job writes. A warp takes one row of all heads at a time.

template <bool ALIGNED_FOURS>
DEV void fill_row(const Tensor& tensor, int batch, int heads, int width, int row, float value) {
  const Output<Element, ALIGNED_FOURS> result = {tensor, 0, width};
  const int fours = ceil_div(width, 4);
  for (i64 at = lane_index(); at < i64(heads) * fours; at += 32)
    result.store_four(tensor.row(batch, at / fours, row), at % fours * 4, {value, value, value, value});
}

// With a value of 0, they are those of a row that sees nothing.
DEV void fill_stats(const Params& p, const Sequence& entry, int row, float value) {
  // {% if not BACKWARD %}
  for (int head = lane_index(); head < int(p.heads); head += 32) {
    const i64 index = entry.stats_index(p, head, row);
    if (p.stats) store_global(p.stats + 8 * index, Floats<2>{value + minus_infinity(), value});
    if (p.lse) store_global(p.lse + 4 * index, value + minus_infinity());
  }
  // {% endif %}
}

// Calls `fill(row)` for the rows of one batch entry that no sequence has, or for all.
template <class Fill>
DEV void for_each_gap(const Params& p, Axis axis, bool takes_all, Fill fill) {
  constexpr int WARPS = THREADS / 32;
  const int rows = Sequence::padded(p, 0).count(axis);
  for (int row = block_index() * WARPS + thread_index() / 32; row < rows; row += block_count() * WARPS) {
    const SequenceRow at = takes_all ? SequenceRow{} : SequenceRow::of(p, axis, 0, row);
    if (at.index >= at.sequence.count(axis)) fill(row);
  }
}

DEV void spoil_head_results(const Params& p) {
  for (int at = block_index() * THREADS + thread_index(); at < p.head_result_count;
       at += block_count() * THREADS)
    store_global(p.head_results + 4 * i64(at), not_a_number());
}
