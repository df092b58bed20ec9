// Large sets that are quick to ask. The twin of src/decode/sieve.rs, which builds them.
#pragma once

#include "value.cuh"

DEVICE u64 scramble(u64 word) {
  u64 product = word * 0x9e3779b97f4a7c15ull;
  return product ^ product >> 32;
}

DEVICE u64 chain(u64 before, u64 next) { return scramble(before) + next; }

// A string's length, chained with each 8 bytes as a little-endian number.
DEVICE u64 fingerprint(const Value& value) {
  u64 print = value.len;
#pragma unroll 1
  for (u32 at = 0; at < value.len; at += 8) {
    print = chain(print, value.little(at, min(value.len - at, 8u)));
  }
  return print;
}

struct Sieve {
  const u64* words;
  // The key that a bitmap's first bit stands for.
  i64 lowest;
  // Bits of a bitmap, or words of a bloom filter.
  u32 len;
  u32 is_bloom;

  // Whether it has a key or a fingerprint.
  DEVICE bool contains(u64 member) const {
    if (!is_bloom) {
      u64 index = member - (u64)lowest;
      return index < len && words[index / 64] >> index % 64 & 1;
    }
    u64 hash = scramble(scramble(member)), bits = 0;
    for (u32 field = 0; field < 4; field++) bits |= 1ull << (hash >> 6 * field & 63);
    return (words[__umulhi(hash >> 32, len)] & bits) == bits;
  }

  // A bloom filter knows a key by its low 64 bits. A bitmap has only keys that fit in them.
  DEVICE bool contains(Key key) const { return (is_bloom || key.fits_i64()) && contains(key.low); }
};
static_assert(sizeof(Sieve) == 24);
