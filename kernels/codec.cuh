// What the decompressors share: staged input, a parallel walk along a chain of tags, and the
// execution of LZ sequences.
//
// A block is one warp. Unless its comment says otherwise, all lanes call a function together,
// with the same arguments, and get the same result.
#pragma once

#include "common.cuh"

// The twin of `Job` in src/decode/gpu/codec/mod.rs.
struct Job {
  const u8* src;
  u8* dst;
  u32 src_len, dst_len, page, slot;
};
static_assert(sizeof(Job) == 32);

// `cause` in src/decode/gpu/codec/mod.rs has the messages.
enum Cause : u32 {
  FINE = 0,
  TRUNCATED = 1,
  WRONG_LENGTH = 2,
  BAD_OFFSET = 3,
  BAD_FRAME = 4,
  NEEDS_DICTIONARY = 5,
  BAD_BLOCK = 6,
  BAD_LITERALS = 7,
  BAD_SEQUENCES = 8,
  BAD_CHECKSUM = 9,
};

DEVICE void report_cause(u64* error, const Job& job, Cause cause) {
  if (cause && threadIdx.x == 0) report(error, job.page, cause);
}

// `count` is below 32.
DEVICE u32 low_bits(u32 value, u32 count) { return value & ((1u << count) - 1); }
DEVICE u32 floor_log2(u32 value) { return 31 - __clz(value); }

DEVICE u32 vote(bool yes) { return __ballot_sync(ALL_LANES, yes); }
DEVICE u32 from_lane(u32 value, u32 lane) { return __shfl_sync(ALL_LANES, value, lane % WARP); }
DEVICE u32 votes_before(u32 votes) { return __popc(low_bits(votes, lane_id())); }

// The inclusive prefix sum in each group of `width` lanes.
DEVICE u32 running_sum(u32 value, u32 width = WARP) {
#pragma unroll
  for (u32 step = 1; step < WARP; step *= 2) {
    u32 earlier = __shfl_up_sync(ALL_LANES, value, step, width);
    if (lane_id() % width >= step) value += earlier;
  }
  return value;
}

// One lane's read of up to 8 little-endian bytes at any alignment.
DEVICE u64 little_endian(const u8* from, u32 len) {
  u64 value = 0;
  for (u32 i = 0; i < len; i++) value |= u64(from[i]) << 8 * i;
  return value;
}

// One lane's aligned load of the word at `src + at`, with zeros for the bytes outside `len`.
// `at` may have wrapped below zero.
DEVICE u32 padded_word(const u8* src, u32 len, u32 at) {
  if (at < len && len - at >= 4) return *reinterpret_cast<const u32*>(src + at);
  u32 word = 0;
#pragma unroll
  for (u32 i = 0; i < 4; i++) {
    if (at + i < len) word |= u32(src[at + i]) << 8 * i;
  }
  return word;
}

// One lane's part in filling `words` from `src + base`, which is aligned to 16 bytes. LANES lanes
// share the work, and zeros stand for the bytes outside `len`.
template <u32 LANES, u32 WORDS>
DEVICE void stage_words(u32 (&words)[WORDS], const u8* src, u32 len, u32 base) {
  constexpr u32 VECTORS = WORDS / 4, TURNS = (VECTORS + LANES - 1) / LANES;
  u32 rank = lane_id() % LANES;
  if (base < len && len - base >= 4 * WORDS) {
    // All loads come before the first store, so that they are in flight together.
    uint4 loaded[TURNS];
#pragma unroll
    for (u32 turn = 0, i = rank; turn < TURNS; turn++, i += LANES) {
      if (i < VECTORS) loaded[turn] = reinterpret_cast<const uint4*>(src + base)[i];
    }
#pragma unroll
    for (u32 turn = 0, i = rank; turn < TURNS; turn++, i += LANES) {
      if (i < VECTORS) reinterpret_cast<uint4*>(words)[i] = loaded[turn];
    }
  } else {
#pragma unroll 1
    for (u32 i = rank; i < WORDS; i += LANES) words[i] = padded_word(src, len, base + 4 * i);
  }
}

// The position at or before `at` whose address is aligned to 16 bytes.
DEVICE u32 aligned_down(const u8* src, u32 at) { return at - (u32(u64(src)) + at) % 16; }

// Room for 1 KiB at any alignment, and for the rest of a tag that starts in its last byte.
constexpr u32 STAGE_BYTES = 1024 + 32;

struct alignas(16) Stage {
  u32 words[STAGE_BYTES / 4];
};

// Compressed bytes, read through a stretch of them in shared memory. Zeros surround them, so a
// parser may read first and check its position afterwards.
struct Input {
  Stage& stage;
  const u8* src;
  u32 len;
  // The position of the stage's first byte. No position is near the initial value.
  u32 base = 0xc0000000;

  // Makes `count` bytes from `at` readable. Alignment and the word after the last take up to 24
  // bytes of the stage.
  DEVICE void hold(u32 at, u32 count) {
    if (at - base <= STAGE_BYTES - 8 - count) return;
    base = aligned_down(src, at);
    __syncwarp();
    stage_words<WARP>(stage.words, src, len, base);
    __syncwarp();
  }

  // These three are one lane's, and read what is held.
  DEVICE u32 byte(u32 at) const { return reinterpret_cast<const u8*>(stage.words)[at - base]; }
  DEVICE u32 word(u32 at) const { return staged_bits(8 * (at - base)); }
  DEVICE u32 staged_bits(u32 bit) const {
    return __funnelshift_r(stage.words[bit / 32], stage.words[bit / 32 + 1], bit);
  }
};

// The bytes of input in which one step looks for tags.
constexpr u32 WINDOW = 4 * WARP;

// Level k says, in one byte for each position of the window, where the 2^k-th tag after one at
// that position starts. The extra entry makes WINDOW, which stands for "outside", a fixed point.
struct Jumps {
  u32 levels[5][WARP + 1];
};

// Finds 32 tags of a chain in five steps, by pointer doubling. `size_at(p)` is the size that a tag
// at position p of the window would have. Lane i gets the position of the i-th, or WINDOW.
template <class SizeAt> DEVICE u32 find_tags(Jumps& jumps, SizeAt size_at) {
  u32 lane = lane_id(), next[4], mine = 0;
#pragma unroll
  for (u32 i = 0; i < 4; i++) next[i] = min(4 * lane + i + size_at(4 * lane + i), WINDOW);
#pragma unroll
  for (u32 level = 0; level < 5; level++) {
    jumps.levels[level][lane] = next[0] | next[1] << 8 | next[2] << 16 | next[3] << 24;
    if (lane == 0) jumps.levels[level][WARP] = WINDOW;
    __syncwarp();
    const u8* jump = reinterpret_cast<const u8*>(jumps.levels[level]);
    if (lane >> level & 1) mine = jump[mine];
    if (level == 4) break;
#pragma unroll
    for (u32 i = 0; i < 4; i++) next[i] = jump[next[i]];
  }
  return mine;
}

// Copies between ranges that do not overlap, 16 bytes a lane, whatever their alignment.
DEVICE void copy_bytes(u8* to, const u8* from, u32 len) {
  // The aligned loads reach up to 4 bytes to either side, so that much is left to the edges.
  u32 head = min(len, 4 + (12 - u32(u64(to))) % 16);
  u32 vectors = len - head < 4 ? 0 : (len - head - 4) / 16;
  u32 tail = head + 16 * vectors, skew = u32(u64(from + head)) % 4;
  if (lane_id() < head) to[lane_id()] = from[lane_id()];
  if (tail + lane_id() < len) to[tail + lane_id()] = from[tail + lane_id()];
  const u32* words = reinterpret_cast<const u32*>(from + head - skew);
  uint4* out = reinterpret_cast<uint4*>(to + head);
  for (u32 i = lane_id(); i < vectors; i += WARP) {
    const u32* at = words + 4 * i;
    u32 a = at[0], b = at[1], c = at[2], d = at[3], e = at[4];
    out[i] = make_uint4(__funnelshift_r(a, b, 8 * skew), __funnelshift_r(b, c, 8 * skew),
                        __funnelshift_r(c, d, 8 * skew), __funnelshift_r(d, e, 8 * skew));
  }
  __syncwarp();
}

// Continues the `period` bytes before `to` for `len` more. Each copy doubles the next.
DEVICE void repeat_bytes(u8* to, u32 period, u32 len) {
  for (u32 done = 0; done < len;) {
    u32 count = min(len - done, period + done);
    copy_bytes(to + done, to - period, count);
    done += count;
  }
}

// Literals and then a match. Either may be empty.
struct Sequence {
  u32 literals_at, literals, match, offset;

  DEVICE u32 len() const { return literals + match; }
};

// A warp's part of a page. Matches may reach back to `floor`.
struct Output {
  u8* dst;
  u32 floor, at, end;

  DEVICE u32 room() const { return end - at; }
};

constexpr u32 TILE_ROWS = 8, TILE_BYTES = TILE_ROWS * WARP;

// A sequence by its place in the output. A literal's index is its position plus `to_literal`.
struct alignas(16) Placed {
  u32 match_at, end, to_literal, offset;
};

struct Tile {
  Placed sequences[WARP];
  // A bit for each byte of the tile at which a sequence starts.
  u32 starts[TILE_ROWS];
  u8 bytes[TILE_BYTES];
};

// Writes `len` bytes at `at`, where sequence `first` is under way. Each lane makes one byte of each
// row, so the work is even however the lengths of the sequences vary.
DEVICE void write_tile(Tile& tile, u8* dst, const u8* literals, u32 at, u32 len, u32 first) {
  // A cell is a byte's value, or LINK plus the index of an earlier byte of the tile that it copies.
  constexpr u32 LINK = 256;
  u32 lane = lane_id(), cells[TILE_ROWS];

  // Nothing here uses a loaded byte, so the loads of all rows are in flight together.
#pragma unroll
  for (u32 row = 0; row < TILE_ROWS; row++) {
    u32 index = row * WARP + lane;
    cells[row] = 0;
    if (index >= len) continue;
    u32 starts = tile.starts[row];
    Placed owner = tile.sequences[first + __popc(starts << (31 - lane))];
    first += __popc(starts);
    u32 position = at + index;
    bool literal = position < owner.match_at;
    if (!literal && owner.offset <= index) {
      cells[row] = LINK + index - owner.offset;
    } else {
      cells[row] = *(literal ? literals + u32(position + owner.to_literal)
                             : dst + (position - owner.offset));
    }
  }
  __syncwarp();
  if (lane < TILE_ROWS) tile.starts[lane] = 0;

#pragma unroll
  for (u32 row = 0; row < TILE_ROWS; row++) {
    if (row * WARP >= len) break;
    u32 index = row * WARP + lane, cell = cells[row];
    if (cell - LINK < row * WARP) cell = tile.bytes[cell - LINK];
    // Links within the row halve their distance from a value each round.
    while (vote(cell >= LINK)) {
      u32 linked = from_lane(cell, cell);
      if (cell >= LINK) cell = linked;
    }
    tile.bytes[index] = cell;
    if (index < len) dst[at + index] = cell;
    __syncwarp();
  }
}

// Appends each lane's sequence to the output. `sum` is the running sum of their lengths, which must
// not have wrapped. Empty sequences come last, and the caller has checked the literals' bounds.
DEVICE Cause execute(Tile& tile, Output& out, const u8* literals, Sequence mine, u32 sum) {
  u32 total = from_lane(sum, WARP - 1);
  if (total > out.room()) return WRONG_LENGTH;
  u32 start = out.at + sum - mine.len(), match_at = start + mine.literals;
  if (vote(mine.match && mine.offset - 1 >= match_at - out.floor)) return BAD_OFFSET;

  tile.sequences[lane_id()] = {match_at, out.at + sum, mine.literals_at - start, mine.offset};
  if (lane_id() < TILE_ROWS) tile.starts[lane_id()] = 0;
  __syncwarp();

  u32 at = out.at;
  out.at += total;
  while (at < out.at) {
    u32 first = __popc(vote(start <= at)) - 1;
    Placed current = tile.sequences[first];
    bool literal = at < current.match_at;
    u32 len = (literal ? current.match_at : current.end) - at;
    if (len < TILE_BYTES) {
      len = min(out.at - at, TILE_BYTES);
      u32 index = start - at;
      if (start > at && index < len) atomicOr(&tile.starts[index / WARP], 1u << index % WARP);
      __syncwarp();
      write_tile(tile, out.dst, literals, at, len, first);
    } else if (literal) {
      copy_bytes(out.dst + at, literals + u32(at + current.to_literal), len);
    } else {
      repeat_bytes(out.dst + at, current.offset, len);
    }
    at += len;
  }
  return FINE;
}
