// Small things that every part of the emulator uses.
#pragma once

#include <cstddef>
#include <cstdint>

#include "abi.h"

#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define CALLER __builtin_return_address(0)

namespace emu {

using u8 = uint8_t;
using u32 = uint32_t;
using u64 = unsigned long long;

constexpr bool CHECKS = EMU_CHECKS;
// What memory holds before it is written. As an index or a length it is far out of range.
constexpr u8 POISON = 0xa5;

struct Range {
  u64 start, size;

  u64 end() const { return start + size; }
  u8* bytes() const { return reinterpret_cast<u8*>(start); }
  bool contains(u64 address) const { return address - start < size; }
  bool covers(Range other) const {
    return contains(other.start) && other.size <= end() - other.start;
  }
  bool overlaps(Range other) const { return start < other.end() && other.start < end(); }
};

// Reports a fault of the host program and aborts.
[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));
// Prints the source line of a return address, and the lines it was inlined into.
void print_source(const void* return_address);

// The number in an environment variable.
u64 setting(const char* name, u64 otherwise);
// Zeroed address space that costs nothing until it is touched.
void* reserve(u64 size);

}  // namespace emu
