// Decodes the sequences of zstd blocks (RFC 8878, 3.1.1.3.2) into records, for execution later.
//
// A block's FSE states form a chain, in which each depends on the one before. So a warp follows
// the chains of several blocks at once, one lane each.
#pragma once

#include "zstd_tables.cuh"

constexpr u32 BLOCK_LOG = 17, MAX_BLOCK = 1 << BLOCK_LOG, MIN_MATCH = 3;

// The three latest offsets. Those that a block inherits are not known while it is decoded, so
// numbers above all real offsets stand in for them.
struct Offsets {
  // A block can take one off an inherited offset with each sequence, so the stand-ins are spaced
  // further apart than it has sequences.
  static constexpr u32 SPACING = 1 << 16;
  static_assert(SPACING > MAX_BLOCK / MIN_MATCH);
  // The least offset that a Record cannot hold. All greater ones are recorded as this.
  static constexpr u32 TOO_FAR = (1 << (64 - 2 * BLOCK_LOG)) - 3 * SPACING - 1;

  u32 first, second, third;

  static DEVICE Offsets inherited() {
    return {TOO_FAR + SPACING, TOO_FAR + 2 * SPACING, TOO_FAR + 3 * SPACING};
  }

  // Makes `first` the offset of the next sequence. Values up to 3 name a repeat.
  DEVICE void advance(u32 value, u32 literals) {
    // Without literals, each value names the repeat after its usual one.
    u32 repeat = value - (literals != 0), offset = first;
    // Separate conditions compile to selects. A branch would part the chains of a warp.
    if (repeat == 1) offset = second;
    if (repeat == 2) offset = third;
    if (repeat == 3) offset = first - 1;
    if (value > 3) offset = min(value - 3, TOO_FAR);
    if (repeat >= 2) third = second;
    if (repeat >= 1) second = first;
    first = offset;
  }

  // What a recorded offset means in a block that inherits these. One that is too far gives zero,
  // and one that falls below zero wraps, so that neither passes for a valid offset.
  DEVICE u32 resolve(u32 recorded) const {
    if (recorded <= TOO_FAR) return recorded == TOO_FAR ? 0 : recorded;
    u32 index = (recorded - TOO_FAR - 1) / SPACING, less = (TOO_FAR - recorded) % SPACING;
    return (index == 0 ? first : index == 1 ? second : third) - less;
  }

  DEVICE Offsets resolve(Offsets recorded) const {
    return {resolve(recorded.first), resolve(recorded.second), resolve(recorded.third)};
  }
};

// A sequence, by the state of its block where its match starts: the bytes that literals have made,
// and that matches have. With running totals, any thread can place any sequence.
struct Record {
  u32 literals, matched, offset;

  DEVICE u64 packed() const {
    return u64(offset) << 2 * BLOCK_LOG | u64(matched) << BLOCK_LOG | literals;
  }

  static DEVICE Record unpacked(u64 word) {
    return {u32(word % MAX_BLOCK), u32(word / MAX_BLOCK % MAX_BLOCK), u32(word >> 2 * BLOCK_LOG)};
  }
};

// The twin of `Block` in src/decode/gpu/codec/zstd/plan.rs. A raw or run-length block is one that
// has only literals.
struct Block {
  u8* literals;
  u64* records;
  u32 literal_count, sequence_count;
  // The rest starts as zeros, and is what entropy decoding finds.
  Cause cause;
  u32 matched;
  Offsets latest;
  u32 unused;
};
static_assert(sizeof(Block) == 48);

// The chains of a warp. The tables of more would not fit in 48 KiB of static shared memory.
constexpr u32 CHAINS = 8;
// One lane follows a chain, and its neighbours help it to stage the stream.
constexpr u32 CHAIN_LANES = WARP / CHAINS;
// The sequences that a chain decodes between two looks at its bounds and its staged bits.
constexpr u32 BURST = 16;
// A sequence takes up to 31 + 16 + 16 bits of values and 9 + 9 + 8 of states. Three words below
// the current one are always loaded.
constexpr u32 BURST_BITS = BURST * 89 + 3 * 32;
// Enough for about a hundred common sequences, above the reserve for a burst.
constexpr u32 STREAM_WORDS = 128;

// A backward bit stream, read through a stretch of it in shared memory.
struct Stream {
  u32 (&words)[STREAM_WORDS];
  const u8* src;
  u32 len;
  // The position of the first staged byte, and how many bits from there on are unread.
  u32 base, unread;

  DEVICE i32 bit() const { return 8 * base + unread; }

  // Stages the bytes up to the current one. All lanes of the chain call this.
  DEVICE void refill() {
    u32 top = bit();
    base = aligned_down(src, top / 8) + 16 - 4 * STREAM_WORDS;
    unread = top - 8 * base;
    stage_words<CHAIN_LANES>(words, src, len, base);
  }

  // The 32 bits that follow the next `skipped` words, the first of them highest.
  DEVICE u32 window(u32 skipped) const {
    const u32* at = words + unread / 32 - skipped;
    return __funnelshift_r(at[-1], at[0], unread);
  }
};

// One lane's way through a block's sequences.
struct Chain {
  const State* states;
  State literals_state, offset_state, match_state;
  Offsets latest;
  u32 literals, matched;

  DEVICE void start(Stream& stream, u32 logs) {
    auto first_state = [&](Field field) {
      Prefix index = {0, logs >> 8 * field & 0xff};
      State state = states[FORMATS[field].first_state + index.completed(stream.window(0))];
      stream.unread -= index.bits;
      return state;
    };
    literals_state = first_state(LITERAL_LENGTH);
    offset_state = first_state(OFFSET);
    match_state = first_state(MATCH_LENGTH);
    latest = Offsets::inherited();
  }

  // Reads a sequence and the states after it. Returns the bits of those states, which the last
  // sequence does not have.
  DEVICE u32 step(Stream& stream, u64& record) {
    u32 high = stream.window(0), middle = stream.window(1), low = stream.window(2);
    Prefix offset = offset_state.value(), match = match_state.value(), run = literals_state.value();
    u32 lengths = __funnelshift_l(middle, high, offset.bits), length_bits = match.bits + run.bits;
    u32 window = __funnelshift_lc(__funnelshift_l(low, middle, offset.bits), lengths, length_bits);

    u32 state_bits = 0;
    auto advance = [&](State& state, u32 first_state) {
      Prefix index = state.next();
      state = states[first_state + index.completed(window << state_bits)];
      state_bits += index.bits;
    };
    advance(literals_state, LITERAL_STATES);
    advance(match_state, MATCH_STATES);
    advance(offset_state, OFFSET_STATES);
    stream.unread -= offset.bits + length_bits + state_bits;

    u32 new_literals = run.completed(lengths << match.bits);
    latest.advance(offset.completed(high), new_literals);
    literals += new_literals;
    record = Record{literals, matched, latest.first}.packed();
    matched += MIN_MATCH + match.completed(lengths);
    return state_bits;
  }
};

// Its size lets five warps share a multiprocessor of an H100.
struct alignas(16) ChainsWork {
  State states[CHAINS][ALL_STATES];
  union {
    TablesWork tables;
    u32 streams[CHAINS][STREAM_WORDS];
  };
};

// Decodes `count` sections, at most CHAINS, and notes in their blocks what came of it.
DEVICE void decode_sections(const Section* sections, u32 count, Block* blocks, ChainsWork& work) {
  u32 mine = lane_id() / CHAIN_LANES, leader = mine * CHAIN_LANES;
  Opening opening = {};
  for (u32 i = 0; i < count; i++) {
    Opening built = build_tables(sections[i], work.states[i], work.tables);
    if (i == mine) opening = built;
  }

  const Section& section = sections[min(mine, count - 1)];
  Block& block = blocks[section.block];
  u32 top = opening.stream_at ? stream_top(section.src, opening.stream_at, section.len) : NO_BIT;
  i32 bottom = 8 * opening.stream_at;
  Cause cause = top == NO_BIT ? BAD_SEQUENCES : FINE;
  u32 left = cause ? 0 : block.sequence_count, literal_count = block.literal_count;
  u64* records = block.records;

  Stream stream{work.streams[mine], section.src, section.len, 0, top};
  Chain chain{work.states[mine]};
  bool leads = lane_id() == leader;
  for (bool started = false; vote(left); started = true) {
    // When one chain runs low all are refilled, since all have to wait for it.
    if (!started || vote(left && stream.unread < BURST_BITS)) {
      __syncwarp();
      if (left) stream.refill();
      __syncwarp();
    }
    if (leads && left) {
      if (!started) chain.start(stream, opening.logs);
      u32 burst = min(left, BURST), state_bits = 0;
#pragma unroll 2
      for (u32 i = 0; i < burst; i++) state_bits = chain.step(stream, *records++);
      left -= burst;

      bool in_step = left ? stream.bit() >= bottom : stream.bit() + i32(state_bits) == bottom;
      if (!in_step || chain.literals > literal_count) cause = BAD_SEQUENCES;
      else if (literal_count + chain.matched > MAX_BLOCK) cause = BAD_BLOCK;
      if (cause) left = 0;
    }
    left = from_lane(left, leader);
    stream.unread = from_lane(stream.unread, leader);
  }

  if (!leads || mine >= count) return;
  // A fault in the literals comes first in the block.
  if (!block.cause) block.cause = cause;
  block.matched = chain.matched;
  block.latest = chain.latest;
}
