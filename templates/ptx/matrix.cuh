// ---- Four 8 x 8 matrices of 16-bit values between shared memory and registers. Lane l gives the
// address of row l % 8 of matrix l / 8, and holds columns 2 (l % 4) and the next of row l / 4 of each.

DEV void load_matrices(u32* x, u32 row_at) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 { %0, %1, %2, %3 }, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(row_at)
               : "memory");
}
DEV void load_matrices_transposed(u32* x, u32 row_at) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 { %0, %1, %2, %3 }, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(row_at)
               : "memory");
}
// From sm_90 on.
DEV void store_matrices(u32 row_at, const u32* x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], { %1, %2, %3, %4 };" ::"r"(row_at), "r"(x[0]),
               "r"(x[1]), "r"(x[2]), "r"(x[3])
               : "memory");
}
DEV void store_matrices_transposed(u32 row_at, const u32* x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], { %1, %2, %3, %4 };" ::"r"(row_at),
               "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
               : "memory");
}
