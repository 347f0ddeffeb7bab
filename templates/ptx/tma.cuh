// ---- TMA, the tensor memory accelerator. It moves one box of a tensor map, whose coordinates may be out of
// range.

// True in one lane of the warp, always the same. The compiler then knows that one thread runs, and
// keeps its values in the uniform registers that TMA reads.
DEV bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

DEV void tma_prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Counts the whole box's bytes on `barrier`, zero fill included.
DEV void tma_load(u32 to, const TensorMap& map, Box box, u32 barrier) {
  if constexpr (PACKED || NESTED_MAPS) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, { %3, %4, %5, %6, %7 }], [%2];" ::"r"(to),
        "l"(&map), "r"(barrier), "r"(box.column), "r"(box.row), "r"(box.head), "r"(map.fourth(box)),
        "r"(map.fifth(box))
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, { %3, %4, %5, %6 }], [%2];" ::"r"(to),
        "l"(&map), "r"(barrier), "r"(box.column), "r"(box.row), "r"(box.head), "r"(box.batch)
        : "memory");
  }
}

DEV void tma_store(const TensorMap& map, Box box, u32 from) {
  if constexpr (PACKED || NESTED_MAPS) {
    asm volatile(
        "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, { %2, %3, %4, %5, %6 }], [%0];" ::"r"(
            from),
        "l"(&map), "r"(box.column), "r"(box.row), "r"(box.head), "r"(map.fourth(box)), "r"(map.fifth(box))
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, { %2, %3, %4, %5 }], [%0];" ::"r"(from),
        "l"(&map), "r"(box.column), "r"(box.row), "r"(box.head), "r"(box.batch)
        : "memory");
  }
}
DEV void tma_commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Returns once this thread's committed stores have read their shared memory.
DEV void tma_await_store_reads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Makes this thread's stores to shared memory visible to TMA and the tensor cores.
DEV void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
