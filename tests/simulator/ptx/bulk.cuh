DEV void bulk_load(u32 to, const char* from, int bytes, u32 barrier) {
  sim::bulk_load(to, from, bytes, barrier);
}
DEV void bulk_add(char* to, u32 from, int bytes) { sim::bulk_add(to, from, bytes); }
