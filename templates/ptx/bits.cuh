// ---- Bit fields.

// The lowest `count` bits; all 32 for any larger count.
DEV u32 low_bits(u32 count) {
  u32 bits;
  asm("bmsk.clamp.b32 %0, 0, %1;" : "=r"(bits) : "r"(count));
  return bits;
}
DEV int count_bits(u32 bits) { return __popc(bits); }
// The index of the lowest set bit, or -1.
DEV int lowest_bit(u32 bits) { return __ffs(bits) - 1; }
// Nibble i of `choice`, from 0 to 7, says which byte of (low, high) becomes byte i.
DEV u32 pick_bytes(u32 low, u32 high, u32 choice) { return __byte_perm(low, high, choice); }
