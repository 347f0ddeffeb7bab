// What NVRTC predefines, as far as kernels use it outside `ptx/`.
#pragma once

#include "machine.h"

#define __device__
#define __forceinline__ inline
#define __noinline__
#define __global__ inline
#define __grid_constant__
#define __launch_bounds__(...)

#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define log2f __builtin_log2f
#define tanhf __builtin_tanhf
#define floorf __builtin_floorf
#define ceilf __builtin_ceilf
#define expf __builtin_expf
#define exp2f __builtin_exp2f
#define logf __builtin_logf
#define sqrtf __builtin_sqrtf
#define sinf __builtin_sinf
#define cosf __builtin_cosf
#define erff __builtin_erff
#define expm1f __builtin_expm1f
#define log1pf __builtin_log1pf
#define fmodf __builtin_fmodf
#define powf __builtin_powf

// Both pass over a NaN. The C library's do too, but cost a call.
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }

template <class A, class B>
constexpr auto min(A a, B b) -> decltype(a + b) {
  return a < b ? a : b;
}
template <class A, class B>
constexpr auto max(A a, B b) -> decltype(a + b) {
  return a < b ? b : a;
}
