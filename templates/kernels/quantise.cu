#include "ptx/fp8.cuh"
#include "attention/block_sums.cuh"
#include "attention/eights.cuh"

// ==== Rounds Q, K less its mean, and V to E4M3. A thread block takes STRETCH rows of one head of one of
// them, and reads them twice: first for their scale, which is a power of two. Of Q it also leaves each row's
// score with the mean.

enum Which { OF_Q, OF_K, OF_V };

// It takes the largest number to between 128 and 256. Within these bounds, products of scales are usual
// numbers.
DEV float scale_for(float largest) {
  return as_float(clamp(int(as_bits(largest) >> 23) - 7, 127 - 40, 127 + 40) << 23);
}

extern "C" __global__ void __launch_bounds__(THREADS) quantise(const __grid_constant__ Params p) {
  const int which = block_index() < p.first_block[OF_K]   ? OF_Q
                    : block_index() < p.first_block[OF_V] ? OF_K
                                                          : OF_V;
  const int block = block_index() - p.first_block[which];
  // Neighbours are heads, whose rows usually lie together.
  const int head = block % p.heads[which], stretch = block / p.heads[which] % p.stretches[which];
  const int batch = block / p.heads[which] / p.stretches[which], column = own_column();
  const int first = stretch * STRETCH, end = min(first + STRETCH, p.rows[which]);
  const bool has_column = column < p.widths[which];
  await_previous_kernel();

  float mean[8] = {};
  const int key_head = batch * int(p.heads[OF_K]) + (which == OF_Q ? head / p.group_k : head);
#pragma unroll
  for (int i = 0; which != OF_V && i < 8; ++i)
    mean[i] = load_global<float>(p.means + 4 * (8ll * LANES * key_head + column + i));
  const auto read = [&](int row) {
    Eight eight = Eight::at(p.sources[which].row(batch, head, row), column, has_column && row < end);
#pragma unroll
    for (int i = 0; i < 8; ++i) eight.x[i] -= which == OF_K && row < end ? mean[i] : 0.f;
    return eight;
  };

  float largest = 0.f;
#pragma unroll 4
  for (int row = first + own_row(); row < end; row += ROWS) {
    const Eight eight = read(row);
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(finite_or_zero(eight.x[i])));
  }
  const float scale = scale_for(as_float(most_in_block(as_bits(largest)))), inverse = 1.f / scale;
  if (thread_index() == 0) store_global(p.scales[which].row(batch, head, stretch), scale);

#pragma unroll 4
  for (int rows = first; rows < end; rows += ROWS) {
    const int row = rows + own_row();
    const Eight eight = read(row);
    // E4M3 has no infinity, and its largest number would hide one. It becomes NaN.
    const auto scaled = [&](float x) { return fmaf(x, 0.f, x * inverse); };
    const auto four = [&](const float* x) {
      return pack_e4m3(scaled(x[0]), scaled(x[1]), scaled(x[2]), scaled(x[3]));
    };
    if (has_column && row < end)
      store_global(p.targets[which].row(batch, head, row) + column,
                   Words<2>{four(eight.x), four(eight.x + 4)});
    if (which != OF_Q) continue;
    float score = 0.f;
#pragma unroll
    for (int i = 0; i < 8; ++i) score = fmaf(eight.x[i], mean[i], score);
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) score += shuffle_xor(score, distance);
    const i64 index = i64(batch * int(p.heads[OF_Q]) + head) * p.rows[OF_Q] + row;
    if (column == 0 && row < end) store_global(p.mean_scores + 4 * index, score * p.scale);
  }
}
