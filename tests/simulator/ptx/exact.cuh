DEV float rounded_quotient(float a, float b) { return a / b; }
DEV float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }
DEV float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
DEV u32 min_unsigned(u32 a, u32 b) { return a < b ? a : b; }
DEV const char* advanced(const char* start, u32 count, u32 stride) { return start + u64(count) * stride; }
