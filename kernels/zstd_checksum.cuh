// XXH64 with a seed of zero, whose low half is a zstd frame's checksum.
#pragma once

#include "codec.cuh"

constexpr u64 PRIME_1 = 0x9e3779b185ebca87, PRIME_2 = 0xc2b2ae3d27d4eb4f,
              PRIME_3 = 0x165667b19e3779f9, PRIME_4 = 0x85ebca77c2b2ae63,
              PRIME_5 = 0x27d4eb2f165667c5;

DEVICE u64 rotate_left(u64 value, u32 bits) { return value << bits | value >> (64 - bits); }

// `product` is a word of the input times PRIME_2.
DEVICE u64 absorb(u64 accumulator, u64 product) {
  return rotate_left(accumulator + product, 31) * PRIME_1;
}

// Hashes whole stripes of four words. The four accumulators are serial chains, so the lanes share
// the loads and the first multiplication, and lane i follows accumulator i % 4.
DEVICE u64 hash_stripes(const u8* bytes, u32 words) {
  auto product_at = [&](u32 word) -> u64 {
    if (word >= words) return 0;
    const u8* at = bytes + 8 * word;
    return PRIME_2 * (u64(bytes) % 8 ? little_endian(at, 8) : *reinterpret_cast<const u64*>(at));
  };
  u32 chain = lane_id() % 4;
  u64 accumulator = chain == 0   ? PRIME_1 + PRIME_2
                    : chain == 1 ? PRIME_2
                    : chain == 2 ? 0
                                 : 0 - PRIME_1;
  u64 product = product_at(lane_id());
  for (u32 first = 0; first < words; first += WARP) {
    u64 next = product_at(first + WARP + lane_id());
    for (u32 word = chain; word < min(words - first, WARP); word += 4) {
      accumulator = absorb(accumulator, __shfl_sync(ALL_LANES, product, word));
    }
    product = next;
  }

  auto of = [&](u32 lane) { return __shfl_sync(ALL_LANES, accumulator, lane); };
  u64 hash = rotate_left(of(0), 1);
  hash += rotate_left(of(1), 7);
  hash += rotate_left(of(2), 12);
  hash += rotate_left(of(3), 18);
  for (u32 i = 0; i < 4; i++) hash = (hash ^ absorb(0, of(i) * PRIME_2)) * PRIME_1 + PRIME_4;
  return hash;
}

DEVICE u64 xxh64(const u8* bytes, u32 len) {
  u32 at = len / 32 * 32;
  u64 hash = (at ? hash_stripes(bytes, at / 8) : PRIME_5) + len;
  for (; len - at >= 8; at += 8) {
    hash ^= absorb(0, little_endian(bytes + at, 8) * PRIME_2);
    hash = rotate_left(hash, 27) * PRIME_1 + PRIME_4;
  }
  if (len - at >= 4) {
    hash = rotate_left(hash ^ little_endian(bytes + at, 4) * PRIME_1, 23) * PRIME_2 + PRIME_3;
    at += 4;
  }
  for (; at < len; at++) hash = rotate_left(hash ^ bytes[at] * PRIME_5, 11) * PRIME_1;
  hash = (hash ^ hash >> 33) * PRIME_2;
  hash = (hash ^ hash >> 29) * PRIME_3;
  return hash ^ hash >> 32;
}
