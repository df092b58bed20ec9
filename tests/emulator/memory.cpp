#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>

namespace emu {

u8* const arena = static_cast<u8*>(reserve(ARENA_SIZE));
u8* const arena_state = CHECKS ? static_cast<u8*>(reserve(ARENA_SIZE)) : nullptr;
History* const arena_history =
    CHECKS ? static_cast<History*>(reserve(ARENA_SIZE * sizeof(History))) : nullptr;

namespace {

// Allocations start at multiples of this, the largest page size, and lie at least this far apart.
constexpr u64 GAP = 64 << 10;
// Smaller allocations keep their pages when freed, which makes the next use of them faster.
constexpr u64 LARGE = 4 << 20;

// By start. Never destroyed, because other threads may outlive main.
using Buffers = std::map<u64, Buffer>;
Buffers& allocations = *new Buffers;
Buffers& buffers = *new Buffers;
// The allocations that a pool has taken from.
Buffers& slabs = *new Buffers;

Buffer* containing(Buffers& all, u64 address) {
  auto after = all.upper_bound(address);
  if (after == all.begin()) return nullptr;
  Buffer& buffer = std::prev(after)->second;
  return buffer.contains(address) ? &buffer : nullptr;
}

u8* state_of(u64 address) { return arena_state + (address - u64(arena)); }

void paint(Buffer& buffer) {
  static u8 colour;
  u8* state = state_of(buffer.start);
  u8 before = state[-1] & ~WRITTEN, after = state[buffer.size] & ~WRITTEN;
  do {
    colour += 2;
  } while (!colour || colour == before || colour == after);
  buffer.colour = colour;
  // The host's writes cannot be seen, so pinned memory always counts as written.
  memset(state, buffer.device == HOST ? colour | WRITTEN : colour, buffer.size);
  if (buffer.device != HOST) memset(buffer.bytes(), POISON, buffer.size);
}

void erase_buffers(Range range) {
  auto at = buffers.lower_bound(range.start);
  for (; at != buffers.end() && range.contains(at->first); at = buffers.erase(at)) {
    if (at->second.colour) memset(state_of(at->first), 0, at->second.size);
  }
}

}  // namespace

u64 allocate(u64 size, int device) {
  if (size > ARENA_SIZE) return 0;
  auto after = [](u64 end) { return (end + 2 * GAP - 1) / GAP * GAP; };
  u64 start = after(u64(arena));
  for (auto& [next, allocation] : allocations) {
    if (after(start + size) <= next) break;
    start = after(allocation.end());
  }
  if (after(start + size) > u64(arena) + ARENA_SIZE) return 0;
  Buffer whole{{start, size}, device, 0};
  buffers[start] = allocations[start] = whole;
  if (CHECKS && device == HOST) memset(whole.bytes(), POISON, std::min(size, GAP));
  return start;
}

void release(u64 start) {
  Range range = allocations.at(start);
  erase_buffers(range);
  allocations.erase(start);
  slabs.erase(start);
  if (range.size < LARGE) return;
  madvise(range.bytes(), range.size, MADV_DONTNEED);
  if (CHECKS) {
    madvise(state_of(start), range.size, MADV_DONTNEED);
    madvise(arena_history + (start - u64(arena)), range.size * sizeof(History), MADV_DONTNEED);
  }
}

const Buffer* find_allocation(u64 address) { return containing(allocations, address); }

u64 bytes_allocated(int device) {
  u64 total = 0;
  for (auto& [start, allocation] : allocations) {
    if (allocation.device == device) total += allocation.size;
  }
  return total;
}

void take_buffer(Range range) {
  const Buffer* slab = find_allocation(range.start);
  if (!slab || !slab->covers(range)) {
    fault("emuBufferTake: %llu bytes at %#llx are not in one allocation", range.size, range.start);
  }
  if (slabs.emplace(slab->start, *slab).second) erase_buffers(*slab);
  auto next = buffers.lower_bound(range.start);
  if (containing(buffers, range.start) || (next != buffers.end() && range.contains(next->first))) {
    fault("emuBufferTake: %llu bytes at %#llx overlap a taken buffer", range.size, range.start);
  }
  buffers[range.start] = {range, slab->device, 0};
  if (CHECKS && slab->device == HOST) memset(range.bytes(), POISON, range.size);
}

void return_buffer(Range range) {
  const Buffer* buffer = containing(buffers, range.start);
  if (!buffer || !containing(slabs, range.start) || buffer->start != range.start ||
      buffer->size != range.size) {
    fault("emuBufferReturn: %llu bytes at %#llx are not a taken buffer", range.size, range.start);
  }
  erase_buffers(range);
}

const Buffer* find_buffer(u64 address) {
  Buffer* buffer = containing(buffers, address);
  if (CHECKS && buffer && !buffer->colour) paint(*buffer);
  return buffer;
}

std::vector<const Buffer*> buffers_named_in(Range data) {
  std::vector<const Buffer*> found;
  for (u64 at = (data.start + 7) / 8 * 8; at + 8 <= data.end(); at += 8) {
    u64 word = *reinterpret_cast<const u64*>(at);
    if (word - u64(arena) >= ARENA_SIZE) continue;
    if (const Buffer* buffer = containing(buffers, word)) found.push_back(buffer);
  }
  return found;
}

void describe_address(u64 address, char* text, size_t capacity) {
  const Buffer* nearest = nullptr;
  u64 distance = GAP;
  for (auto& [start, buffer] : buffers) {
    u64 away = address < start ? start - address : address - std::min(address, buffer.end() - 1);
    if (away < distance) nearest = &buffer, distance = away;
  }
  if (nearest) {
    snprintf(text, capacity, "offset %lld of the %llu-byte buffer at %#llx",
             static_cast<long long>(address - nearest->start), nearest->size, nearest->start);
  } else {
    snprintf(text, capacity, "%#llx, which is near no live buffer", address);
  }
}

void check_bounds(Range range, const char* what) {
  const Buffer* buffer = find_buffer(range.start);
  if (buffer && buffer->covers(range)) return;
  char place[128];
  describe_address(range.start, place, sizeof place);
  fault("out-of-bounds %s of %llu bytes at %s", what, range.size, place);
}

void mark_written(Range range) {
  if (!CHECKS) return;
  u8* state = state_of(range.start);
  memset(state, *state | WRITTEN, range.size);
}

void copy_written(Range to, u64 from) {
  if (!CHECKS) return;
  u8 *target = state_of(to.start), *source = state_of(from);
  for (u64 i = 0; i < to.size; i++) target[i] = (target[i] & ~WRITTEN) | (source[i] & WRITTEN);
}

}  // namespace emu
