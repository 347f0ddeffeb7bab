DEV void see_older_results() { sim::work_beside_predecessor(); }
DEV void let_next_kernel_start() {}
DEV void prefetch_to_l1(const char* at) {
  char byte;
  sim::load_global(&byte, at, 1, 1);
}
