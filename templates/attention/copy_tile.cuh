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
  constexpr int ACROSS = VECTORS >= 32 ? 32 : power_of_two_from(VECTORS), DOWN = TEAM_THREADS / ACROSS;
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
