// clang-format off
{% include "attention/schedule.cuh" %}
{% include "attention/walk.cuh" %}
// clang-format on
// ---- A backward tile's steps: its blocks, for each query head that shares its rows. With SPLIT,
// several thread blocks take them in turns, and each leaves its sums for `sum_parts`.

struct Job {
  Tile tile;
  int split, keys;
};

DEV Job job_at(const Params& p, int index) {
  const Tile tile = tile_at(p, SPLIT ? index / p.splits : index);
  return {tile, SPLIT ? index % p.splits : 0, key_count(p, tile.batch)};
}

class Steps {
 public:
  int head;  // of the queries

  DEV Steps(const Params& p, const Job& job) : index(job.split) {
    const Interval columns = columns_of_any(p, job.tile.row, TILE_ROWS, job.keys);
    const int group = BY_KEYS ? p.group : 1;
    head = job.tile.head * group;
    heads_left = columns.start < columns.end ? group : 0;
    if (done()) return;
    walk = Walk(p, {job.tile.row, head, job.tile.batch}, columns);
    settle(p, job);
  }

  DEV bool done() const { return heads_left == 0; }
  DEV Block block() const { return walk[index]; }

  DEV void advance(const Params& p, const Job& job) {
    index += SPLIT ? p.splits.value : 1;
    settle(p, job);
  }

 private:
  Walk walk;
  int index, heads_left;

  DEV void settle(const Params& p, const Job& job) {
#pragma unroll 1
    while (index >= walk.count && --heads_left > 0) {
      index -= walk.count, ++head;
      if (SCANNED) walk = Walk(p, {job.tile.row, head, job.tile.batch}, {});
    }
  }
};

// The rows of a gradient that a fragment belongs to. The sums of each split are a batch of their own.
DEV Rows gradient_rows(const Params& p, const Job& job, int row_in_tile) {
  return rows_of_head(job.split * p.batches + job.tile.batch, job.tile.head, job.tile.row + row_in_tile);
}

template <int WIDTH, bool ALIGNED>
DEV Output<Gradient, ALIGNED> gradient(const Params& p, const Tensor& tensor) {
  return {tensor, BY_KEYS ? p.len_k : p.len_q, WIDTH};
}
