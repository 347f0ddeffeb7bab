// ---- A ring of SLOTS buffers at AT, filled by one producer thread and read by consumer warps. Each
// slot has two barriers at BARRIERS_AT: `full` (the producer and its bytes) and `free` (every warp).
// Each side keeps its own position in the ring.

template <int AT, int SLOT_BYTES, int SLOTS, int BARRIERS_AT>
struct Ring {
  u32 slot = 0, parity = 0;

  // The position after `count` slots.
  static DEV Ring at(u32 count) { return {count % SLOTS, count / SLOTS % 2}; }

  static DEV void init(int consumer_warps, int producers = 1) {
#pragma unroll
    for (u32 slot = 0; slot < SLOTS; ++slot) {
      barrier_init(Ring{slot}.full(), producers);
      barrier_init(Ring{slot}.free(), consumer_warps);
    }
  }

  DEV u32 data() const { return shared_base() + AT + slot * SLOT_BYTES; }
  DEV u32 full() const { return shared_base() + BARRIERS_AT + 16 * slot; }
  DEV u32 free() const { return full() + 8; }

  // On the first lap this returns at once.
  DEV void await_free() const { barrier_wait(free(), parity ^ 1); }
  DEV void await_full() const { barrier_wait(full(), parity); }

  // The whole warp must be done with the slot.
  DEV void release() {
    barrier_arrive_if(free(), lane_index() == 0);
    advance();
  }

  // For a slot that lanes read themselves. Their loads may still be queued when the barrier is
  // reached, and only a proxy fence keeps the copy engine from overtaking them.
  DEV void release_after_loads() {
    fence_async_proxy();
    sync_warp();
    release();
  }

  // Passes over a slot unread. Every lane must have seen it full before it can be filled again.
  DEV void skip() {
    await_full();
    sync_warp();
    release();
  }

  DEV void advance() {
    if (++slot == SLOTS) slot = 0, parity ^= 1;
  }
};
