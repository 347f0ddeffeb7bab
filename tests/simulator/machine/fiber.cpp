#include "fiber.h"

#include <sys/mman.h>

#include <algorithm>
#include <mutex>
#include <new>
#include <vector>

// `swapcontext` makes a system call for the signal mask, and a launch switches millions of times.
// This saves only what the calling convention asks a callee to keep.
#if defined(__x86_64__)
asm(R"(
  .pushsection .text
  .globl sim_switch
  .hidden sim_switch
sim_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;
#elif defined(__aarch64__)
asm(R"(
  .pushsection .text
  .globl sim_switch
  .hidden sim_switch
  .balign 4
sim_switch:
  stp x29, x30, [sp, #-160]!
  stp x19, x20, [sp, #16]; stp x21, x22, [sp, #32]; stp x23, x24, [sp, #48]
  stp x25, x26, [sp, #64]; stp x27, x28, [sp, #80]
  stp d8, d9, [sp, #96]; stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #16]; ldp x21, x22, [sp, #32]; ldp x23, x24, [sp, #48]
  ldp x25, x26, [sp, #64]; ldp x27, x28, [sp, #80]
  ldp d8, d9, [sp, #96]; ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
  ldp x29, x30, [sp], #160
  ret
  .popsection
)");
constexpr int FRAME_WORDS = 20, RETURN_WORD = 1;
#else
#error "the simulator switches fibers on x86-64 and AArch64 only"
#endif

namespace sim {

// Under each stack, so that an overflow is a crash and not a wrong answer.
constexpr size_t GUARD_BYTES = 64 << 10;

// Mapping a stack and touching its pages costs more than running a small kernel on it.
static std::vector<char*> spare_stacks;
static std::mutex spare_stacks_lock;

Stack::Stack() {
  std::lock_guard hold(spare_stacks_lock);
  if (!spare_stacks.empty()) {
    memory_ = spare_stacks.back();
    spare_stacks.pop_back();
    return;
  }
  void* mapped = mmap(nullptr, GUARD_BYTES + 2 * BYTES, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (mapped == MAP_FAILED || mprotect(mapped, GUARD_BYTES, PROT_NONE) != 0) throw std::bad_alloc();
  memory_ = static_cast<char*>(mapped);
}

Stack::~Stack() {
  std::lock_guard hold(spare_stacks_lock);
  spare_stacks.push_back(memory_);
}

Context Stack::start(void (*entry)(), unsigned thread) {
  // The same variable of neighbouring threads would otherwise compete for one set of the cache.
  size_t stagger = thread % 64 * 1088;
  void** frame = reinterpret_cast<void**>(memory_ + GUARD_BYTES + BYTES - stagger) - FRAME_WORDS;
  std::fill_n(frame, FRAME_WORDS, nullptr);
  frame[RETURN_WORD] = reinterpret_cast<void*>(entry);
  return frame;
}

}  // namespace sim
