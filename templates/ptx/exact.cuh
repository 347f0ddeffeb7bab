// ---- Arithmetic that the compiler must not loosen or rewrite.

DEV float rounded_quotient(float a, float b) { return __fdiv_rn(a, b); }

DEV float min_or_nan(float a, float b) {
  float y;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}
DEV float max_or_nan(float a, float b) {
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

// The compiler would expand each of these into three instructions.
DEV u32 min_unsigned(u32 a, u32 b) {
  u32 y;
  asm("min.u32 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b));
  return y;
}
DEV const char* advanced(const char* start, u32 count, u32 stride) {
  const char* end;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(end) : "r"(count), "r"(stride), "l"(start));
  return end;
}
