// A page on the device. The host says where its bytes and its scratch space are. The indexing
// kernels (runs, levels, plain, delta) then resolve whatever is serial about it, after which any
// thread can read any value.
#pragma once

#include "stage.cuh"

// `width` bits, at most 32, from bit `bit` of `data`. It loads only the aligned words that hold
// them, which lie within the buffer because every buffer is whole words.
DEVICE u32 load_bits(const u8* data, u64 bit, u32 width) {
  if (!width) return 0;
  const u8* byte = data + bit / 8;
  u32 skew = (u64)byte % 4;
  const u32* word = (const u32*)(byte - skew);
  u32 shift = skew * 8 + bit % 8;
  return __funnelshift_r(word[0], shift + width > 32 ? word[1] : 0, shift) & low_mask(width);
}

// The same for at most 64.
DEVICE u64 load_wide_bits(const u8* data, u64 bit, u32 width) {
  u64 high = width > 32 ? load_bits(data, bit + 32, width - 32) : 0;
  return high << 32 | load_bits(data, bit, min(width, 32u));
}

DEVICE u32 load_u32(const u8* data) { return load_bits(data, 0, 32); }

// Reads the ULEB128 number at `at` and moves past it. Returns false if it does not end.
DEVICE bool read_varint(const u8* data, u32 len, u32& at, u64& value) {
  value = 0;
#pragma unroll 1
  for (u32 shift = 0; shift < 64 && at < len; shift += 7) {
    u8 byte = data[at++];
    value |= (u64)(byte & 0x7f) << shift;
    if (byte < 0x80) return true;
  }
  return false;
}

// A run's header, and the index of its first value.
struct alignas(8) Checkpoint {
  u32 at, first;
};

// A stream of RLE and bit-packed runs.
struct Runs {
  const u8* data;
  // The run that holds every 32nd value. Null if the page has no such stream.
  Checkpoint* index;
  u32 len, width;
};

// 32 bits, and how many are set in the words before.
struct alignas(8) Ranked {
  u32 bits, before;
};

enum Encoding : u8 { PLAIN, DICTIONARY, RLE, DELTA, DELTA_LENGTH, DELTA_BYTES, SPLIT };

// `Page::width` of byte arrays, and of booleans.
constexpr u32 ANY_WIDTH = 0;

struct Page {
  Runs repetition, definition, codes;
  // The values. The host gives the whole payload, and indexing moves past what it has read.
  const u8* data;
  // Which levels have a value. Null if all do.
  Ranked* valid;
  // Which levels of a list start a row. `entries` may follow them.
  Ranked* starts;
  // Where each byte array starts in `data`, and where the last ends; or decoded deltas.
  u32* offsets;
  u32 len;
  // Levels; levels that have a value; byte arrays that `offsets` has; and rows of a list.
  u32 values, present, available, rows;
  u32 label;
  u32 width;
  Encoding encoding;
  u8 max_level;
  // Whether the levels are at the front of `data`.
  u8 is_v1;
  // In a list, the definition level from which a level is an entry of the leaf, null or not.
  u8 element_level;

  // Which levels of a list are entries, if `valid` is not null.
  DEVICE Ranked* entries() const {
    return element_level == max_level ? valid : starts + ceil_div(values, 32);
  }

  // In a DELTA_BYTE_ARRAY page: how many bytes each value shares with the one before, and the
  // last earlier value that shares fewer.
  DEVICE u32* prefixes() const { return offsets + values + 1; }
  DEVICE u32* parents() const { return prefixes() + values; }
};
static_assert(sizeof(Page) == 136);

struct Run {
  u32 count, body, next;
  bool packed;

  DEVICE u32 value(const Runs& runs, u32 index) const {
    return packed ? load_bits(runs.data + body, (u64)index * runs.width, runs.width)
                  : load_bits(runs.data + body, 0, (runs.width + 7) & ~7u);
  }
};

// The run whose header is at `at`, cut to the values that the stream really holds.
DEVICE Run read_run(const Runs& runs, u32 at) {
  // More than a page has, and small enough that positions cannot overflow.
  constexpr u64 LONGEST = 1 << 30;
  u64 header;
  if (!read_varint(runs.data, runs.len, at, header)) return {0, runs.len, runs.len, false};
  bool packed = header & 1;
  u64 count = min(header >> 1, LONGEST);
  u64 bytes = packed ? count * runs.width : (runs.width + 7) / 8;
  if (packed) count *= 8;
  u32 left = runs.len - at;
  if (bytes > left) {
    count = packed ? left / runs.width * 8ull + left % runs.width * 8 / runs.width : 0;
    bytes = left;
  }
  return {(u32)min(count, LONGEST), at, at + (u32)bytes, packed};
}

// The value at `index`, which is below the page's count. Returns false if the stream ends first.
DEVICE bool run_value(const Runs& stream, u32 index, u32& value) {
  const Runs runs = stream;
  value = 0;
  // Codes of no bits need no runs, and some writers give none.
  if (!runs.width) return true;
  Checkpoint from = runs.index[index / 32];
  while (from.at < runs.len) {
    Run run = read_run(runs, from.at);
    if (index - from.first < run.count) {
      value = run.value(runs, index - from.first);
      return true;
    }
    from = {run.next, from.first + run.count};
  }
  return false;
}
