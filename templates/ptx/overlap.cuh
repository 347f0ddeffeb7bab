// ---- Working beside the previous kernel. That one let this one start only after its own wait, so whatever
// came before it has ended, unless that is a further kernel that works beside its previous one.

// From here on a thread may touch what the previous kernel leaves alone, and read what that only reads. Some
// thread of the grid must still wait for it, as the next kernel waits only for this one.
DEV void see_older_results() {
  if constexpr (ARCH >= 90) asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

DEV void let_next_kernel_start() {
  if constexpr (ARCH >= 90) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// Asks L1 for the line that holds `at`, which spares a later load its trip to L2.
DEV void prefetch_to_l1(const char* at) { asm volatile("prefetch.global.L1 [%0];" ::"l"(at) : "memory"); }
