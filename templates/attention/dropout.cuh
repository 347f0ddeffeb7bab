#include "attention/rules.cuh"

// {% if not DROPOUT %}
// ---- This kernel has no dropout.

template <int N>
struct Kept {
  DEV bool operator[](int) const { return true; }
};

DEV float kept_gain(const Params&) { return 1.f; }

struct Dropout {
  Dropout() = default;
  DEV Dropout(const Params&, const Sequence&, int) {}

  template <int N>
  DEV Kept<N> draw(const Params&, int, int) const {
    return {};
  }
  template <int N>
  DEV Kept<N> draw_singly(const Params&, int, int) const {
    return {};
  }
};
// {% else %}
// ---- Dropout. Each weight draws 16 bits from Philox-2x32. A draw serves the four weights of queries
// q and q + 8 on keys k and k + 8, which one lane holds whether its rows are queries or keys.

DEV Words<2> philox(Words<2> counter, u32 key) {
  constexpr int ROUNDS = 7;
#pragma unroll
  for (u32 round = 0; round < ROUNDS; ++round) {
    const u64 product = u64(counter.word[0]) * 0xd256d193u;
    counter = {u32(product >> 32) ^ (key + round * 0x9e3779b9u) ^ counter.word[1], u32(product)};
  }
  return counter;
}

// Which elements of a fragment are kept.
template <int N>
struct Kept {
  u32 bits[ceil_div(N, 32)];

  DEV bool operator[](int i) const { return bits[i / 32] & 1u << i % 32; }
};

DEV float kept_gain(const Params& p) { return p.kept_gain; }

// The draws of one head of one sequence.
class Dropout {
 public:
  Dropout() = default;

  DEV Dropout(const Params& p, const Sequence& sequence, int head) {
    const auto seed = load_global<Words<2>>(p.seed), offset = load_global<Words<2>>(p.seed + 8);
    Words<2> mixed = philox(philox(offset, seed.word[0]), seed.word[1]);
    mixed.word[0] ^= sequence.batch * p.heads + head;
    mixed = philox(mixed, seed.word[0]);
    key = mixed.word[0], start = mixed.word[1];
  }

  // For the fragment at `row` and `column`, which are multiples of 16.
  template <int N>
  DEV Kept<N> draw(const Params& p, int row, int column) const {
    Kept<N> kept = {};
#pragma unroll
    for (int first = 0; first < N; first += first % 2 ? 7 : 1) {
      const QueryKey at = query_and_key(row + row_of(0), column + column_of(first));
      const Words<2> words = draw_four(at.query, at.key);
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        const int i = first + 2 * corner;
        const QueryKey half = query_and_key(corner % 2, corner / 2);
        if (keeps(p, words, half.query, half.key)) kept.bits[i / 32] |= 1u << i % 32;
      }
    }
    return kept;
  }

  // The same for rows of queries on keys from any `column` on, at four times the cost.
  template <int N>
  DEV Kept<N> draw_singly(const Params& p, int row, int column) const {
    Kept<N> kept = {};
#pragma unroll
    for (int first = 0; first < N; first += 32) {
#pragma unroll 1
      for (int i = first; i < min(first + 32, N); ++i) {
        const u32 own = column + column_of(i);
        kept.bits[first / 32] |= keeps(p, draw_four(row + row_of(0), own & ~8u), half_of(i), own / 8 % 2)
                                 << i % 32;
      }
    }
    return kept;
  }

 private:
  u32 key, start;

  DEV Words<2> draw_four(u32 query, u32 first_key) const { return philox({query, first_key + start}, key); }

  static DEV bool keeps(const Params& p, Words<2> words, int query_half, int key_half) {
    return (query_half ? words.word[1] : words.word[0]) << 16 * key_half >= u32(p.drop_below) << 16;
  }
};
// {% endif %}
