// Which memory accesses of a launch are ordered before the running thread's next one.
//
// One clock ticks at every launch, block, barrier and __syncwarp, and an access is stamped with
// the time and its thread. Shuffles and votes order nothing: CUDA does not promise that they do.
#pragma once

#include "support.h"

namespace emu {

// From the top: the time, ten bits of thread index, and a bit that is set for an atomic.
using Stamp = u64;
constexpr Stamp ATOMIC = 1, TICK = 1 << 11;

constexpr u32 thread_of(Stamp stamp) { return stamp % TICK / 2; }

struct Order {
  Stamp now = TICK, launch_start = 0, block_start = 0, last_barrier = 0;
  // Of each warp's last __syncwarp with all its lanes.
  Stamp warp_synced[32] = {};
  // Whether the block has used an atomic, through which it may have seen another's fence.
  bool acquired = false;

  void start_launch();
  void start_block(u32 index);
  void barrier() { last_barrier = now += TICK; }
  void sync_warp(u32 warp, u32 mask);
  void fence();

  Stamp stamp(u32 thread) const { return now + 2 * thread; }

  // The common reasons why `earlier` precedes what `thread` does now.
  bool plainly_before(Stamp earlier, u32 thread) const {
    if (earlier < launch_start) return true;
    if (earlier < block_start) return false;
    u32 other = thread_of(earlier);
    return (earlier < last_barrier) | (other == thread) |
           ((other / 32 == thread / 32) & (earlier < warp_synced[thread / 32]));
  }
  // All of them.
  bool before(Stamp earlier, u32 thread) const;
  u32 block_of(Stamp stamp) const;
};

extern Order order;

}  // namespace emu
