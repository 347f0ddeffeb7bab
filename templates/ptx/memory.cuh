// ---- Plain loads and stores. Shared memory is addressed by 32-bit offsets; T is naturally aligned.

// The start of dynamic shared memory, a multiple of 1024.
DEV u32 shared_base() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return __cvta_generic_to_shared(dynamic_shared);
}

template <class T>
DEV T load_shared(u32 at) {
  return *static_cast<const T*>(__cvta_shared_to_generic(at));
}
template <class T>
DEV void store_shared(u32 at, T value) {
  *static_cast<T*>(__cvta_shared_to_generic(at)) = value;
}

template <class T>
DEV T load_global(const char* at) {
  __builtin_assume(__isGlobal(at));
  return *reinterpret_cast<const T*>(at);
}
// Zeros unless `wanted`. Written as a branch, each load would work out its whole address anew.
template <int BYTES>
DEV Words<ceil_div(BYTES, 4)> load_global_if(const char* at, bool wanted) {
  u32 low = 0, high = 0;
#define LOAD(TYPE_AND_TARGET)                                                                    \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global." TYPE_AND_TARGET ", [%2]; }" \
               : "+r"(low), "+r"(high)                                                           \
               : "l"(at), "r"(u32(wanted)))
  if constexpr (BYTES == 1) LOAD("u8 %0");
  if constexpr (BYTES == 2) LOAD("u16 %0");
  if constexpr (BYTES == 4) LOAD("u32 %0");
  if constexpr (BYTES == 8) LOAD("v2.u32 { %0, %1 }");
#undef LOAD
  if constexpr (BYTES == 16) {
    Words<4> four = {};
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 { %0, %1, %2, %3 }, [%4]; }"
                 : "+r"(four.word[0]), "+r"(four.word[1]), "+r"(four.word[2]), "+r"(four.word[3])
                 : "l"(at), "r"(u32(wanted)));
    return four;
  } else if constexpr (BYTES == 8) {
    return {low, high};
  } else {
    return {low};
  }
}
template <class T>
DEV void store_global(char* at, T value) {
  __builtin_assume(__isGlobal(at));
  *reinterpret_cast<T*>(at) = value;
}

DEV void add_to_global(char* at, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(at), "f"(value) : "memory");
}

// Returns the value before.
DEV int atomic_add_global(char* at, int value) { return atomicAdd(reinterpret_cast<int*>(at), value); }
DEV int atomic_add_shared(u32 at, int value) {
  return atomicAdd(static_cast<int*>(__cvta_shared_to_generic(at)), value);
}
DEV void atomic_or_shared(u32 at, u32 bits) {
  atomicOr(static_cast<u32*>(__cvta_shared_to_generic(at)), bits);
}

// Raises a flag if the thread `raises`, with no branch, and returns what it was. What another thread
// published before raising it is then visible.
DEV int raise_flag_if(char* at, int value, bool raises) {
  int before = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p atom.acquire.gpu.global.max.s32 %0, [%1], %2; }"
               : "+r"(before)
               : "l"(at), "r"(value), "r"(u32(raises))
               : "memory");
  return before;
}
// Orders this thread's stores before a flag that is raised next, for TMA too.
DEV void publish_stores() {
  if constexpr (ARCH >= 90) asm volatile("fence.proxy.async.global;" ::: "memory");
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

// Floats with no sign sort as signed integers do, and those with one as unsigned integers in reverse.
DEV void atomic_max_global(char* at, float value) {
  const int bits = __float_as_int(value);
  if (bits >= 0) {
    atomicMax(reinterpret_cast<int*>(at), bits);
  } else {
    atomicMin(reinterpret_cast<u32*>(at), u32(bits));
  }
}
