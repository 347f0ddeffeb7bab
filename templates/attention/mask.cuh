// clang-format off
{% include "attention/mask_element.cuh" %}
// clang-format on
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
    if (FETCH_VALUES && need == VALUES) fetch_pairs(p, rows, key, 0);
  }

  // A bias leaves the scores in natural units.
  DEV void apply(const Params& p, Need need, const Rows& rows, int key, float (&s)[N], float& gain) {
    if (SCANNED && (need == BITS || need == HIDING)) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (!(bits[half_of(i)][ordinal_of(i) / 16] & 1u << ordinal_of(i) % 16)) s[i] = minus_infinity();
      }
    } else if (MEETS_VALUES && need == VALUES) {
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        if (!FETCH_VALUES && i % BATCH == 0) fetch_pairs(p, rows, not_hoisted(key), i);
        apply_element(s[i], gain, unpack<0>(pairs[i % BATCH / 2]));
        apply_element(s[i + 1], gain, unpack<1>(pairs[i % BATCH / 2]));
      }
      if (!SAME<Mask, Bool>) gain = 1.f;
    }
  }

 private:
  static constexpr int CELLS = ceil_div(2 * N, 64);
  static constexpr bool MEETS_VALUES = !SCANNED || !SAME<Mask, Bool> || KEY_LENGTHS;
  // How many scores' values are in registers at once.
  static constexpr int BATCH = FETCH_VALUES ? N : 64 / (MASK_PAIRS ? sizeof(MaskPair) / 2 : 4);
  u32 bits[2][CELLS];
  MaskPair pairs[BATCH / 2];

  // Rows and keys out of range read some other row's, or nothing: the rules hide them or drop them.
  static DEV const char* row_start(const Params& p, const Tensor& tensor, const Rows& rows, int half) {
    return tensor.row(rows.batch, rows.head[half], min(rows.index[half], p.len_q - 1));
  }

  // The scan keeps, for each row of a cell of 64 keys, 16 bits for each lane of a quad.
  DEV void fetch_bits(const Params& p, const Rows& rows, int key) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* row = row_start(p, p.mask_bits, rows, half) + lane_index() % 4 * 2;
#pragma unroll
      for (int i = 0; i < CELLS; ++i) {
        const int cell = min(key + 64 * i, p.len_k - 1) / 64;
        bits[half][i] = load_global<u16>(row + cell * p.mask_bits.column_stride);
        if (2 * N < 64) bits[half][i] >>= key % 64 / 4;
      }
    }
  }

  DEV void clear_bits() {
#pragma unroll
    for (int i = 0; i < CELLS; ++i) bits[0][i] = bits[1][i] = 0;
  }

  DEV void fetch_pairs(const Params& p, const Rows& rows, int key, int first) {
    const i64 stride = MASK_CONTIGUOUS ? sizeof(Mask) : p.mask.column_stride;
    const int lane_key = key + column_of(0);
    const char* starts[2] = {row_start(p, p.mask, rows, 0) + lane_key * stride,
                             row_start(p, p.mask, rows, 1) + lane_key * stride};
#pragma unroll
    for (int i = first; i < first + BATCH && i < N; i += 2) {
      const int step = i / 4 * 8;
      const auto exists = [&](int next) { return u32(lane_key + step + next) < u32(p.len_k); };
      pairs[(i - first) / 2] = load_pair(starts[half_of(i)] + step * stride, stride, exists(0), exists(1));
    }
  }

  static DEV MaskPair load_pair(const char* at, i64 stride, bool first_exists, bool second_exists) {
    MaskPair pair = {};
    if constexpr (!MASK_PAIRS) {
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
