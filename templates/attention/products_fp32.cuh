// ---- A warp's two products on fp32. Each number is split into a TF32 head and a tail. Heads meet
// in a TF32 product; both products of a head with a tail fit into one more, in bf16, where eight
// bits are enough. Together they are good to about 20 bits.

// A lane holds columns 4 (lane % 4) to 4 (lane % 4) + 3 of every 16 of the output.
constexpr bool INTERLEAVED_OUTPUT = true;

// Tensor cores cut off an operand's last 13 bits. ROUNDS halves the tail and the error, for one more
// instruction. It is for the two results whose difference makes dS: dP, and O in delta.
template <bool IS_LEFT, bool ROUNDS>
struct Split {
  u32 operand, crossed;

  DEV explicit Split(u32 x) : operand(x + (ROUNDS ? 0x1000 : 0)) {
    const float head = as_float(operand & 0xffffe000), tail = as_float(x) - head;
    // Where the rows are keys, the operands swap their forms, so that a score has the bits of forward's.
    crossed = IS_LEFT != BY_KEYS ? pack_pair<Bf16>(tail, head) : pack_pair<Bf16>(as_float(x), tail);
  }
};

struct Left {
  u32 whole[4], crossed[4];

  template <bool ROUNDS>
  DEV void split() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Split<true, ROUNDS> parts(whole[i]);
      whole[i] = parts.operand, crossed[i] = parts.crossed;
    }
  }
};

template <bool ROUNDS>
DEV void add_product(float* c, const Left& a, u32 b0, u32 b1) {
  const Split<false, ROUNDS> first(b0), second(b1);
  mma<Bf16>(c, a.crossed, first.crossed, second.crossed);
  mma<F32>(c, a.whole, first.operand, second.operand);
}

// S += Q K^T over DEPTH columns.
template <int DEPTH, int LEFT_PITCH, int RIGHT_PITCH, bool ROUNDS = false, int N>
DEV void add_scores(float (&s)[ROW_TILES][N], u32 q_at, u32 k_at) {
  // Unrolled whole, a wide head dim would outgrow the instruction cache.
  constexpr int UNROLL = DEPTH <= 128 ? DEPTH / 8 : 4;
#pragma unroll UNROLL
  for (int step = 0; step < DEPTH / 8; ++step) {
    Left q[ROW_TILES];
#pragma unroll
    for (int t = 0; t < ROW_TILES; ++t) {
      load_matrices(q[t].whole, down_then_across(q_at, LEFT_PITCH, t, step));
      q[t].template split<ROUNDS>();
    }
#pragma unroll
    for (int keys = 0; keys < N / 8; ++keys) {
      u32 k[4];
      load_matrices(k, across_then_down(k_at, RIGHT_PITCH, keys, step));
#pragma unroll
      for (int t = 0; t < ROW_TILES; ++t) {
        add_product<ROUNDS>(s[t] + 8 * keys, q[t], k[0], k[1]);
        add_product<ROUNDS>(s[t] + 8 * keys + 4, q[t], k[2], k[3]);
      }
    }
  }
}

// O += P V over 2 N columns. The sum over keys takes them in the order in which lanes hold them.
// Tensor cores round their sums towards zero, which would add up over a long row: so each block's
// product starts from zero and is added outside them.
template <int RIGHT_PITCH, bool ROUNDS = false, int N, int WORDS>
DEV void add_values(float (&o)[ROW_TILES][N], const u32 (&weights)[ROW_TILES][WORDS], u32 v_at) {
  Left p[ROW_TILES][WORDS / 4];
#pragma unroll
  for (int t = 0; t < ROW_TILES; ++t) {
#pragma unroll
    for (int keys = 0; keys < WORDS / 4; ++keys) {
      const u32* w = weights[t] + 4 * keys;
      p[t][keys] = {w[0], w[2], w[1], w[3]};
      p[t][keys].template split<false>();
    }
  }
  const u32 lane_at = v_at + lane_index() % 4 * 2 * RIGHT_PITCH + lane_index() / 4 * 8;
#pragma unroll
  for (int step = 0; step < N / 8; ++step) {
    float product[ROW_TILES][8] = {};
#pragma unroll
    for (int keys = 0; keys < WORDS / 4; ++keys) {
      const u32 at = lane_at + 8 * keys * RIGHT_PITCH + 64 * step;
      const auto first = load_shared<Words<2>>(at), second = load_shared<Words<2>>(at + RIGHT_PITCH);
#pragma unroll
      for (int t = 0; t < ROW_TILES; ++t) {
        add_product<ROUNDS>(product[t], p[t][keys], first.word[0], second.word[0]);
        add_product<ROUNDS>(product[t] + 4, p[t][keys], first.word[1], second.word[1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 8 * ROW_TILES; ++i) o[i / 8][8 * step + i % 8] += product[i / 8][i % 8];
  }
}
