#include "attention/job.cuh"
#include "attention/rules.cuh"

// ---- The schedule: which job has which index.

// {% if SPLIT %}
DEV const Divisor& splits(const Params& p) { return p.splits; }
// {% else %}
DEV Divisor splits(const Params&) { return {1, 1, 0}; }
// {% endif %}

// {% if CACHED or PORTIONS %}
// On a cache `span_jobs.cuh` has that, and for splits by key lengths `portions.cuh`.
// {% elif PACKED %}
DEV int tile_count(const Params& p) { return census(p).jobs; }

// `list_jobs` has listed them. An index past the last gives nothing of use.
DEV Job padded_job(const Params& p, int tile, int split) {
  Job job = load_global<Job>(p.list + sizeof(Job) * min(tile, p.tiles - 1));
  if (!RECOMPUTES) job.split = split;
  return job;
}

DEV Job with_lengths(const Params&, const Job& job) { return job; }
DEV Job job_at(const Params& p, int index) { return padded_job(p, index, 0); }
// {% else %}
DEV int tile_count(const Params& p) { return p.tiles; }

// Where rows may see unequal numbers of columns, long tiles go first, so that short ones fill the last
// wave. That is done within sections of heads whose columns fit in L2 together. The first may be
// narrower, and the last, the tail, wider. This reads no memory: the sequence is a padded one.
DEV Job padded_job(const Params& p, int tile, int split) {
  int block = tile % p.row_blocks, head = tile / p.row_blocks;
  if constexpr (BOUNDED_AFTER || MASKED) {
    const int blocks = p.row_blocks.value, lead = p.lead_heads.value;
    Divisor width = head < lead ? p.lead_heads : p.section_heads;
    int first = head < lead ? 0 : head - (head - lead) % p.section_heads;
    if (BY_KEYS && head >= p.tail_start) width = p.tail_heads, first = p.tail_start;
    const int within = tile - first * blocks;
    block = BY_KEYS ? within / width : blocks - 1 - within / width;
    head = first + within % width;
  }
  // Neighbours are the heads of a batch entry, or the batch entries that share a head's mask.
  const int minor = head % p.neighbours, major = head / p.neighbours;
  Job job = {block * TILE_ROWS};
  if (MASKED && p.batch_first) {
    job.head = major, job.sequence = Sequence::padded(p, minor);
  } else {
    job.head = minor, job.sequence = Sequence::padded(p, major);
  }
  // {% if SPLIT is defined %}
  job.split = split;
  // {% endif %}
  return job;
}

DEV Job with_lengths(const Params& p, Job job) {
  job.sequence = Sequence::at(p, job.sequence.batch);
  return job;
}

DEV Job job_at(const Params& p, int index) {
  return with_lengths(p, padded_job(p, index / splits(p), index % splits(p)));
}
// {% endif %}

// ---- A tile's blocks: those that the rules leave, or those that the mask's list names.

class Walk {
 public:
  int count;

  Walk() = default;

  // A tile of keys has a walk for each `head` of the queries.
  DEV Walk(const Params& p, const Job& job, int head, Interval columns, int anchor = 0) {
    // {% if SCANNED %}
    list = p.lists.row(job.sequence.batch, head, job.row / TILE_ROWS);
    count = load_global<int>(list);
    // {% else %}
    const BlockRange range(columns, anchor);
    origin = range.origin, count = range.count;
    // {% endif %}
  }

  DEV Block operator[](int index) const {
    if constexpr (SCANNED) return {load_global<u32>(list + 4 + 4 * index)};
    return {u32(BlockRange::start(origin, index)) | (MASKED ? VALUES : NOTHING)};
  }

 private:
  const char* list;
  int origin;
};

// {% if PACKS_HEADS is defined %}
// ---- A job's queries and keys, in a kernel that can pack heads.

// {% if PACK is defined %}
DEV Divisor packed_heads(const Params&) { return {PACK, 16 / PACK, 4}; }
// {% elif PACKS_HEADS %}
DEV const Divisor& packed_heads(const Params& p) { return p.pack; }
// {% else %}
DEV Divisor packed_heads(const Params&) { return {1, 1, 0}; }
// {% endif %}
DEV int query_of(const Params& p, int row) { return PACKS_HEADS ? row / packed_heads(p) : row; }
DEV int head_of(const Params& p, const Job& job, int row) {
  return PACKS_HEADS ? job.head * packed_heads(p).value + row % packed_heads(p) : job.head;
}

// Those of a fragment that starts at `first_row`.
DEV Rows rows_from(const Params& p, const Job& job, int first_row) {
  const int upper = first_row + row_of(0), lower = first_row + row_of(1);
  return {job.sequence,
          {head_of(p, job, upper), head_of(p, job, lower)},
          {query_of(p, upper), query_of(p, lower)}};
}

DEV Interval keys_of_tile(const Params& p, const Job& job) {
  const int last = min(query_of(p, job.row + BLOCK_Q - 1), job.sequence.queries(p) - 1);
  return keys_of_any(p, job.sequence, query_of(p, job.row), last);
}

// {% if CACHED %}
DEV Interval keys_of_job(const Params&, const Job& job) { return {job.first_key, job.end_key}; }
// {% else %}
DEV Interval keys_of_job(const Params& p, const Job& job) { return keys_of_tile(p, job); }
// {% endif %}
// {% elif RECOMPUTES %}
// ---- A backward job's steps: its blocks, for each query head that shares its rows. Each split leaves its
// sums for `sum_parts`, or in a packed batch for `sum_splits`.

// {% if PACKED %}
DEV int job_count(const Params& p) { return tile_count(p); }
DEV int split_of(const Job& job) { return SPLIT ? Share::of(job).split : 0; }
DEV int splits_of(const Params&, const Job& job) { return SPLIT ? Share::of(job).splits : 1; }
DEV bool leaves_part(const Params& p, const Job& job) { return splits_of(p, job) > 1; }
// {% else %}
DEV int job_count(const Params& p) { return p.jobs; }
DEV int split_of(const Job& job) { return job.split; }
DEV int splits_of(const Params& p, const Job&) { return splits(p).value; }
// {% if ANY_SPLITS is defined %}
DEV bool leaves_part(const Params& p, const Job&) { return p.splits.value > 1; }
// {% else %}
DEV bool leaves_part(const Params&, const Job&) { return SPLIT; }
// {% endif %}
// {% endif %}

// One head after another, as each may have a list of its own.
class Steps {
 public:
  int head;  // of the queries

  DEV Steps(const Params& p, const Job& job) : index(split_of(job)) {
    const Interval columns = columns_of_any(p, job.sequence, job.row, TILE_ROWS);
    const int group = BY_KEYS ? p.group : 1;
    head = job.head * group;
    heads_left = columns.start < columns.end ? group : 0;
    if (done()) return;
    walk = Walk(p, job, head, columns);
    settle(p, job);
  }

  DEV bool done() const { return heads_left == 0; }
  DEV Block block() const { return walk[index]; }

  DEV void advance(const Params& p, const Job& job) {
    index += splits_of(p, job);
    settle(p, job);
  }

 private:
  Walk walk;
  int index, heads_left;

  DEV void settle(const Params& p, const Job& job) {
#pragma unroll 1
    while (index >= walk.count && --heads_left > 0) {
      index -= walk.count, ++head;
      if (SCANNED) walk = Walk(p, job, head, {});
    }
  }
};

// Calls `store(output, rows)` with where a fragment of a gradient belongs: there, or among its `parts`.
template <int WIDTH, class Store>
DEV void with_destination(const Params& p, const Job& job, const Tensor& gradient, const Tensor& parts,
                          int row_in_tile, Store store) {
  const int height = job.sequence.capacity(p, ROW_AXIS), row = job.row + row_in_tile;
  if (!leaves_part(p, job)) {
    store(Output<Element, ALIGNED>{gradient, height, WIDTH},
          rows_of_head(job.sequence, job.head, row, ROW_AXIS));
    return;
  }
  // {% if SPLIT and PACKED %}
  // A part is a tile, and takes the place of a head.
  store(Output<F32, true>{parts, height - job.row, WIDTH},
        rows_of_head({}, Share::of(job).part, row_in_tile));
  // {% elif SPLIT %}
  // The sums of each split are a batch of their own.
  store(Output<F32, true>{parts, height, WIDTH},
        rows_of_head(job.sequence.in_part(job.split, p.batches), job.head, row, ROW_AXIS));
  // {% endif %}
}
// {% endif %}
