// The selected rows of one column. A warp takes a tile of them, a lane one at a time, so the work
// follows the survivors and not the rows.
//
// Strings take three launches: one writes each row's length and each tile's sum,
// `gather_sums` turns the sums into starts, and the last writes the contents.
#pragma once

#include "value.cuh"

constexpr u32 TILE = 256;
// Marks a length that is a dictionary code instead.
constexpr u32 IS_CODE = 1u << 31;

// What the host cannot know beforehand. It starts as zeros.
struct Summary {
  // Bytes worth downloading. There are none of `validity` unless a row is null.
  u64 values_len, validity_len, contents_len;
  // Bytes of all strings, whether they fit or not.
  u64 total;
  // Of a leaf in a list: the levels of the selected rows, and the entries among those.
  u32 levels, entries;
};
static_assert(sizeof(Summary) == 40);

enum Form : u8 { VALUES, CODES, LENGTHS, LENGTHS_OR_CODES };

struct Output {
  Column column;
  // The rows to read. If null they are consecutive from `first_row`.
  const u32* rows;
  Summary* summary;
  // For a leaf in a list: the summary of its levels, whose entries stand in for `count`.
  const Summary* parent;
  // `width` bytes a row, or one bit if that is zero.
  u8* values;
  // Null if no row can be null.
  u32* validity;
  // One for each tile.
  u64* sums;
  // Room for `capacity` bytes of strings.
  u8* contents;
  // Arrow's offsets, if they are wanted.
  u32* offsets;
  u64 capacity;
  u32 first_tile, first_row, count, width;
  Form form;
  u8 unused[7];

  DEVICE u32 len() const { return parent ? parent->entries : count; }
  DEVICE u32 row(u32 index) const { return rows ? rows[index] : first_row + index; }
};
static_assert(sizeof(Output) == 136);

// Writes the validity of the 32 rows from `base`, out of `len`, unless `validity` is null.
DEVICE void store_validity(u32* validity, Summary* summary, u32 base, u32 len, bool valid) {
  if (!validity) return;
  u32 bits = __ballot_sync(ALL_LANES, valid);
  if (lane_id()) return;
  validity[base / 32] = bits;
  if (bits != low_mask(len - base) && !*(volatile u64*)&summary->validity_len) {
    atomicMax(&summary->validity_len, (u64)ceil_div(len, 8));
  }
}

// The calling block replaces each tile's sum with that of the tiles before. Returns the total.
DEVICE u64 sums_to_starts(u64* sums, u32 tiles) {
  u64 total = 0;
  for (u32 base = 0; base < tiles; base += BLOCK) {
    u32 tile = base + threadIdx.x;
    Scanned<u64> scanned = block_scan<u64>(tile < tiles ? sums[tile] : 0);
    if (tile < tiles) sums[tile] = total + scanned.before;
    total += scanned.total;
  }
  return total;
}

// The calling warp's share of an output. It may be empty.
struct Tile {
  const Output& output;
  u32 number, len, first, end;

  DEVICE Tile(const Launch<Output>& args) : output(args.owner(warp_in_grid())) {
    number = warp_in_grid() - output.first_tile;
    len = output.len();
    first = number * TILE;
    end = min(first + TILE, len);
  }

  DEVICE bool is_empty() const { return first >= len; }

  // Records the sizes, once the rows are written. `contents` is the calling lane's share.
  DEVICE void finish(u64 contents) const {
    if (number == 0 && lane_id() == 0) {
      output.summary->values_len = output.width ? (u64)len * output.width : ceil_div(len, 8);
    }
    if (!output.sums) return;
    u64 sum = warp_scan(contents);
    if (lane_id() == WARP - 1) output.sums[number] = sum;
  }

  // Shares the contents of the 32 rows from `base` evenly among the lanes, however their lengths
  // differ. `visit(lane, at, to)` moves item `at` of that lane's row to item `to` of the output.
  // `start` moves past them.
  template <class Visit> DEVICE void spread(u32 base, u32 own_len, u64& start, Visit visit) const {
    __shared__ u64 block_ends[BLOCK_WARPS][WARP];
    u64* ends = block_ends[warp_in_block()];
    ends[lane_id()] = warp_scan<u64>(own_len);
    __syncwarp();
    u32 index = base + lane_id();
    if (output.offsets && index < end) output.offsets[index + 1] = start + ends[lane_id()];
    const u64 total = ends[WARP - 1];
    u64 from = 0, to = ends[0];
    u32 owner = 0;
    for (u64 at = lane_id(); at < total; at += WARP) {
      while (at >= to) from = to, to = ends[++owner];
      visit(owner, (u32)(at - from), start + at);
    }
    start += total;
    __syncwarp();
  }
};
