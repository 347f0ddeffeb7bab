#include "attention/block_sums.cuh"
#include "attention/spans.cuh"
// {% if INVARIANT %}
#include "attention/stretches.cuh"
// {% endif %}

// ==== Writes the schedule of a call on a cache. A sequence's keys are split until its jobs are about an even
// share of all, so only long ones are.
//
// One thread block does it all, with a counting sort. Sequences of one class, and their partial results, come
// in any order, which changes no result.

constexpr int CLASSES = 64;
// In words of shared memory. The first are for each list and class: its count of spans, and then its cursor.
constexpr int CURSORS = SUM_WORDS, PARTS = CURSORS + 2 * CLASSES, MERGED = PARTS + 1,
              SHORT_SPANS = MERGED + 1, SPLITS = SHORT_SPANS + 1;

// A sequence's work, in tiles of a usual height for its list. What the call appends is left out, as a
// schedule for several calls is made without it.
struct Load {
  int queries, end, keys, list, tile_rows;
  float tiles;

  DEV Load(const Params& p, int batch) : queries(Sequence::at(p, batch).queries(p)) {
    end = clamp(Sequence::stored_keys(p, batch), 0, p.len_k);
    keys = clamp(end - max(integer_or(p.key_starts, batch, 0), 0), queries, queries + p.reach);
    list = queries <= p.short_queries ? SHORT : LONG;
    const int usual = list == SHORT ? SHORT_ROWS : LONG_ROWS;
    const i64 rows = i64(queries) * p.group;
    tile_rows = rows < usual ? rows : usual;
    tiles = float(list == SHORT ? (rows + SHORT_ROWS - 1) / SHORT_ROWS : (rows + LONG_ROWS - 1) / LONG_ROWS);
  }

  DEV int spans() const { return ceil_div(queries, SPAN_QUERIES); }
};

// The keys of an even share, in each list. Both passes must find the same splits, so those are whole-number
// arithmetic.
struct Shares {
  int of_short, of_long;
  int tenths_added = 0;  // of a share, to a sequence's keys before they are divided by it

  DEV explicit Shares(const Params& p) {
    float own_short = 0.f, own_all = 0.f;
    for (int batch = thread_index(); batch < p.sequences; batch += THREADS) {
      const Load load(p, batch);
      own_all += load.tiles * load.keys;
      if (load.list == SHORT) own_short += load.tiles * load.keys;
    }
    const Floats<2> sums = sums_in_block({own_short, own_all});
    const float short_work = sums.x[0], work = sums.x[1];
    const bool is_mixed = work > short_work;
#pragma unroll 1
    for (int waves = 1; !is_mixed && waves <= SHORT_JOBS; ++waves) {
      if (fit(p, work, p.waves_a_tile / waves)) return;
    }
    of_short = whole(short_work * p.waves_a_tile / (is_mixed ? MIXED_JOBS : SHORT_JOBS));
    of_long = whole(work * p.waves_a_tile / LONG_JOBS);

    // A few jobs more than the SMs take at once cost a whole wave.
    const float when_rounded_down = duration(p, work);
    tenths_added = 7;
    if (duration(p, work) > when_rounded_down) tenths_added = 0;
  }

  static DEV int whole(float keys) { return int(fminf(keys, 0x1p30f)) + 1; }

  // Finds the least share that leaves no more jobs than some whole waves, if one is near an even share. That
  // takes the fewest partial results. Each warp tries one. `room_a_tile` is a tile's part of those waves.
  DEV bool fit(const Params& p, float work, float room_a_tile) {
    if (p.sequences * room_a_tile > 1.f) return false;
    const auto share = [&](int warp) { return whole(work * room_a_tile * (1.f + p.wave_growth * warp)); };
    const int warp = thread_index() / 32;
    of_short = of_long = share(warp), tenths_added = 10;
    u32 tiles = 0;
    for (int batch = lane_index(); batch < p.sequences; batch += 32) {
      const Load load(p, batch);
      tiles += u32(load.tiles) * even_splits(load);
    }
    const bool fits = sum_over_lanes(tiles) * room_a_tile < 1.001f;
    const int first = THREADS / 32 - most_in_block(fits ? THREADS / 32 - warp : 0);
    of_short = of_long = share(first), tenths_added = first < THREADS / 32 ? 10 : 0;
    return first < THREADS / 32;
  }

  // A split must also pay for its fp32 results.
  DEV int even_splits(const Load& load) const {
    const int share = load.list == SHORT ? of_short : of_long;
    const int even = (u32(load.keys) + u32(i64(share) * tenths_added / 10)) / share;
    return clamp(min(even, load.keys / max(128, 4 * load.tile_rows)), 1, 4096);
  }

  // In keys: that of the longest job, or of whole waves of average ones.
  DEV float duration(const Params& p, float work) const {
    float own_tiles = 0.f;
    int longest = 0;
    for (int batch = thread_index(); batch < p.sequences; batch += THREADS) {
      const Load load(p, batch);
      const int parts = even_splits(load);
      own_tiles += load.tiles * parts;
      if (load.queries > 0) longest = max(longest, load.keys / parts);
    }
    const float tiles = sums_in_block({own_tiles}).x[0];
    const float waves = int(fminf(tiles * p.waves_a_tile + 0.999f, 0x1p30f));
    return fmaxf(most_in_block(longest), waves * work / fmaxf(tiles, 1.f));
  }
};

// Some of a sequence's splits, each of about so many keys. They are listed together.
struct Group {
  int first, count, keys;
};

// {% if INVARIANT %}
// A sequence's first split takes an even share, and each stretch after that is a split. Where those are more
// than there is room for, each sequence gets only some times its even splits, and the first takes longer.
struct Splitter : Shares {
  int growth = 4096;

  DEV explicit Splitter(const Params& p) : Shares(p) {
    while (growth > 1 && !has_room(p)) growth = min(growth / 2, 16);
  }

  DEV int splits(const Load& load) const {
    const int even = even_splits(load), last = max(load.end, load.keys) - 1;
    const int middle_of_first = max(load.keys / even - STRETCH / 2, 0);
    const int wanted = 1 + stretch_of(last) - stretch_of(last + 1 - load.keys + middle_of_first);
    return even == 1 ? 1 : min(wanted, min(growth * even, 4096));
  }

  // The first split and those of the longest stretches, which follow it; and then the others.
  static constexpr int GROUPS = 2;
  DEV Group group(const Load& load, int index) const {
    const int count = splits(load), even = load.keys / even_splits(load);
    const int longest = clamp(stretch_of(max(load.end - 1, 0)) + 1 - SHORTER_STRETCHES, 0, count - 1);
    if (index == 0) return {0, 1 + longest, count > 1 ? max(even, 4 * STRETCH) : even};
    return {1 + longest, count - 1 - longest, 2 * STRETCH};
  }

  DEV bool has_room(const Params& p) const {
    float parts = 0.f, spans = 0.f;
    for (int batch = thread_index(); batch < p.sequences; batch += THREADS) {
      const Load load(p, batch);
      const float count = splits(load);
      if (count > 1.f) parts += count * load.queries * p.heads, spans += (count - 1.f) * load.spans();
    }
    const Floats<2> sums = sums_in_block({parts, spans});
    return sums.x[0] <= p.part_budget && sums.x[1] <= p.span_budget;
  }
};
// {% else %}
struct Splitter : Shares {
  DEV explicit Splitter(const Params& p) : Shares(p) {}

  DEV int splits(const Load& load) const { return even_splits(load); }

  static constexpr int GROUPS = 1;
  DEV Group group(const Load& load, int) const { return {0, splits(load), load.keys / splits(load)}; }
};
// {% endif %}

// Four to a doubling from 16 keys, falling. That is a float's exponent and its next two bits.
DEV u32 cursor_of(const Load& load, const Group& group) {
  const int size = int(as_bits(float(group.keys)) >> 21) - int(as_bits(16.f) >> 21);
  return word_at(CURSORS + load.list * CLASSES + CLASSES - 1 - clamp(size, 0, CLASSES - 1));
}

DEV void list_sequence(const Params& p, int batch, const Load& load, const Splitter& shares,
                       int short_spans) {
  const int splits = shares.splits(load);
  Span span = {batch, 0, 0, 0, u16(splits)};
  if (splits > 1) {
    span.part = atomic_add_shared(word_at(PARTS), load.queries * p.heads * splits);
    const int place = atomic_add_shared(word_at(MERGED), load.queries);
    for (span.index = 0; span.index < load.queries && place + span.index < p.most_merged; ++span.index)
      store_global(p.merged + sizeof(Span) * (place + span.index), span);
  }
  char* spans = load.list == SHORT ? p.spans[SHORT] : p.spans[LONG];
#pragma unroll
  for (int index = 0; index < Splitter::GROUPS; ++index) {
    const Group group = shares.group(load, index);
    const int count = load.spans() * group.count;
    const int first =
        atomic_add_shared(cursor_of(load, group), count) - (load.list == LONG ? short_spans : 0);
    // Under causality the last queries see most.
    span.index = load.spans() - 1, span.split = group.first;
    for (int at = first; at < first + count; ++at) {
      store_global(spans + sizeof(Span) * i64(at), span);
      if (++span.split == group.first + group.count) span.split = group.first, --span.index;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) list_spans(const __grid_constant__ Params p) {
  static_assert(THREADS > SPLITS);
  if (thread_index() <= SPLITS) store_shared(word_at(thread_index()), 0);
  await_previous_kernel();
  const Splitter shares(p);

  // Offsets that overlap give more spans than a list has room for, and maybe than 32 bits can count.
  float own_spans = 0.f;
  int most_splits = 1;
  for (int batch = thread_index(); batch < p.sequences; batch += THREADS) {
    const Load load(p, batch);
    const int splits = shares.splits(load);
    store_global(p.planned_queries + 4 * i64(batch), load.queries);
    own_spans += float(load.spans()) * splits, most_splits = max(most_splits, splits);
#pragma unroll
    for (int index = 0; index < Splitter::GROUPS; ++index) {
      const Group group = shares.group(load, index);
      if (load.queries > 0) atomic_add_shared(cursor_of(load, group), u32(load.spans()) * group.count);
    }
  }
  const float all_spans = sums_in_block({own_spans}).x[0];

  // The long list's cursors count on from the short list's.
  const bool has_class = thread_index() < 2 * CLASSES;
  u32 total = 0;
  const u32 first = sum_before(has_class ? load_shared<u32>(word_at(CURSORS + thread_index())) : 0, total);
  if (has_class) store_shared(word_at(CURSORS + thread_index()), first);
  if (thread_index() == CLASSES) store_shared(word_at(SHORT_SPANS), first);
  // Readers only need its power of two.
  const u32 split_bits = or_over_lanes(most_splits - 1);
  if (lane_index() == 0 && split_bits > 0) atomic_or_shared(word_at(SPLITS), split_bits);
  sync_block();

  const u32 short_spans = load_shared<u32>(word_at(SHORT_SPANS));
  Tally tally = {p.signature, int(short_spans), int(total - short_spans)};
  const bool fits = all_spans < 0x1p30f && tally.suits(p);
  for (int batch = thread_index(); fits && batch < p.sequences; batch += THREADS) {
    const Load load(p, batch);
    if (load.queries > 0) list_sequence(p, batch, load, shares, tally.short_spans);
  }
  sync_block();
  if (thread_index() > 0) return;
  tally.merged = load_shared<int>(word_at(MERGED)), tally.most_splits = load_shared<int>(word_at(SPLITS)) + 1;
  store_global(p.tally, fits ? tally : Tally{});
  store_global(p.counter, 0);
}
