#include "attention/eights.cuh"

// ==== Writes about the mean of each head's keys. Any vector taken from all keys leaves the weights as they
// are, so a sample will do.

extern "C" __global__ void __launch_bounds__(THREADS) average_keys(const __grid_constant__ Params p) {
  constexpr int SAMPLE = 256;
  await_previous_kernel();
  float sums[8] = {};
#pragma unroll
  for (int i = own_row(); i < SAMPLE; i += ROWS) {
    // An odd step keeps the sample from one column of an image.
    const int key = i * (p.len_k / SAMPLE | 1) % p.len_k;
    const char* row = p.k.row(block_index() / p.heads, block_index() % p.heads, key);
    const Eight eight = Eight::at(row, own_column(), own_column() < p.head_dim);
#pragma unroll
    for (int j = 0; j < 8; ++j) sums[j] += finite_or_zero(eight.x[j]) / SAMPLE;
  }
#pragma unroll
  for (int j = 0; j < 8; ++j) store_shared(shared_base() + 4 * (8 * thread_index() + j), sums[j]);
  sync_block();
  if (thread_index() >= 8 * LANES) return;
  float mean = 0.f;
  for (int row = 0; row < ROWS; ++row)
    mean += load_shared<float>(shared_base() + 4 * (8 * LANES * row + thread_index()));
  store_global(p.means + 4 * (8ll * LANES * block_index() + thread_index()), mean);
}
