// Host versions of those of candle's kernels that its autograd and a paged call launch. The simulated driver
// runs no PTX. candle launches with `cuLaunchKernel`, which sdpa-tune does not use.

#include <algorithm>
#include <cstring>
#include <functional>
#include <string_view>
#include <vector>

#include "driver.h"

namespace {

constexpr int NOT_FOUND = 500, LAUNCH_FAILED = 719;

struct Bf16 {
  uint16_t bits;

  float widened() const {
    const uint32_t word = uint32_t{bits} << 16;
    float value;
    std::memcpy(&value, &word, sizeof value);
    return value;
  }

  // Rounds to the nearest, and ties to even.
  Bf16 operator+(Bf16 other) const {
    const float sum = widened() + other.widened();
    if (sum != sum) return {0x7fff};
    uint32_t word;
    std::memcpy(&word, &sum, sizeof word);
    return {static_cast<uint16_t>((word + 0x7fff + (word >> 16 & 1)) >> 16)};
  }
};

struct Fault {};

struct Launch {
  void** arguments;
  void* stream;

  template <class T>
  T argument(int index) const {
    return *static_cast<T*>(arguments[index]);
  }

  template <class T>
  std::vector<T> load(Address from, size_t count) const {
    std::vector<T> values(count);
    if (cuMemcpyDtoHAsync_v2(values.data(), from, count * sizeof(T), stream)) throw Fault{};
    return values;
  }

  template <class T>
  void store(Address to, const std::vector<T>& values) const {
    if (cuMemcpyHtoDAsync_v2(to, values.data(), values.size() * sizeof(T), stream)) throw Fault{};
  }

  // The elements of one side, in order, of a kernel of (count, rank, layouts, left, right, out). The layouts
  // are the sizes and then each side's strides, or null if both sides are contiguous.
  template <class T>
  std::vector<T> operand(int side) const {
    const size_t count = argument<size_t>(0), rank = argument<size_t>(1);
    const Address layouts = argument<Address>(2), first = argument<Address>(3 + side);
    if (layouts == 0) return load<T>(first, count);
    const auto axes = load<size_t>(layouts, 3 * rank);
    std::vector<T> values;
    for (size_t element = 0; element < count; ++element) {
      size_t rest = element, index = 0;
      for (size_t axis = rank; axis-- > 0; rest /= axes[axis]) {
        index += rest % axes[axis] * axes[(1 + side) * rank + axis];
      }
      values.push_back(load<T>(first + index * sizeof(T), 1)[0]);
    }
    return values;
  }
};

template <class T, class Operation>
void binary(Launch launch) {
  auto left = launch.operand<T>(0), right = launch.operand<T>(1);
  std::transform(left.begin(), left.end(), right.begin(), left.begin(), Operation{});
  launch.store(launch.argument<Address>(5), left);
}

// Of (count, rank, layout, value, out), for a contiguous tensor.
template <class T>
void fill(Launch launch) {
  if (launch.argument<Address>(2) != 0) throw Fault{};
  launch.store(launch.argument<Address>(4), std::vector(launch.argument<size_t>(0), launch.argument<T>(3)));
}

struct Kernel {
  std::string_view name;
  void (*run)(Launch);
};

const Kernel KERNELS[] = {
    {"badd_bf16", binary<Bf16, std::plus<>>},
    {"badd_f32", binary<float, std::plus<>>},
    {"bsub_u32", binary<uint32_t, std::minus<>>},
    {"const_set_f32", fill<float>},
};

}  // namespace

extern "C" {

// What the stand-in for nvcc writes as PTX starts with "candle".
int cuModuleLoadData(const void** module, const char* image) {
  if (std::strncmp(image, "candle", 6) != 0) return SIMULATED(cuModuleLoadData)(module, image);
  *module = KERNELS;
  return 0;
}

int cuModuleGetFunction(const void** function, const void* module, const char* name) {
  if (module != KERNELS) return SIMULATED(cuModuleGetFunction)(function, module, name);
  for (const Kernel& kernel : KERNELS) {
    if (kernel.name != name) continue;
    *function = &kernel;
    return 0;
  }
  return NOT_FOUND;
}

int cuLaunchKernel(const Kernel* kernel, int, int, int, int, int, int, int, void* stream, void** arguments) {
  try {
    kernel->run({arguments, stream});
    return 0;
  } catch (Fault) {
    return LAUNCH_FAILED;
  }
}

}  // extern "C"
