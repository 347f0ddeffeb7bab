// ---- Arithmetic and conversions. In a pair, the first element is in the low bits.

DEV float as_float(u32 bits) { return __uint_as_float(bits); }
DEV u32 as_bits(float x) { return __float_as_uint(x); }

DEV float exp2_fast(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
// Good to 11 bits.
DEV float tanh_fast(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
// A product that is never fused into a following sum.
DEV float rounded_product(float a, float b) { return __fmul_rn(a, b); }

// Rounds to a pair of F16 or Bf16.
template <class T>
DEV u32 pack_pair(float first, float second) {
  u32 pair;
  if constexpr (SAME<T, F16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

DEV float to_float(F32 x) { return as_float(x.bits); }
DEV float to_float(Bf16 x) { return as_float(u32(x.bits) << 16); }
DEV float to_float(F16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}
