#include "order.h"

#include <algorithm>
#include <vector>

namespace emu {

Order order;

namespace {

struct Block {
  u32 index;
  Stamp start, last_fence;
};

// Those of this launch, as they ran.
std::vector<Block>& blocks = *new std::vector<Block>;
// A vector clock for each thread: what it has heard from each lane through partial __syncwarps.
// Entries left by earlier blocks are too old to order anything.
Stamp heard[1024][32];

const Block& block_at(Stamp stamp) {
  auto started = [=](const Block& block) { return block.start <= stamp; };
  return std::partition_point(blocks.begin(), blocks.end(), started)[-1];
}

}  // namespace

void Order::start_launch() {
  launch_start = now += TICK;
  blocks.clear();
}

void Order::start_block(u32 index) {
  block_start = now += TICK;
  acquired = false;
  blocks.push_back({index, now, 0});
}

void Order::sync_warp(u32 warp, u32 mask) {
  now += TICK;
  if (mask == ~0u) {
    warp_synced[warp] = now;
    return;
  }
  Stamp joined[32] = {};
  for (u32 lane = 0; lane < 32; lane++) {
    if (!(mask >> lane & 1)) continue;
    for (u32 i = 0; i < 32; i++) joined[i] = std::max(joined[i], heard[warp * 32 + lane][i]);
    joined[lane] = now;
  }
  for (u32 lane = 0; lane < 32; lane++) {
    if (mask >> lane & 1) std::copy_n(joined, 32, heard[warp * 32 + lane]);
  }
}

void Order::fence() { blocks.back().last_fence = now += TICK; }

bool Order::before(Stamp earlier, u32 thread) const {
  if (plainly_before(earlier, thread)) return true;
  u32 other = thread_of(earlier);
  bool same_warp = earlier >= block_start && other / 32 == thread / 32;
  if (same_warp && earlier < heard[thread][other % 32]) return true;
  return acquired && earlier < block_at(earlier).last_fence;
}

u32 Order::block_of(Stamp stamp) const { return block_at(stamp).index; }

}  // namespace emu
