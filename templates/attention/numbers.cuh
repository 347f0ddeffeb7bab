constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

DEV float minus_infinity() { return as_float(0xff800000); }

DEV float log_sum_exp(float top, float sum) { return fmaf(log2f(sum), LN_2, top); }

// Whether a row's top is small enough to fold into the exponential's fused multiply-add, whose roundings
// would otherwise show in 16-bit weights, and in the end overflow them. In fp32 no top is folded.
DEV bool folds(float top) { return fabsf(top) <= 0x1p10f; }
