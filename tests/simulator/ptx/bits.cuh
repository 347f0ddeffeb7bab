DEV u32 low_bits(u32 count) { return count < 32 ? (1u << count) - 1 : ~0u; }
DEV int count_bits(u32 bits) { return __builtin_popcount(bits); }
DEV int lowest_bit(u32 bits) { return __builtin_ffs(bits) - 1; }
DEV u32 pick_bytes(u32 low, u32 high, u32 choice) {
  u32 picked = 0;
  for (int i = 0; i < 4; ++i)
    picked |= u32(u8((u64(high) << 32 | low) >> 8 * (choice >> 4 * i & 7))) << 8 * i;
  return picked;
}
