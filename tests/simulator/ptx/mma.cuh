template <class T>
DEV void mma(float* c, const u32* a, u32 b0, u32 b1) {
  const u32 b[2] = {b0, b1};
  sim::mma(FORMAT<T>, c, a, b);
}
