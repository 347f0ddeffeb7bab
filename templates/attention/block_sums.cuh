#include "attention/lane_sums.cuh"

// ---- Sums and maxima over a thread block. They take the first SUM_WORDS words of shared memory.

constexpr int SUM_WORDS = 32;

DEV u32 word_at(int index) { return shared_base() + 4 * index; }

// Returns the sum of `x` over the threads before this one, in a fixed order, and adds all to `total`.
template <class T>
DEV T sum_before(T x, T& total) {
  const int warp = thread_index() / 32;
  const T in_warp = running_sum(x);
  sync_block();
  if (lane_index() == 31) store_shared(word_at(warp), in_warp);
  sync_block();
  const T of_warps = running_sum(lane_index() < THREADS / 32 ? load_shared<T>(word_at(lane_index())) : T(0));
  const T of_earlier = shuffle(of_warps, max(warp - 1, 0)), before = total + (warp ? of_earlier : T(0));
  total += shuffle(of_warps, 31);
  return before + (in_warp - x);
}

// The sums of both numbers over up to 512 threads, in a fixed order.
DEV Floats<2> sums_in_block(Floats<2> own) {
#pragma unroll
  for (int i = 0; i < 10; ++i) own.x[i % 2] += shuffle_xor(own.x[i % 2], 1 << i / 2);
  sync_block();
  if (lane_index() == 0) store_shared(word_at(thread_index() / 32 * 2), own);
  sync_block();
  Floats<2> sums = {};
#pragma unroll
  for (int warp = 0; warp < THREADS / 32; ++warp) {
    const auto theirs = load_shared<Floats<2>>(word_at(2 * warp));
    sums.x[0] += theirs.x[0], sums.x[1] += theirs.x[1];
  }
  return sums;
}

DEV int most_in_block(int x) {
  const auto most_in_warp = [](int most) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) most = max(most, shuffle_xor(most, distance));
    return most;
  };
  const int in_warp = most_in_warp(x);
  sync_block();
  if (lane_index() == 0) store_shared(word_at(thread_index() / 32), in_warp);
  sync_block();
  return most_in_warp(load_shared<int>(word_at(lane_index() % (THREADS / 32))));
}
