// ---- A warp's two products on 16-bit elements. It owns ROW_TILES fragments of 16 rows.

constexpr bool INTERLEAVED_OUTPUT = false;

// S += Q K^T over DEPTH columns.
template <int DEPTH, int LEFT_PITCH, int RIGHT_PITCH, int N>
DEV void add_scores(float (&s)[ROW_TILES][N], u32 q_at, u32 k_at) {
#pragma unroll
  for (int step = 0; step < DEPTH / 16; ++step) {
    u32 q[ROW_TILES][4];
#pragma unroll
    for (int t = 0; t < ROW_TILES; ++t) load_matrices(q[t], down_then_across(q_at, LEFT_PITCH, t, step));
#pragma unroll
    for (int keys = 0; keys < N / 8; ++keys) {
      u32 k[4];
      load_matrices(k, across_then_down(k_at, RIGHT_PITCH, keys, step));
#pragma unroll
      for (int t = 0; t < ROW_TILES; ++t) {
        mma<Element>(s[t] + 8 * keys, q[t], k[0], k[1]);
        mma<Element>(s[t] + 8 * keys + 4, q[t], k[2], k[3]);
      }
    }
  }
}

// O += P V over 2 N columns.
template <int RIGHT_PITCH, bool EXACT = false, int N, int WORDS>
DEV void add_values(float (&o)[ROW_TILES][N], const u32 (&weights)[ROW_TILES][WORDS], u32 v_at) {
#pragma unroll
  for (int keys = 0; keys < WORDS / 4; ++keys) {
#pragma unroll
    for (int step = 0; step < N / 8; ++step) {
      u32 v[4];
      load_matrices_transposed(v, down_then_across(v_at, RIGHT_PITCH, keys, step));
#pragma unroll
      for (int t = 0; t < ROW_TILES; ++t) {
        mma<Element>(o[t] + 8 * step, weights[t] + 4 * keys, v[0], v[1]);
        mma<Element>(o[t] + 8 * step + 4, weights[t] + 4 * keys, v[2], v[3]);
      }
    }
  }
}
