// g++ puts a call before each access of a kernel built with -fsanitize=thread. The hooks are
// defined here. Each has a short path that accepts the usual access, and leaves all else to
// check_fully, which alone decides what is a fault.
#include "checks.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <set>

#include "grid.h"
#include "memory.h"
#include "order.h"
#include "pinned.h"

namespace emu {
namespace {

// Sets of bits. Volatile accesses count as atomic: they do not race with each other.
enum Access : u32 {
  READ = 2,
  WRITE = 4,
  VOLATILE_READ = READ | ATOMIC,
  VOLATILE_WRITE = WRITE | ATOMIC,
  UPDATE = READ | WRITE | ATOMIC,
};

// A copy, which saves the hooks an indirection.
Module module;

// An address does not say which buffer it was derived from, so running off one buffer into the
// next looks like a use of the next. What can be known is whether the launch was given a pointer
// to that buffer at all, in its arguments or in memory that they lead to.
class Reach {
 public:
  void start(Range args) {
    seen.clear();
    unscanned.clear();
    follow(args);
  }

  // Small buffers are scanned first, since tables of pointers are small.
  bool includes(const Buffer* buffer) {
    while (!seen.count(buffer) && !unscanned.empty()) {
      const Buffer* smallest = unscanned.begin()->second;
      unscanned.erase(unscanned.begin());
      // An old table can point to what is now a download's destination, which holds only poison.
      if (is_protected(*smallest)) continue;
      if (smallest->colour || smallest->device == HOST) follow(*smallest);
    }
    return seen.count(buffer);
  }

 private:
  void follow(Range data) {
    for (const Buffer* buffer : buffers_named_in(data)) {
      if (seen.insert(buffer).second) unscanned.emplace(buffer->size, buffer);
    }
  }

  std::set<const Buffer*> seen;
  std::set<std::pair<u64, const Buffer*>> unscanned;
};

Reach& reach = *new Reach;
// By state: whether a buffer of that colour has been found within reach.
bool reachable[256];

// One access under examination.
struct Probe {
  u64 address, size;
  Access access;
  const void* caller;
  bool shared;

  [[noreturn]] void fail(const char* problem, const char* detail = "") const {
    const char* kind = access == UPDATE ? "atomic" : access & WRITE ? "write" : "read";
    char place[256];
    if (shared) describe_shared(module, address, place, sizeof place);
    else describe_address(address, place, sizeof place);
    kernel_fault(caller, "%s: %llu-byte %s at %s%s", problem, size, kind, place, detail);
  }

  void check_race(Stamp earlier, const char* kind) const {
    if (earlier & access & ATOMIC) return;
    if (shared && earlier < order.block_start) return;
    if (order.before(earlier, running_thread)) return;
    char detail[128];
    snprintf(detail, sizeof detail, ", not ordered after the %s by block %u, thread %u",
             earlier & ATOMIC ? "atomic" : kind, order.block_of(earlier), thread_of(earlier));
    fail("race", detail);
  }

  // Returns whether any of the bytes has been written.
  bool check_global_bounds() const {
    const Buffer* buffer = find_buffer(address);
    if (!buffer || !buffer->covers({address, size})) fail("out of bounds");
    if (!reachable[buffer->colour] && !reach.includes(buffer)) {
      fail("out of bounds", ", to which the launch was given no pointer");
    }
    reachable[buffer->colour] = reachable[buffer->colour | WRITTEN] = true;
    const u8* state = arena_state + (address - u64(arena));
    return std::any_of(state, state + size, [](u8 byte) { return byte & WRITTEN; });
  }

  bool check_shared_bounds() const {
    u64 offset = address - module.shared.start;
    if (!module.shared.covers({address, size}) || memchr(module.shared_state + offset, 0, size)) {
      fail("out of bounds");
    }
    const History* history = module.shared_history + offset;
    auto written = [](const History& byte) { return byte.write >= order.block_start; };
    return std::any_of(history, history + size, written);
  }
};

__attribute__((noinline)) void check_fully(u64 address, u64 size, Access access,
                                           const void* caller) {
  if (!(access & WRITE) && module.constants.covers({address, size})) return;
  Probe probe{address, size, access, caller, module.shared.contains(address)};
  // A load that is only partly written passes: it may be a struct with padding, or the aligned
  // word around the last bytes of the data.
  bool written = probe.shared ? probe.check_shared_bounds() : probe.check_global_bounds();
  if (access & READ && !written) probe.fail("uninitialised memory");

  History* history = probe.shared ? module.shared_history + (address - module.shared.start)
                                  : arena_history + (address - u64(arena));
  Stamp stamp = order.stamp(running_thread) | (access & ATOMIC);
  for (History* byte = history; byte != history + size; byte++) {
    probe.check_race(byte->write, "write");
    if (access & WRITE) probe.check_race(byte->read, "read");
    (access & WRITE ? byte->write : byte->read) = stamp;
  }
  if (access & WRITE && !probe.shared) mark_written({address, size});
}

template <u32 size> inline bool all_equal(const u8* state) {
  if constexpr (size == 16) {
    return state[0] == state[8] && all_equal<8>(state) && all_equal<8>(state + 8);
  } else {
    u64 bytes = 0;
    memcpy(&bytes, state, size);
    return bytes == (~0ull / 255 >> (64 - 8 * size)) * state[0];
  }
}

// Records the access if it is plainly free of races. Stamps before `floor` do not count.
template <u32 size, Access access> inline bool record(History* history, Stamp floor) {
  auto harmless = [=](Stamp earlier) {
    return earlier < floor || (earlier & access & ATOMIC) ||
           order.plainly_before(earlier, running_thread);
  };
  // The bytes of a word nearly always share their history.
  Stamp write = history[0].write, read = history[0].read;
  if (!harmless(write) || (access & WRITE && !harmless(read))) return false;
#pragma GCC unroll 16
  for (u32 i = 1; i < size; i++) {
    if (UNLIKELY(history[i].write != write) && !harmless(history[i].write)) return false;
    if (access & WRITE && UNLIKELY(history[i].read != read) && !harmless(history[i].read)) {
      return false;
    }
  }
  Stamp stamp = order.stamp(running_thread) | (access & ATOMIC);
#pragma GCC unroll 16
  for (u32 i = 0; i < size; i++) (access & WRITE ? history[i].write : history[i].read) = stamp;
  return true;
}

inline bool is_local(const void* pointer) { return u64(pointer) - u64(local_memory) < LOCAL_SIZE; }

template <u32 size, Access access>
inline __attribute__((always_inline)) void check(const void* pointer, const void* caller) {
  if (is_local(pointer)) return;
  steps++;
  u64 address = u64(pointer);
  if (u64 offset = address - u64(arena); offset <= ARENA_SIZE - size) {
    u8* state = arena_state + offset;
    u8 first = *state;
    if (LIKELY(reachable[first] && (access == WRITE || first & WRITTEN) && all_equal<size>(state) &&
               (record<size, access>(arena_history + offset, order.launch_start)))) {
      if (access == WRITE) memset(state, first | WRITTEN, size);
      return;
    }
  } else if (module.shared.contains(address)) {
    offset = address - module.shared.start;
    History* history = module.shared_history + offset;
    if (LIKELY(module.shared_state[offset] && module.shared_state[offset + size - 1] &&
               (access == WRITE || history->write >= order.block_start) &&
               (record<size, access>(history, order.block_start)))) {
      return;
    }
  }
  check_fully(address, size, access, caller);
}

void check_range(const void* pointer, u64 size, Access access, const void* caller) {
  if (!size || is_local(pointer)) return;
  steps += (size + 15) / 16;
  check_fully(u64(pointer), size, access, caller);
}

}  // namespace

void start_checking(const Kernel& kernel, const u8* args) {
  module = *kernel.module;
  order.start_launch();
  reach.start({u64(args), kernel.entry->args_size});
  memset(reachable, 0, sizeof reachable);
}

}  // namespace emu

using namespace emu;

u64 emuAtomic(const void* address, u32 size) {
  if (u64(address) % size) kernel_fault(CALLER, "misaligned %u-byte atomic at %p", size, address);
  if (CHECKS) {
    order.acquired = true;
    if (size == 4) check<4, UPDATE>(address, CALLER);
    else check<8, UPDATE>(address, CALLER);
  }
  poll(address, size, CALLER);
  return size == 4 ? *static_cast<const u32*>(address) : *static_cast<const u64*>(address);
}

void emuRange(const void* address, unsigned long size, bool write) {
  check_range(address, size, write ? WRITE : READ, CALLER);
}

#define ACCESS_HOOKS(size)                                                            \
  EMU_EXPORT void __tsan_read##size(void* at) { check<size, READ>(at, CALLER); }      \
  EMU_EXPORT void __tsan_write##size(void* at) { check<size, WRITE>(at, CALLER); }    \
  EMU_EXPORT void __tsan_volatile_write##size(void* at) {                             \
    check_range(at, size, VOLATILE_WRITE, CALLER);                                    \
  }                                                                                   \
  EMU_EXPORT void __tsan_volatile_read##size(void* at) {                              \
    order.acquired = true;                                                            \
    check<size, VOLATILE_READ>(at, CALLER);                                           \
    poll(at, size, CALLER);                                                           \
  }
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)

EMU_EXPORT void __tsan_init() {}
EMU_EXPORT void __tsan_read_range(void* at, size_t size) { check_range(at, size, READ, CALLER); }
EMU_EXPORT void __tsan_write_range(void* at, size_t size) { check_range(at, size, WRITE, CALLER); }

// What -fsanitize=undefined finds. The first of these faults on a GPU, and the others give
// different results there.
#define UNDEFINED(hook, message) \
  EMU_EXPORT void __ubsan_handle_##hook##_abort() { kernel_fault(CALLER, message); }
UNDEFINED(type_mismatch_v1, "misaligned access")
UNDEFINED(out_of_bounds, "out of bounds: array index")
UNDEFINED(shift_out_of_bounds, "shift by the width of the type or more")
UNDEFINED(divrem_overflow, "division by zero, or one that overflows")
UNDEFINED(add_overflow, "signed overflow")
UNDEFINED(sub_overflow, "signed overflow")
UNDEFINED(mul_overflow, "signed overflow")
UNDEFINED(negate_overflow, "signed overflow")
