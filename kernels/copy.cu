// Copies many buffers in one launch: results to mapped host memory, and pages into the cache.
// A length may be one that only the device knows, which spares the host a sync to learn it.
// A buffer's blocks take its bytes in turns.
#include "stage.cuh"

struct Copy {
  // Both are aligned to 16 bytes, and padded likewise.
  const uint4* from;
  uint4* to;
  // Where an earlier kernel has left the length in bytes. Null if `len` has it.
  const u64* found_len;
  u64 len;
  u32 first_tile, tiles;
};
static_assert(sizeof(Copy) == 40);

STAGE(copy_buffers, Copy) {
  if (args.status().failed_before()) return;
  const Copy job = args.owner(blockIdx.x);
  const u64 units = ((job.found_len ? *job.found_len : job.len) + 15) / 16;
  u64 first = (blockIdx.x - job.first_tile) * BLOCK + threadIdx.x;
  for (u64 unit = first; unit < units; unit += job.tiles * BLOCK) job.to[unit] = job.from[unit];
}
