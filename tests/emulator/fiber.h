// Coroutines with a stack each. ucontext would do, but makes a system call at every switch.
#pragma once

namespace emu {

// A suspended fiber is its stack pointer.
using Fiber = void*;

// A fiber that starts in `main`, which must not return. `stack_top` is 16-byte aligned.
Fiber new_fiber(void* stack_top, void (*main)());

// Suspends the caller and makes the switch_fiber that suspended `resume` return `result`.
//
// It leaves by a jump, because the processor would predict a return to go back to the fiber that
// just left. For the same reason it is fastest as a tail call.
extern "C" __attribute__((visibility("hidden"))) unsigned long long switch_fiber(
    Fiber* save, Fiber resume, unsigned long long result);

}  // namespace emu
