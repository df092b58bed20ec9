// The output of an LZ codec, written by all threads of a block together.
//
// A segment is a stretch of output that copies the bytes some distance before it. A match is one,
// and so are literals: their distance is the difference of two addresses, modulo 2^64. A decoder
// lists some hundreds of segments in shared memory, and they are then written a tile at a time.
#pragma once

#include "codec.cuh"

// A barrier that also says whether any warp of the block passed true. Its lanes must agree.
template <u32 THREADS> DEVICE bool any_warp(bool yes) {
  if constexpr (THREADS > WARP) return __syncthreads_or(yes);
  __syncwarp();
  return yes;
}

// Copies between ranges that do not overlap, 16 bytes a thread, whatever their alignment.
template <u32 THREADS> DEVICE void copy_bytes(u8* to, const u8* from, u32 len) {
  // The aligned loads reach up to 4 bytes to either side, so that much is left to the edges.
  u32 thread = threadIdx.x, head = min(len, 4 + (12 - u32(u64(to))) % 16);
  u32 vectors = len - head < 4 ? 0 : (len - head - 4) / 16;
  u32 tail = head + 16 * vectors, skew = u32(u64(from + head)) % 4;
  if (thread < head) to[thread] = from[thread];
  if (tail + thread < len) to[tail + thread] = from[tail + thread];
  const u32* words = reinterpret_cast<const u32*>(from + head - skew);
  uint4* out = reinterpret_cast<uint4*>(to + head);
#pragma unroll 2
  for (u32 i = thread; i < vectors; i += THREADS) {
    const u32* at = words + 4 * i;
    u32 a = at[0], b = at[1], c = at[2], d = at[3], e = at[4];
    out[i] = make_uint4(__funnelshift_r(a, b, 8 * skew), __funnelshift_r(b, c, 8 * skew),
                        __funnelshift_r(c, d, 8 * skew), __funnelshift_r(d, e, 8 * skew));
  }
  __syncthreads();
}

DEVICE const u8* source_of(const u8* to, u64 distance) {
  return reinterpret_cast<const u8*>(u64(to) - distance);
}

DEVICE u64 distance_between(const u8* to, const u8* source) { return u64(to) - u64(source); }

// Writes one long segment. Where it overlaps its source, each copy doubles the next.
template <u32 THREADS> DEVICE void write_segment(u8* to, u64 distance, u32 len) {
  for (u32 done = 0; done < len;) {
    u32 count = min(u64(len - done), distance + done);
    copy_bytes<THREADS>(to + done, source_of(to, distance), count);
    done += count;
  }
}

// Whether a match with this offset copies from the `made` bytes before it.
DEVICE bool is_within(u32 offset, u32 made) { return offset - 1 < made; }

// Whether a sequence that starts after `made` bytes has a match that is not within them.
DEVICE bool strays(Sequence sequence, u32 made) {
  return sequence.match && !is_within(sequence.offset, made + sequence.literals);
}

// A warp's part of a tile. Each lane makes one byte of each row, so the work is even however the
// lengths of the segments vary.
constexpr u32 STRIP_ROWS = 8, STRIP_BYTES = STRIP_ROWS * WARP;

// A list of up to CAPACITY segments, in shared memory. They follow each other without gaps, and
// none is empty. The caller keeps their count, and has checked the bounds of their sources.
template <u32 THREADS, u32 CAPACITY> class Segments {
 public:
  // Comes before any other use.
  DEVICE void prepare() {
    for (u32 value = threadIdx.x; value < LINK; value += THREADS) cells[value] = value;
  }

  // One thread's entry in the list.
  DEVICE void set(u32 index, u32 start, u64 distance) {
    starts[index] = start;
    distances[index] = distance;
  }

  // Lists each thread's sequence, which starts at `dst + start`. Returns the new count.
  DEVICE u32 append(u32 count, const u8* dst, const u8* literals, u32 start, Sequence mine) {
    u32 with_literals = vote(mine.literals), with_match = vote(mine.match);
    u32 index = count + votes_before(with_literals) + votes_before(with_match);
    u32 added = __popc(with_literals) + __popc(with_match);
    if constexpr (WARPS > 1) {
      if (lane_id() == 0) added_by_warp[warp()] = added;
      __syncthreads();
      u32 sum = running_sum(lane_id() < WARPS ? added_by_warp[lane_id()] : 0);
      index += from_lane(sum, warp()) - added;
      added = from_lane(sum, WARPS - 1);
    }
    if (mine.literals) {
      set(index++, start, distance_between(dst + start, literals + mine.literals_at));
    }
    if (mine.match) set(index, start + mine.literals, mine.offset);
    return count + added;
  }

  // Writes the bytes from `at` to `end` of `dst`. Either may lie inside a segment.
  DEVICE void write(u32 count, u8* dst, u32 at, u32 end) {
    __syncthreads();
    while (at < end) {
      u32 first = find(count, at);
      u32 len = (first + 1 < count ? min(starts[first + 1], end) : end) - at;
      if (len >= TILE_BYTES) {
        write_segment<THREADS>(dst + at, distances[first], len);
      } else {
        len = min(end - at, TILE_BYTES);
        write_tile(count, first, dst, at, len);
      }
      at += len;
    }
  }

 private:
  static constexpr u32 WARPS = THREADS / WARP, TILE_BYTES = WARPS * STRIP_BYTES;
  // A cell is a byte's value, or LINK plus the index of an earlier byte of the tile that it copies.
  static constexpr u32 LINK = 256;
  // `find` looks first at every segment this far apart. It is odd, to spread over the banks.
  static constexpr u32 STRIDE = WARP + 1;
  static_assert(CAPACITY <= WARP * STRIDE);

  // One lane's cells, from each row of its warp's strip.
  using Column = u32[STRIP_ROWS];

  u64 distances[CAPACITY];
  u32 starts[CAPACITY];
  // For each strip, a bit for each byte but the first at which a segment starts.
  alignas(16) u32 marks[WARPS][STRIP_ROWS];
  // The tile's cells follow one for each value, which names itself. So any cell can be followed.
  u16 cells[LINK + TILE_BYTES];
  u32 added_by_warp[WARPS];

  static DEVICE u32 warp() { return WARPS > 1 ? threadIdx.x / WARP : 0; }
  static DEVICE u32 strip_start() { return warp() * STRIP_BYTES; }
  static DEVICE u32 index_in_tile(u32 row) { return strip_start() + row * WARP + lane_id(); }

  // Whether a lane's cell in `row` is among the first `len` of the tile.
  static DEVICE bool has_row(u32 row, u32 len) {
    return i32(len - index_in_tile(0)) > i32(row * WARP);
  }

  static DEVICE bool has_link(const Column& column) {
    u32 all = 0;
#pragma unroll
    for (u32 cell : column) all |= cell;
    return all >= LINK;
  }

  // One warp's search for the segment that holds the byte at `at`.
  DEVICE u32 find(u32 count, u32 at) const {
    auto started = [&](u32 index) { return __popc(vote(index < count && starts[index] <= at)); };
    u32 rough = (started(lane_id() * STRIDE) - 1) * STRIDE;
    return rough + started(rough + 1 + lane_id());
  }

  // One warp's marking of the strip at `at`, where segment `first` is under way.
  DEVICE void mark_starts(u32 count, u32 first, u32 at) {
    if (lane_id() < STRIP_ROWS) marks[warp()][lane_id()] = 0;
    __syncwarp();
#pragma unroll 1
    for (u32 i = first + 1 + lane_id(); i < count; i += WARP) {
      u32 index = starts[i] - at;
      if (index >= STRIP_BYTES) break;
      atomicOr(&marks[warp()][index / WARP], 1u << index % WARP);
    }
    __syncwarp();
  }

  // One warp's loading of the bytes whose source lies outside the tile. The others become links.
  // No loaded byte is used until the end, so the loads of all rows are in flight together.
  DEVICE void gather(Column& column, u32 first, const u8* tile, u32 len) const {
    const u8* mine = tile + index_in_tile(0);
    Column loaded;
#pragma unroll
    for (u32 row = 0; row < STRIP_ROWS; row++) {
      u32 index = index_in_tile(row), marked = marks[warp()][row];
      u64 distance = distances[first + __popc(marked << (WARP - 1 - lane_id()))];
      first += __popc(marked);
      bool is_link = distance <= index;
      column[row] = is_link ? LINK + index - u32(distance) : 0;
      loaded[row] = !is_link && has_row(row, len) ? source_of(mine, distance)[row * WARP] : 0;
    }
#pragma unroll
    for (u32 row = 0; row < STRIP_ROWS; row++) column[row] |= loaded[row];
  }

  // Replaces each link by the cell that it names, which halves its way to a value, until only
  // values are left. `has_strip` is false in a warp whose strip lies beyond the bytes to write.
  DEVICE void resolve(Column& column, bool has_strip) {
    // A strip's cells are stored at first, and then after each round that changed them.
    for (bool changed = has_strip;;) {
      bool linked = vote(has_link(column));
      if (!any_warp<THREADS>(linked)) return;
      if (changed) {
#pragma unroll
        for (u32 row = 0; row < STRIP_ROWS; row++) cells[LINK + index_in_tile(row)] = column[row];
      }
      __syncthreads();
      if (linked) {
#pragma unroll
        for (u32& cell : column) cell = cells[cell];
      }
      changed = linked;
    }
  }

  // Writes `len` bytes at `at`, where segment `first` is under way.
  DEVICE void write_tile(u32 count, u32 first, u8* dst, u32 at, u32 len) {
    Column column = {};
    bool has_strip = WARPS == 1 || strip_start() < len;
    if (has_strip) {
      if (warp()) first = find(count, at + strip_start());
      mark_starts(count, first, at + strip_start());
      gather(column, first, dst + at, len);
    }
    resolve(column, has_strip);
    u8* mine = dst + at + index_in_tile(0);
#pragma unroll
    for (u32 row = 0; row < STRIP_ROWS; row++) {
      if (has_row(row, len)) mine[row * WARP] = column[row];
    }
    __syncthreads();
  }
};
