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
template <class T>
DEV void store_global(char* at, T value) {
  __builtin_assume(__isGlobal(at));
  *reinterpret_cast<T*>(at) = value;
}

// Returns the value before.
DEV int atomic_add_global(char* at, int value) { return atomicAdd(reinterpret_cast<int*>(at), value); }
