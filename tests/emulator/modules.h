// Finds kernels among the shared objects that were built from the .cu files.
#pragma once

#include <string>
#include <vector>

#include "support.h"

namespace emu {

struct History;

struct SharedVariable : Range {
  std::string name;
};

// The memory of one shared object.
struct Module {
  // Code and initialised data, which a kernel may only read.
  Range constants;
  // Zero-initialised data: the __shared__ variables and the gaps between them.
  Range shared;
  // For each byte of `shared`: whether it is in a variable, and who used it last.
  u8* shared_state;
  History* shared_history;
  const std::vector<SharedVariable>* variables;
};

struct KernelStats {
  u64 launches, warps;
  // Steps summed over threads, and over warps, where lanes that run together count once.
  u64 thread_steps, warp_steps;
  u64 longest_thread;
};

struct Kernel {
  std::string name;
  const Entry* entry;
  const Module* module;
  KernelStats stats;
};

// Returns null if no source defines the kernel.
Kernel* find_kernel(const std::string& name);
// Those found so far.
const std::vector<Kernel*>& found_kernels();
void describe_shared(const Module& module, u64 address, char* text, size_t capacity);

}  // namespace emu
