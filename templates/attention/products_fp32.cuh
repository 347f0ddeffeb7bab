// ---- A warp's two products on fp32, from products of parts that tensor cores can take.
//
// An operand is WORDS pairs of numbers, laid out as a 16-bit one would be. Tensor cores round their sums
// towards zero, which would add up along a row. So each 16 terms start from zero, take their small parts
// first, and are added up outside.

// A lane holds columns 4 (lane % 4) to 4 (lane % 4) + 3 of every 16 of the output.
constexpr bool INTERLEAVED_OUTPUT = true;

// A TF32 head and tail, of which tensor cores cut off the last 13 bits. A product is good to 23 bits.
template <int WORDS>
struct Halves {
  static constexpr int COUNT = 2;
  u32 of[COUNT][2][WORDS];

  DEV void set(int word, u32 first, u32 second) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 x = i ? second : first, head = of[0][i][word] = x + 0x1000;
      of[1][i][word] = as_bits(as_float(x) - as_float(head & 0xffffe000));
    }
  }

  template <bool SECONDS>
  DEV void multiply(float* c, int part, const Halves<2>& b, int b_part) const {
    mma<F32>(c, of[part][0], b.of[b_part][0][0], b.of[b_part][0][1]);
    if (SECONDS) mma<F32>(c, of[part][1], b.of[b_part][1][0], b.of[b_part][1][1]);
  }
};

// Three bf16 parts. They take more instructions to make, but sum to the number exactly.
template <int WORDS>
struct Thirds {
  static constexpr int COUNT = 3;
  u32 of[COUNT][WORDS];

  DEV void set(int word, u32 first_bits, u32 second_bits) {
    float first = as_float(first_bits), second = as_float(second_bits);
#pragma unroll
    for (int part = 0; part < COUNT; ++part) {
      const u32 pair = of[part][word] = pack_pair<Bf16>(first, second);
      first -= to_float(Bf16{u16(pair)}), second -= to_float(Bf16{u16(pair >> 16)});
    }
  }

  template <bool SECONDS>
  DEV void multiply(float* c, int part, const Thirds<2>& b, int b_part) const {
    mma<Bf16>(c, of[part], b.of[b_part][0], b.of[b_part][1]);
  }
};

template <bool EXACT, int WORDS>
struct Split : Halves<WORDS> {};
template <int WORDS>
struct Split<true, WORDS> : Thirds<WORDS> {};

// Adds 16 rows by 16 columns of each row tile's product, from `at` on. Without SECONDS, the second number
// of each pair is zero.
template <bool SECONDS, class Left, class Right, int N>
DEV void add_product(float (&sums)[ROW_TILES][N], int at, const Left (&a)[ROW_TILES], const Right (&b)[2]) {
  float c[ROW_TILES][8] = {};
#pragma unroll
  for (int rank = Left::COUNT - 1; rank >= 0; --rank) {
#pragma unroll
    for (int term = 0; term <= rank; ++term) {
      // Where the rows are keys the operands swap places, so that a score has the bits of forward's.
      const int part = BY_KEYS ? rank - term : term;
#pragma unroll
      for (int i = 0; i < 2 * ROW_TILES; ++i)
        a[i / 2].template multiply<SECONDS>(c[i / 2] + i % 2 * 4, part, b[i % 2], rank - part);
    }
  }
#pragma unroll
  for (int i = 0; i < 8 * ROW_TILES; ++i) sums[i / 8][at + i % 8] += c[i / 8][i % 8];
}

// S += Q K^T over DEPTH columns. A lane pairs each of a step's first 8 columns with one of the next 8.
template <int DEPTH, int LEFT_PITCH, int RIGHT_PITCH, int N>
DEV void add_scores(float (&s)[ROW_TILES][N], u32 q_at, u32 k_at) {
  // A sum of very few terms in plain fp32 has next to no error.
  constexpr bool EXACT = HEAD_DIM < 8, SECONDS = HEAD_DIM > 8 || HEAD_DIM_V > 8;
  // Unrolled, a wide block would outgrow the instruction cache and the registers.
  constexpr int UNROLL = ROW_TILES * N > 8 || DEPTH > 64 ? 1 : DEPTH / 16;
#pragma unroll UNROLL
  for (int step = 0; step < DEPTH / 8; step += 2) {
    u32 firsts[4], seconds[4] = {};
    Split<EXACT, 4> q[ROW_TILES];
#pragma unroll
    for (int t = 0; t < ROW_TILES; ++t) {
      load_matrices(firsts, down_then_across(q_at, LEFT_PITCH, t, step));
      if (SECONDS) load_matrices(seconds, down_then_across(q_at, LEFT_PITCH, t, step + 1));
#pragma unroll
      for (int i = 0; i < 4; ++i) q[t].set(i, firsts[i], seconds[i]);
    }
#pragma unroll
    for (int keys = 0; keys < N / 8; ++keys) {
      load_matrices(firsts, across_then_down(k_at, RIGHT_PITCH, keys, step));
      if (SECONDS) load_matrices(seconds, across_then_down(k_at, RIGHT_PITCH, keys, step + 1));
      Split<EXACT, 2> k[2];
#pragma unroll
      for (int i = 0; i < 4; ++i) k[i / 2].set(i % 2, firsts[i], seconds[i]);
      add_product<SECONDS>(s, 8 * keys, q, k);
    }
  }
}

// O += P V over 2 N columns. If EXACT, a weight of 1 passes a value on to the last bit.
template <int RIGHT_PITCH, bool EXACT = false, int N, int WORDS>
DEV void add_values(float (&o)[ROW_TILES][N], const u32 (&weights)[ROW_TILES][WORDS], u32 v_at) {
  const u32 lane_at = v_at + lane_index() % 4 * 2 * RIGHT_PITCH + lane_index() / 4 * 8;
  // A loop cannot index registers, so the weights move up to meet it.
  u32 waiting[ROW_TILES][WORDS];
#pragma unroll
  for (int i = 0; i < WORDS * ROW_TILES; ++i) waiting[i / WORDS][i % WORDS] = weights[i / WORDS][i % WORDS];
#pragma unroll 1
  for (int keys = 0; keys < WORDS / 8; ++keys) {
    Split<EXACT, 4> p[ROW_TILES];
#pragma unroll
    for (int t = 0; t < ROW_TILES; ++t) {
#pragma unroll
      for (int i = 0; i < 4; ++i) p[t].set(i, waiting[t][2 * i], waiting[t][2 * i + 1]);
#pragma unroll
      for (int i = 8; i < WORDS; ++i) waiting[t][i - 8] = waiting[t][i];
    }
#pragma unroll
    for (int step = 0; step < N / 8; ++step) {
      Split<EXACT, 2> v[2];
#pragma unroll
      for (int word = 0; word < 2; ++word) {
        const u32 at = lane_at + (16 * keys + 8 * word) * RIGHT_PITCH + 64 * step;
        const auto first = load_shared<Words<2>>(at), second = load_shared<Words<2>>(at + RIGHT_PITCH);
#pragma unroll
        for (int column = 0; column < 2; ++column)
          v[column].set(word, first.word[column], second.word[column]);
      }
      add_product<true>(o, 8 * step, p, v);
    }
  }
}
