// zstd's Huffman tables and streams (RFC 8878, 4.2).
//
// A block has at most four streams, too few for a warp. So each is cut into pieces, one for each
// lane. A prefix code that is read from a wrong bit soon falls into step, which gives every lane a
// likely start. The starts are then checked against each other, and corrected until they agree.
#pragma once

#include "zstd_fse.cuh"

constexpr u32 MAX_CODE_BITS = 11, BYTE_VALUES = 256, MAX_WEIGHTS_LOG = 6;

struct HuffmanTable {
  // By the next MAX_CODE_BITS of a stream: the symbol above the length of its code.
  u16 entries[1 << MAX_CODE_BITS];
};

struct HuffmanWork {
  TableWork table_work;
  State states[1 << MAX_WEIGHTS_LOG];
  u8 weights[BYTE_VALUES], symbols[BYTE_VALUES];
};

// Decodes the weights between `at` and `end`, with two alternating states. Returns how many there
// are, or zero.
DEVICE u32 decode_weights(Input& in, u32 at, u32 end, HuffmanWork& work) {
  Distribution counts;
  if (!read_distribution(in, at, MAX_CODE_BITS + 1, MAX_WEIGHTS_LOG, counts)) return 0;
  u32 bit = stream_top(in.src, at, end), bottom = 8 * at;
  if (bit == NO_BIT || bit < bottom + 2 * counts.log) return 0;
  build_table(work.states, work.table_work, counts, [](u32 weight) { return Prefix{weight, 0}; });

  in.hold(at, end - at);
  State state = work.states[bits_at(in, bit - counts.log, counts.log)];
  bit -= 2 * counts.log;
  State other = work.states[bits_at(in, bit, counts.log)];
  for (u32 count = 0; count + 2 < BYTE_VALUES; count++) {
    if (lane_id() == 0) work.weights[count] = state.value().high;
    Prefix index = state.next();
    if (bit < bottom + index.bits) {
      if (lane_id() == 0) work.weights[count + 1] = other.value().high;
      return count + 2;
    }
    bit -= index.bits;
    State next = work.states[index.high << index.bits | bits_at(in, bit, index.bits)];
    state = other;
    other = next;
  }
  return 0;
}

// Reads the weights of all symbols but the last. Returns how many there are, or zero.
DEVICE u32 read_weights(Input& in, HuffmanWork& work) {
  in.hold(0, in.len);
  u32 header = in.byte(0);
  if (header < 128) return decode_weights(in, 1, in.len, work);
  u32 direct = header - 127;
  for (u32 i = lane_id(); i < direct; i += WARP) {
    work.weights[i] = in.byte(1 + i / 2) >> (i % 2 ? 0 : 4) & 15;
  }
  return direct;
}

// Reads the tree that is all of `in`. Returns the length of its shortest code, or zero.
DEVICE u32 read_tree(Input in, HuffmanTable& table, HuffmanWork& work) {
  u32 lane = lane_id(), count = read_weights(in, work), sum = 0;
  __syncwarp();
  for (u32 i = lane; i < count; i += WARP) sum += 1 << work.weights[i] >> 1;
  sum = from_lane(running_sum(sum), WARP - 1);
  if (!sum || sum >> MAX_CODE_BITS) return 0;
  // The last symbol takes what is left to the next power of two.
  u32 longest = floor_log2(sum) + 1, left = (1 << longest) - sum;
  if (__popc(left) != 1) return 0;
  if (lane == 0) work.weights[count] = floor_log2(left) + 1;
  __syncwarp();

  u32 filled = 0, shortest = 0;
  for (u32 weight = 1; weight <= longest; weight++) {
    u32 found = 0, bits = longest + 1 - weight, spare_bits = MAX_CODE_BITS - bits;
    for (u32 symbol = lane; symbol - lane <= count; symbol += WARP) {
      bool has_it = symbol <= count && work.weights[symbol] == weight;
      u32 votes = vote(has_it);
      if (has_it) work.symbols[found + votes_before(votes)] = symbol;
      found += __popc(votes);
    }
    if (found) shortest = bits;
    else if (weight == 1) return 0;
    __syncwarp();
    for (u32 i = lane; i < found << spare_bits; i += WARP) {
      table.entries[filled + i] = work.symbols[i >> spare_bits] << 8 | bits;
    }
    filled += found << spare_bits;
    __syncwarp();
  }
  return shortest;
}

// The symbols that a lane decodes from one batch of loads, and stores at once.
constexpr u32 ROUND = 16;

// One lane's part of a stream. Bits count from `src`.
struct Piece {
  const HuffmanTable& table;
  const u8* src;
  u32 src_len;

  // Decodes up to `limit` symbols downwards from `bit`, while it is above `stop`. Returns how many.
  DEVICE u32 round(i32& bit, i32 stop, u32 limit, u32 (&symbols)[ROUND / 4]) const {
    constexpr u32 WORDS = (31 + ROUND * MAX_CODE_BITS + 31) / 32;
    u32 skew = u32(u64(src)) % 4, top = bit - 1 + 8 * skew;
    u32 at = top / 32 * 4 - skew, used = 31 - top % 32, words[WORDS], count = 0;
    u32 lowest = at - 4 * (WORDS - 1);
    if (lowest < src_len && at + 4 <= src_len) {
#pragma unroll
      for (u32 i = 0; i < WORDS; i++) {
        words[i] = reinterpret_cast<const u32*>(src + lowest)[WORDS - 1 - i];
      }
    } else {
#pragma unroll
      for (u32 i = 0; i < WORDS; i++) words[i] = padded_word(src, src_len, at - 4 * i);
    }

#pragma unroll
    for (u32 pair = 0; pair < ROUND; pair += 2) {
      u32 window = __funnelshift_l(words[1], words[0], used);
#pragma unroll
      for (u32 i = pair; i < pair + 2; i++) {
        u32 entry = table.entries[window >> (32 - MAX_CODE_BITS)], bits = entry & 0xff;
        symbols[i / 4] = (i % 4 ? symbols[i / 4] : 0) | entry >> 8 << 8 * (i % 4);
        window <<= bits;
        used += bits;
        if (bit > stop && i < limit) bit -= bits, count++;
      }
      // Shifting the words keeps their indices constant, and so keeps them in registers.
      if (used >= 32) {
        used -= 32;
#pragma unroll
        for (u32 i = 0; i + 1 < WORDS; i++) words[i] = words[i + 1];
      }
    }
    return count;
  }

  DEVICE u32 count(i32& bit, i32 stop) const {
    u32 total = 0, unused[ROUND / 4];
    while (bit > stop) total += round(bit, stop, ROUND, unused);
    return total;
  }

  DEVICE void write(i32 bit, i32 stop, u8* to) const {
    while (bit > stop) {
      u32 symbols[ROUND / 4];
      // A short first round aligns the others.
      u32 count = round(bit, stop, ROUND - u32(u64(to)) % ROUND, symbols);
      if (count == ROUND) {
        *reinterpret_cast<uint4*>(to) = make_uint4(symbols[0], symbols[1], symbols[2], symbols[3]);
      } else {
#pragma unroll
        for (u32 i = 0; i < ROUND; i++) {
          if (i < count) to[i] = symbols[i / 4] >> 8 * (i % 4);
        }
      }
      to += count;
    }
  }
};

// How far ahead of its piece a lane starts to read, to be in step when it gets there.
constexpr u32 RUN_UP_BITS = 512;

DEVICE u32 round_up(u32 value, u32 unit) { return (value + unit - 1) / unit * unit; }

// Each group of `width` lanes decodes the stream in its bytes `begin` to `end` to its `len` bytes
// at `to`.
DEVICE bool decode_streams(Piece piece, u32 shortest, u32 width, u32 begin, u32 end, u8* to,
                           u32 len) {
  u32 marker = stream_top(piece.src, begin, end), rank = lane_id() % width;
  if (vote(marker == NO_BIT)) return false;
  // Codes of one length never fall into step. Multiples of the shortest keep them in step.
  i32 top = marker, bottom = 8 * begin, size = round_up((top - bottom) / width + 1, shortest);
  i32 start = max(top - i32(rank) * size, bottom), stop = max(start - size, bottom);
  i32 entry = min(start + i32(round_up(RUN_UP_BITS, shortest)), top), exit = 0;
  piece.count(entry, start);

  // Each turn settles at least one more lane of a stream, and usually the first settles all.
  u32 count = 0;
  for (bool stale = true; vote(stale);) {
    if (stale) exit = entry, count = piece.count(exit, stop);
    i32 handed = __shfl_up_sync(ALL_LANES, exit, 1, width);
    stale = rank && handed != entry;
    if (stale) entry = handed;
  }

  u32 sum = running_sum(count, width);
  if (vote(rank == width - 1 && (sum != len || exit != bottom))) return false;
  piece.write(entry, stop, to + (sum - count));
  __syncwarp();
  return true;
}

// Decodes the one or four streams that are all of `piece.src` to `len` bytes.
DEVICE bool decode_huffman(Piece piece, u32 shortest, u32 streams, u8* to, u32 len) {
  u32 begin = 0, end = piece.src_len;
  if (streams > 1) {
    constexpr u32 JUMP_TABLE = 6, FEWEST_LITERALS = 6;
    if (len < FEWEST_LITERALS || end < JUMP_TABLE) return false;
    auto size = [&](u32 stream) -> u32 { return little_endian(piece.src + 2 * stream, 2); };
    u32 second = JUMP_TABLE + size(0), third = second + size(1), fourth = third + size(2);
    if (fourth > end) return false;
    u32 stream = lane_id() / (WARP / 4), share = (len + 3) / 4;
    begin = stream == 0 ? JUMP_TABLE : stream == 1 ? second : stream == 2 ? third : fourth;
    end = stream == 0 ? second : stream == 1 ? third : stream == 2 ? fourth : end;
    to += stream * share;
    len = stream < 3 ? share : len - 3 * share;
  }
  return decode_streams(piece, shortest, streams > 1 ? WARP / 4 : WARP, begin, end, to, len);
}
