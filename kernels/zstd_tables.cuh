// The three FSE tables with which a zstd block codes its sequences (RFC 8878, 3.1.1.3.2.1).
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

// What a code stands for, above the least value of its field. Every code's range starts at a
// multiple of its size, which is what lets a Prefix describe it.
DEVICE Prefix value_of_code(u32 field, u32 code) {
  if (field == OFFSET) return {1, code};
  const u32* bases = FORMATS[field].bases;
  u32 bits = floor_log2(bases[code + 1] - bases[code]);
  return {(bases[code] - bases[0]) >> bits, bits};
}

// A table as a block describes it. If `counts.log` is zero, it has one state, for `only_code`.
struct Description {
  Distribution counts;
  u32 only_code;
};

// Reads the description at `at`, in the section that `in` starts with. A repeated table has none.
DEVICE bool read_description(Input& in, u32& at, u32 field, Description& out) {
  enum Mode : u32 { PREDEFINED, ONE_CODE, DESCRIBED };
  const FieldFormat& format = FORMATS[field];
  u32 mode = in.src[0] >> (6 - 2 * field) & 3;
  out = {};
  if (mode == PREDEFINED) {
    const i8* count = format.predefined + lane_id();
    out.counts = {format.predefined_log, count[0], count[WARP]};
  } else if (mode == ONE_CODE) {
    in.hold(at, 1);
    out.only_code = in.byte(at++);
  } else if (mode == DESCRIBED) {
    return read_distribution(in, at, format.codes, format.max_log, out.counts);
  }
  return out.only_code < format.codes;
}

// A sequences section from its byte of modes on. The twin of `Section` in
// src/decode/gpu/codec/zstd/plan.rs.
struct Section {
  const u8* src;
  u32 len, block;
  // For each field, how far before `src` the section starts that describes its table. It is zero
  // unless the table is repeated.
  u32 described_before[FIELDS];
  u32 unused;
};
static_assert(sizeof(Section) == 32);

// How to start on a section's bit stream.
struct Opening {
  // The byte after the descriptions, or zero if one is corrupt.
  u32 stream_at;
  // A byte for each field: the bits in the index of its first state.
  u32 logs;
};

struct TablesWork {
  Stage stage;
  TableWork table;
};

// Builds the section's tables in `states`.
DEVICE Opening build_tables(const Section& section, State* states, TablesWork& work) {
  Opening opening = {1, 0};
#pragma unroll 1
  for (u32 field = 0; field < FIELDS; field++) {
    u32 before = section.described_before[field];
    Input in{work.stage, section.src - before, section.len + before};
    // Descriptions do not state their size, so in an earlier section those in front are read too.
    u32 at = before ? 1 : opening.stream_at;
    Description description;
    for (u32 next = before ? 0 : field; next <= field; next++) {
      if (!read_description(in, at, next, description)) return {};
    }
    if (!before) opening.stream_at = at;
    opening.logs |= description.counts.log << 8 * field;

    State* table = states + FORMATS[field].first_state;
    auto value_of = [&](u32 code) { return value_of_code(field, code); };
    if (description.counts.log) build_table(table, work.table, description.counts, value_of);
    else if (lane_id() == 0) table[0] = State::of(value_of(description.only_code), {0, 0});
  }
  return opening;
}
