// ---- Asynchronous copies from global to shared memory (cp.async), in groups that end in order.

// Copies BYTES (4, 8 or 16), or writes as many zeros and reads nothing unless `present`. It takes no
// cache policy: with one, NVRTC 13.0 assembles some forms of address into an illegal instruction.
template <int BYTES>
DEV void copy_async(u32 to, const char* from, bool present) {
  const int read = present ? BYTES : 0;
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(read)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(read), "n"(BYTES)
                 : "memory");
  }
}
DEV void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Returns once at most PENDING of this thread's committed groups are still running.
template <int PENDING>
DEV void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Starts to bring bytes into L2, from sm_90 on. The address and the size are multiples of 16.
DEV void prefetch(const char* from, int bytes) {
  if constexpr (ARCH >= 90)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// The same for the one line that holds `at`, which may be any address at all.
DEV void prefetch_line(const char* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at) : "memory"); }
