// The driver's functions that these files call. Each returns 0 for success.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

using Address = uint64_t;

// The simulated driver's own version of a function that is defined here too.
#define SIMULATED(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

extern "C" {
int cuMemAlloc_v2(Address* address, size_t bytes);
int cuMemFree_v2(Address address);
int cuMemcpyHtoDAsync_v2(Address to, const void* from, size_t bytes, void* stream);
int cuMemcpyDtoHAsync_v2(void* to, Address from, size_t bytes, void* stream);
int cuStreamSynchronize(void* stream);
}
