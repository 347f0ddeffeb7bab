// ---- Where a fragment lies among the scores.

struct Place {
  int batch, head;  // of the queries
  int row, column;
  int keys;  // of the batch entry
};

// Calls `use(i, element)` with each element's counterpart in a tensor of the scores' shape. Rows and
// columns out of range read the last.
template <class T, int N, class Use>
DEV void for_each_element(const Params& p, const Tensor& tensor, const Place& place, Use use) {
  const i64 down = BY_KEYS ? tensor.column_stride : tensor.row_stride;
  const i64 across = BY_KEYS ? tensor.row_stride : tensor.column_stride;
  const int last_row = (BY_KEYS ? p.len_k : p.len_q) - 1, last_column = (BY_KEYS ? p.len_q : p.len_k) - 1;
  const char* matrix = tensor.row(place.batch, place.head, 0);
  const char* rows[2] = {matrix + min(place.row + row_of(0), last_row) * down,
                         matrix + min(place.row + row_of(1), last_row) * down};
#pragma unroll
  for (int i = 0; i < N; ++i)
    use(i, load_global<T>(rows[half_of(i)] + u32(min(place.column + column_of(i), last_column)) * across));
}
