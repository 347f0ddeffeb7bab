// ---- Fragments. A warp holds 16 rows of a matrix as `float x[columns / 2]` in each lane: element
// i is in the lane's row half_of(i), and the four lanes of a quad share their two rows.

DEV constexpr int half_of(int i) { return i / 2 % 2; }
// Which of the lane's columns element i is in, counted from 0.
DEV constexpr int ordinal_of(int i) { return i / 4 * 2 + i % 2; }
DEV int row_of(int half) { return lane_index() / 4 + 8 * half; }
DEV int column_of(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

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
template <class T>
DEV void set_pair(u32* operand, int i, float first, float second) {
  if constexpr (SAME<T, F32>) {
    operand[i] = as_bits(first), operand[i + 1] = as_bits(second);
  } else {
    operand[i / 2] = pack_pair<T>(first, second);
  }
}

// ---- Rounding and storing results.

// {% if INVARIANT %}
// Merging an empty stretch turns -0 into 0, so this does too.
DEV float normalised(float x, float factor) { return fmaf(x, factor, 0.f); }
// {% else %}
DEV float normalised(float x, float factor) { return x * factor; }
// {% endif %}

// Elements 2 i and 2 i + 1 of a fragment, times their row's factor, in 16 bits; zeros past its end.
template <class T, int N>
DEV u32 output_pair(const float (&x)[N], const float (&factor)[2], int i) {
  if (2 * i >= N) return 0;
  return pack_pair<T>(normalised(x[2 * i], factor[i % 2]), normalised(x[2 * i + 1], factor[i % 2]));
}

// Matrices of T, of `height` rows by `width`. If ALIGNED, each row is whole, aligned fours.
template <class T, bool ALIGNED>
struct Output {
  // Four consecutive elements.
  using Four = Words<sizeof(T)>;

  const Tensor& tensor;
  int height, width;

  // Stores those of four elements that the row has, from a `column` that is a multiple of 4.
  DEV void store_four(char* row, int column, Floats<4> values) const {
    Four four;
#pragma unroll
    for (int i = 0; i < sizeof(T); ++i)
      four.word[i] =
          SAME<T, F32> ? as_bits(values.x[i]) : pack_pair<T>(values.x[2 * i % 4], values.x[2 * i % 4 + 1]);
    store_rounded(row, column, four);
  }

  // Stores a fragment times a factor for each row, from `first_column` on. Neighbouring lanes swap a
  // pair, so that a quad writes whole 32-byte sectors.
  template <class Rows, int N>
  DEV void store_fragment(const Rows& rows, int first_column, const float (&x)[N],
                          const float (&factor)[2]) const {
    if constexpr (SAME<T, F32> && ALIGNED) return store_pairs(rows, first_column, x, factor);
    const bool odd = lane_index() % 2;
    const int column = first_column + 8 * odd + lane_index() % 4 / 2 * 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      char* row = rows.address(tensor, half);
#pragma unroll
      for (int step = 0; step < ceil_div(N, 8); ++step) {
        constexpr int PAIR_WORDS = sizeof(T) / 2;
        Four four;
#pragma unroll
        for (int word = 0; word < PAIR_WORDS; ++word) {
          const auto part = [&](int pair) {
            if constexpr (SAME<T, F32>) return 2 * pair < N ? as_bits(x[2 * pair + word] * factor[half]) : 0;
            return output_pair<T>(x, factor, pair);
          };
          const u32 left = part(4 * step + half), right = part(4 * step + 2 + half);
          const u32 swapped = shuffle_xor(odd ? left : right, 1);
          four.word[word] = odd ? swapped : left, four.word[PAIR_WORDS + word] = odd ? right : swapped;
        }
        if (rows.index[half] < height) store_rounded(row, column + 16 * step, four);
      }
    }
  }

  // In fp32, a lane's own pairs fill sectors already.
  template <class Rows, int N>
  DEV void store_pairs(const Rows& rows, int first_column, const float (&x)[N],
                       const float (&factor)[2]) const {
    const int column = first_column + not_hoisted(thread_index()) % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      char* row = rows.address(tensor, half) + 4 * column;
#pragma unroll
      for (int i = 2 * half; i < N; i += 4) {
        if (rows.index[half] < height && (column + i / 4 * 8) / 4 * 4 < width)
          store_global(row + i / 4 * 32, Floats<2>{x[i] * factor[half], x[i + 1] * factor[half]});
      }
    }
  }

  // The same where a lane holds columns 4 (lane % 4) to 4 (lane % 4) + 3 of every 16.
  template <class Rows, int N>
  DEV void store_interleaved(const Rows& rows, int first_column, const float (&x)[N],
                             const float (&factor)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (rows.index[half] >= height) continue;
      char* row = rows.address(tensor, half);
#pragma unroll
      for (int step = 0; step < N / 8; ++step)
        store_four(row, first_column + 16 * step + lane_index() % 4 * 4,
                   interleaved_four(x, step, half, factor[half]));
    }
  }

  template <int N>
  static DEV Floats<4> interleaved_four(const float (&x)[N], int step, int half, float factor) {
    const float* own = x + 8 * step + 2 * half;
    return {own[0] * factor, own[4] * factor, own[1] * factor, own[5] * factor};
  }

  DEV void store_rounded(char* row, int column, Four four) const {
    if constexpr (ALIGNED) {
      if (column < width) store_global(row + column * sizeof(T), four);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 bits = four.word[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8;
        if (column + i < width)
          store_global(row + (column + i) * tensor.column_stride, T{decltype(T::bits)(bits)});
      }
    }
  }
};
