// ---- 8-bit floats.

// Two E4M3 numbers as a pair of F16, exactly. From sm_89 on.
DEV u32 e4m3_pair_to_f16(u16 pair) {
  u32 wide;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
  return wide;
}

// The nearest E4M3 numbers, or the largest, with the first in the low byte. From sm_89 on.
DEV u32 pack_e4m3(float first, float second, float third, float fourth) {
  u32 four;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, "
      "%3;"
      " mov.b32 %0, { low, high }; }"
      : "=r"(four)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return four;
}

// Rightly rounded, where a plain division is approximate.
DEV float exact_quotient(float a, float b) { return __fdiv_rn(a, b); }
