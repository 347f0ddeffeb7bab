#include "ptx/bulk.cuh"
#include "attention/dropout.cuh"
#include "attention/panels.cuh"
#include "attention/query_sums.cuh"
#include "attention/schedule.cuh"
#include "attention/statistics.cuh"

// ---- The first warpgroup of `hopper_backward`, and the rings through which it feeds the others.

constexpr int CONSUMER_WARPS = 8;
constexpr int STATS_BYTES = BY_KEYS ? BLOCK_COLUMNS / 16 * GROUP_BYTES : 0;

using RowQkRing = Ring<ROW_QK_AT, ROW_QK_BYTES, ADDS_DQ ? 2 : 1, ROW_QK_BARRIERS_AT>;
using ColumnQkRing = Ring<COLUMN_QK_AT, COLUMN_QK_BYTES, COLUMN_QK_STAGES, COLUMN_QK_BARRIERS_AT>;
using RowVdoRing = Ring<ROW_VDO_AT, 0, 1, ROW_VDO_BARRIERS_AT>;
using ColumnVdoRing = Ring<COLUMN_VDO_AT, COLUMN_VDO_BYTES, COLUMN_VDO_STAGES, COLUMN_VDO_BARRIERS_AT>;
using DsRing = Ring<DS_AT, DS_BYTES, 2, DS_BARRIERS_AT>;

enum Kind { NONE_LEFT, ALL_HIDDEN, HAS_STEPS };

struct alignas(16) Task {
  Job job;
  Kind kind;
};

struct alignas(16) Step {
  Block block;
  u32 query_block;  // among those of all heads, as `fragment_address` counts them
  int head;
  // {% if PACKED %}
  int groups;  // of 16 queries, that the sequence has in the block
  DEV int group_count() const { return groups; }
  // {% else %}
  DEV int group_count() const { return BLOCK_Q / 16; }
  // {% endif %}
};

constexpr u32 NO_BLOCK = ~0u;
constexpr Step NOTHING_OWED = {Block{}, NO_BLOCK};

// Tasks alternate between two places, so that one can still be read once its row_qk is released.
DEV u32 task_address(u32 tiles) { return shared_base() + TASKS_AT + tiles % 2 * sizeof(Task); }
DEV u32 step_address(const ColumnQkRing& ring) { return shared_base() + STEPS_AT + ring.slot * 32; }
DEV u32 dropout_address(const ColumnQkRing& ring) { return step_address(ring) + sizeof(Step); }
DEV u32 stats_address(const ColumnQkRing& ring) { return shared_base() + STATS_AT + ring.slot * STATS_BYTES; }

class Producer {
 public:
  DEV explicit Producer(const Params& params) : p(params) {}

  DEV void run() {
#pragma unroll 1
    for (int index = block_index(); index < job_count(p);
         index = block_count() + atomic_add_global(p.counter, 1), ++tiles) {
      const Job job = job_at(p, index);
      Steps route(p, job);
      announce({job, route.done() ? ALL_HIDDEN : HAS_STEPS});
      const bool loads = !route.done();
      load_rows<HEAD_DIM>(RowQkRing::at(tiles), p.row_qk, job, loads);
      if (!loads) load_row_vdo(job, false);
#pragma unroll 1
      for (bool is_first = true; !route.done(); is_first = false, ++steps) {
        Step step = {route.block(), 0, route.head};
        route.advance(p, job);
        if (route.done()) step.block.word |= Block::LAST;
        load_columns(job, step);
        // The tile before holds on to row_vdo for longer than to these slots.
        if (is_first) load_row_vdo(job, true);
      }
    }
    announce({Job{}, NONE_LEFT});
    barrier_arrive_expecting(RowQkRing::at(tiles).full(), 0);
    for (int turn = 0; LATE_CLEAR && turn < 2; ++turn) {
      const ColumnQkRing ring = ColumnQkRing::at(steps + turn);
      ring.await_free();
      store_shared(step_address(ring), Step{Block{}, NO_BLOCK});
      barrier_arrive_expecting(ring.full(), 0);
    }
  }

 private:
  const Params& p;
  u32 tiles = 0, steps = 0;

  DEV void announce(const Task& task) {
    RowQkRing::at(tiles).await_free();
    store_shared(task_address(tiles), task);
  }

  DEV void load_row_vdo(const Job& job, bool loads) {
    if (!MAKES_DQK) return;
    RowVdoRing::at(tiles).await_free();
    load_rows<HEAD_DIM_V>(RowVdoRing::at(tiles), p.row_vdo, job, loads);
  }

  template <int DIM, class AnyRing>
  static DEV void load_rows(AnyRing ring, const TensorMap& map, const Job& job, bool loads) {
    barrier_arrive_expecting(ring.full(), loads ? Panels<TILE_ROWS>::bytes(DIM) : 0);
    const Box box = job.sequence.box(ROW_AXIS, job.head, job.row);
    if (loads) Panels<TILE_ROWS>{ring.data()}.template load<DIM>(map, box, ring.full());
  }

  DEV void load_columns(const Job& job, Step step) {
    using Columns = Panels<BLOCK_COLUMNS>;
    const int start = step.block.start();
    const Box box = job.sequence.box(COLUMN_AXIS, BY_KEYS ? step.head : step.head / p.group_k, start);
    if (!contains(columns_of_all(p, job.sequence, job.row, TILE_ROWS), start, BLOCK_COLUMNS))
      step.block.word |= Block::EDGE;
    step.query_block =
        job.sequence.first_block(p, step.head, p.query_blocks) + u32(start) / (PACKED ? 16 : BLOCK_Q);
    // {% if PACKED %}
    step.groups = groups_from(p, job.sequence, start, BLOCK_Q);
    // {% endif %}

    const ColumnQkRing qk = ColumnQkRing::at(steps);
    qk.await_free();
    store_shared(step_address(qk), step);
    if (DROPOUT) store_shared(dropout_address(qk), Dropout(p, job.sequence, step.head));
    barrier_arrive_expecting(qk.full(), Columns::bytes(HEAD_DIM) + STATS_BYTES);
    Columns{qk.data()}.load<HEAD_DIM>(p.column_qk, box, qk.full());
    if constexpr (BY_KEYS) {
      // The consumers' loads of the last statistics have ended, as their products used them.
      if (!ADDS_DQ) fence_async_proxy();
      load_statistics(qk, step);
    }
    const ColumnVdoRing vdo = ColumnVdoRing::at(steps);
    vdo.await_free();
    barrier_arrive_expecting(vdo.full(), Columns::bytes(HEAD_DIM_V));
    Columns{vdo.data()}.load<HEAD_DIM_V>(p.column_vdo, box, vdo.full());
  }

  DEV void load_statistics(const ColumnQkRing& ring, const Step& step) const {
    // {% if PACKED %}
    const int own = step.groups * GROUP_BYTES;
    const char* zeros = p.prepared + u64(p.query_blocks - 8) * GROUP_BYTES;
    bulk_load(stats_address(ring), p.prepared + u64(step.query_block) * GROUP_BYTES, own, ring.full());
    if (own < STATS_BYTES) bulk_load(stats_address(ring) + own, zeros, STATS_BYTES - own, ring.full());
    // {% else %}
    bulk_load(stats_address(ring), p.prepared + u64(step.query_block) * STATS_BYTES, STATS_BYTES,
              ring.full());
    // {% endif %}
  }
};

// The first thread block to reach a block of queries clears its sums. Any other waits for that one, which is
// running and waits for nothing. A step's dS counts as shared only after this, which holds back its dQ.
// Clearing takes longer than a step, so each of two warps has one slot of both rings.
DEV void clear_sums(const Params& p, u32 first_step) {
  static_assert(!LATE_CLEAR || COLUMN_QK_STAGES == 2);
  barrier_arrive_if(DsRing::at(0).full(), first_step == 1 && lane_index() == 0);
  sync_warp();
#pragma unroll 1
  for (u32 steps = first_step;; steps += 2) {
    ColumnQkRing ring = ColumnQkRing::at(steps);
    ring.await_full();
    const Step step = load_shared<Step>(step_address(ring));
    const u32 block = uniform(step.query_block);
    const int groups = PACKED ? uniform(step.group_count()) : step.group_count();
    if (block == NO_BLOCK) return;
    ring.release();
    int state;
    do {
      state = uniform(raise_flag_if(flag_address(p, block, 0), CLAIMED, lane_index() == 0));
    } while (state == CLAIMED);
    if (state == UNTOUCHED) {
      char* sums = fragment_address(p, block, 0) + 16 * lane_index();
#pragma unroll 4
      for (int at = 0; at < groups * (CONSUMER_WARPS * 16 / BLOCK_Q) * DQ_FRAGMENT_BYTES; at += 16 * 32)
        store_global(sums + at, Words<4>{});
      publish_stores();
      sync_warp();
      raise_flag_if(flag_address(p, block, lane_index()), CLEARED, lane_index() < groups);
    }
    if (steps > 0) DsRing::at(steps - 1).await_full();
    sync_warp();
    barrier_arrive_if(DsRing::at(steps + 1).full(), lane_index() == 0);
    sync_warp();
  }
}
