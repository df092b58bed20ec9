// Totals for the file that HSCAN_EMULATOR_STATS names, which is written at exit.
#pragma once

#include "support.h"

namespace emu {

struct Totals {
  u64 device_allocations, pinned_allocations;
  u64 peak_device_bytes, peak_pinned_bytes;
  u64 bytes_to_device, bytes_to_host;
  u64 peak_starting_threads;
};

extern Totals totals;

}  // namespace emu
