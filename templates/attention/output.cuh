// ---- Rounding and storing the output. A row has HEAD_DIM_V elements.

// Four consecutive elements.
using Four = Words<sizeof(Element)>;

DEV Four round_four(float a, float b, float c, float d) {
  Four four;
  if constexpr (SAME<Element, F32>) {
    const float values[4] = {a, b, c, d};
#pragma unroll
    for (int i = 0; i < sizeof(Element); ++i) four.word[i] = as_bits(values[i]);
  } else {
    four.word[0] = pack_pair<Element>(a, b), four.word[1] = pack_pair<Element>(c, d);
  }
  return four;
}

// Stores those of them that the row has, from a `column` that is a multiple of 4.
DEV void store_four(const Params& p, char* row, int column, Four four) {
  if constexpr (OUT_ALIGNED) {
    if (column < HEAD_DIM_V) store_global(row + column * sizeof(Element), four);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 bits = four.word[i * sizeof(Element) / 4] >> i * sizeof(Element) % 4 * 8;
      const Element element = {decltype(Element::bits)(bits)};
      if (column + i < HEAD_DIM_V) store_global(row + (column + i) * p.out.column_stride, element);
    }
  }
}

// Elements 2 i and 2 i + 1 of a fragment, normalised and rounded to 16 bits; zeros past its end.
template <int N>
DEV u32 output_pair(const float (&o)[N], const float (&normaliser)[2], int i) {
  if (2 * i >= N) return 0;
  return pack_pair<Element>(o[2 * i] * normaliser[i % 2], o[2 * i + 1] * normaliser[i % 2]);
}

// Stores a fragment as 16-bit elements, from `first_column` on. Neighbouring lanes swap a pair, so
// that a quad writes a whole 32-byte sector.
template <int N>
DEV void store_fragment(const Params& p, const Rows& rows, int first_column, const float (&o)[N],
                        const float (&normaliser)[2]) {
  const bool odd = lane_index() % 2;
  const int column = first_column + 8 * odd + lane_index() % 4 / 2 * 4;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    char* row = p.out.row(rows.batch, rows.head[half], rows.query[half]);
#pragma unroll
    for (int step = 0; step < ceil_div(N, 8); ++step) {
      const u32 left = output_pair(o, normaliser, 4 * step + half);
      const u32 right = output_pair(o, normaliser, 4 * step + 2 + half);
      const u32 swapped = shuffle_xor(odd ? left : right, 1);
      const Four four = {odd ? swapped : left, odd ? right : swapped};
      if (rows.query[half] < p.len_q) store_four(p, row, column + 16 * step, four);
    }
  }
}
