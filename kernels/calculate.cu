// Filters by a calculation. Its output is one bit a row: whether the row's one result is true.
#include "interpreter.cuh"

STAGE(calculate_rows, Calculation) {
  __shared__ u32 block_passed[BLOCK_WARPS][TILE_WORDS];
  u32* passed = block_passed[warp_in_block()];
  if (args.status().failed_before()) return;
  const Tile tile(args);
  if (lane_id() < TILE_WORDS) passed[lane_id()] = 0;
  __syncwarp();
  tile.calculate(args.status(), [&](u32, Word word, u32 row) {
    if (row < TILE_ROWS && word.bits) atomicOr(&passed[row / 32], 1u << row % 32);
    return false;
  });
  __syncwarp();
  if (lane_id() < ceil_div(tile.rows, 32)) {
    ((u32*)tile.job.output)[tile.first / 32 + lane_id()] = passed[lane_id()];
  }
}
