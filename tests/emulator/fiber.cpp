#include "fiber.h"

#include <cstring>

#if defined(__x86_64__)

// Six registers, the address to resume at, and the slot where `main` expects its caller's.
constexpr int FRAME_WORDS = 8, RESUME_WORD = 6;
asm(R"(
  .pushsection .text
  .globl switch_fiber
  .hidden switch_fiber
  .type switch_fiber, @function
  .p2align 4
switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  mov %rdx, %rax
  pop %rcx
  jmp *%rcx
  .popsection
)");

#elif defined(__aarch64__)

// x19 to x30, of which the last is the address to resume at, then d8 to d15.
constexpr int FRAME_WORDS = 20, RESUME_WORD = 11;
asm(R"(
  .pushsection .text
  .globl switch_fiber
  .hidden switch_fiber
  .type switch_fiber, %function
  .p2align 4
switch_fiber:
  sub sp, sp, #160
  stp x19, x20, [sp, #0];   stp x21, x22, [sp, #16];  stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48];  stp x27, x28, [sp, #64];  stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96];    stp d10, d11, [sp, #112]
  stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
  mov x3, sp
  str x3, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #0];   ldp x21, x22, [sp, #16];  ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48];  ldp x27, x28, [sp, #64];  ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96];    ldp d10, d11, [sp, #112]
  ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
  add sp, sp, #160
  mov x0, x2
  br x30
  .popsection
)");

#else
#error "the emulator runs on x86-64 and aarch64"
#endif

namespace emu {

Fiber new_fiber(void* stack_top, void (*main)()) {
  void** frame = static_cast<void**>(stack_top) - FRAME_WORDS;
  memset(frame, 0, FRAME_WORDS * sizeof *frame);
  frame[RESUME_WORD] = reinterpret_cast<void*>(main);
  return frame;
}

}  // namespace emu
