// ---- Warp products: c (16 x 8) += a times b, with four, four and two registers a lane.

// Over 16 elements of F16 or Bf16, or over 8 of F32, of which only the top 19 bits count (TF32).
template <class T>
DEV void mma(float* c, const u32* a, u32 b0, u32 b1) {
#define MMA(SHAPE_AND_TYPES)                                                     \
  asm("mma.sync.aligned." SHAPE_AND_TYPES                                        \
      " { %0, %1, %2, %3 }, { %4, %5, %6, %7 }, { %8, %9 }, { %0, %1, %2, %3 };" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (SAME<T, F16>) MMA("m16n8k16.row.col.f32.f16.f16.f32");
  if constexpr (SAME<T, Bf16>) MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  if constexpr (SAME<T, F32>) MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
#undef MMA
}
