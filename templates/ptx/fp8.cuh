// ---- 8-bit floats.

// Two E4M3 numbers as a pair of F16, exactly. From sm_89 on.
DEV u32 e4m3_pair_to_f16(u16 pair) {
  u32 wide;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
  return wide;
}

// Rightly rounded, where a plain division is approximate.
DEV float exact_quotient(float a, float b) { return __fdiv_rn(a, b); }
