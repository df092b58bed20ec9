// Device and pinned memory. Both come from one arena, so that an address indexes its shadow.
#pragma once

#include <vector>

#include "order.h"
#include "support.h"

namespace emu {

constexpr u64 ARENA_SIZE = 8ull << 30;
// Stands for a device's ordinal in pinned memory.
constexpr int HOST = -1;

// A byte's state is zero if it is not addressable. Otherwise it is its buffer's colour, which is
// even and differs from the neighbours', plus WRITTEN once it has a value.
constexpr u8 WRITTEN = 1;

// The last accesses to a byte.
struct History {
  Stamp write, read;
};

extern u8* const arena;
extern u8* const arena_state;
extern History* const arena_history;

// A bounds region: a whole allocation, or a range that a pool took from one.
struct Buffer : Range {
  int device;
  // Zero until the buffer is first used. Painting a pool's slab would waste most of a test's time.
  u8 colour;
};

// Returns zero if the arena is full.
u64 allocate(u64 size, int device);
void release(u64 start);
// The allocation that contains an address, or null.
const Buffer* find_allocation(u64 address);
u64 bytes_allocated(int device);

void take_buffer(Range range);
void return_buffer(Range range);
// The buffer that contains an address, or null.
const Buffer* find_buffer(u64 address);
// The buffers that the aligned words of `data` point into.
std::vector<const Buffer*> buffers_named_in(Range data);
// Says where an address lies, relative to the nearest buffer.
void describe_address(u64 address, char* text, size_t capacity);

// Faults unless `range` lies within one buffer. `what` names the operation.
void check_bounds(Range range, const char* what);
void mark_written(Range range);
void copy_written(Range to, u64 from);

}  // namespace emu
