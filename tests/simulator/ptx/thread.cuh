DEV int thread_index() { return sim::place().thread; }
DEV int lane_index() { return sim::place().thread % sim::WARP; }
DEV int block_index() { return sim::place().block; }
DEV int block_count() { return sim::place().blocks; }

template <class T>
DEV T shuffle(T x, int lane) {
  u32 words[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(words, &x, sizeof(T));
  for (u32& word : words) word = sim::shuffle(sim::ALL_LANES, word, lane);
  __builtin_memcpy(&x, words, sizeof(T));
  return x;
}
template <class T>
DEV T shuffle_xor(T x, int lanes) {
  return shuffle(x, lane_index() ^ lanes);
}
template <class T>
DEV T uniform(T x) {
  return shuffle(x, 0);
}
DEV int not_hoisted(int x) { return x; }
DEV u32 ballot(bool x) { return sim::ballot(sim::ALL_LANES, x); }
DEV bool any_lane(bool x) { return ballot(x); }
DEV u32 sum_over_lanes(u32 x) {
  return sim::reduce(sim::ALL_LANES, x, [](u32 a, u32 b) { return a + b; });
}
DEV u32 or_over_lanes(u32 x) {
  return sim::reduce(sim::ALL_LANES, x, [](u32 a, u32 b) { return a | b; });
}

DEV void sync_warp() { sim::sync_warp(sim::ALL_LANES); }
DEV void sync_block() { sim::barrier_sync(0); }

DEV void sync_named(int barrier, int threads) { sim::barrier_sync(barrier, threads); }
DEV void arrive_named(int barrier, int threads) { sim::barrier_arrive(barrier, threads); }

DEV void await_previous_kernel() { sim::wait_for_predecessor(); }
