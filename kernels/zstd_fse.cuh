// zstd's bit streams and FSE tables (RFC 8878, 4.1).
#pragma once

#include "codec.cuh"

// A position in a stream that stands for a fault.
constexpr u32 NO_BIT = 0xffffffff;

// One lane's search for the marker bit that opens the backward stream in bytes `begin` to `end`.
DEVICE u32 stream_top(const u8* src, u32 begin, u32 end) {
  u32 last = begin < end ? src[end - 1] : 0;
  return last ? 8 * (end - 1) + floor_log2(last) : NO_BIT;
}

// One lane's read of the `count` held bits from `bit` up.
DEVICE u32 bits_at(const Input& in, u32 bit, u32 count) {
  return low_bits(in.staged_bits(bit - 8 * in.base), count);
}

// A number that is known but for its `bits` lowest bits, which come from a stream.
struct Prefix {
  u32 high, bits;

  // The number, given a word that has the next bits of the stream at its top.
  DEVICE u32 completed(u32 window) const { return __funnelshift_l(window, high, bits); }
};

// One state of a decoding table: the value that it stands for, and the index of the next state.
struct State {
  u32 packed;

  static DEVICE State of(Prefix value, Prefix next) {
    return {value.high << 26 | next.high << 16 | next.bits << 8 | value.bits};
  }

  DEVICE Prefix value() const { return {packed >> 26, packed & 0xff}; }
  DEVICE Prefix next() const { return {packed >> 16 & 0x3ff, packed >> 8 & 0xff}; }
};

constexpr u32 MAX_SYMBOLS = 2 * WARP;

// A lane has the counts of symbols `lane` and `lane + 32`. A count of -1 means "less than one".
struct Distribution {
  u32 log;
  i32 low, high;
};

// Reads the description at `at`, which is serial by its nature but has at most 53 fields. The
// caller checks that `at` has not passed its end.
DEVICE bool read_distribution(Input& in, u32& at, u32 symbols, u32 max_log, Distribution& out) {
  // A symbol takes at most 10 bits, and 2 to repeat it.
  in.hold(at, 2 * MAX_SYMBOLS);
  out = {bits_at(in, 8 * at, 4) + 5, 0, 0};
  if (out.log > max_log) return false;
  u32 bit = 8 * at + 4, symbol = 0;
  for (u32 left = 1 << out.log; left;) {
    if (symbol >= symbols) return false;
    // The values 0 to left + 1 share `width` bits, and the `spare` lowest need one bit fewer.
    u32 width = floor_log2(left + 1) + 1, spare = (1 << width) - (left + 2);
    u32 value = bits_at(in, bit, width), shorter = low_bits(value, width - 1);
    if (shorter < spare) value = shorter, width--;
    else if (value != shorter) value -= spare;
    bit += width;

    if (symbol == lane_id()) out.low = i32(value) - 1;
    if (symbol == lane_id() + WARP) out.high = i32(value) - 1;
    symbol++;
    left -= value ? value - 1 : 1;
    for (u32 zeros = 3; value == 1 && zeros == 3 && symbol < symbols; bit += 2) {
      zeros = bits_at(in, bit, 2);
      symbol += zeros;
    }
  }
  at = (bit + 7) / 8;
  return true;
}

struct TableWork {
  // For each symbol: the running sum of the positive counts, and the number of its next state.
  u16 ends[MAX_SYMBOLS], numbers[MAX_SYMBOLS];
};

// Gives each state its symbol, and nothing else yet.
DEVICE void spread_symbols(State* table, TableWork& work, Distribution counts) {
  u32 lane = lane_id(), size = 1 << counts.log, common = size, sum = 0;
#pragma unroll
  for (u32 symbol = lane, half = 0; half < 2; symbol += WARP, half++) {
    i32 count = half ? counts.high : counts.low;
    u32 rare = vote(count < 0), end = sum + running_sum(max(count, 0));
    if (count < 0) table[common - 1 - votes_before(rare)] = {symbol};
    work.ends[symbol] = end;
    work.numbers[symbol] = max(count, 1);
    common -= __popc(rare);
    sum = from_lane(end, WARP - 1);
  }
  __syncwarp();

  // The format's walk visits every state once, so where its i-th step lands is a product.
  u32 stride = size / 2 + size / 8 + 3, placed = 0;
  for (u32 step = lane; step < size; step += WARP) {
    u32 state = step * stride & (size - 1), taken = vote(state < common);
    u32 rank = placed + votes_before(taken), symbol = 0;
#pragma unroll
    for (u32 half = MAX_SYMBOLS / 2; half; half /= 2) {
      if (work.ends[symbol + half - 1] <= rank) symbol += half;
    }
    if (state < common) table[state] = {symbol};
    placed += __popc(taken);
  }
  __syncwarp();
}

// Builds a table of at least 32 states. `value_of` is one lane's function of a symbol.
template <class ValueOf>
DEVICE void build_table(State* table, TableWork& work, Distribution counts, ValueOf value_of) {
  u32 size = 1 << counts.log;
  spread_symbols(table, work, counts);
  for (u32 state = lane_id(); state < size; state += WARP) {
    u32 symbol = table[state].packed, peers = __match_any_sync(ALL_LANES, symbol);
    u32 number = work.numbers[symbol] + votes_before(peers), bits = counts.log - floor_log2(number);
    table[state] = State::of(value_of(symbol), {number - (size >> bits), bits});
    __syncwarp();
    if (floor_log2(peers) == lane_id()) work.numbers[symbol] = number + 1;
    __syncwarp();
  }
}
