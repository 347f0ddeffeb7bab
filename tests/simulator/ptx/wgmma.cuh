DEV void wgmma_begin() { sim::wgmma_fence(); }
DEV void wgmma_commit() { sim::wgmma_commit(); }
template <int PENDING>
DEV void wgmma_wait() {
  sim::wgmma_wait(PENDING);
}

// The host compiler has seen the registers' address escape, so it moves nothing across a wait.
template <class T, int N>
DEV void pin(T (&)[N]) {}

template <int COUNT>
DEV void shrink_registers() {
  sim::set_registers(COUNT, false);
}
template <int COUNT>
DEV void grow_registers() {
  sim::set_registers(COUNT, true);
}

template <class T, int N>
DEV void start_product(float (&c)[N], u64 a, u64 b, bool transposed, bool adds) {
  sim::wgmma({FORMAT<T>, 2 * N, adds, false, transposed, a, b}, c, nullptr);
}
template <class T, int N>
DEV void start_product(float (&c)[N], const u32* a, u64 b, bool transposed, bool adds) {
  sim::wgmma({FORMAT<T>, 2 * N, adds, false, transposed, 0, b}, c, a);
}

Bf16 operand_of(F32);
template <class T>
T operand_of(T);
using Operand = decltype(operand_of(Element{}));

template <int N, class A, bool TRANSPOSED>
DEV void wgmma_set(float (&c)[N], A a, u64 b, Flag<TRANSPOSED>) {
  start_product<Operand>(c, a, b, TRANSPOSED, false);
}
template <int N, class A, bool TRANSPOSED>
DEV void wgmma_add(float (&c)[N], A a, u64 b, Flag<TRANSPOSED>) {
  start_product<Operand>(c, a, b, TRANSPOSED, true);
}
template <int N, class A>
DEV void wgmma_set(float (&c)[N], A a, u64 b, E4M3) {
  start_product<E4M3>(c, a, b, false, false);
}
template <int N, class A>
DEV void wgmma_add(float (&c)[N], A a, u64 b, E4M3) {
  start_product<E4M3>(c, a, b, false, true);
}
