DEV void barrier_init(u32 barrier, int arrivals) { sim::mbarrier_init(barrier, arrivals); }
DEV void barrier_init_fence() {}

DEV void barrier_arrive_expecting(u32 barrier, int bytes) { sim::mbarrier_arrive(barrier, bytes); }
DEV void barrier_arrive_if(u32 barrier, bool arrives) {
  if (arrives) sim::mbarrier_arrive(barrier, 0);
}
DEV void barrier_arrive_after_copies(u32 barrier) { sim::copy_arrive(barrier); }
DEV void barrier_wait(u32 barrier, u32 parity) { sim::mbarrier_wait(barrier, parity); }
