// What candle needs of NVIDIA's libraries, beyond the simulated driver. It is loaded ahead of that.

#include <cstdio>
#include <cstdlib>

#include "driver.h"

#define SUCCEEDS(name) \
  int name() { return 0; }

// candle's code names it, and no test may get there.
#define ABSENT(name)                                            \
  int name() {                                                  \
    std::fputs(#name " needs a GPU and its toolkit\n", stderr); \
    std::abort();                                               \
  }

extern "C" {

// As a GPU has memory pools, cudarc then frees without waiting, and allocates 0 bytes without failing.
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  constexpr int MEMORY_POOLS_SUPPORTED = 115;
  if (attribute != MEMORY_POOLS_SUPPORTED) return SIMULATED(cuDeviceGetAttribute)(value, attribute, device);
  *value = 1;
  return 0;
}

int cuMemAllocAsync(Address* address, size_t bytes, void*) {
  *address = 0;
  return bytes == 0 ? 0 : cuMemAlloc_v2(address, bytes);
}

int cuMemFreeAsync(Address address, void* stream) {
  // Only a capture refuses to wait, and its graph will use the memory later.
  const bool is_captured = cuStreamSynchronize(stream) != 0;
  return address == 0 || is_captured ? 0 : cuMemFree_v2(address);
}

// The simulated driver's copies take any address on either side.
int cuMemcpyDtoDAsync_v2(Address to, Address from, size_t bytes, void* stream) {
  return SIMULATED(cuMemcpyHtoDAsync_v2)(to, reinterpret_cast<const void*>(from), bytes, stream);
}

int cuMemcpyHtoDAsync_v2(Address to, const void* from, size_t bytes, void* stream) {
  return bytes == 0 ? 0 : SIMULATED(cuMemcpyHtoDAsync_v2)(to, from, bytes, stream);
}

int cuMemcpyDtoHAsync_v2(void* to, Address from, size_t bytes, void* stream) {
  return bytes == 0 ? 0 : SIMULATED(cuMemcpyDtoHAsync_v2)(to, from, bytes, stream);
}

int cuMemsetD8Async(Address to, unsigned char byte, size_t bytes, void* stream) {
  return bytes == 0 ? 0 : SIMULATED(cuMemsetD8Async)(to, byte, bytes, stream);
}

// Each of candle's devices holds a handle of cuBLAS and a generator.
SUCCEEDS(cublasCreate_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(curandCreateGenerator)
SUCCEEDS(curandSetStream)
SUCCEEDS(curandSetPseudoRandomGeneratorSeed)
SUCCEEDS(curandDestroyGenerator)

ABSENT(cuCtxDestroy_v2)
ABSENT(cuMemcpyPeerAsync)
ABSENT(cuModuleLoad)
ABSENT(cuStreamIsCapturing)
ABSENT(cublasDgemmStridedBatched)
ABSENT(cublasGemmStridedBatchedEx)
ABSENT(curandGenerateNormal)
ABSENT(curandGenerateNormalDouble)

}  // extern "C"
