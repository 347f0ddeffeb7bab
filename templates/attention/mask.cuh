#include "attention/rules.cuh"
// {% if KEEPS is defined %}
#include "attention/functions.cuh"
// {% endif %}
// {% set values_are_function = KEEPS is defined and KEEP_IS_MASK %}

// {% if RECOMPUTES %}
// ---- Tensors of the scores' shape.

// Calls `use(i, element)` with each element's counterpart in a tensor of the scores' shape. Rows and
// columns out of range read the last.
template <class T, int N, class Use>
DEV void for_each_element(const Params& p, const Tensor& tensor, const Place& place, Use use) {
  const i64 down = BY_KEYS ? tensor.column_stride : tensor.row_stride;
  const i64 across = BY_KEYS ? tensor.row_stride : tensor.column_stride;
  const int last_row = place.sequence.capacity(p, ROW_AXIS) - 1;
  const int last_column = place.sequence.capacity(p, COLUMN_AXIS) - 1;
  const char* matrix = tensor.row(place.sequence.batch, place.head, 0);
  const char* rows[2] = {matrix + min(place.row + row_of(0), last_row) * down,
                         matrix + min(place.row + row_of(1), last_row) * down};
#pragma unroll
  for (int i = 0; i < N; ++i)
    use(i, load_global<T>(rows[half_of(i)] + u32(min(place.column + column_of(i), last_column)) * across));
}
// {% endif %}

// {% if not MASKED %}
// ---- This kernel has no mask tensor.

using Mask = Bool;

template <int N, bool FETCH_VALUES>
struct TensorMask {
  DEV void fetch(const Params&, Need, const Rows&, int) {}
  DEV void apply(const Params&, Need, const Rows&, int, float (&)[N], float&) const {}
};
// {% else %}
// ---- One element of a mask tensor, applied to its score.

DEV void apply_element(float& score, float, Bool attends) {
  if (!attends.bits) score = minus_infinity();
}
template <class Float>
DEV void apply_element(float& score, float gain, Float bias) {
  score = fmaf(score, gain, to_float(bias));
}
// {% endif %}

// {% if MASKED and not BY_KEYS %}
// ---- A mask tensor, applied to a fragment of N scores: from the scan's bits, or from its values.

// Two neighbouring elements, in as few registers as they take.
using MaskPair = Words<sizeof(Mask) == 4 ? 2 : 1>;

template <int WHICH>
DEV Mask unpack(const MaskPair& pair) {
  constexpr int BYTE = WHICH * sizeof(Mask);
  return {decltype(Mask::bits)(pair.word[BYTE / 4] >> BYTE % 4 * 8)};
}

// `fetch` starts the loads, so that they land while the scores are computed. Values take many
// registers, so they are loaded that early only with FETCH_VALUES.
template <int N, bool FETCH_VALUES>
class TensorMask {
 public:
  DEV void fetch(const Params& p, Need need, const Rows& rows, int key) {
    if (SCANNED && need == BITS) fetch_bits(p, rows, key);
    if (SCANNED && need == HIDING) clear_bits();
    // {% if not values_are_function %}
    if (!FETCH_VALUES || need != VALUES) return;
    if (has_aligned_pairs(p))
      fetch_pairs<true>(p, rows, key, 0, pairs);
    else
      fetch_pairs<false>(p, rows, key, 0, pairs);
    // {% endif %}
  }

  // A bias leaves the scores in natural units.
  DEV void apply(const Params& p, Need need, const Rows& rows, int key, float (&s)[N], float& gain) {
    if (SCANNED && (need == BITS || need == HIDING)) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (!(bits[half_of(i)][ordinal_of(i) / 16] & 1u << ordinal_of(i) % 16)) s[i] = minus_infinity();
      }
      // {% if values_are_function %}
    } else if (need == VALUES) {
      apply_keep(p, s, rows, key);
      // {% else %}
    } else if (MEETS_VALUES && need == VALUES) {
      if constexpr (FETCH_VALUES)
        apply_pairs(pairs, 0, s, gain);
      else if (has_aligned_pairs(p))
        fetch_and_apply<true>(p, rows, key, s, gain);
      else
        fetch_and_apply<false>(p, rows, key, s, gain);
      if (!SAME<Mask, Bool>) gain = 1.f;
      // {% endif %}
    }
  }

 private:
  static constexpr int CELLS = ceil_div(2 * N, 64);
  static constexpr bool MEETS_VALUES = !SCANNED || !SAME<Mask, Bool> || KEY_LENGTHS;
  u32 bits[2][CELLS];
  MaskPair pairs[FETCH_VALUES ? N / 2 : 1];

  // It changes with each step of a growing cache, so it is not compiled in. A block that is moved back from
  // a key length may start at an odd key.
  static DEV bool has_aligned_pairs(const Params& p) {
    return MASK_CONTIGUOUS && !KEY_LENGTHS && p.mask_pairs;
  }

  template <int COUNT>
  static DEV void apply_pairs(const MaskPair (&values)[COUNT], int first, float (&s)[N], float gain) {
#pragma unroll
    for (int i = first; i < first + 2 * COUNT && i < N; i += 2) {
      apply_element(s[i], gain, unpack<0>(values[(i - first) / 2]));
      apply_element(s[i + 1], gain, unpack<1>(values[(i - first) / 2]));
    }
  }

  template <bool ALIGNED>
  static DEV void fetch_and_apply(const Params& p, const Rows& rows, int key, float (&s)[N], float gain) {
    // How many scores' values are in registers at once.
    constexpr int BATCH = 64 / (ALIGNED ? sizeof(MaskPair) / 2 : 4);
#pragma unroll
    for (int first = 0; first < N; first += BATCH) {
      MaskPair values[BATCH / 2];
      fetch_pairs<ALIGNED>(p, rows, not_hoisted(key), first, values);
      apply_pairs(values, first, s, gain);
    }
  }

  // Rows and keys out of range read some other row's, or nothing: the rules hide them or drop them.
  static DEV const char* row_start(const Params& p, const Tensor& tensor, const Rows& rows, int half) {
    return tensor.row(rows.sequence.batch, rows.head[half],
                      min(rows.index[half], rows.sequence.queries(p) - 1));
  }

  // The scan keeps, for each row of a cell of 64 keys, 16 bits for each lane of a quad.
  DEV void fetch_bits(const Params& p, const Rows& rows, int key) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* row = row_start(p, p.mask_bits, rows, half) + lane_index() % 4 * 2;
#pragma unroll
      for (int i = 0; i < CELLS; ++i) {
        const int cell = min(key + 64 * i, rows.sequence.capacity(p, KEYS) - 1) / 64;
        bits[half][i] = load_global<u16>(row + cell * p.mask_bits.column_stride);
        if (2 * N < 64) bits[half][i] >>= key % 64 / 4;
      }
    }
  }

  DEV void clear_bits() {
#pragma unroll
    for (int i = 0; i < CELLS; ++i) bits[0][i] = bits[1][i] = 0;
  }

  template <bool ALIGNED, int COUNT>
  static DEV void fetch_pairs(const Params& p, const Rows& rows, int key, int first,
                              MaskPair (&values)[COUNT]) {
    const i64 stride = MASK_CONTIGUOUS ? sizeof(Mask) : p.mask.column_stride;
    const int lane_key = key + column_of(0);
    const char* starts[2] = {row_start(p, p.mask, rows, 0) + lane_key * stride,
                             row_start(p, p.mask, rows, 1) + lane_key * stride};
#pragma unroll
    for (int i = first; i < first + 2 * COUNT && i < N; i += 2) {
      const int step = i / 4 * 8;
      const auto exists = [&](int next) {
        return u32(lane_key + step + next) < u32(rows.sequence.capacity(p, KEYS));
      };
      values[(i - first) / 2] =
          load_pair<ALIGNED>(starts[half_of(i)] + step * stride, stride, exists(0), exists(1));
    }
  }

  template <bool ALIGNED>
  static DEV MaskPair load_pair(const char* at, i64 stride, bool first_exists, bool second_exists) {
    MaskPair pair = {};
    if constexpr (!ALIGNED) {
      if (first_exists) pair.word[0] = load_global<Mask>(at).bits;
      if (second_exists)
        pair.word[sizeof(Mask) / 4] |= u32(load_global<Mask>(at + stride).bits) << sizeof(Mask) % 4 * 8;
    } else if constexpr (FETCH_VALUES) {
      pair = load_global_if<2 * sizeof(Mask)>(at, first_exists);
    } else if constexpr (SAME<Mask, Bool>) {
      if (first_exists) pair.word[0] = load_global<u16>(at);
    } else {
      if (first_exists) pair = load_global<MaskPair>(at);
    }
    return pair;
  }
};

// {% endif %}
// {% if MASKED and BY_KEYS %}
// ---- A mask tensor, applied to a fragment of N scores whose rows are keys.
//
// The scan keeps its bits by query. So each lane fetches those of two queries, picks out the warp's
// 16 keys, and hands them to the lanes that have those queries as columns.

template <int N>
class BlockMask {
 public:
  DEV void fetch(const Params& p, Need need, const Place& place) {
    if (!SCANNED || need != BITS) return;
    const i64 cell = min(place.row, place.sequence.capacity(p, KEYS) - 1) / 64 * p.mask_bits.column_stride;
#pragma unroll
    for (int i = 0; i < 2 * CELLS; ++i) {
      const int query =
          min(place.column + i / 2 * 64 + 2 * lane_index() + i % 2, place.sequence.queries(p) - 1);
      fetched[i] = load_global<Words<2>>(p.mask_bits.row(place.sequence.batch, place.head, query) + cell);
    }
  }

  // Keeps only the warp's bits of those fetched, in a quarter of the registers.
  DEV void condense(const Place& place) {
#pragma unroll
    for (int cell = 0; SCANNED && cell < CELLS; ++cell)
      two_queries[cell] = own_keys(fetched[2 * cell], place.row) | own_keys(fetched[2 * cell + 1], place.row)
                                                                       << 8;
  }

  // A bias leaves the scores in natural units.
  DEV void apply(const Params& p, Need need, const Place& place, float (&s)[N], float& gain) {
    if (SCANNED && need == BITS) {
      apply_bits(s);
      // {% if values_are_function %}
    } else {
      apply_keep(p, s, place.rows(), place.column);
      // {% else %}
    }
    else if (!SCANNED || !SAME<Mask, Bool>) {
      for_each_element<Mask, N>(p, p.mask, place,
                                [&](int i, Mask element) { apply_element(s[i], gain, element); });
      if (!SAME<Mask, Bool>) gain = 1.f;
      // {% endif %}
    }
  }

 private:
  static constexpr int CELLS = ceil_div(2 * N, 64);
  // Left unset, these would hold registers all around the loop.
  Words<2> fetched[2 * CELLS] = {};
  u32 two_queries[CELLS] = {};

  // Key 8 h + 2 l + e of the warp's lands at bit 16 (l % 2) + 4 (l / 2) + 2 h + e.
  static DEV u32 own_keys(Words<2> bits, int row) {
    const auto nibbles = [&](u32 word) { return word >> row % 64 / 4 & 0x000f000f; };
    return nibbles(bits.word[0]) | nibbles(bits.word[1]) << 4;
  }

  DEV void apply_bits(float (&s)[N]) const {
    const int key = row_of(0), shift = key / 2 % 2 * 16 + key / 4 * 4 + key % 2;
#pragma unroll
    for (int cell = 0; cell < CELLS; ++cell) {
#pragma unroll
      for (int first = 32 * cell; first < 32 * cell + 32 && first < N; first += 4) {
        const u32 bits = shuffle(two_queries[cell], first % 32 + lane_index() % 4) >> shift;
#pragma unroll
        for (int i = first; i < first + 4; ++i) {
          if (!(bits & 1u << (2 * half_of(i) + i % 2 * 8))) s[i] = minus_infinity();
        }
      }
    }
  }
};
// {% elif RECOMPUTES %}
// ---- The same, for a fragment at a Place.

template <int N>
struct BlockMask {
  TensorMask<N, false> mask;

  DEV void fetch(const Params& p, Need need, const Place& place) {
    mask.fetch(p, need, place.rows(), place.column);
  }

  DEV void condense(const Place&) {}

  DEV void apply(const Params& p, Need need, const Place& place, float (&s)[N], float& gain) {
    mask.apply(p, need, place.rows(), place.column, s, gain);
  }
};
// {% endif %}
