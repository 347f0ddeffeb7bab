// ---- Threads. Every warp-wide operation involves all 32 lanes.

DEV int thread_index() { return threadIdx.x; }
DEV int lane_index() { return threadIdx.x % 32; }
DEV int block_index() { return blockIdx.x; }
DEV int block_count() { return gridDim.x; }

template <class T>
DEV T shuffle(T x, int lane) {
  return __shfl_sync(~0u, x, lane);
}
template <class T>
DEV T shuffle_xor(T x, int lanes) {
  return __shfl_xor_sync(~0u, x, lanes);
}
// Tells the compiler what is already so: all lanes hold the same value.
template <class T>
DEV T uniform(T x) {
  return __shfl_sync(~0u, x, 0);
}
// Keeps the compiler from hoisting what depends on x out of a loop, where it would hold registers.
DEV int not_hoisted(int x) {
  asm volatile("" : "+r"(x));
  return x;
}
DEV bool any_lane(bool x) { return __any_sync(~0u, x); }
DEV u32 ballot(bool x) { return __ballot_sync(~0u, x); }
DEV u32 sum_over_lanes(u32 x) { return __reduce_add_sync(~0u, x); }
DEV u32 or_over_lanes(u32 x) { return __reduce_or_sync(~0u, x); }

DEV void sync_warp() { __syncwarp(); }
DEV void sync_block() { __syncthreads(); }

// Named barriers, from 1 to 15, complete when `threads` have synced or arrived.
DEV void sync_named(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
DEV void arrive_named(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// A kernel may start while the one before it still runs. It must call this before it touches
// global memory; from then on the next kernel may start in turn.
DEV void await_previous_kernel() {
  if constexpr (ARCH >= 90)
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}
