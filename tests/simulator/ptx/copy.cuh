template <int BYTES>
DEV void copy_async(u32 to, const char* from, bool present) {
  sim::copy_async(to, from, BYTES, present ? BYTES : 0);
}
DEV void commit_copies() { sim::copy_commit(); }
template <int PENDING>
DEV void await_copies() {
  sim::copy_wait(PENDING);
}
DEV void prefetch(const char*, int) {}
DEV void prefetch_line(const char*) {}
