#include "ptx/exact.cuh"

// ---- What score and mask functions are made of. Each operation has a result for any operands.

DEV u32 as_unsigned(int x) { return x; }
DEV u64 as_unsigned(i64 x) { return x; }

template <class T>
DEV T wrapping_add(T a, T b) {
  return as_unsigned(a) + as_unsigned(b);
}
template <class T>
DEV T wrapping_sub(T a, T b) {
  return as_unsigned(a) - as_unsigned(b);
}
template <class T>
DEV T wrapping_mul(T a, T b) {
  return as_unsigned(a) * as_unsigned(b);
}
template <class T>
DEV T wrapping_neg(T a) {
  return wrapping_sub(T(0), a);
}
template <class T>
DEV T wrapping_abs(T a) {
  return a < 0 ? wrapping_neg(a) : a;
}

// Quotients are rounded down. With a divisor of 0, both they and remainders are 0.
template <class T>
DEV T floor_div(T a, T b) {
  if (b > 0) return a < 0 ? ~(~a / b) : a / b;
  if (b >= -1) return wrapping_mul(a, b);
  return a / b - (a > 0 && a % b != 0);
}
template <class T>
DEV T floor_rem(T a, T b) {
  return b == 0 ? 0 : wrapping_sub(a, wrapping_mul(floor_div(a, b), b));
}
DEV int floor_div(int a, const Divisor& b) { return (a ^ a >> 31) / b ^ a >> 31; }
DEV int floor_rem(int a, const Divisor& b) { return wrapping_sub(a, wrapping_mul(floor_div(a, b), int(b))); }

template <class T>
DEV T shifted_left(T a, T bits) {
  return as_unsigned(bits) < 8 * sizeof(T) ? as_unsigned(a) << bits : 0;
}
template <class T>
DEV T shifted_right(T a, T bits) {
  return a >> (as_unsigned(bits) < 8 * sizeof(T) ? int(bits) : int(8 * sizeof(T) - 1));
}

// A float is rounded towards 0 and held in range, and NaN becomes 0.
template <class To, class From>
DEV To converted(From x) {
  if constexpr (SAME<From, float>) {
    constexpr To MOST = ~0ull >> 65 - 8 * sizeof(To);
    return x != x ? 0 : x >= float(MOST) ? MOST : x <= float(~MOST) ? ~MOST : To(x);
  } else {
    return To(x);
  }
}

// {% if Element is defined %}
// As exact as the weights need.
DEV float smooth_quotient(float a, float b) {
  return SAME<Element, F32> ? rounded_quotient(a, b) : rounded_product(a, 1.f / b);
}
DEV float smooth_tanh(float x) { return SAME<Element, F32> ? tanhf(x) : tanh_fast(x); }
DEV float smooth_exp(float x) { return SAME<Element, F32> ? expf(x) : exp2_fast(x * LOG2_E); }
// {% endif %}

// A place in a table. A negative index counts from the end, and any that is still out of range is the last.
template <int RANK>
struct Index {
  struct Given {
    int at[RANK ? RANK : 1];
  };
  const int* sizes;
  u32 at[RANK ? RANK : 1];

  DEV Index(const int* table_sizes, Given given) : sizes(table_sizes) {
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      const u32 index = given.at[axis], size = sizes[axis];
      at[axis] = min_unsigned(min_unsigned(index, index + size), size - 1);
    }
  }
};

template <int RANK>
DEV i64 dense_place(const Index<RANK>& index) {
  i64 place = 0;
#pragma unroll
  for (int axis = 0; axis < RANK; ++axis) place = place * index.sizes[axis] + index.at[axis];
  return place;
}

// The last stride fits 32 bits, which spares most loads two instructions.
template <class T, int RANK>
DEV auto element(const Tensor& table, const Index<RANK>& index) {
  const i64 strides[3] = {table.batches.stride, table.head_stride, table.row_stride};
  const char* address = table.data;
#pragma unroll
  for (int axis = 0; axis < RANK - 1; ++axis) address += index.at[axis] * strides[4 - RANK + axis];
  if constexpr (RANK > 0) address = advanced(address, index.at[RANK - 1], table.column_stride);
  const T stored = load_global<T>(address);
  if constexpr (SAME<T, Bool>) {
    return stored.bits != 0;
  } else if constexpr (SAME<T, int> || SAME<T, i64>) {
    return stored;
  } else {
    return to_float(stored);
  }
}
