#include "attention/sequence.cuh"
// {% if PORTIONS %}
#include "attention/portions.cuh"
// {% endif %}

// ---- Jobs. A job is a tile of one sequence and head. With SPLIT, several jobs take a tile's blocks in
// turns. With PACKS_HEADS, query heads that share K and V count as one, and alternate in the tile's rows.

// {% if not PACKED %}
struct Job {
  int row, head;
  // {% if SPLIT is defined %}
  int split;
  // {% endif %}
  Sequence sequence;
  // {% if PORTIONS %}
  Portion portion;
  // {% endif %}
};
// {% elif CACHED %}
// Its keys are whole blocks, among which `split` is the turn of a team. If it is one of several `parts`, its
// rows' partial results start at `part`.
struct alignas(16) Job {
  int row, head, split, part, parts, first_key, end_key;
  Sequence sequence;
};
// {% else %}
// A packed batch has its jobs in a list. In backward, `split` is a Share.
struct alignas(16) Job {
  int row, head, split;
  Sequence sequence;
};

// Backward splits only the tiles of long sequences. Each of their jobs leaves its sums in a `part`.
struct Share {
  static constexpr int MOST_SPLITS = 255;
  int split, splits, part;

  static DEV Share of(const Job& job) { return {job.split & 255, job.split >> 8 & 255, job.split >> 16}; }
  DEV int word() const { return split | splits << 8 | part << 16; }
};

// What `order_sequences` finds.
struct alignas(16) Census {
  int jobs, parts, ordered;
  bool is_malformed, has_gaps;
};

DEV Census census(const Params& p) { return load_global<Census>(p.census); }
// {% endif %}
