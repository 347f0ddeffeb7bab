#include "attention/rules.cuh"

// ---- Jobs. A job is a tile of one sequence and head. With SPLIT, several jobs take a tile's blocks in
// turns. With PACKED, the query heads that share K and V count as one, and alternate in the tile's rows.

struct Job {
  int row, head;
  // {% if SPLIT is defined %}
  int split;
  // {% endif %}
  Sequence sequence;
};

// {% if SPLIT %}
DEV const Divisor& splits(const Params& p) { return p.splits; }
// {% else %}
DEV Divisor splits(const Params&) { return {1, 1, 0}; }
// {% endif %}

// ---- The schedule: which job has which index.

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

// ---- A tile's blocks: those that the rules leave, or those that the mask's list names.

class Walk {
 public:
  int count;

  Walk() = default;

  // A tile of keys has a walk for each `head` of the queries.
  DEV Walk(const Params& p, const Job& job, int head, Interval columns) {
    // {% if SCANNED %}
    list = p.lists.row(job.sequence.batch, head, job.row / TILE_ROWS);
    count = load_global<int>(list);
    // {% else %}
    const BlockRange range(columns);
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

// {% if PACKED is defined %}
// ---- A job's queries and keys, in a kernel that can pack heads.

// {% if PACKED %}
DEV const Divisor& packed_heads(const Params& p) { return p.pack; }
// {% else %}
DEV Divisor packed_heads(const Params&) { return {1, 1, 0}; }
// {% endif %}
DEV int query_of(const Params& p, int row) { return row / packed_heads(p); }
DEV int head_of(const Params& p, const Job& job, int row) {
  return job.head * packed_heads(p).value + row % packed_heads(p);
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
// {% elif RECOMPUTES %}
// ---- A backward job's steps: its blocks, for each query head that shares its rows. Each split leaves its
// sums for `sum_parts`.

class Steps {
 public:
  int head;  // of the queries

  DEV Steps(const Params& p, const Job& job) : index(job.split) {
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
    index += splits(p).value;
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

// The rows of a gradient that a fragment belongs to. The sums of each split are a batch of their own.
DEV Rows gradient_rows(const Params& p, const Job& job, int row_in_tile) {
  return rows_of_head(job.sequence.in_part(job.split, p.batches), job.head, job.row + row_in_tile, ROW_AXIS);
}

template <int WIDTH, bool ALIGNED>
DEV Output<Gradient, ALIGNED> gradient(const Params& p, const Job& job, const Tensor& tensor) {
  return {tensor, job.sequence.capacity(p, ROW_AXIS), WIDTH};
}
// {% endif %}
