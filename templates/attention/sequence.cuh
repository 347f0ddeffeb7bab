#include "attention/fragment.cuh"

// ---- A sequence: where its queries, keys and statistics start, and how many there are. Nothing else reads
// the batch's lengths. Queries and keys are numbered from the sequence's first.

enum Axis { QUERIES, KEYS };

// {% if not PACKED %}
// It holds only what differs between sequences. The rest is read from Params, which takes no register.
struct Sequence {
  int batch, keys;

  // As if it had all the keys that it has room for. This reads no memory, so it may come before the wait
  // for the previous kernel.
  static DEV Sequence padded(const Params& p, int batch) { return {batch, p.len_k}; }

  static DEV Sequence at(const Params& p, int batch) {
    // {% if KEY_LENGTHS %}
    return {batch, clamp(load_global<int>(p.key_lengths + 4 * batch), 0, p.len_k)};
    // {% else %}
    return padded(p, batch);
    // {% endif %}
  }

  // The same sequence. A copy that came through shared memory holds registers for what Params has too.
  DEV Sequence from_params(const Params& p) const {
    // {% if KEY_LENGTHS %}
    return *this;
    // {% else %}
    return padded(p, batch);
    // {% endif %}
  }

  // Its counterpart in a result that is written in parts, each of which is `batches` entries.
  DEV Sequence in_part(int part, int batches) const { return {part * batches + batch, keys}; }

  DEV int queries(const Params& p) const { return p.len_q; }
  DEV int length(const Params& p, Axis axis) const { return axis == KEYS ? keys : queries(p); }
  // How many rows its tensors have. Those past its length may hold anything.
  DEV int capacity(const Params& p, Axis axis) const { return padded(p, batch).length(p, axis); }

  // A row of a tensor whose rows are queries or keys, for a load or for TMA.
  DEV char* row(Axis, const Tensor& tensor, int head, int index) const {
    return tensor.row(batch, head, index);
  }
  DEV Box box(Axis, int head, int index) const { return {0, index, head, batch}; }

  // A query's position among the row statistics.
  DEV i64 stats_index(const Params& p, int head, int query) const {
    return i64(batch * int(p.heads) + head) * p.len_q + query;
  }

  // Where a head starts in a workspace that pads its queries to `blocks` whole blocks.
  DEV int first_block(const Params& p, int head, int blocks) const {
    return (batch * int(p.heads) + head) * blocks;
  }
};
// {% else %}
// {% if CACHED %}
DEV int integer_or(const char* array, int index, int otherwise) {
  return array ? load_global<int>(array + 4 * i64(index)) : otherwise;
}

// A sequence's rows of a tensor: those between its offsets, or with no offsets all of its batch entry's.
struct Stretch {
  int first, count;
  bool is_malformed;

  DEV Stretch(const char* offsets, int batch, int rows) {
    const int start = integer_or(offsets, batch, 0), end = integer_or(offsets, batch + 1, rows);
    first = clamp(start, 0, rows), count = clamp(end, first, rows) - first;
    is_malformed = start < 0 || end < start || end > rows;
  }
};

// On a cache, a sequence has room for `len_k` keys. Its queries are packed, or else a batch entry. A packed
// tensor has one entry and so a batch stride of 0, which lets one kernel serve both.
// {% else %}
// In a packed batch, all sequences lie in one batch entry, of `len_q` queries and `len_k` keys.
// {% endif %}
struct Sequence {
  int batch, keys, query_count, first_query, first_key;

  // On a cache, the keys that have offsets are the new ones.
  static DEV int offset(const Params& p, Axis axis, int batch) {
    return load_global<int>((axis == KEYS ? p.key_offsets : p.query_offsets) + 4 * i64(batch));
  }

  // All rows, as one sequence.
  static DEV Sequence padded(const Params& p, int) { return {0, p.len_k, p.len_q}; }

  // It lies within the tensors, whatever the offsets hold.
  // {% if CACHED %}
  static DEV Sequence at(const Params& p, int batch) {
    const Stretch queries(p.query_offsets, batch, p.len_q);
    const int stored = min(stored_keys(p, batch), p.len_k);
    const int end = stored < 0 ? 0 : min(stored + new_keys(p, batch).count, p.len_k);
    const int start = clamp(integer_or(p.key_starts, batch, 0), 0, end);
    const int used = clamp(integer_or(p.query_lengths, batch, queries.count), 0, queries.count);
    return {batch, end - start, used, queries.first, start};
  }

  // Before the call appends any, as the caller gives it. Engines pad a batch with negative ones.
  static DEV int stored_keys(const Params& p, int batch) { return integer_or(p.key_lengths, batch, p.len_k); }
  static DEV Stretch new_keys(const Params& p, int batch) { return {p.key_offsets, batch, p.new_keys}; }

  DEV bool has_malformed_keys(const Params& p) const {
    const int stored = stored_keys(p, batch), start = integer_or(p.key_starts, batch, 0);
    const Stretch added = new_keys(p, batch);
    return added.is_malformed || stored >= 0 && (stored > p.len_k - added.count || start != first_key);
  }
  // {% else %}
  static DEV Sequence at(const Params& p, int batch) {
    const auto rows = [&](Axis axis, int tokens, const char* lengths, int& first) {
      first = clamp(offset(p, axis, batch), 0, tokens);
      const int room = clamp(offset(p, axis, batch + 1), first, tokens) - first;
      return lengths ? clamp(load_global<int>(lengths + 4 * i64(batch)), 0, room) : room;
    };
    Sequence sequence = {batch};
    sequence.query_count = rows(QUERIES, p.len_q, p.query_lengths, sequence.first_query);
    sequence.keys = rows(KEYS, p.len_k, p.key_lengths, sequence.first_key);
    return sequence;
  }
  // {% endif %}

  // The last one for which `starts_by(batch, offset)` holds, or else one with no rows.
  template <class StartsBy>
  static DEV Sequence last_that(const Params& p, Axis axis, StartsBy starts_by) {
    int low = 0, high = p.sequences;
#pragma unroll 1
    while (low < high) {
      const int middle = (low + high) / 2;
      if (starts_by(middle, offset(p, axis, middle))) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low > 0 ? at(p, low - 1) : Sequence{};
  }

  DEV Sequence from_params(const Params&) const { return *this; }

  DEV int queries(const Params&) const { return query_count; }
  DEV int length(const Params&, Axis axis) const { return count(axis); }
  DEV int capacity(const Params&, Axis axis) const { return count(axis); }
  DEV int count(Axis axis) const { return axis == KEYS ? keys : query_count; }
  DEV int longer_side() const { return max(query_count, keys); }
  DEV int first(Axis axis) const { return axis == KEYS ? first_key : first_query; }

  // {% if CACHED %}
  // Only for queries. `pages.cuh` finds the keys.
  DEV char* row(Axis, const Tensor& tensor, int head, int index) const {
    return tensor.row(batch, head, first_query + index);
  }

  DEV i64 stats_index(const Params& p, int head, int query) const {
    return i64((p.query_offsets ? 0 : batch) * int(p.heads) + head) * p.len_q + first_query + query;
  }
  // {% else %}
  DEV char* row(Axis axis, const Tensor& tensor, int head, int index) const {
    return tensor.row(0, head, first(axis) + index);
  }
  // TMA stops at the sequence's end, so it neither reads nor writes a neighbour's rows.
  DEV Box box(Axis axis, int head, int index) const {
    return {0, PACKED_MAP_ROWS - count(axis) + index, head, first(axis) + count(axis)};
  }

  DEV i64 stats_index(const Params& p, int head, int query) const {
    return i64(head) * p.len_q + first_query + query;
  }
  // {% endif %}

  // Here a workspace pads each sequence to blocks of 16 queries, for which it has one spare block.
  DEV int first_block(const Params&, int head, int blocks) const {
    return head * blocks + first_query / 16 + batch;
  }
};
// {% endif %}

// A row of the tensors, as its sequence counts it.
struct SequenceRow {
  Sequence sequence;
  int index;  // at least the sequence's length, if no sequence has that row

  static DEV SequenceRow of(const Params& p, Axis axis, int batch, int row) {
    // {% if PACKED %}
    const auto sequence = Sequence::last_that(p, axis, [&](int, int offset) { return offset <= row; });
    return within(sequence, row - sequence.first(axis));
    // {% else %}
    return {Sequence::at(p, batch), row};
    // {% endif %}
  }

  // The same for a query's place in a workspace that pads them.
  static DEV SequenceRow of_padded(const Params& p, int batch, int row) {
    // {% if PACKED %}
    const auto starts_by = [&](int index, int offset) { return offset / 16 + index <= row / 16; };
    const auto sequence = Sequence::last_that(p, QUERIES, starts_by);
    return within(sequence, row - 16 * sequence.first_block(p, 0, 0));
    // {% else %}
    return {Sequence::at(p, batch), row};
    // {% endif %}
  }

  // Malformed offsets may give a row before the sequence's first.
  static DEV SequenceRow within(const Sequence& sequence, int index) {
    return index < 0 ? SequenceRow{} : SequenceRow{sequence, index};
  }
};

// Which rows of a sequence a thread's are. An index past the last is padding.
template <int COUNT>
struct ThreadRows {
  Sequence sequence;
  int head[COUNT], index[COUNT];
  Axis axis = QUERIES;

  DEV char* address(const Tensor& tensor, int i) const {
    return sequence.row(axis, tensor, head[i], index[i]);
  }
};

// A lane's two of a fragment.
using Rows = ThreadRows<2>;

// Those of a fragment that starts at `first`.
DEV Rows rows_of_head(const Sequence& sequence, int head, int first, Axis axis = QUERIES) {
  return {sequence, {head, head}, {first + row_of(0), first + row_of(1)}, axis};
}
