DEV void tma_load_once(u32 to, const TensorMap& map, Box box, u32 barrier) {
  tma_load(to, map, box, barrier);
}
