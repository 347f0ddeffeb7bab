// ---- Sums and maxima over a thread block. They take the first SUM_WORDS words of shared memory.

constexpr int SUM_WORDS = 32;

DEV u32 word_at(int index) { return shared_base() + 4 * index; }

// Returns the sum of `x` over the threads before this one, in a fixed order, and adds all to `total`.
template <class T>
DEV T sum_before(T x, T& total) {
  const auto running_sum = [](T sum) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const T lower = shuffle(sum, max(lane_index() - distance, 0));
      if (lane_index() >= distance) sum += lower;
    }
    return sum;
  };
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
