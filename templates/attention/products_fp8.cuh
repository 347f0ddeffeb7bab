// ---- A warp's two products where K and V are 8-bit floats, widened exactly in registers.

// A lane holds columns 4 (lane % 4) to 4 (lane % 4) + 3 of every 16 of the output.
constexpr bool INTERLEAVED_OUTPUT = true;

// For GPUs with no instruction for it: the same bits in an F16 are the number over 256.
DEV float e4m3_to_float(u32 byte) {
  const u32 magnitude = byte & 0x7f;
  return 256.f * to_float(F16{u16(magnitude == 0x7f ? 0x7fff : (byte & 0x80) << 8 | magnitude << 7)});
}

// Bytes FIRST and SECOND of a word, as a pair of Element.
template <int FIRST, int SECOND>
DEV u32 widen(u32 word) {
  u32 halves;
  if constexpr (SAME<KvElement, E5M2>) {
    halves = pick_bytes(word, 0, 0x0404 | FIRST << 4 | SECOND << 12);
  } else if constexpr (ARCH >= 89) {
    halves = e4m3_pair_to_f16(pick_bytes(word, 0, FIRST | SECOND << 4));
  } else {
    return pack_pair<Element>(e4m3_to_float(word >> 8 * FIRST), e4m3_to_float(word >> 8 * SECOND));
  }
  if constexpr (SAME<Element, F16>) return halves;
  return pack_pair<Element>(to_float(F16{u16(halves)}), to_float(F16{u16(halves >> 16)}));
}

// S += Q K^T over DEPTH columns. A lane gets four neighbouring columns of K, so it takes the same of Q.
template <int DEPTH, int LEFT_PITCH, int RIGHT_PITCH, int N>
DEV void add_scores(float (&s)[ROW_TILES][N], u32 q_at, u32 k_at) {
  static_assert(ROW_TILES == 1);
  const u32 lane_at = q_at + row_of(0) * LEFT_PITCH + lane_index() % 4 * 8;
#pragma unroll
  for (int step = 0; step < DEPTH / 32; ++step) {
    u32 q[2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto four = load_shared<Words<2>>(lane_at + i % 2 * 8 * LEFT_PITCH + 64 * step + i / 2 * 32);
      q[i / 2][i % 2] = four.word[0], q[i / 2][i % 2 + 2] = four.word[1];
    }
#pragma unroll
    for (int keys = 0; keys < N / 8; ++keys) {
      u32 k[4];
      load_matrices(k, down_then_across(k_at, RIGHT_PITCH, keys, step));
#pragma unroll
      for (int i = 0; i < 4; ++i)
        mma<Element>(s[0] + 8 * keys + i % 2 * 4, q[i / 2], widen<0, 1>(k[i]), widen<2, 3>(k[i]));
    }
  }
}

// O += P V over 2 N columns. Transposing moves bytes in pairs: even and odd columns part afterwards.
template <int RIGHT_PITCH, bool EXACT = false, int N, int WORDS>
DEV void add_values(float (&o)[ROW_TILES][N], const u32 (&weights)[ROW_TILES][WORDS], u32 v_at) {
#pragma unroll
  for (int keys = 0; keys < WORDS / 4; ++keys) {
#pragma unroll
    for (int step = 0; step < N / 16; ++step) {
      u32 v[4];
      load_matrices_transposed(v, down_then_across(v_at, RIGHT_PITCH, keys, step));
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        float* columns = o[0] + 16 * step + 4 * i;
        mma<Element>(columns, weights[0] + 4 * keys, widen<0, 2>(v[i]), widen<0, 2>(v[i + 1]));
        mma<Element>(columns + 4, weights[0] + 4 * keys, widen<1, 3>(v[i]), widen<1, 3>(v[i + 1]));
      }
    }
  }
}
