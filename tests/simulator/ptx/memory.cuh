DEV u32 shared_base() { return sim::SHARED_BASE; }

template <class T>
DEV T load_shared(u32 at) {
  T value;
  sim::load_shared(&value, at, sizeof(T), alignof(T));
  return value;
}
template <class T>
DEV void store_shared(u32 at, T value) {
  sim::store_shared(at, &value, sizeof(T), alignof(T));
}

template <class T>
DEV T load_global(const char* at) {
  T value;
  sim::load_global(&value, at, sizeof(T), alignof(T));
  return value;
}
template <int BYTES>
DEV Words<ceil_div(BYTES, 4)> load_global_if(const char* at, bool wanted) {
  Words<ceil_div(BYTES, 4)> value = {};
  if (wanted) sim::load_global(&value, at, BYTES, BYTES);
  return value;
}
template <class T>
DEV void store_global(char* at, T value) {
  sim::store_global(at, &value, sizeof(T), alignof(T));
}

DEV void add_to_global(char* at, float value) { store_global(at, load_global<float>(at) + value); }

DEV int atomic_add_global(char* at, int value) {
  sim::let_others_run();
  const u32 before = load_global<u32>(at);
  store_global(at, before + value);
  return before;
}

DEV int atomic_add_shared(u32 at, int value) {
  sim::let_others_run();
  const int before = load_shared<int>(at);
  store_shared(at, before + value);
  return before;
}

DEV void atomic_or_shared(u32 at, u32 bits) { store_shared(at, load_shared<u32>(at) | bits); }

DEV int raise_flag_if(char* at, int value, bool raises) {
  if (!raises) return 0;
  sim::let_others_run();
  const int before = load_global<int>(at);
  store_global(at, max(before, value));
  return before;
}
DEV void publish_stores() {}

DEV void atomic_max_global(char* at, float value) {
  sim::let_others_run();
  if (value > load_global<float>(at)) store_global(at, value);
}
