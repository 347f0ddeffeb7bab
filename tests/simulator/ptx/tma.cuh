constexpr bool HAS_FIFTH_AXIS = PACKED || NESTED_MAPS;

DEV void tma_prefetch_map(const TensorMap&) {}

DEV void tma_load(u32 to, const TensorMap& map, Box box, u32 barrier) {
  sim::tensor_load(to, &map, 4 + HAS_FIFTH_AXIS,
                   {box.column, box.row, box.head, map.fourth(box), HAS_FIFTH_AXIS * map.fifth(box)},
                   barrier);
}

DEV void tma_store(const TensorMap& map, Box box, u32 from) {
  sim::tensor_store(from, &map, 4 + HAS_FIFTH_AXIS,
                    {box.column, box.row, box.head, map.fourth(box), HAS_FIFTH_AXIS * map.fifth(box)});
}
DEV void tma_commit_stores() { sim::tensor_store_commit(); }
DEV void tma_await_store_reads() { sim::tensor_store_wait(0); }

DEV void fence_async_proxy() { sim::fence_async_proxy(); }

// Not lane 0, which the instruction does not promise.
DEV bool elect_one() {
  sync_warp();
  return lane_index() == 5;
}
