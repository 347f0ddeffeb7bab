#include "attention/operations.cuh"
#include "attention/rules.cuh"

// ---- The call's score and mask functions. They also meet a tile's padding, where their results have no
// effect.

// What a function knows of a score. The head is the query's.
struct ScorePlace {
  int batch, head, query, key, queries, keys;
};

// Of a lane's element in one of its two rows.
DEV ScorePlace score_place(const Params& p, const Rows& rows, int half, int column) {
  const QueryKey own = query_and_key(half ? rows.index[1] : rows.index[0], column);
  const Sequence& sequence = rows.sequence;
  return {sequence.batch, half ? rows.head[1] : rows.head[0], own.query, own.key, sequence.queries(p),
          sequence.keys};
}

// {% if SCORE_CODE is defined %}
// A copy of a long one for each score would take minutes to compile.
// {% if SCORE_IS_LONG %}
#define SCORE_DEV __device__ __noinline__ inline
// {% else %}
#define SCORE_DEV DEV
// {% endif %}

// clang-format off
SCORE_DEV float score_function(const Params& p, ScorePlace at, float score) {
  {{ SCORE_CODE }}
}
// clang-format on
// {% endif %}

// {% if SLOPE_CODE is defined %}
// clang-format off
SCORE_DEV float score_slope(const Params& p, ScorePlace at, float score) {
  {{ SLOPE_CODE }}
}
// clang-format on
// {% endif %}

// {% if KEEPS is defined %}
// clang-format off
DEV bool keep_function(const Params& p, ScorePlace at) {
  {% if KEEP_CODE is defined %}{{ KEEP_CODE }}{% else %}return true;{% endif %}
}
// clang-format on

// What a block mask makes of one of its blocks. Only in a PARTIAL one does the function decide.
enum BlockState : u8 { ABSENT, PARTIAL, FULL };

DEV BlockState block_state(const Params& p, ScorePlace at) {
  // {% if BLOCK_MASK %}
  const int row = clamp(at.query, 0, p.len_q - 1) / p.block_queries;
  const int column = clamp(at.key, 0, p.len_k - 1) / p.block_keys;
  return BlockState(load_global<u8>(p.block_states.row(at.batch, at.head, row) + column));
  // {% else %}
  return PARTIAL;
  // {% endif %}
}

DEV bool keeps(const Params& p, ScorePlace at) {
  const BlockState state = block_state(p, at);
  return state == FULL | state == PARTIAL & keep_function(p, at);
}

// Going through bits lets the loop over the function stay one.
template <int N>
DEV void apply_keep(const Params& p, float (&s)[N], const Rows& rows, int column) {
#pragma unroll
  for (int first = 0; first < N; first += 32) {
    constexpr int UNROLL = UNROLLS_KEEP ? 8 : 1, COPIES = KEEP_IS_LONG ? 1 : 4;
    u32 kept = 0;
#pragma unroll UNROLL
    for (int four = first; four < min(first + 32, N); four += 4) {
#pragma unroll COPIES
      for (int i = 0; i < 4; ++i)
        kept |= keeps(p, score_place(p, rows, half_of(i), column + 2 * four + column_of(i)))
                << four - first + i;
    }
#pragma unroll
    for (int i = first; i < first + 32 && i < N; ++i) {
      if (!(kept & 1u << i - first)) s[i] = minus_infinity();
    }
  }
}
// {% endif %}

// {% if TABLE_GRAD_CODE is defined %}
// Adds to the gradients of tables, in no fixed order. Neighbouring scores often read the same element, so
// each load sums its terms until it moves on.
class GradientRuns {
 public:
  DEV void add(int load, char* address, float term) {
    Run& run = runs[load % COUNT];
    if (address != run.address) flush(run), run = {address};
    run.sum += term;
  }

  // The whole warp must call it together.
  DEV void finish() {
#pragma unroll
    for (Run& run : runs) {
      const u64 own = u64(run.address);
      if (!any_lane(own != shuffle(own, 0))) {
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) run.sum += shuffle_xor(run.sum, distance);
        if (lane_index() > 0) run.sum = 0.f;
      }
      flush(run);
    }
  }

 private:
  static constexpr int COUNT = TABLE_TERMS < 4 ? TABLE_TERMS : 4;
  struct Run {
    char* address;
    float sum;
  } runs[COUNT] = {};

  static DEV void flush(const Run& run) {
    if (run.sum != 0.f) add_to_global(run.address, run.sum);
  }
};

// `grad` is that of the function's result.
// clang-format off
SCORE_DEV void add_table_terms(const Params& p, ScorePlace at, float score, float grad, GradientRuns& runs) {
  {{ TABLE_GRAD_CODE }}
}
// clang-format on
// {% endif %}
