// ---- Fragments. A warp holds 16 rows of a matrix as `float x[columns / 2]` in each lane: element
// i is in the lane's row half_of(i), and the four lanes of a quad share their two rows.

DEV constexpr int half_of(int i) { return i / 2 % 2; }
// Which of the lane's columns element i is in, counted from 0.
DEV constexpr int ordinal_of(int i) { return i / 4 * 2 + i % 2; }
DEV int row_of(int half) { return lane_index() / 4 + 8 * half; }
DEV int column_of(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

// Which rows of the problem a lane's two are. An index past the last is padding.
struct Rows {
  int batch, head[2], index[2];
};

// Those of a fragment that starts at `first`.
DEV Rows rows_of_head(int batch, int head, int first) {
  return {batch, {head, head}, {first + row_of(0), first + row_of(1)}};
}

DEV float quad_max(float x) {
  x = fmaxf(x, shuffle_xor(x, 1));
  return fmaxf(x, shuffle_xor(x, 2));
}
DEV float quad_sum(float x) {
  x += shuffle_xor(x, 1);
  return x + shuffle_xor(x, 2);
}

template <int N>
DEV void clear(float (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = 0.f;
}

template <int N>
DEV void scale_rows(float (&x)[N], const float (&factor)[2]) {
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] *= factor[half_of(i)];
}

// Rounds elements i and i + 1 of a fragment into the left operand of a product.
DEV void set_pair(u32* operand, int i, float first, float second) {
  if constexpr (SAME<Element, F32>) {
    operand[i] = as_bits(first), operand[i + 1] = as_bits(second);
  } else {
    operand[i / 2] = pack_pair<Element>(first, second);
  }
}
