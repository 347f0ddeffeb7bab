#include "attention/pieces.cuh"
#include "attention/schedule.cuh"

// ---- The gradients' products on warps, from each block's P and dS, and their sums over a job.

// A warp's P or dS, as the left operand of a product.
using Operands = u32[ROW_TILES][SCORES * sizeof(Element) / 4];

template <int WIDTH, int N>
DEV void store_gradient(const Params& p, const Job& job, const Tensor& gradient, const Tensor& parts, int row,
                        int column, const float (&x)[N], float factor) {
  const float factors[2] = {factor, factor};
  with_destination<WIDTH>(p, job, gradient, parts, row, [&](const auto& output, const Rows& rows) {
    if constexpr (INTERLEAVED_OUTPUT) {
      output.store_interleaved(rows, column, x, factors);
    } else {
      output.store_fragment(rows, column, x, factors);
    }
  });
}

// {% if ADDS_DQ %}
constexpr int COPY_PITCH = 2 * BLOCK_Q + 16;

// Copies a warp's part of P or dS to shared memory. The next step's first barrier comes before that is
// written again.
DEV void share(u32 copy_at, int warp, const Operands& x) {
  const u32 lane_at = shared_base() + copy_at + (first_row_of(warp) + row_of(0)) * COPY_PITCH +
                      2 * (first_column_of(warp) + column_of(0));
#pragma unroll
  for (int t = 0; t < ROW_TILES; ++t) {
#pragma unroll
    for (int i = 0; i < SCORES / 2; ++i)
      store_shared(lane_at + (16 * t + i % 2 * 8) * COPY_PITCH + i / 2 * 16, x[t][i]);
  }
}

// dQ = dS K over the tile's keys. Warps take parts of 16 queries by DQ_COLUMNS in turns.
DEV void make_dq(const Params& p, const Place& place, int warp) {
  constexpr int GROUPS = BLOCK_Q / 16, PARTS = GROUPS * (CHUNK / DQ_COLUMNS);
#pragma unroll 1
  for (int part = warp; part < PARTS; part += THREADS / 32) {
    const int group = part % GROUPS, query = place.column + 16 * group, column = part / GROUPS * DQ_COLUMNS;
    if (query >= place.sequence.queries(p)) continue;
    const u32 ds_at = shared_base() + DS_AT + 32 * group, k_at = shared_base() + ROW_QK_AT + 2 * column;
    float dq[DQ_COLUMNS / 2] = {};
#pragma unroll
    for (int keys = 0; keys < BLOCK_K / 16; ++keys) {
      u32 ds[4], k[4];
      load_matrices_transposed(ds, across_then_down(ds_at, COPY_PITCH, keys, 0));
#pragma unroll
      for (int step = 0; step < DQ_COLUMNS / 16; ++step) {
        load_matrices_transposed(k, down_then_across(k_at, PITCH, keys, step));
        mma<Element>(dq + 8 * step, ds, k[0], k[1]);
        mma<Element>(dq + 8 * step + 4, ds, k[2], k[3]);
      }
    }
    if constexpr (DQ_IS_WHOLE) {
      const float factors[2] = {p.scale, p.scale};
      const Output<Element, DQ_ALIGNED> q_grad = {p.q_grad, place.sequence.queries(p), HEAD_DIM};
      q_grad.store_fragment(rows_of_head(place.sequence, place.head, query), column, dq, factors);
    } else {
      const i64 own = place.sequence.first_block(p, place.head, p.stats_groups.value) + query / 16;
      char* sums = p.sums + 64 * (own * CHUNK + column) + 4 * lane_index();
#pragma unroll
      for (int i = 0; i < DQ_COLUMNS / 2; ++i) add_to_global(sums + 128 * i, dq[i]);
    }
  }
}
// {% endif %}

// {% if COLUMN_WARPS == 1 %}
// Each warp sums the gradients of its own rows, from operands that never leave its registers.
class WarpSums {
 public:
  // `slot` has the block's columns.
  DEV void take(int warp, const Operands& weights, const Operands& ds, u32 slot) {
    // {% if ADDS_DQ %}
    share(DS_AT, warp, ds);
    // {% endif %}
    if constexpr (MAKES_DV) add_values<PITCH_V>(dv, weights, slot + COLUMN_VDO_AT);
    if constexpr (MAKES_DQK) add_values<PITCH>(dqk, ds, slot + COLUMN_QK_AT);
  }

  DEV void take_nothing(int warp) {
    // {% if ADDS_DQ %}
    share(DS_AT, warp, {});
    // {% endif %}
  }

  DEV void end_step(const Params& p, const Place& place, int warp, u32) {
    // {% if ADDS_DQ %}
    sync_block();
    make_dq(p, place, warp);
    // {% endif %}
  }

  DEV void store(const Params& p, const Job& job, int slice) const {
#pragma unroll
    for (int t = 0; t < ROW_TILES; ++t) {
      const int row = not_hoisted(thread_index()) / 32 * WARP_ROWS + 16 * t;
      if (MAKES_DQK)
        store_gradient<HEAD_DIM>(p, job, p.qk_grad, p.qk_parts, row, slice * CHUNK, dqk[t], p.scale);
      if (MAKES_DV)
        store_gradient<HEAD_DIM_V>(p, job, p.v_grad, p.v_parts, row, slice * CHUNK_V, dv[t], kept_gain(p));
    }
  }

 private:
  float dqk[ROW_TILES][MAKES_DQK ? CHUNK / 2 : 8] = {}, dv[ROW_TILES][MAKES_DV ? CHUNK_V / 2 : 8] = {};
};
// {% else %}
// For head dims where one warp cannot hold both dK and dV of its keys. P and dS go through shared memory, and
// each warp sums 32 keys by half the columns of one gradient.
class WarpSums {
 public:
  DEV void take(int warp, const Operands& weights, const Operands& ds, u32) {
    share(WEIGHTS_AT, warp, weights);
    share(DS_AT, warp, ds);
  }

  DEV void take_nothing(int warp) { take(warp, {}, {}, 0); }

  DEV void end_step(const Params& p, const Place& place, int warp, u32 slot) {
    sync_block();
    const bool of_values = sums_dv(warp);
    const u32 left_at = shared_base() + (of_values ? WEIGHTS_AT : DS_AT);
    const u32 right_at = slot + (of_values ? COLUMN_VDO_AT : COLUMN_QK_AT);
    if (CHUNK != CHUNK_V && of_values) {
      add<CHUNK_V, PITCH_V>(warp, left_at, right_at);
    } else {
      add<CHUNK, PITCH>(warp, left_at, right_at);
    }
    make_dq(p, place, warp);
  }

  DEV void store(const Params& p, const Job& job, int) const {
    const int warp = not_hoisted(thread_index()) / 32;
    if (sums_dv(warp)) {
      store_own<HEAD_DIM_V, CHUNK_V>(p, job, p.v_grad, p.v_parts, warp, kept_gain(p));
    } else {
      store_own<HEAD_DIM, CHUNK>(p, job, p.qk_grad, p.qk_parts, warp, p.scale);
    }
  }

 private:
  float sums[2][(CHUNK > CHUNK_V ? CHUNK : CHUNK_V) / 4] = {};

  static DEV int half_of_columns(int warp) { return warp & 1; }
  static DEV bool sums_dv(int warp) { return warp & 2; }
  static DEV int first_key(int warp) { return warp / 4 * 32; }

  template <int WIDTH, int RIGHT_PITCH>
  DEV void add(int warp, u32 left_at, u32 right_at) {
    left_at += first_key(warp) * COPY_PITCH, right_at += half_of_columns(warp) * WIDTH;
#pragma unroll
    for (int queries = 0; queries < BLOCK_Q / 16; ++queries) {
      u32 left[2][4], right[4];
#pragma unroll
      for (int t = 0; t < 2; ++t) load_matrices(left[t], down_then_across(left_at, COPY_PITCH, t, queries));
#pragma unroll
      for (int step = 0; step < WIDTH / 32; ++step) {
        load_matrices_transposed(right, down_then_across(right_at, RIGHT_PITCH, queries, step));
#pragma unroll
        for (int t = 0; t < 2; ++t) {
          mma<Element>(sums[t] + 8 * step, left[t], right[0], right[1]);
          mma<Element>(sums[t] + 8 * step + 4, left[t], right[2], right[3]);
        }
      }
    }
  }

  template <int DIM, int WIDTH>
  DEV void store_own(const Params& p, const Job& job, const Tensor& gradient, const Tensor& parts, int warp,
                     float factor) const {
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      float own[WIDTH / 4];
#pragma unroll
      for (int i = 0; i < WIDTH / 4; ++i) own[i] = sums[t][i];
      store_gradient<DIM>(p, job, gradient, parts, first_key(warp) + 16 * t,
                          half_of_columns(warp) * WIDTH / 2, own, factor);
    }
  }
};
// {% endif %}
