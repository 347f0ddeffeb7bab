#include "attention/job.cuh"

// ---- About how many steps the tiles of a packed batch take, for the kernels that list them. Here the tiling
// and the rules are parameters, so that one compile serves every call.

// A sequence's place in the list.
struct alignas(16) Ordered {
  int batch, splits, first_job;
};

class Tiles {
 public:
  const int rows, columns, count;

  // There are none if the sequence is for another kernel.
  DEV Tiles(const Params& params, const Sequence& sequence)
      : rows(sequence.count(params.by_keys ? KEYS : QUERIES)),
        columns(sequence.count(params.by_keys ? QUERIES : KEYS)),
        count(is_ours(params, sequence.longer_side())
                  ? (rows * int(params.pack) + int(params.tile_rows) - 1) / params.tile_rows
                  : 0),
        p(params) {}

  DEV float steps(int tile) const {
    const int first = tile * int(p.tile_rows) / p.pack,
              end = min((tile + 1) * int(p.tile_rows) / p.pack, rows);
    const int shift = p.bottom_right ? columns - rows : 0;
    const int seen = min(end + shift + p.reach_up, columns) - max(first + shift - p.reach_down, 0);
    return 1.f + p.walks * float((max(seen, 0) + int(p.block_columns) - 1) / p.block_columns);
  }

  DEV float most_steps() const { return fmaxf(fmaxf(steps(0), steps(count / 2)), steps(max(count - 1, 0))); }

  DEV float all_steps() const {
    return 0.25f * count * p.job_heads * (steps(0) + 2.f * steps(count / 2) + steps(max(count - 1, 0)));
  }

 private:
  const Params& p;

  static DEV bool is_ours(const Params& p, int length) { return length >= p.shortest && length <= p.longest; }
};
