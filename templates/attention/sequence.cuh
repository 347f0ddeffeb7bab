#include "attention/fragment.cuh"

// ---- A sequence: where its queries, keys and statistics start, and how many there are. Nothing else reads
// the batch's lengths. Queries and keys are numbered from the sequence's first.

enum Axis { QUERIES, KEYS };

// It holds only what differs between sequences. The rest is read from Params, which takes no register.
struct Sequence {
  int batch, keys;

  // As if it had all the keys that it has room for. This reads no memory, so it may come before the wait
  // for the previous kernel.
  static DEV Sequence padded(const Params& p, int batch) {
    // {% if KEY_LENGTHS is defined %}
    return {batch, p.len_k};
    // {% else %}
    return {batch, 0};  // this kernel has only queries
    // {% endif %}
  }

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

  // A row of a tensor whose rows are queries or keys, for a load or for the copy engine.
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
