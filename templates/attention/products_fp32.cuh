// ---- A warp's two products on fp32. Each number is split into a TF32 head and a tail. Heads meet
// in a TF32 product; both products of a head with a tail fit into one more, in bf16, where eight
// bits are enough. Together they are good to about 20 bits.

// A lane holds columns 4 (lane % 4) to 4 (lane % 4) + 3 of every 16 of the output.
constexpr bool INTERLEAVED_OUTPUT = true;

DEV float head_of(u32 x) { return as_float(x & 0xffffe000); }
DEV float tail_of(u32 x) { return as_float(x) - head_of(x); }

struct Left {
  u32 whole[4], tail_and_head[4];

  DEV void split() {
#pragma unroll
    for (int i = 0; i < 4; ++i) tail_and_head[i] = pack_pair<Bf16>(tail_of(whole[i]), head_of(whole[i]));
  }
};

DEV void add_product(float* c, const Left& a, u32 b0, u32 b1) {
  const auto whole_and_tail = [](u32 b) { return pack_pair<Bf16>(as_float(b), tail_of(b)); };
  mma<Bf16>(c, a.tail_and_head, whole_and_tail(b0), whole_and_tail(b1));
  mma<F32>(c, a.whole, b0, b1);
}

// S += Q K^T over CHUNK columns.
DEV void add_scores(float (&s)[ROW_TILES][BLOCK_K / 2], u32 q_at, u32 k_at) {
  // Unrolled whole, a wide head dim would outgrow the instruction cache.
  constexpr int UNROLL = CHUNK <= 128 ? CHUNK / 8 : 4;
#pragma unroll UNROLL
  for (int step = 0; step < CHUNK / 8; ++step) {
    Left q[ROW_TILES];
#pragma unroll
    for (int t = 0; t < ROW_TILES; ++t) {
      load_matrices(q[t].whole, down_then_across(q_at, Q_PITCH, t, step));
      q[t].split();
    }
#pragma unroll
    for (int keys = 0; keys < BLOCK_K / 16; ++keys) {
      u32 k[4];
      load_matrices(k, across_then_down(k_at, KV_PITCH, keys, step));
#pragma unroll
      for (int t = 0; t < ROW_TILES; ++t) {
        add_product(s[t] + 8 * keys, q[t], k[0], k[1]);
        add_product(s[t] + 8 * keys + 4, q[t], k[2], k[3]);
      }
    }
  }
}

// O += P V over SLICE columns. The sum over keys takes them in the order in which lanes hold them.
// Tensor cores round their sums towards zero, which would add up over a long row: so each block's
// product starts from zero and is added outside them.
DEV void add_values(float (&o)[ROW_TILES][SLICE / 2], const u32 (&weights)[ROW_TILES][BLOCK_K / 2],
                    u32 v_at) {
  Left p[ROW_TILES][BLOCK_K / 8];
#pragma unroll
  for (int t = 0; t < ROW_TILES; ++t) {
#pragma unroll
    for (int keys = 0; keys < BLOCK_K / 8; ++keys) {
      const u32* w = weights[t] + 4 * keys;
      p[t][keys] = {w[0], w[2], w[1], w[3]};
      p[t][keys].split();
    }
  }
  const u32 lane_at = v_at + lane_index() % 4 * 2 * KV_PITCH + lane_index() / 4 * 8;
#pragma unroll
  for (int step = 0; step < SLICE / 16; ++step) {
    float product[ROW_TILES][8] = {};
#pragma unroll
    for (int keys = 0; keys < BLOCK_K / 8; ++keys) {
      const u32 at = lane_at + 8 * keys * KV_PITCH + 64 * step;
      const auto first = load_shared<Words<2>>(at), second = load_shared<Words<2>>(at + KV_PITCH);
#pragma unroll
      for (int t = 0; t < ROW_TILES; ++t) {
        add_product(product[t], p[t][keys], first.word[0], second.word[0]);
        add_product(product[t] + 4, p[t][keys], first.word[1], second.word[1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 8 * ROW_TILES; ++i) o[i / 8][8 * step + i % 8] += product[i / 8][i % 8];
  }
}
