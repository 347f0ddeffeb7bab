#include "attention/costs.cuh"

// ==== Lists the jobs of a packed batch, one for each thread, in the order of `order_sequences`.
//
// A sequence's jobs are adjacent, so that those in flight share what L2 holds. They go by sections of
// heads, and within a section from the longest tile on. The first thread block has the list's tail, and
// sorts it by cost alone, so that all SMs end together.

DEV Ordered entry_of(const Params& p, int ordered, int job) {
  int low = 0, high = ordered - 1;
#pragma unroll 1
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (load_global<Ordered>(p.order + sizeof(Ordered) * middle).first_job <= job) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return load_global<Ordered>(p.order + sizeof(Ordered) * low);
}

// How many of the tail's jobs come before this thread's. A key is a cost with the thread in its low bits.
DEV int rank_in_tail(float steps) {
  static_assert(THREADS <= 256);
  const u32 key = as_bits(steps) & ~255u | 255 - thread_index();
  store_shared(shared_base() + 4 * thread_index(), key);
  sync_block();
  int rank = 0;
#pragma unroll 8
  for (int at = 0; at < 4 * THREADS; at += 16) {
    const auto others = load_shared<Words<4>>(shared_base() + at);
#pragma unroll
    for (int i = 0; i < 4; ++i) rank += others.word[i] > key;
  }
  return rank;
}

extern "C" __global__ void __launch_bounds__(THREADS) list_jobs(const __grid_constant__ Params p) {
  await_previous_kernel();
  const Census found = census(p);
  int index = found.jobs - (block_index() + 1) * THREADS + thread_index();
  const bool exists = index >= 0;
  Job job = {};
  float steps = 0.f;
  if (exists) {
    const Ordered entry = entry_of(p, found.ordered, index);
    job.sequence = Sequence::at(p, entry.batch);
    const Tiles tiles(p, job.sequence);
    const int own = index - entry.first_job, whole = own / entry.splits;
    const int widest =
        min(max(p.section_columns / max(tiles.columns, 1), 1), p.job_heads / p.sharing) * p.sharing;
    const int first_head = whole / (tiles.count * widest) * widest,
              width = min(widest, p.job_heads - first_head);
    const int within = whole - first_head * tiles.count;
    const int tile = p.by_keys ? within / width : tiles.count - 1 - within / width;
    job.row = tile * int(p.tile_rows), job.head = first_head + within % width;
    job.split = Share{own % entry.splits, entry.splits, entry.splits > 1 ? index : 0}.word();
    steps = tiles.steps(tile) / entry.splits;
    if (index < found.parts) store_global(p.split_jobs + sizeof(Job) * index, job);
  }
  if (block_index() == 0) index = max(found.jobs - THREADS, 0) + rank_in_tail(steps);
  if (exists) store_global(p.list + sizeof(Job) * index, job);
}
