// Checks every memory access of a running kernel.
#pragma once

#include "modules.h"

namespace emu {

// Called as a launch begins.
void start_checking(const Kernel& kernel, const u8* args);

}  // namespace emu
