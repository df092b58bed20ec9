// Coroutines with a stack each. ucontext would do, but makes a system call at every switch.
#pragma once

namespace emu {

// A suspended fiber is its stack pointer.
using Fiber = void*;

// A fiber that starts in `main`, which must not return. `stack_top` is 16-byte aligned.
Fiber new_fiber(void* stack_top, void (*main)());
extern "C" __attribute__((visibility("hidden"))) void switch_fiber(Fiber* save, Fiber resume);

}  // namespace emu
