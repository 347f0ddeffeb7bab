DEV u32 e4m3_pair_to_f16(u16 pair) {
  return pack_pair<F16>(sim::widen(FORMAT<E4M3>, pair & 0xff), sim::widen(FORMAT<E4M3>, pair >> 8));
}

DEV float exact_quotient(float a, float b) { return a / b; }
