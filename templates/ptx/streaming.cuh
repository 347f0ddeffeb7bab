// As `tma_load` of a map with five axes, for what L2 should give up before anything else.
DEV void tma_load_once(u32 to, const TensorMap& map, Box box, u32 barrier) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      " cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, { %3, %4, %5, %6, %7 }], [%2], policy; }" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(box.column), "r"(box.row), "r"(box.head), "r"(map.fourth(box)),
      "r"(map.fifth(box))
      : "memory");
}
