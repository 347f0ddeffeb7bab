#include "attention/block_sums.cuh"
#include "attention/costs.cuh"

// ==== Checks the offsets of a packed batch, and orders its sequences by their longest tile, longest first.
// `list_jobs` then lists their jobs in that order.
//
// One thread block does it all, with a counting sort. Sequences of one class come in any order, which
// changes no result. Those whose tiles are split come first, so that a job's index can number its part.

constexpr int CLASSES = 64;
// In words of shared memory.
constexpr int COUNTS = SUM_WORDS, CURSORS = COUNTS + CLASSES, MALFORMED = CURSORS + CLASSES,
              GAPS = MALFORMED + 1;

template <class Count>
DEV float sum_over_sequences(const Params& p, Count count) {
  float own = 0.f, total = 0.f;
  for (int batch = thread_index(); batch < p.sequences; batch += THREADS)
    own += count(Tiles(p, Sequence::at(p, batch)));
  sum_before(own, total);
  return total;
}

DEV int splits_of(const Tiles& tiles, float most_steps) {
  return min(int(fminf(tiles.most_steps() / most_steps + 0.95f, 1e3f)), Share::MOST_SPLITS);
}

// The most steps of a job: an even share of all, unless the parts then outgrow their workspace.
DEV float step_limit(const Params& p) {
  if (p.most_parts == 0) return 0x1p100f;
  const float all_steps = sum_over_sequences(p, [](const Tiles& tiles) { return tiles.all_steps(); });
  for (float limit = fmaxf(all_steps * p.job_share, p.fewest_steps);; limit *= 1.5f) {
    const auto parts = [&](const Tiles& tiles) {
      const int splits = splits_of(tiles, limit);
      return splits > 1 ? float(splits) * tiles.count * p.job_heads : 0.f;
    };
    if (sum_over_sequences(p, parts) <= p.most_parts) return limit;
  }
}

// Three to a doubling, falling.
DEV int class_of(const Tiles& tiles, float limit) {
  return splits_of(tiles, limit) > 1 ? 0 : max(CLASSES - 1 - int(3.f * log2f(tiles.most_steps())), 1);
}

DEV void check(const Params& p, const Sequence& sequence, Axis axis, int tokens, int longest) {
  const int start = Sequence::offset(p, axis, sequence.batch);
  const int end = Sequence::offset(p, axis, sequence.batch + 1);
  if (start < 0 || end < start || end > tokens || sequence.count(axis) > longest) {
    store_shared(word_at(MALFORMED), 1);
  } else if (sequence.count(axis) < end - start || sequence.batch == 0 && start > 0 ||
             sequence.batch == p.sequences - 1 && end < tokens) {
    store_shared(word_at(GAPS), 1);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) order_sequences(const __grid_constant__ Params p) {
  if (thread_index() <= GAPS) store_shared(word_at(thread_index()), 0);
  sync_block();
  await_previous_kernel();
  const float limit = step_limit(p);

  for (int batch = thread_index(); batch < p.sequences; batch += THREADS) {
    const Sequence sequence = Sequence::at(p, batch);
    check(p, sequence, QUERIES, p.len_q, p.max_len_q);
    check(p, sequence, KEYS, p.len_k, p.max_len_k);
    const Tiles tiles(p, sequence);
    if (tiles.count > 0) atomic_add_shared(word_at(COUNTS + class_of(tiles, limit)), 1);
  }
  sync_block();
  Census found = {};
  found.is_malformed = load_shared<int>(word_at(MALFORMED));
  found.has_gaps = load_shared<int>(word_at(GAPS)) || p.sequences == 0;

  if (!found.is_malformed) {
    const bool has_class = thread_index() < CLASSES;
    const int first =
        sum_before(has_class ? load_shared<int>(word_at(COUNTS + thread_index())) : 0, found.ordered);
    if (has_class) store_shared(word_at(CURSORS + thread_index()), first);
    sync_block();
    for (int batch = thread_index(); batch < p.sequences; batch += THREADS) {
      const Tiles tiles(p, Sequence::at(p, batch));
      if (tiles.count == 0) continue;
      const int place = atomic_add_shared(word_at(CURSORS + class_of(tiles, limit)), 1);
      const int splits = max(splits_of(tiles, limit), 1);
      // For now it holds the sequence's own jobs.
      store_global(p.order + sizeof(Ordered) * place,
                   Ordered{batch, splits, tiles.count * p.job_heads * splits});
    }
    sync_block();

    const int split_sequences = load_shared<int>(word_at(COUNTS));
    for (int first = 0; first < found.ordered; first += THREADS) {
      const int place = first + thread_index();
      char* at = p.order + sizeof(Ordered) * place;
      Ordered entry = place < found.ordered ? load_global<Ordered>(at) : Ordered{};
      if (first < split_sequences) sum_before(place < split_sequences ? entry.first_job : 0, found.parts);
      entry.first_job = sum_before(entry.first_job, found.jobs);
      if (place < found.ordered) store_global(at, entry);
    }
  }
  if (thread_index() == 0) store_global(p.census, found), store_global(p.counter, 0);
}
