// As much of a driver as opening a GPU and launching a kernel take. Nothing runs.
//
// CUDA is its version, as in 13000, and START what cuInit returns. SM is the GPU's compute capability, as in
// 87. Context 1 is the primary one, 2 a green one, 3 a green one of another GPU, and any other a plain one.

#include <stddef.h>
#include <string.h>

enum { STUB_LIBRARY = 34 };

static size_t current;
size_t context_of_last_launch;

#define GIVES(name, value, ...) \
  int name(__VA_ARGS__) {       \
    *out = value;               \
    return 0;                   \
  }
#define SUCCEEDS(name) \
  int name(void) { return 0; }

int cuDriverGetVersion(int* out) {
  if (START == STUB_LIBRARY) return START;
  *out = CUDA;
  return 0;
}

int cuInit(unsigned flags) { return START; }

int cuDeviceGetAttribute(int* out, int attribute, int device) {
  const int values[128] = {
      [16] = 16, [18] = SM == 87 || SM == 101, [75] = SM / 10, [76] = SM % 10, [97] = 227 << 10};
  *out = values[attribute];
  return 0;
}

int cuDeviceGetName(char* name, int length, int device) {
  strncpy(name, "Fake", length);
  return 0;
}

int cuMemGetInfo_v2(size_t* free, size_t* total) {
  *free = *total = 1 << 30;
  return 0;
}

int cuCtxSetCurrent(size_t context) {
  current = context;
  return 0;
}

int cuLaunchKernelEx(void) {
  context_of_last_launch = current;
  return 0;
}

GIVES(cuGetErrorString, "a fake failure", int status, const char** out)
GIVES(cuDeviceGetCount, 1, int* out)
GIVES(cuDeviceGet, 0, int* out)
GIVES(cuDevicePrimaryCtxRetain, 1, size_t* out)
GIVES(cuCtxGetCurrent, current, size_t* out)
GIVES(cuCtxGetDevice, current == 3, int* out)
GIVES(cuModuleLoadData, 1, size_t* out)
GIVES(cuModuleGetFunction, 1, size_t* out)
#if CUDA >= 12040
GIVES(cuStreamGetGreenCtx, current == 2 || current == 3, size_t stream, size_t* out)
#endif
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
SUCCEEDS(cuFuncSetAttribute)
