// The sequences section of a zstd block (RFC 8878, 3.1.1.3.2), and its execution.
//
// Only the walk from state to state is serial. It looks at nothing but how many bits each state
// takes, and leaves the states of one sequence with each lane. The lanes then read their values,
// resolve repeat offsets and write the output in parallel.
#pragma once

#include "zstd_fse.cuh"

// In the order of their tables in a block.
enum Field : u32 { LITERAL_LENGTH, OFFSET, MATCH_LENGTH, FIELDS };

constexpr u32 MOST_CODES = 53;
// Where each field's states start.
constexpr u32 LITERAL_STATES = 0, MATCH_STATES = 512, OFFSET_STATES = 1024, ALL_STATES = 1280;

struct FieldFormat {
  u32 first_state, codes, max_log, predefined_log;
  i8 predefined[MAX_SYMBOLS];
  // The least length of each code, and one more entry, so that the gaps give the extra bits.
  u32 bases[MOST_CODES + 1];
};

__device__ const FieldFormat FORMATS[FIELDS] = {
    {LITERAL_STATES, 36, 9, 6,
     {4, 3, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 3, 2,
      1, 1, 1, 1, 1, -1, -1, -1, -1},
     {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 20, 22, 24, 28, 32, 40, 48,
      64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072}},
    {OFFSET_STATES, 32, 8, 5,
     {1, 1, 1, 1, 1, 1, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1},
     {}},
    {MATCH_STATES, 53, 9, 6,
     {1, 4, 3, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
      1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1},
     {3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26,
      27, 28, 29, 30, 31, 32, 33, 34, 35, 37, 39, 41, 43, 47, 51, 59, 67, 83, 99, 131, 259, 515,
      1027, 2051, 4099, 8195, 16387, 32771, 65539, 131075}},
};

struct SequenceTables {
  State states[ALL_STATES];
  u32 logs[FIELDS];
};

// Reads the three tables after the modes byte at `at`. `may_repeat` says that an earlier block of
// the frame has left some.
DEVICE bool read_tables(Input& in, u32& at, SequenceTables& tables, TableWork& work,
                        bool may_repeat) {
  enum Mode : u32 { PREDEFINED, ONE_CODE, DESCRIBED, REPEATED };
  in.hold(at, 1);
  u32 modes = in.byte(at++);
  if (modes % 4) return false;
#pragma unroll 1
  for (u32 field = 0; field < FIELDS; field++) {
    const FieldFormat& format = FORMATS[field];
    auto extra_bits_of = [&](u32 code) {
      return field == OFFSET ? code : floor_log2(format.bases[code + 1] - format.bases[code]);
    };
    State* table = tables.states + format.first_state;
    u32 mode = modes >> (6 - 2 * field) & 3;
    if (mode == REPEATED) {
      if (!may_repeat) return false;
      continue;
    }
    Distribution counts = {};
    if (mode == ONE_CODE) {
      in.hold(at, 1);
      u32 code = in.byte(at++);
      if (code >= format.codes) return false;
      if (lane_id() == 0) table[0] = State::of(code, extra_bits_of(code), 0, 0);
    } else {
      if (mode == PREDEFINED) {
        const i8* count = format.predefined + lane_id();
        counts = {format.predefined_log, count[0], count[WARP]};
      } else if (!read_distribution(in, at, format.codes, format.max_log, counts)) {
        return false;
      }
      build_table(table, work, counts, extra_bits_of);
    }
    if (lane_id() == 0) tables.logs[field] = counts.log;
  }
  __syncwarp();
  return true;
}

// The three latest offsets. Or else what some sequences make of them: then each is an offset, or
// `earlier(i)` plus how much less it is than the i-th latest before those sequences.
struct Offsets {
  static constexpr u32 EARLIER = 1u << 31;

  u32 first, second, third;

  static DEVICE u32 earlier(u32 index) { return EARLIER | index << 8; }

  // What one sequence does. Values up to 3 name a repeat, and so does 4 with `is_repeat`.
  static DEVICE Offsets of_sequence(u32 value, bool is_repeat) {
    if (!is_repeat) return {min(value - 3, EARLIER - 1), earlier(0), earlier(1)};
    return {value == 4 ? earlier(0) + 1 : earlier(value - 1), earlier(value == 1 ? 1 : 0),
            earlier(value <= 2 ? 2 : 1)};
  }

  DEVICE Offsets after(Offsets before) const {
    return {before.resolve(first), before.resolve(second), before.resolve(third)};
  }

  DEVICE Offsets in_lane(u32 lane) const {
    return {from_lane(first, lane), from_lane(second, lane), from_lane(third, lane)};
  }

 private:
  DEVICE u32 resolve(u32 later) const {
    if (later < EARLIER) return later;
    u32 index = later >> 8 & 3, less = later & 0xff;
    u32 mine = index == 0 ? first : index == 1 ? second : third;
    // An offset that reaches zero stays there, for `execute` to refuse.
    return mine >= EARLIER ? mine + less : mine - min(mine, less);
  }
};

// Returns the offset of each lane's sequence, by a prefix scan of what they do to `latest`.
DEVICE u32 resolve_offsets(Offsets& latest, Offsets mine) {
#pragma unroll
  for (u32 step = 1; step < WARP; step *= 2) {
    Offsets before = mine.in_lane(lane_id() - step);
    if (lane_id() >= step) mine = mine.after(before);
  }
  mine = mine.after(latest);
  latest = mine.in_lane(WARP - 1);
  return mine.first;
}

// The states at one sequence, and the bit below which its values start.
struct Cursor {
  State literals, offset, match;
  u32 bit;
};

// What 32 sequences can take: 31 + 16 + 16 bits of values and 9 + 9 + 8 of states each.
constexpr u32 BATCH_BYTES = WARP * 89 / 8;

DEVICE void hold_batch(Input& in, u32 bit) {
  in.hold_backwards(bit / 8 - BATCH_BYTES, BATCH_BYTES + 1);
}

// Moves `cursor` on by `count` sequences. Lane i gets its place at the i-th.
DEVICE Cursor walk(const Input& in, const State* states, Cursor& cursor, u32 count) {
  Cursor mine = cursor;
#pragma unroll 4
  for (u32 i = 0; i < count; i++) {
    if (lane_id() == i) mine = cursor;
    cursor.bit -= bits_of(cursor.literals, cursor.offset, cursor.match);
    u32 for_offset = in.staged_bits(cursor.bit - 8 * in.base);
    u32 for_match = for_offset >> cursor.offset.next_bits();
    u32 for_literals = for_match >> cursor.match.next_bits();
    cursor.offset = states[OFFSET_STATES + cursor.offset.next(for_offset)];
    cursor.match = states[MATCH_STATES + cursor.match.next(for_match)];
    cursor.literals = states[LITERAL_STATES + cursor.literals.next(for_literals)];
  }
  return mine;
}

// One lane's reading of the values at `cursor`, whose bit moves past them. The offset is as coded.
DEVICE Sequence read_values(const Input& in, Cursor& cursor) {
  auto extra = [&](State state) {
    cursor.bit -= state.extra_bits();
    return bits_at(in, cursor.bit, state.extra_bits());
  };
  Sequence sequence = {};
  sequence.offset = (1u << cursor.offset.symbol()) + extra(cursor.offset);
  sequence.match = FORMATS[MATCH_LENGTH].bases[cursor.match.symbol()] + extra(cursor.match);
  sequence.literals =
      FORMATS[LITERAL_LENGTH].bases[cursor.literals.symbol()] + extra(cursor.literals);
  return sequence;
}

// The literals of a block that no sequence has taken yet.
struct Literals {
  const u8* bytes;
  u32 len;
};

// Decodes and executes `count` sequences from the stream between `at` and the end of the block.
DEVICE Cause run_sequences(Input& in, u32 at, u32 count, const SequenceTables& tables, Tile& tile,
                           Offsets& latest, Literals& literals, Output& out) {
  u32 bit = stream_top(in.src, at, in.len);
  if (bit == NO_BIT) return BAD_SEQUENCES;
  hold_batch(in, bit);
  auto first_state = [&](Field field, u32 first) {
    bit -= tables.logs[field];
    return tables.states[first + bits_at(in, bit, tables.logs[field])];
  };
  // A braced list is evaluated in order.
  Cursor cursor{first_state(LITERAL_LENGTH, LITERAL_STATES), first_state(OFFSET, OFFSET_STATES),
                first_state(MATCH_LENGTH, MATCH_STATES), bit};

  while (count) {
    if (i32(cursor.bit) < i32(8 * at)) return BAD_SEQUENCES;
    u32 batch = min(count, WARP);
    count -= batch;
    hold_batch(in, cursor.bit);
    Cursor mine = walk(in, tables.states, cursor, batch);
    // A lane with no sequence repeats the latest offset, which changes nothing.
    Sequence sequence = lane_id() < batch ? read_values(in, mine) : Sequence{0, 0, 0, 1};
    // No states follow the values of the last sequence.
    if (!count && from_lane(mine.bit, batch - 1) != 8 * at) return BAD_SEQUENCES;

    bool is_repeat = sequence.offset <= 3;
    u32 value = sequence.offset + (is_repeat && sequence.match && !sequence.literals);
    sequence.offset = resolve_offsets(latest, Offsets::of_sequence(value, is_repeat));

    u32 literal_sum = running_sum(sequence.literals), taken = from_lane(literal_sum, WARP - 1);
    if (taken > literals.len) return BAD_SEQUENCES;
    sequence.literals_at = literal_sum - sequence.literals;
    u32 sum = running_sum(sequence.len());
    if (Cause cause = execute(tile, out, literals.bytes, sequence, sum)) return cause;
    literals = {literals.bytes + taken, literals.len - taken};
  }
  return FINE;
}
