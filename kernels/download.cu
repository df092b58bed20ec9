// Copies to mapped host memory the buffers whose lengths only the device knows, which spares the
// host a sync to learn them. A buffer's blocks take its bytes in turns.
#include "stage.cuh"

struct Download {
  // Both are aligned to 16 bytes, and padded likewise.
  const uint4* from;
  uint4* to;
  const u64* len;
  u32 first_tile, tiles;
};
static_assert(sizeof(Download) == 32);

STAGE(download_used, Download) {
  if (args.status().failed_before()) return;
  const Download job = args.owner(blockIdx.x);
  const u64 units = (*job.len + 15) / 16;
  u64 first = (blockIdx.x - job.first_tile) * BLOCK + threadIdx.x;
  for (u64 unit = first; unit < units; unit += job.tiles * BLOCK) job.to[unit] = job.from[unit];
}
