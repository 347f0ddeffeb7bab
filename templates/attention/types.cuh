#define DEV __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

// Element types, which kernels handle as raw bits.
struct F16 {
  u16 bits;
};
struct Bf16 {
  u16 bits;
};
struct F32 {
  u32 bits;
};
struct E4M3 {
  u8 bits;
};
struct E5M2 {
  u8 bits;
};
struct Bool {
  u8 bits;
};

template <class A, class B>
constexpr bool SAME = false;
template <class A>
constexpr bool SAME<A, A> = true;

template <bool VALUE>
struct Flag {};

// N words that move in one access.
template <int N>
struct alignas(4 * N) Words {
  u32 word[N];
};

template <int N>
struct alignas(4 * N) Floats {
  float x[N];
};

// A tensor of four axes, with strides in bytes.
struct Tensor {
  char* data;
  i64 batch_stride, head_stride, row_stride, column_stride;

  DEV char* row(int batch, int head, int row) const {
    return data + batch * batch_stride + head * head_stride + row * row_stride;
  }
};

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Divides numbers below 2^31 by a multiplication: a real division would spill a small warp.
struct Divisor {
  u32 value, multiplier, shift;
};
DEV int operator/(int x, const Divisor& d) { return u64(u32(x)) * d.multiplier >> d.shift; }
DEV int operator%(int x, const Divisor& d) { return x - x / d * d.value; }

DEV constexpr int ceil_div(int x, int step) { return (x + step - 1) / step; }
DEV constexpr int clamp(int x, int low, int high) { return x < low ? low : x > high ? high : x; }
