// ---- Rows of 16-bit elements, eight to a lane.

// So that one infinity spoils no mean or scale.
DEV float finite_or_zero(float x) { return fabsf(x) < -minus_infinity() ? x : 0.f; }

struct Eight {
  float x[8];

  // Zeros if the row has no such columns.
  static DEV Eight at(const char* row, int column, bool exists) {
    const Words<4> words = exists ? load_global<Words<4>>(row + 2 * column) : Words<4>{};
    Eight eight;
#pragma unroll
    for (int i = 0; i < 8; ++i) eight.x[i] = to_float(Element{u16(words.word[i / 2] >> i % 2 * 16)});
    return eight;
  }
};

// LANES neighbouring lanes take a row, and a thread block takes ROWS at a time.
constexpr int ROWS = THREADS / LANES;
DEV int own_row() { return thread_index() / LANES; }
DEV int own_column() { return thread_index() % LANES * 8; }
