// Conversions between f32 and the narrower formats.

#include <cmath>

#include "state.h"

namespace sim {

static float from_bits(u32 bits) {
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

static u32 to_bits(float value) {
  u32 bits;
  std::memcpy(&bits, &value, 4);
  return bits;
}

static float widen_f16(u32 bits) {
  u32 sign = (bits & 0x8000) << 16, size = bits & 0x7fff;
  if (size >= 0x7c00) return from_bits(sign | 0x7f800000 | size << 13);
  if (size < 0x400) return from_bits(sign | to_bits(size * 0x1p-24f));
  return from_bits(sign | ((size << 13) + (112 << 23)));
}

float widen(Format format, u32 bits) {
  switch (format) {
    case Format::F16:
      return widen_f16(bits);
    case Format::Bf16:
      return from_bits(bits << 16);
    case Format::Tf32:
      return from_bits(bits & ~0x1fffu);
    case Format::E5M2:
      return widen_f16(bits << 8);
    case Format::E4M3:
      return (bits & 0x7f) == 0x7f ? NAN : 256 * widen_f16((bits & 0x80) << 8 | (bits & 0x7f) << 7);
  }
  __builtin_unreachable();
}

static u32 shifted_to_even(u32 bits, u32 shift) {
  return (bits + (1 << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

u32 narrow(Format format, float value) {
  u32 bits = to_bits(value), sign = bits >> 16 & 0x8000;
  float size = std::fabs(value);
  switch (format) {
    case Format::Bf16:
      return std::isnan(value) ? 0x7fff : shifted_to_even(bits, 16);
    case Format::F16:
      if (std::isnan(value)) return 0x7fff;
      if (size >= 65520) return sign | 0x7c00;
      if (size < 0x1p-14f) return sign | static_cast<u32>(std::nearbyint(size * 0x1p24f));
      return sign | shifted_to_even(to_bits(size) - (112 << 23), 13);
    case Format::Tf32:
      return std::isnan(value) ? 0x7fffe000 : (bits + 0x1000) & ~0x1fffu;
    case Format::E4M3:
      if (std::isnan(value)) return 0x7f;
      if (size < 0x1p-6f) return sign >> 8 | static_cast<u32>(std::nearbyint(size * 0x1p9f));
      return sign >> 8 | shifted_to_even(to_bits(std::fmin(size, 448.f)) - (120 << 23), 20);
    default:
      fault("nothing is rounded to E5M2");
  }
}

}  // namespace sim
