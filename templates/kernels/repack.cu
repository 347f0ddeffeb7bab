// ==== Copies a few tensors of any layout into the workspace, or with UNPACKS out of it.
//
// There each has its rows one after another, padded with zeros to whole vectors of 16 bytes. A thread takes
// one vector. A warp's lanes go along a row, or down 32 rows where a column's elements are the nearer.

constexpr int ELEMENTS = 16 / sizeof(Element);

struct alignas(16) Vector {
  Element elements[ELEMENTS];
};

// The loads and stores of a warp's 32 vectors, which lie end to end, with neighbouring elements in
// neighbouring lanes. A lane that stored its own would write a sector for each element.
DEV void unpack_across(const char* first_vector, char* own, int count, i64 column_stride) {
  char* to[ELEMENTS];
  Element elements[ELEMENTS] = {};
  const int element = lane_index() % ELEMENTS;
#pragma unroll
  for (int i = 0; i < ELEMENTS; ++i) {
    const int index = 32 * i + lane_index(), owner = index / ELEMENTS;
    char* start = reinterpret_cast<char*>(shuffle(u64(own), owner));
    to[i] = element < shuffle(count, owner) ? start + element * column_stride : nullptr;
    if (to[i]) elements[i] = load_global<Element>(first_vector + index * sizeof(Element));
  }
#pragma unroll
  for (int i = 0; i < ELEMENTS; ++i) {
    if (to[i]) store_global(to[i], elements[i]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) repack(const __grid_constant__ Params p) {
  int copy = 0;
#pragma unroll
  for (int i = 1; i < COPIES; ++i) copy += block_index() >= p.first_block[i];
  const Tensor& tensor = p.tensor[copy];
  const Divisor &vectors = p.vectors[copy], &rows = p.rows[copy], &heads = p.heads[copy];
  const bool goes_down = p.goes_down[copy];

  const int thread = (block_index() - p.first_block[copy]) * THREADS + thread_index();
  const int vector = goes_down ? thread / 32 % vectors : thread % vectors;
  const int row = goes_down ? thread / 32 / vectors * 32 + lane_index() : thread / vectors;
  const int matrix = row / rows;
  const bool exists = row < p.all_rows[copy];
  // How many of the vector's elements the tensor has, if no more than all.
  const int count = exists ? p.width[copy] - vector * ELEMENTS : 0;
  char* own =
      tensor.row(matrix / heads, matrix % heads, row % rows) + vector * ELEMENTS * tensor.column_stride;
  char* packed = p.packed[copy] + 16 * (i64(row) * int(vectors) + vector);
  await_previous_kernel();

  if (UNPACKS && !goes_down)
    return unpack_across(packed - 16 * lane_index(), own, count, tensor.column_stride);
  if (!exists) return;
  Vector values = UNPACKS ? load_global<Vector>(packed) : Vector{};
#pragma unroll
  for (int i = 0; i < ELEMENTS; ++i) {
    if (i >= count) continue;
    if constexpr (UNPACKS) {
      store_global(own + i * tensor.column_stride, values.elements[i]);
    } else {
      values.elements[i] = load_global<Element>(own + i * tensor.column_stride);
    }
  }
  if (!UNPACKS) store_global(packed, values);
}
