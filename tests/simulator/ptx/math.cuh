template <class T>
constexpr sim::Format FORMAT = SAME<T, F16>    ? sim::Format::F16
                               : SAME<T, Bf16> ? sim::Format::Bf16
                               : SAME<T, E4M3> ? sim::Format::E4M3
                               : SAME<T, E5M2> ? sim::Format::E5M2
                                               : sim::Format::Tf32;

DEV float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEV u32 as_bits(float x) { return __builtin_bit_cast(u32, x); }

DEV float exp2_fast(float x) { return x < -126.f ? 0.f : __builtin_exp2f(x); }
// No better than the instruction promises to be.
DEV float tanh_fast(float x) { return as_float(as_bits(tanhf(x)) & ~0xfffu); }
DEV float rounded_product(float a, float b) {
  volatile float product = a * b;
  return product;
}

template <class T>
DEV u32 pack_pair(float first, float second) {
  return sim::narrow(FORMAT<T>, first) | sim::narrow(FORMAT<T>, second) << 16;
}

DEV float to_float(F32 x) { return as_float(x.bits); }
DEV float to_float(Bf16 x) { return sim::widen(FORMAT<Bf16>, x.bits); }
DEV float to_float(F16 x) { return sim::widen(FORMAT<F16>, x.bits); }
