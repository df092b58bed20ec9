// A warp runs in rounds. In a round each ready lane runs, in random order, until it reaches a
// warp operation, a barrier or its end. A warp keeps going until all of it is at a barrier or
// done, which keeps its stacks in the cache; then a random other warp follows.
#include "grid.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "checks.h"
#include "fiber.h"
#include "order.h"

emu::Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emu {

u8* const local_memory = static_cast<u8*>(reserve(LOCAL_SIZE));
u64 steps;
u32 running_thread;

namespace {

// Reads of one unchanged word after which a thread gives way, and after which it is stuck.
constexpr u32 POLLS_TO_YIELD = 64, POLLS_TO_FAIL = 1 << 18;

struct alignas(64) Thread {
  Fiber fiber;
  // What the thread waits at, and the outcome.
  const void* caller;
  u64 call;  // The operation above the mask, so that one comparison matches both.
  u64 value, result;
  u32 source_lane;
  u64 work;
};

struct Poll {
  const void* address;
  u64 value;
  u32 count;
};

// Sets of lanes.
struct Warp {
  u32 present, ready, in_warp_op, at_barrier;
};

struct Barrier {
  u32 line, votes, outcome;
  const void* caller;  // Null until a thread arrives.
};

Kernel* kernel;
u8* const arguments = local_memory + MAX_THREADS * STACK_SIZE;
Fiber host;
Thread threads[MAX_THREADS];
Poll polls[MAX_THREADS];
Warp warps[MAX_THREADS / 32];
u32 warp_count;
Barrier barrier;

struct Round {
  u32 warp;
  u8 lanes[33];
  u32 next, count;
  u64 longest;
  bool yielded;
} round;

u32 random_below(u32 limit) {
  static u64 state = setting("HSCAN_EMULATOR_SEED", 0);
  // SplitMix64.
  u64 x = state += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return (x >> 32) * limit >> 32;
}

template <class T> void fill_shuffled(T* items, u32 count) {
  std::iota(items, items + count, 0);
  for (u32 i = 1; i < count; i++) std::swap(items[i], items[random_below(i + 1)]);
}

// Shuffling for every round would cost as much as the round.
struct LaneOrders {
  static constexpr u32 COUNT = 256;
  u8 lanes[COUNT][32];
  LaneOrders() {
    for (u8* one : lanes) fill_shuffled(one, 32);
  }
} const lane_orders;

template <class Visit> inline void for_each_lane(u32 mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(u32(__builtin_ctz(mask)));
}

void complete_warp_op(WarpOp op, u32 mask, Thread* lanes) {
  switch (op) {
    case WarpOp::Sync:
      if (CHECKS) order.sync_warp(round.warp, mask | ~warps[round.warp].present);
      break;
    case WarpOp::Ballot: {
      u32 votes = 0;
      for_each_lane(mask, [&](u32 lane) { votes |= lanes[lane].value << lane; });
      for_each_lane(mask, [&](u32 lane) { lanes[lane].result = votes; });
      break;
    }
    case WarpOp::Shuffle:
      // Reading a lane that takes no part is allowed, but the value is undefined.
      for_each_lane(mask, [&](u32 lane) {
        u32 source = lanes[lane].source_lane;
        lanes[lane].result = mask >> source & 1 ? lanes[source].value : ~0ull / 255 * POISON;
      });
      break;
    case WarpOp::MatchAny:
      for_each_lane(mask, [&](u32 lane) {
        u32 equal = 0;
        for_each_lane(mask, [&](u32 i) { equal |= u32(lanes[i].value == lanes[lane].value) << i; });
        lanes[lane].result = equal;
      });
      break;
  }
}

// Completes each warp operation that all of its lanes have reached.
void complete_warp_ops() {
  Warp& warp = warps[round.warp];
  Thread* lanes = threads + round.warp * 32;
  for (u32 unseen = warp.in_warp_op; unseen;) {
    u64 call = lanes[__builtin_ctz(unseen)].call;
    u32 arrived = 0;
    for_each_lane(unseen, [&](u32 lane) { arrived |= u32(lanes[lane].call == call) << lane; });
    unseen &= ~arrived;
    if (arrived != (u32(call) & warp.present)) continue;
    complete_warp_op(WarpOp(call >> 32), arrived, lanes);
    warp.in_warp_op &= ~arrived;
    warp.ready |= arrived;
  }
}

// Called when no thread can run. Returns false if that is because all have ended.
bool release_barrier() {
  for (u32 index = 0; index < warp_count; index++) {
    Warp& warp = warps[index];
    if (UNLIKELY(warp.in_warp_op)) {
      running_thread = index * 32 + __builtin_ctz(warp.in_warp_op);
      const Thread& stuck = threads[running_thread];
      kernel_fault(stuck.caller,
                   "deadlock: a warp operation names lanes %08x, but lanes %08x are in one, "
                   "%08x are at __syncthreads and %08x have returned",
                   u32(stuck.call), warp.in_warp_op, warp.at_barrier,
                   warp.present & ~warp.in_warp_op & ~warp.at_barrier);
    }
    warp.ready = warp.at_barrier;
    warp.at_barrier = 0;
  }
  if (!barrier.caller) return false;
  barrier = {0, 0, barrier.votes, nullptr};
  if (CHECKS) order.barrier();
  return true;
}

bool choose_warp() {
  do {
    u32 candidates[MAX_THREADS / 32], count = 0;
    for (u32 index = 0; index < warp_count; index++) {
      if (warps[index].ready) candidates[count++] = index;
    }
    if (count) {
      round.warp = candidates[random_below(count)];
      return true;
    }
  } while (release_barrier());
  return false;
}

// Returns false when the block has ended.
bool start_round() {
  kernel->stats.warp_steps += round.longest;
  complete_warp_ops();
  if ((round.yielded || !warps[round.warp].ready) && !choose_warp()) return false;

  u32 ready = std::exchange(warps[round.warp].ready, 0), count = 0;
  const u8* lanes = lane_orders.lanes[random_below(LaneOrders::COUNT)];
  if (ready == ~0u) {
    memcpy(round.lanes, lanes, count = 32);
  } else {
    for (u32 i = 0; i < 32; i++) {
      round.lanes[count] = lanes[i];
      count += ready >> lanes[i] & 1;
    }
  }
  round.count = count;
  round.next = round.longest = round.yielded = 0;
  return true;
}

inline u64 run_next_lane(Fiber* save) {
  threadIdx.x = running_thread = round.warp * 32 + round.lanes[round.next++];
  Thread& next = threads[running_thread];
  return LIKELY(&next.fiber != save) ? switch_fiber(save, next.fiber, next.result) : next.result;
}

__attribute__((noinline)) u64 run_next_round(Fiber* save) {
  return start_round() ? run_next_lane(save) : switch_fiber(save, host, 0);
}

// Returns the thread's `result` once it runs again.
inline u64 suspend(Thread& self) {
  u64 done = std::exchange(steps, 0);
  self.work += done;
  round.longest = std::max(round.longest, done);
  if (UNLIKELY(round.next == round.count)) return run_next_round(&self.fiber);
  return run_next_lane(&self.fiber);
}

inline u32 lane_bit() { return 1u << running_thread % 32; }

void thread_main() {
  kernel->entry->run(arguments);
  suspend(threads[running_thread]);
  __builtin_unreachable();
}

void run_block(u32 index, u32 size) {
  blockIdx.x = index;
  if (CHECKS) order.start_block(index);
  for (u32 i = 0; i < size; i++) {
    threads[i].fiber = new_fiber(local_memory + (i + 1) * STACK_SIZE, thread_main);
    threads[i].work = 0;
    polls[i].address = nullptr;
  }
  for (u32 i = 0; i < warp_count; i++) {
    u32 present = ~0u >> (32 - std::min(32u, size - i * 32));
    warps[i] = {present, present, 0, 0};
  }
  round = {};
  round.yielded = true;
  run_next_round(&host);

  KernelStats& stats = kernel->stats;
  for (u32 i = 0; i < size; i++) {
    stats.thread_steps += threads[i].work;
    stats.longest_thread = std::max(stats.longest_thread, threads[i].work);
  }
}

}  // namespace

void run_grid(Kernel& launched, u32 blocks, u32 size, const void* args) {
  kernel = &launched;
  memcpy(arguments, args, kernel->entry->args_size);
  gridDim = {blocks, 1, 1};
  blockDim = {size, 1, 1};
  warp_count = (size + 31) / 32;
  if (CHECKS) start_checking(launched, arguments);

  std::vector<u32> block_order(blocks);
  fill_shuffled(block_order.data(), blocks);
  for (u32 index : block_order) run_block(index, size);

  kernel->stats.launches++;
  kernel->stats.warps += u64(blocks) * warp_count;
}

void poll(const void* address, u32 size, const void* caller) {
  u64 value = 0;
  memcpy(&value, address, std::min(size, 8u));
  Poll& last = polls[running_thread];
  if (last.address != address || last.value != value) {
    last = {address, value, 0};
  } else if (++last.count == POLLS_TO_FAIL) {
    kernel_fault(caller, "waits on another block: it spins on %p, which this block never changes",
                 address);
  } else if (last.count % POLLS_TO_YIELD == 0) {
    warps[round.warp].ready |= lane_bit();
    round.yielded = true;
    suspend(threads[running_thread]);
  }
}

void kernel_fault(const void* caller, const char* format, ...) {
  char message[1024];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  fprintf(stderr, "emulator: kernel %s, block %u, thread %u: %s\n", kernel->name.c_str(),
          blockIdx.x, running_thread, message);
  print_source(caller);
  abort();
}

}  // namespace emu

using namespace emu;

u64 emuWarpOp(WarpOp op, u32 mask, u64 value, u32 source_lane) {
  if (UNLIKELY(!(mask & lane_bit()))) {
    kernel_fault(CALLER, "a warp operation's mask %08x leaves out the calling lane", mask);
  }
  Thread& self = threads[running_thread];
  self.caller = CALLER;
  self.call = u64(op) << 32 | mask;
  self.value = value;
  self.source_lane = source_lane;
  warps[round.warp].in_warp_op |= lane_bit();
  steps++;
  return suspend(self);
}

void emuBarrier(u32 line, bool vote) {
  if (UNLIKELY(barrier.caller && barrier.line != line)) {
    kernel_fault(CALLER, "divergent barrier: other threads wait at the one on line %u",
                 barrier.line);
  }
  barrier.caller = CALLER;
  barrier.line = line;
  barrier.votes += vote;
  warps[round.warp].at_barrier |= lane_bit();
  suspend(threads[running_thread]);
}

u32 emuBarrierVotes() { return barrier.outcome; }

void emuFence() {
  if (CHECKS) order.fence();
}
