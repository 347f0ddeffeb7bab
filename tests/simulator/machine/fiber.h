// A thread of control with its own stack, switched to by hand.
#pragma once

#include <cstddef>

namespace sim {

// Where a suspended fiber, or the scheduler, goes on.
using Context = void*;
extern "C" __attribute__((visibility("hidden"))) void sim_switch(Context* save, Context resume);

class Stack {
 public:
  static constexpr size_t BYTES = 256 << 10;

  Stack();
  ~Stack();
  Stack(const Stack&) = delete;
  Stack& operator=(const Stack&) = delete;

  // A context that calls `entry`, which must not return.
  Context start(void (*entry)(), unsigned thread);

  // Each variable on a stack has a twin that the kernel cannot see.
  static float* twin(float* variable) { return variable + BYTES / sizeof(float); }

 private:
  char* memory_;
};

}  // namespace sim
