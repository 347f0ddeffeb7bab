#include "attention/job.cuh"
#include "attention/panels.cuh"
#include "attention/rules.cuh"
// {% if STRETCHED %}
#include "attention/stretches.cuh"
// {% endif %}

// ---- What a forward kernel's producer passes to its consumers. A Q slot also carries the Task and a K slot
// the Block, which is how consumers learn what comes next.

// Tiles count columns of 16 bits.
constexpr int K_COLUMNS = HEAD_DIM / (FP8 ? 2 : 1), V_COLUMNS = HEAD_DIM_V / (FP8 ? 2 : 1);

using QRing = Ring<Q_AT, Q_BYTES, Q_STAGES, Q_BARRIERS_AT>;
using KRing = Ring<K_AT, K_BYTES, STAGES, K_BARRIERS_AT>;
// {% if not LATENT %}
using VRing = Ring<V_AT, V_BYTES, V_STAGES, V_BARRIERS_AT>;
using BiasRing = Ring<BIAS_AT, BIAS_BYTES, BIAS_STAGES, BIAS_BARRIERS_AT>;
// {% endif %}

// The count of keys is negative when no job is left.
struct alignas(16) Task : Job {
  DEV bool exists() const { return sequence.keys >= 0; }
};

DEV u32 task_address(const QRing& ring) { return shared_base() + TASKS_AT + sizeof(Task) * ring.slot; }

// Each warp that loads a part of the block has a word there.
DEV u32 block_address(const KRing& ring) {
  return shared_base() + BLOCKS_AT + sizeof(Block) * PRODUCER_WARPS * ring.slot;
}

DEV Block block_in(const KRing& ring) {
  const auto words = load_shared<Words<PRODUCER_WARPS>>(block_address(ring));
  u32 word = 0;
#pragma unroll
  for (int warp = 0; warp < PRODUCER_WARPS; ++warp) word |= words.word[warp];
  return {uniform(word)};
}

// The flag for a block that another follows.
DEV u32 stretch_flag(int key, int next_key) {
  // {% if STRETCHED %}
  return stretch_of(key) != stretch_of(next_key) ? Block::ENDS_STRETCH : 0;
  // {% else %}
  return 0;
  // {% endif %}
}

// {% if FP8 %}
// The warps that transpose V learn from this word whether the slot has a block, or all have come.
DEV u32 has_values_address(const VRing& ring) { return shared_base() + HAS_VALUES_AT + 4 * ring.slot; }
DEV void announce_values(const VRing& ring) { store_shared(has_values_address(ring), 1); }
DEV void end_values(const VRing& ring) {
  ring.await_free();
  store_shared(has_values_address(ring), 0);
  barrier_arrive_expecting(ring.full(), 0);
}
// {% elif not LATENT %}
DEV void announce_values(const VRing&) {}
DEV void end_values(const VRing&) {}
// {% endif %}

// Where several warps load them, keys come through cp.async, which products see only after a fence.
template <class AnyRing>
DEV void await_keys(const AnyRing& ring) {
  ring.await_full();
  if (PRODUCER_WARPS > 1) fence_async_proxy();
}

// Where a block is loaded from. Memory past a key length may hold anything, and 0 times NaN is NaN:
// so a block that would cross it is moved back, and the keys that it gains are hidden.
DEV int loaded_key(Block block, const Job& job) {
  return KEY_LENGTHS ? min(block.start(), job.sequence.keys - BLOCK_K) : block.start();
}

// A tile of several heads has few queries, whose windows often fit one block that starts where they do. On a
// cache, a block starts with a page, and among stretches always at the same keys.
DEV int anchor_of(Interval keys) {
  return PACKS_HEADS && BOUNDED_BEFORE && !CACHED && !INVARIANT && !FP8 ? keys.start & ~15 : 0;
}

// A fixed schedule deals tiles back and forth, which evens out falling lengths.
DEV int next_index(const Params& p, int round) {
  if (p.dynamic) return block_count() + atomic_add_global(p.counter, 1);
  return round * block_count() + (round % 2 ? block_count() - 1 - block_index() : block_index());
}
