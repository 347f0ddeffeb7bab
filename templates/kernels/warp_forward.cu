#include "attention/dropout.cuh"
#include "attention/finish.cuh"
#include "attention/products.cuh"
#include "attention/schedule.cuh"
#include "attention/scores.cuh"
#include "attention/softmax.cuh"
// {% if CACHED %}
#include "attention/pages.cuh"
#include "attention/span_jobs.cuh"
// {% endif %}
// {% if INVARIANT %}
#include "attention/stretch_sums.cuh"
// {% endif %}

// ==== Attention forward on warp products, from sm_80 on: the portable and decode families.
//
// Notation: S = Q K^T are the scores, P their weights, O += P V the output. A tile is BLOCK_Q rows;
// a block is BLOCK_K keys. With PACKS_HEADS, the rows of heads that share K and V alternate in one tile.
//
// Roles: a thread block is a few teams, each with its own shared memory. A team computes a slice of
// the output columns of one tile, over every `splits`-th block. Each of its warps owns ROW_TILES
// fragments of 16 rows by SLICE columns. With two DIM_SPLITS, a pair of warps shares those rows: each
// takes half of every piece, and they add up their scores. Without SPLIT, teams take different
// tiles. With it, they take splits of one and merge them; if the tile has further thread blocks,
// each leaves a partial result for `combine_splits`, with key lengths for `combine_portions`, or on a cache
// for `finish_spans`.
//
// Protocol: Q stays in shared memory. A block arrives as pieces: CHUNKS column ranges of K, then the
// slice of V. Pieces pass through a ring of STAGES slots, one group of copies each. The team's one
// barrier a piece says both that this piece has landed and that the slot before it is free. With LATENT,
// a block is one piece whose rows are V's and then K's, and Q's rows likewise start with their latent part.
//
// With INVARIANT it gives the bits of `hopper_forward`: it has that kernel's blocks, order and softmax, and
// on sm_90 both kinds of product round alike.

constexpr int PIECES = LATENT ? 1 : CHUNKS + 1, WARP_ROWS = 16 * ROW_TILES;
constexpr int TEAMS = THREADS / TEAM_THREADS, WARPS = TEAM_THREADS / 32;
constexpr int TEAM_CHUNK = DIM_SPLITS * CHUNK, TEAM_SLICE = DIM_SPLITS * SLICE;
// Where no memory says what to load, that is worked out while the kernel before still runs.
constexpr bool WAITS_LATE = !KEY_LENGTHS && !SCANNED && !PACKED;

// {% if PORTIONS %}
DEV int splits_of(const Params&, const Job& job) { return TEAMS * job.portion.count; }
// {% else %}
DEV Divisor splits_of(const Params& p, const Job&) { return splits(p); }
// {% endif %}

class Pipeline {
 public:
  const int first_column;  // of the team's slice
  const int blocks;        // of the job's split
  const u32 q_at;
  bool has_bad_page = false;  // among the blocks so far

  DEV Pipeline(const Params& params, const Job& own_job, const Walk& tile_walk, int column, int own_team)
      : first_column(column),
        blocks((tile_walk.count - own_job.split + int(splits_of(params, own_job)) - 1) /
               splits_of(params, own_job)),
        q_at(shared_base() + own_team * TEAM_BYTES),
        p(params),
        job(own_job),
        walk(tile_walk),
        team(own_team) {
    const int head = head_of(p, job, 0);
    // {% if CACHED %}
    if (blocks > 0) upcoming.look_up(p, job.sequence, block(0).start());
    // {% else %}
    k = job.sequence.row(KEYS, p.k, head / p.group_k, 0);
    v = job.sequence.row(KEYS, p.v, head / p.group_v, 0) + first_column * p.v.column_stride;
    // {% endif %}
    q = job.sequence.row(QUERIES, p.q, head, 0);
    if constexpr (WAITS_LATE) {
      // These also keep the assembler from moving the wait up.
      prefetch_line(q), prefetch_line(k), prefetch_line(v);
      await_previous_kernel();
    }
    if (blocks > 0) load_q();
#pragma unroll
    for (int i = 0; i < STAGES - 1; ++i) start(i / PIECES, i % PIECES, i);
  }

  DEV Block block(int index) const {
    return walk[INVARIANT ? blocks - 1 - index : job.split + index * int(splits_of(p, job))];
  }

  // Waits for a piece, which must be the next, and returns its address.
  DEV u32 receive(int index, int piece) {
    await_copies<STAGES - 2>();
    sync_team();
    const int ahead = piece + STAGES - 1, current = slot;
    start(index + ahead / PIECES, ahead % PIECES, current == 0 ? STAGES - 1 : current - 1);
    slot = current == STAGES - 1 ? 0 : current + 1;
    return slot_address(current);
  }

  // Partners may then read what each other stored before.
  DEV u32 receive_values(int index) {
    if constexpr (!LATENT) return receive(index, CHUNKS);
    if (DIM_SPLITS > 1) sync_team();
    return slot_address(slot == 0 ? STAGES - 1 : slot - 1);
  }

 private:
  const Params& p;
  const Job& job;
  const Walk& walk;
  const int team;
  const char *q, *k, *v;
  int slot = 0;

  DEV u32 slot_address(int index) const { return q_at + RING_AT + index * SLOT_BYTES; }

  DEV void sync_team() const {
    if constexpr (TEAM_THREADS == 32) {
      sync_warp();
    } else if constexpr (TEAM_THREADS == THREADS) {
      sync_block();
    } else {
      sync_named(1 + team, TEAM_THREADS);
    }
  }

  DEV void load_q() const {
    // {% if LATENT %}
    const char* latent = job.sequence.row(QUERIES, p.q_latent, head_of(p, job, 0), 0);
    load_queries<TEAM_SLICE>(q_at, p.q_latent, latent, HEAD_DIM_V);
    load_queries<TEAM_CHUNK - TEAM_SLICE>(q_at + TEAM_SLICE * sizeof(Element), p.q, q, HEAD_DIM);
    // {% else %}
    load_queries<CHUNKS * TEAM_CHUNK>(q_at, p.q, q, HEAD_DIM);
    // {% endif %}
  }

  template <int COLUMNS>
  DEV void load_queries(u32 to, const Tensor& tensor, const char* first, int columns) const {
    const auto row_at = [&](int row) {
      const int query = query_of(p, job.row + row);
      const int head = (job.row + row) % packed_heads(p);
      return SourceRow{first + head * tensor.head_stride + query * tensor.row_stride,
                       query < job.sequence.queries(p)};
    };
    // {% if FP8_Q %}
#pragma unroll 4
    for (int pair = thread_index() % TEAM_THREADS; pair < BLOCK_Q * COLUMNS / 2; pair += TEAM_THREADS) {
      const int row = pair / (COLUMNS / 2), column = pair % (COLUMNS / 2) * 2;
      const SourceRow source = row_at(row);
      const auto byte = [&](int at) {
        return load_global_if<1>(source.start + at * tensor.column_stride, source.exists && at < columns)
            .word[0];
      };
      store_shared(to + row * Q_PITCH + 2 * column, widen<0, 1>(byte(column) | byte(column + 1) << 8));
    }
    // {% else %}
    copy_tile<Element, Q_VECTOR, BLOCK_Q, COLUMNS, Q_PITCH>(to, row_at, columns, tensor.column_stride);
    // {% endif %}
  }

  // Past the last block the group stays empty, which keeps the count of groups in step.
  // {% if CACHED %}
  DEV void start(int index, int piece, int into) {
    if (index < blocks) {
      if (piece == 0) {
        places = upcoming;
        if (index + 1 < blocks) upcoming.look_up(p, job.sequence, block(index + 1).start());
        has_bad_page |= places.has_bad_page(p);
      }
      const u32 to = slot_address(into);
      if constexpr (LATENT) {
        load_keys<TEAM_SLICE>(to, p.v, p.group_v, 0, HEAD_DIM_V);
        load_keys<TEAM_CHUNK - LATENT * TEAM_SLICE>(to + TEAM_SLICE * sizeof(KvElement), p.k, p.group_k, 0,
                                                    HEAD_DIM);
      } else if (piece < CHUNKS) {
        load_keys<TEAM_CHUNK>(to, p.k, p.group_k, piece * TEAM_CHUNK, HEAD_DIM);
      } else {
        load_keys<TEAM_SLICE>(to, p.v, p.group_v, first_column, HEAD_DIM_V);
      }
    }
    commit_copies();
  }

  template <int COLUMNS>
  DEV void load_keys(u32 to, const Tensor& tensor, const Divisor& group, int column, int width) const {
    const auto rows = places.in(p, tensor, head_of(p, job, 0) / group);
    const auto row_at = [&](int row) {
      const char* start = rows[row];
      return SourceRow{start + column * tensor.column_stride, start != nullptr};
    };
    copy_tile<KvElement, KV_VECTOR, BLOCK_K, COLUMNS, KV_PITCH>(to, row_at, width - column,
                                                                tensor.column_stride);
  }

  // The table is asked a block ahead.
  KeyPlaces<BLOCK_K> places, upcoming;
  // {% else %}
  DEV void start(int index, int piece, int into) const {
    if (index < blocks) {
      const int key = block(index).start();
      if (piece < CHUNKS) {
        const int column = piece * TEAM_CHUNK;
        load_keys<TEAM_CHUNK>(into, p.k, k + column * p.k.column_stride, key, HEAD_DIM - column);
      } else {
        load_keys<TEAM_SLICE>(into, p.v, v, key, HEAD_DIM_V - first_column);
      }
    }
    commit_copies();
  }

  template <int COLUMNS>
  DEV void load_keys(int into, const Tensor& tensor, const char* head, int key, int columns) const {
    // Counting from the block's start makes each address an addition, which a split's lone warp feels.
    // It also takes more registers than the widest portable tiles have left.
    const int origin = SPLIT ? key : 0;
    const char* first = head + origin * tensor.row_stride;
    const auto row_at = [&](int row) {
      const int index = key - origin + row;
      return SourceRow{first + index * tensor.row_stride, index < job.sequence.keys - origin};
    };
    copy_tile<KvElement, KV_VECTOR, BLOCK_K, COLUMNS, KV_PITCH>(slot_address(into), row_at, columns,
                                                                tensor.column_stride);
  }
  // {% endif %}
};

// {% if not CACHED %}
// Asks L2 for the first blocks of a split while the kernel before still runs, so that memory stays busy
// between the two. That is harmless whatever that kernel writes.
DEV void prefetch_blocks(const Params& p, const Job& job) {
  const Walk walk(p, job, job.head, keys_of_tile(p, job));
  const int head = head_of(p, job, 0);
#pragma unroll 1
  for (int row = thread_index() % TEAM_THREADS; row < p.prefetch_keys; row += TEAM_THREADS) {
    const int index = job.split + row / BLOCK_K * p.splits.value, key = walk[index].start() + row % BLOCK_K;
    if (index >= walk.count || key >= job.sequence.keys) continue;
    prefetch(job.sequence.row(KEYS, p.k, head / p.group_k, key), HEAD_DIM * sizeof(KvElement));
    prefetch(job.sequence.row(KEYS, p.v, head / p.group_v, key), HEAD_DIM_V * sizeof(KvElement));
  }
}
// {% endif %}

using Out = Output<Element, OUT_ALIGNED>;

template <class Totals>
DEV void store_output(const Params& p, int first_column, const Rows& rows, const float (&o)[SLICE / 2],
                      const Totals& totals) {
  float normaliser[2];
  finish_rows(p, rows, totals, first_column == 0, normaliser);
  const Out out = {p.out, rows.sequence.queries(p), HEAD_DIM_V};
  if constexpr (INTERLEAVED_OUTPUT) {
    out.store_interleaved(rows, first_column, o, normaliser);
  } else {
    out.store_fragment(rows, first_column, o, normaliser);
  }
}

// {% if INVARIANT %}
DEV void store_partial(const Params& p, const Job& job, int first_column, const Rows& rows,
                       const float (&o)[SLICE / 2], const StretchSums& totals) {
  // {% if CACHED %}
  float factor[2];
  if (first_column == 0) leave_partial_stats(p, job, rows, totals, factor);
  leave_partial_values(p, job, rows, first_column, o, {1.f, 1.f});
  // {% endif %}
}
// {% else %}
// For each row and thread block: its max and sum, and its weighted values in fp32.
DEV void store_partial(const Params& p, const Job& job, int first_column, const Rows& rows,
                       const float (&o)[SLICE / 2], const Softmax& softmax) {
  const float sum[2] = {softmax.sum_of(0), softmax.sum_of(1)};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (rows.index[half] >= job.sequence.queries(p)) continue;
    // {% if CACHED %}
    const i64 index = partial_index(p, job, rows, half);
    // {% elif PORTIONS %}
    const i64 index = job.portion.first_part(p, rows.head[half], rows.index[half]) + job.portion.index;
    // {% else %}
    const i64 index =
        job.sequence.stats_index(p, rows.head[half], rows.index[half]) * (p.splits.value / TEAMS) +
        job.split / TEAMS;
    // {% endif %}
    if (first_column == 0 && lane_index() % 4 == 0)
      store_stats(p.partial_stats, index, softmax.max_of(half), sum[half]);
    char* row = p.partials + 4 * (index * PART_COLUMNS + first_column);
    if constexpr (INTERLEAVED_OUTPUT) {
#pragma unroll
      for (int step = 0; step < SLICE / 16; ++step)
        store_global(row + 64 * step + lane_index() % 4 * 16, Out::interleaved_four(o, step, half, 1.f));
    } else {
#pragma unroll
      for (int i = 2 * half; i < SLICE / 2; i += 4)
        store_global(row + 4 * column_of(i), Words<2>{as_bits(o[i]), as_bits(o[i + 1])});
    }
  }
}
// {% endif %}

// Leaves the first team with the result of all. Each thread of another team hands its registers, four
// at a time, to the thread in its place; by then the team's shared memory is free for that.
DEV void merge_teams(float (&o)[SLICE / 2], Softmax& softmax) {
  const auto address = [](int team, int index) {
    return shared_base() + team * TEAM_BYTES + 16 * (index * TEAM_THREADS + thread_index() % TEAM_THREADS);
  };
  const int own_team = thread_index() / TEAM_THREADS;
  sync_block();
  if (own_team > 0) {
    store_shared(address(own_team, 0),
                 Floats<4>{softmax.row_max[0], softmax.row_max[1], softmax.sum[0], softmax.sum[1]});
#pragma unroll
    for (int i = 0; i < SLICE / 2; i += 4)
      store_shared(address(own_team, 1 + i / 4), Floats<4>{o[i], o[i + 1], o[i + 2], o[i + 3]});
  }
  sync_block();
  if (own_team > 0) return;
#pragma unroll 1
  for (int team = 1; team < TEAMS; ++team) {
    const Floats<4> stats = load_shared<Floats<4>>(address(team, 0));
    Blend blends[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      blends[half] = blend_into(softmax.row_max[half], stats.x[half]);
      softmax.sum[half] = blends[half](softmax.sum[half], stats.x[2 + half]);
    }
#pragma unroll
    for (int i = 0; i < SLICE / 2; i += 4) {
      const Floats<4> theirs = load_shared<Floats<4>>(address(team, 1 + i / 4));
#pragma unroll
      for (int j = 0; j < 4; ++j) o[i + j] = blends[half_of(j)](o[i + j], theirs.x[j]);
    }
  }
}

// {% if CACHED %}
DEV bool leaves_partial(const Params&, const Job& job) { return job.parts > 1; }
// {% elif PORTIONS %}
DEV bool leaves_partial(const Params&, const Job& job) { return job.portion.count > 1; }
// {% else %}
DEV bool leaves_partial(const Params& p, const Job&) { return SPLIT && p.splits.value > TEAMS; }
// {% endif %}

// Where a warp leaves its part of the scores for its partner.
DEV u32 exchange_address(u32 team_at, int warp, int i) {
  return team_at + EXCHANGE_AT + 4 * (32 * (warp * BLOCK_K / 2 + i) + lane_index());
}

DEV void attend(const Params& p, const Job& job, Pipeline& pipeline, int warp) {
  static_assert(DIM_SPLITS == 1 || ROW_TILES == 1);
  const int dim_split = warp % DIM_SPLITS, tile_row = warp / DIM_SPLITS * WARP_ROWS,
            first_row = job.row + tile_row;
  const int first_query = query_of(p, first_row), last_query = query_of(p, first_row + WARP_ROWS - 1);
  const Interval unmasked = keys_of_all(p, job.sequence, first_query, last_query);
  Sequence seen = job.sequence;
  if (first_query >= seen.queries(p)) seen.keys = 0;
  const Interval wanted = keys_of_any(p, seen, first_query, last_query);
  const u32 q_at = pipeline.q_at + tile_row * Q_PITCH + dim_split * CHUNK * sizeof(Element);

  const Dropout dropout(p, job.sequence, job.head);  // of a tile with one head
  Rows rows[ROW_TILES];
  // {% if TRUSTING %}
  TrustingSoftmax softmax[ROW_TILES];
  // {% else %}
  Softmax softmax[ROW_TILES];
  // {% endif %}
  MaxScores max_scores[ROW_TILES];
  float o[ROW_TILES][SLICE / 2] = {};
#pragma unroll
  for (int t = 0; t < ROW_TILES; ++t)
    rows[t] = rows_from(p, job, first_row + 16 * t), softmax[t].reset(), max_scores[t].reset();
  // {% if INVARIANT %}
  using Values = LocalValues<SLICE / 2>;
  StretchSums totals[ROW_TILES];
  Values::Room room[ROW_TILES];
#pragma unroll
  for (int t = 0; t < ROW_TILES; ++t) totals[t].reset();
  // {% else %}
  const auto& totals = softmax;
  // {% endif %}

#pragma unroll 1
  for (int index = 0; index < pipeline.blocks; ++index) {
    const Block block = pipeline.block(index);
    const int key = block.start();
    // {% if STRETCHED %}
    if (index > 0 && key == stretch_start(stretch_of(key))) {
#pragma unroll
      for (int t = 0; t < ROW_TILES; ++t) {
        totals[t].count(softmax[t]), totals[t].keep(o[t], Values::in(room[t]));
        softmax[t].reset(), clear(o[t]);
      }
    }
    // {% endif %}
    // A warp that sees nothing of the block only helps to load it.
    const bool computes = key < wanted.end && key + BLOCK_K > wanted.start;
    TensorMask<BLOCK_K / 2, !SCANNED> mask[ROW_TILES];
#pragma unroll
    for (int t = 0; t < ROW_TILES; ++t) mask[t].fetch(p, block.need(), rows[t], key);

    float s[ROW_TILES][BLOCK_K / 2] = {};
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const u32 k_at = pipeline.receive(index, chunk) + dim_split * CHUNK * sizeof(KvElement);
      if (computes)
        add_scores<CHUNK, Q_PITCH, KV_PITCH>(s, q_at + chunk * TEAM_CHUNK * sizeof(Element), k_at);
    }
#pragma unroll
    for (int i = 0; DIM_SPLITS == 2 && i < BLOCK_K / 2; ++i)
      store_shared(exchange_address(pipeline.q_at, warp, i), s[0][i]);
    const u32 v_at = pipeline.receive_values(index) + dim_split * SLICE * sizeof(KvElement);
    if (!computes) continue;
#pragma unroll
    for (int i = 0; DIM_SPLITS == 2 && i < BLOCK_K / 2; ++i)
      s[0][i] += load_shared<float>(exchange_address(pipeline.q_at, warp ^ 1, i));

    u32 weights[ROW_TILES][BLOCK_K / 2 * sizeof(Element) / 4];
#pragma unroll
    for (int t = 0; t < ROW_TILES; ++t) {
      const auto where = [&] { return Coordinates{rows[t], key}; };
      const auto apply_mask = [&](float& gain) { mask[t].apply(p, block.need(), rows[t], key, s[t], gain); };
      const auto is_edge = [&] { return !contains(unmasked, key, BLOCK_K); };
      float gain = CACHED && pipeline.has_bad_page ? not_a_number() : p.gain;
      gain = transform_scores(p, s[t], gain, where, apply_mask, is_edge, [] {});
      max_scores[t].note(s[t], gain);
      // {% if TRUSTING %}
      softmax[t].weigh(s[t], gain, {}, weights[t], o[t]);
      // {% else %}
      float shrink[2];
      if (softmax[t].observe(s[t], gain, shrink)) scale_rows(o[t], shrink);
      const auto kept = dropout.draw<BLOCK_K / 2>(p, first_row + 16 * t, key);
      softmax[t].count(softmax[t].exponentiate(s[t], gain, kept, weights[t]));
      // {% endif %}
    }
    add_values<KV_PITCH, true>(o, weights, v_at);
  }

#pragma unroll
  for (int t = 0; t < ROW_TILES; ++t) max_scores[t].store(p, rows[t]);
  if constexpr (SPLIT && TEAMS > 1) {
    merge_teams(o[0], softmax[0]);
    if (thread_index() >= TEAM_THREADS) return;
  }
#pragma unroll
  for (int t = 0; t < ROW_TILES; ++t) {
    // {% if INVARIANT %}
    totals[t].count(softmax[t]), totals[t].complete(o[t], Values::in(room[t]));
    // {% endif %}
    if (leaves_partial(p, job)) {
      store_partial(p, job, pipeline.first_column + dim_split * SLICE, rows[t], o[t], totals[t]);
    } else {
      store_output(p, pipeline.first_column + dim_split * SLICE, rows[t], o[t], totals[t]);
    }
  }
}

// An SM holds few splits or fp32 tiles, so the assembler is told not to spill for the sake of more.
extern "C" __global__ void __launch_bounds__(THREADS, SPLIT || SAME<Element, F32>)
    warp_forward(const __grid_constant__ Params p) {
  const int warp = uniform(thread_index() / 32), team = TEAMS == 1 ? 0 : warp / WARPS;
  // {% if CACHED %}
  await_previous_kernel();
  const Jobs jobs(p, block_index() / SLICES);
  if (!jobs.has(block_index() / SLICES)) return;
  Job job = jobs.at(p, block_index() / SLICES);
  if (job.parts == 0) return;
  job.split = team;
  const int first_column = block_index() % SLICES * TEAM_SLICE;
  // {% elif PORTIONS %}
  const int sliced = block_index() / SLICES, first_column = block_index() % SLICES * TEAM_SLICE;
  const int matrix = sliced / p.row_blocks, row = (int(p.row_blocks) - 1 - sliced % p.row_blocks) * BLOCK_Q;
  await_previous_kernel();
  const Portion portion = Portion::in_slot(p, matrix / p.job_heads);
  if (portion.count == 0) return;
  const Job job = {row, matrix % p.job_heads, portion.index * TEAMS + team, Sequence::at(p, portion.batch),
                   portion};
  // {% else %}
  // {% if SHARES_LINES is defined %}
  // Neighbouring thread blocks take the same keys of neighbouring heads, and so keep in step. A line of
  // memory that two heads share is read twice if they drift apart.
  const int slices = p.tiles * SLICES, sliced = block_index() % slices;
  const int unit = block_index() / slices * TEAMS + team;
  // {% else %}
  const int unit = block_index() * TEAMS + team, sliced = unit / splits(p);
  // {% endif %}
  if (PACKED) await_previous_kernel();
  const Job padded = padded_job(p, sliced / SLICES, unit % splits(p));
  const int first_column = sliced % SLICES * TEAM_SLICE;
  const bool exists = sliced / SLICES < tile_count(p);
  if (PREFETCHES && exists) prefetch_blocks(p, padded);
  if (!PACKED && (!WAITS_LATE || !exists)) await_previous_kernel();
  if (!exists) return;

  const Job job = with_lengths(p, padded);
  // {% endif %}
  const Walk walk(p, job, job.head, keys_of_job(p, job));
  Pipeline pipeline(p, job, walk, first_column, team);
  attend(p, job, pipeline, warp % WARPS);
}
