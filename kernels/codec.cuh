// What the decompressors share: jobs, faults, warp operations and staged input.
//
// Unless its comment says otherwise, all lanes of a warp call a function together, with the same
// arguments, and get the same result.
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

// Literals and then a match. Either may be empty.
struct Sequence {
  u32 literals_at, literals, match, offset;

  DEVICE u32 len() const { return literals + match; }
};

// A page's output, written up to `at`. Matches may reach back to `floor`.
struct Output {
  u8* dst;
  u32 floor, at, end;

  DEVICE u32 room() const { return end - at; }
};
