// clang-format off
{% include "attention/mask_element.cuh" %}
// clang-format on
// ---- A mask tensor, applied to a fragment of N scores whose rows are keys.
//
// The scan keeps its bits by query. So each lane fetches those of two queries, picks out the warp's
// 16 keys, and hands them to the lanes that have those queries as columns.

template <int N>
class BlockMask {
 public:
  DEV void fetch(const Params& p, Need need, const Place& place) {
    if (!SCANNED || need != BITS) return;
    const i64 cell = min(place.row, p.len_k - 1) / 64 * p.mask_bits.column_stride;
#pragma unroll
    for (int i = 0; i < 2 * CELLS; ++i) {
      const int query = min(place.column + i / 2 * 64 + 2 * lane_index() + i % 2, p.len_q - 1);
      fetched[i] = load_global<Words<2>>(p.mask_bits.row(place.batch, place.head, query) + cell);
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
    } else if (!SCANNED || !SAME<Mask, Bool>) {
      for_each_element<Mask, N>(p, p.mask, place,
                                [&](int i, Mask element) { apply_element(s[i], gain, element); });
      if (!SAME<Mask, Bool>) gain = 1.f;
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
