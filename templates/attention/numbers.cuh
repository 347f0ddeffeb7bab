constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

DEV float minus_infinity() { return as_float(0xff800000); }

DEV float log_sum_exp(float top, float sum) { return fmaf(log2f(sum), LN_2, top); }
