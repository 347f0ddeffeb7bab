constexpr float LOG2_E = 1.4426950408889634f;

DEV float minus_infinity() { return as_float(0xff800000); }
