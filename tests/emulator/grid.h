// Runs a launch: one block at a time, with a fiber for each of its threads.
#pragma once

#include "modules.h"
#include "support.h"

namespace emu {

constexpr u32 MAX_THREADS = 1024, MAX_ARGS_SIZE = 4096;
// The odd part spreads the tops of the stacks over the cache's sets.
constexpr u64 STACK_SIZE = (64 << 10) + 320;
// The threads' stacks, then the launch's arguments.
constexpr u64 LOCAL_SIZE = MAX_THREADS * STACK_SIZE + MAX_ARGS_SIZE;
extern u8* const local_memory;

// Memory accesses and warp operations of the running thread since it was resumed.
extern u64 steps;

void run_grid(Kernel& kernel, u32 blocks, u32 threads, const void* args);

// Notes an atomic or volatile read, so that a thread that spins on one lets the others run.
void poll(const void* address, u32 size, const void* caller);

// Reports a fault of the running thread and aborts.
[[noreturn]] void kernel_fault(const void* caller, const char* format, ...)
    __attribute__((format(printf, 2, 3)));

}  // namespace emu

extern "C" {
extern __attribute__((visibility("default"))) emu::Dim3 threadIdx, blockIdx, blockDim, gridDim;
}

namespace emu {
// The same as threadIdx.x, without the indirection of an exported symbol.
extern u32 running_thread;
}  // namespace emu
