DEV u32 e4m3_pair_to_f16(u16 pair) {
  return pack_pair<F16>(sim::widen(FORMAT<E4M3>, pair & 0xff), sim::widen(FORMAT<E4M3>, pair >> 8));
}

DEV u32 pack_e4m3(float first, float second, float third, float fourth) {
  const auto byte = [](float x) { return sim::narrow(FORMAT<E4M3>, x); };
  return byte(first) | byte(second) << 8 | byte(third) << 16 | byte(fourth) << 24;
}

DEV float exact_quotient(float a, float b) { return a / b; }
