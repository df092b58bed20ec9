// What a compiled kernel and the emulator library know of each other.
#pragma once

#define EMU_EXPORT extern "C" __attribute__((visibility("default")))

namespace emu {

struct Dim3 {
  unsigned x, y, z;
};

// Exported by each kernel, under the name `emu_kernel_NAME`.
struct Entry {
  void (*run)(const void* args);
  unsigned args_size;
  unsigned max_threads;
};

enum class WarpOp : unsigned { Sync, Ballot, Shuffle, MatchAny };

}  // namespace emu

// Waits for the lanes of `mask`. Only a shuffle uses `source_lane`.
EMU_EXPORT unsigned long long emuWarpOp(emu::WarpOp op, unsigned mask, unsigned long long value,
                                        unsigned source_lane);
// Waits for the block. The line tells barriers apart, where an address would not: the compiler may
// duplicate a call.
EMU_EXPORT void emuBarrier(unsigned line, bool vote);
// How many threads voted true at the last barrier.
EMU_EXPORT unsigned emuBarrierVotes();
EMU_EXPORT void emuFence();
// Begins an atomic operation and returns the old value. No other thread runs before the store.
EMU_EXPORT unsigned long long emuAtomic(const void* address, unsigned size);
EMU_EXPORT void emuRange(const void* address, unsigned long size, bool write);
