#include "ptx/copy.cuh"
#include "ptx/matrix.cuh"
#include "ptx/mma.cuh"
#include "attention/fragment.cuh"

// ---- Loading a tile of any layout into shared memory, row by row with padding between the rows.

DEV constexpr int power_of_two_from(int x) { return x <= 1 ? 1 : 2 * power_of_two_from((x + 1) / 2); }

// Where a row starts, if the tensor has it.
struct SourceRow {
  const char* start;
  bool exists;
};

// Each of TEAM_THREADS threads copies its share of ROWS x COLUMNS elements, VECTOR bytes at a time.
// `row_at(row)` is a SourceRow, of which `columns` elements exist. All else becomes zero.
template <class T, int VECTOR, int ROWS, int COLUMNS, int PITCH, class RowAt>
DEV void copy_tile(u32 to, RowAt row_at, int columns, i64 column_stride) {
  constexpr int ELEMENTS = VECTOR / sizeof(T), VECTORS = COLUMNS / ELEMENTS;
  // Where products rule, a thread takes several vectors of a row, which share its address.
  constexpr int WIDEST = VECTOR == 16 && sizeof(T) == 2 && TEAM_THREADS >= 128 ? 8 : 32;
  constexpr int ACROSS = VECTORS >= WIDEST ? WIDEST : power_of_two_from(VECTORS),
                DOWN = TEAM_THREADS / ACROSS;
  // Narrow copies are many and slow in any case: they stay a loop.
  constexpr int UNROLL = VECTOR == 16 ? ceil_div(ROWS, DOWN) : 2;
  // Wide rows of fp32 leave no registers to keep the addresses in.
  const u32 thread =
      (SAME<T, F32> && COLUMNS > 128 ? not_hoisted(thread_index()) : thread_index()) % TEAM_THREADS;
  const i64 vector_stride = ELEMENTS == 1 ? column_stride : VECTOR;
#pragma unroll UNROLL
  for (int first_row = 0; first_row < ROWS; first_row += DOWN) {
    const int row = first_row + thread / ACROSS;
    if (ROWS % DOWN != 0 && row >= ROWS) break;
    const SourceRow source = row_at(row);
#pragma unroll
    for (int first = 0; first < VECTORS; first += ACROSS) {
      const int vector = first + thread % ACROSS;
      if (VECTORS % ACROSS != 0 && vector >= VECTORS) break;
      const u32 at = to + row * PITCH + vector * VECTOR;
      const char* from = source.start + vector * vector_stride;
      const bool exists = source.exists && vector * ELEMENTS < columns;
      if constexpr (VECTOR >= 4) {
        copy_async<VECTOR>(at, from, exists);
      } else {
        store_shared(at, exists ? load_global<T>(from) : T{});
      }
    }
  }
}

// ---- Reading a tile whose rows are `pitch` bytes apart, an odd multiple of 16, so that no two of
// eight rows share a bank. These give a lane's address for loading 16 rows by 32 bytes as four
// matrices, in either order.

DEV u32 down_then_across(u32 tile, int pitch, int down, int across) {
  return tile + lane_index() % 16 * pitch + lane_index() / 16 * 16 + (16 * down * pitch + 32 * across);
}

DEV u32 across_then_down(u32 tile, int pitch, int down, int across) {
  const int row = lane_index() / 16 * 8 + lane_index() % 8;
  return tile + row * pitch + lane_index() / 8 % 2 * 16 + (16 * down * pitch + 32 * across);
}

// {% if Element == "F32" %}
#include "attention/thirds.cuh"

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

// These take more instructions to make, but are exact.
template <int WORDS>
struct Thirds {
  static constexpr int COUNT = THIRDS;
  u32 of[COUNT][WORDS];

  DEV void set(int word, u32 first, u32 second) {
    split_pair(as_float(first), as_float(second), [&](int part, u32 pair) { of[part][word] = pair; });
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

// Where `hopper_fp32_forward` or `hopper_fp32_backward` may serve the other direction, a score must have the
// bits that it has there. Or else the weight of a key that dominates its row would come back with the score's
// error. Repacking may pad a head dim to their least, 16.
constexpr bool SUMS_AS_WARPGROUPS = ARCH == 90 && HEAD_DIM > 12 && HEAD_DIM <= 128 && HEAD_DIM_V <= 128;

template <class Left, class Right, int N>
DEV void add_terms_apart(float (&leading)[ROW_TILES][N], float (&corrections)[ROW_TILES][N], int at,
                         const Left (&a)[ROW_TILES], const Right (&b)[2]) {
#pragma unroll
  for (int index = 0; index <= CORRECTIONS; ++index) {
    const Term term = index < CORRECTIONS ? correction(index) : Term{0, 0};
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; ++i) {
      float* sums = index < CORRECTIONS ? corrections[i / 2] : leading[i / 2];
      a[i / 2].template multiply<true>(sums + at + i % 2 * 4, term.left, b[i % 2], term.right);
    }
  }
}

// S += Q K^T over DEPTH columns. A lane pairs each of a step's first 8 columns with one of the next 8.
template <int DEPTH, int LEFT_PITCH, int RIGHT_PITCH, bool IS_DP = false, int N>
DEV void add_scores(float (&s)[ROW_TILES][N], u32 q_at, u32 k_at) {
  constexpr bool IS_APART = SUMS_AS_WARPGROUPS && !IS_DP;
  // A sum of very few terms in plain fp32 has next to no error.
  constexpr bool EXACT = HEAD_DIM < 8 || IS_APART, SECONDS = HEAD_DIM > 8 || HEAD_DIM_V > 8;
  float corrections[ROW_TILES][N] = {};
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
      if constexpr (IS_APART) {
        add_terms_apart(s, corrections, 8 * keys, q, k);
      } else {
        add_product<SECONDS>(s, 8 * keys, q, k);
      }
    }
  }
#pragma unroll
  for (int i = 0; IS_APART && i < ROW_TILES * N; ++i) s[i / N][i % N] += corrections[i / N][i % N];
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
// {% elif KvElement == Element %}
// ---- A warp's two products on 16-bit elements. It owns ROW_TILES fragments of 16 rows.

constexpr bool INTERLEAVED_OUTPUT = false;

// S += Q K^T over DEPTH columns.
template <int DEPTH, int LEFT_PITCH, int RIGHT_PITCH, bool IS_DP = false, int N>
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
// {% else %}
#include "ptx/bits.cuh"
#include "ptx/fp8.cuh"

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
template <int DEPTH, int LEFT_PITCH, int RIGHT_PITCH, bool IS_DP = false, int N>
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
// {% endif %}
