// Asynchronous copies. Each poisons its destination in shared memory when issued, and reads its
// source only when it finishes.

#include "state.h"

namespace sim {

void copy_async(u32 to, const void* from, u32 bytes, u32 source_bytes) {
  if ((bytes != 4 && bytes != 8 && bytes != 16) || source_bytes > bytes)
    fault("cp.async cannot copy %u of %u bytes", source_bytes, bytes);
  u8* destination = shared_at(to, bytes, bytes, WRITE);
  const u8* source = source_bytes ? global_at(from, source_bytes, bytes, READ) : nullptr;
  std::memset(destination, POISON, bytes);
  self().copies.push_back({destination, source, bytes, source_bytes});
  ++self().copy_groups.issued;
}

static void finish_copies(u64 until) {
  Thread& thread = self();
  if (until <= thread.copy_groups.retired) return;
  auto end = thread.copies.begin() + (until - thread.copy_groups.retired);
  for (auto copy = thread.copies.begin(); copy != end; ++copy)
    std::fill(std::copy_n(copy->from, copy->source_bytes, copy->to), copy->to + copy->bytes, 0);
  thread.copies.erase(thread.copies.begin(), end);
  thread.copy_groups.retired = until;
}

void copy_commit() {
  self().copy_groups.commit();
  if (machine->latencies[TENSOR_LOAD] == 1) finish_copies(self().copy_groups.issued);
}

void copy_wait(u32 groups_left) { finish_copies(self().copy_groups.due(groups_left)); }

void copy_arrive(u32 mbarrier) {
  ++own_block().transfers;
  defer(TENSOR_LOAD, mbarrier_at(mbarrier).phases, [mbarrier, issued = self().copy_groups.issued] {
    finish_copies(issued);
    --own_block().transfers;
    count_arrival(mbarrier, 0);
  });
}

constexpr u32 BOX_BYTES = 128;

namespace {
// A box of a tensor and its place in shared memory.
struct Box {
  TensorMap map;
  std::array<int, 5> at;
  u32 address;

  Box(const void* encoded, u32 rank, const int (&corner)[5], u32 address)
      : at{corner[0], corner[1], corner[2], corner[3], corner[4]}, address(address) {
    if (reinterpret_cast<u64>(encoded) % 64) fault("a tensor map is not aligned to 64 bytes");
    std::memcpy(&map, encoded, sizeof map);
    if (std::memcmp(map.signature, "tensor m", 8))
      fault("a tensor copy is given something that is no tensor map");
    if (rank != map.rank) fault("a copy of %u axes is given a map of %u", rank, map.rank);
    if (at[0] * map.byte_strides[0] % 16) fault("a box starts at column %d, off a 16-byte boundary", at[0]);
    global_at(map.address, 1, 16, READ);
  }

  u32 bytes() const { return map.box_sizes[1] * map.box_sizes[2] * BOX_BYTES; }

  // Calls `visit(shared, global, bytes)` for each 16-byte chunk, with how much of it is in range.
  template <class Visit>
  void for_each_chunk(Access shared_access, Access global_access, Visit visit) const {
    long long width = map.byte_strides[0];
    for (u32 offset = 0; offset < bytes(); offset += 16) {
      const long long row = offset / BOX_BYTES;
      const long long index[5] = {at[0] + offset % BOX_BYTES / width, at[1] + row % map.box_sizes[1],
                                  at[2] + row / map.box_sizes[1], at[3], at[4]};
      u64 global = reinterpret_cast<u64>(map.address);  // which may wrap around
      bool inside = true;
      for (int axis = 0; axis < 5; ++axis) {
        inside &= index[axis] >= 0 && index[axis] < map.sizes[axis];
        global += index[axis] * map.byte_strides[axis];
      }
      u32 count = inside ? std::min(16ll, (map.sizes[0] - index[0]) * width) : 0;
      visit(shared_at(swizzled(address + offset, BOX_BYTES), 16, 16, shared_access),
            inside ? global_at(reinterpret_cast<const void*>(global), count, 16, global_access) : nullptr,
            count);
    }
  }
};
}  // namespace

template <class Copy>
static void start_load(u32 to, u32 bytes, u32 alignment, u32 mbarrier, Copy copy) {
  std::memset(shared_at(to, bytes, alignment, ASYNC_WRITE), POISON, bytes);
  ++own_block().transfers;
  defer(TENSOR_LOAD, mbarrier_at(mbarrier).phases, [=] {
    copy();
    --own_block().transfers;
    Mbarrier& barrier = mbarrier_at(mbarrier);
    barrier.pending_bytes -= bytes;
    settle(barrier);
  });
}

template <class Copy>
static void start_store(u32 from, u32 bytes, u32 alignment, Copy copy) {
  shared_at(from, bytes, alignment, ASYNC_READ);
  ++own_block().transfers;
  ++self().store_groups.issued;
  self().stores.push_back(copy);
  // The oldest goes first, so that a count says which have finished.
  defer(TENSOR_STORE, self().stores_done, [] {
    self().stores.front()();
    self().stores.erase(self().stores.begin());
    --own_block().transfers;
    self().stores_done.advance();
  });
}

void tensor_load(u32 to, const void* map, u32 rank, const int (&at)[5], u32 mbarrier) {
  Box box(map, rank, at, to);
  start_load(to, box.bytes(), 128, mbarrier, [box] {
    box.for_each_chunk(ASYNC_WRITE, READ, [](u8* shared, const u8* global, u32 bytes) {
      std::fill(std::copy_n(global, bytes, shared), shared + 16, 0);
    });
  });
}

void tensor_store(u32 from, const void* map, u32 rank, const int (&at)[5]) {
  Box box(map, rank, at, from);
  if (*std::min_element(at, at + 5) < 0) fault("a tensor store has a negative coordinate");
  start_store(from, box.bytes(), 128, [box] {
    box.for_each_chunk(LATE_READ, WRITE,
                       [](const u8* shared, u8* global, u32 bytes) { std::copy_n(shared, bytes, global); });
  });
}

static u8* run_at(const void* pointer, u32 bytes, Access access) {
  if (bytes % 16) fault("a bulk copy cannot move %u bytes", bytes);
  return global_at(pointer, bytes, 16, access);
}

void bulk_load(u32 to, const void* from, u32 bytes, u32 mbarrier) {
  const u8* source = run_at(from, bytes, READ);
  start_load(to, bytes, 16, mbarrier,
             [=] { std::copy_n(source, bytes, shared_at(to, bytes, 16, ASYNC_WRITE)); });
}

void bulk_add(void* to, u32 from, u32 bytes) {
  float* sums = reinterpret_cast<float*>(run_at(to, bytes, WRITE));
  start_store(from, bytes, 16, [=] {
    const float* terms = reinterpret_cast<const float*>(shared_at(from, bytes, 16, LATE_READ));
    for (u32 i = 0; i < bytes / 4; ++i) sums[i] += terms[i];
  });
}

void tensor_store_commit() { self().store_groups.commit(); }

void tensor_store_wait(u32 groups_left) {
  self().stores_done.await(self().store_groups.due(groups_left), "cp.async.bulk.wait_group", groups_left);
}

}  // namespace sim
