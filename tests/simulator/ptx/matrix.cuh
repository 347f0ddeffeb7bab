DEV void load_matrices(u32* x, u32 row_at) { sim::load_matrices(x, 4, row_at, false); }
DEV void load_matrices_transposed(u32* x, u32 row_at) { sim::load_matrices(x, 4, row_at, true); }
DEV void store_matrices(u32 row_at, const u32* x) {
  if (ARCH < 90) sim::fault("sm_%d has no stmatrix", ARCH);
  sim::store_matrices(x, 4, row_at, false);
}
DEV void store_matrices_transposed(u32 row_at, const u32* x) { sim::store_matrices(x, 4, row_at, true); }
