// Zstandard's frames and blocks (RFC 8878, 3.1), one warp a page.
#include "zstd_checksum.cuh"
#include "zstd_huffman.cuh"
#include "zstd_sequences.cuh"

struct ZstdArgs {
  const Job* jobs;
  // Each page has room here for the literals of one block, from element `slot`.
  uint4* literals;
  u64* error;
};
static_assert(sizeof(ZstdArgs) == 24);

constexpr u32 MAX_BLOCK = 128 * 1024;

// Its size decides how many pages a multiprocessor works on at once.
struct Shared {
  Stage stage;
  HuffmanTable huffman;
  SequenceTables tables;
  // The steps of a block take turns with this.
  union {
    HuffmanWork huffman_work;
    TableWork table_work;
    Tile tile;
  };
};

// What a block inherits from the earlier ones of its frame.
struct History {
  Offsets latest = {1, 4, 8};
  // Zero until there is a Huffman table.
  u32 shortest_code = 0;
  bool has_tables = false;
};

DEVICE void fill_bytes(u8* to, u32 byte, u32 len) {
  if (lane_id() < len) to[lane_id()] = byte;
  __syncwarp();
  if (len > WARP) repeat_bytes(to + WARP, WARP, len - WARP);
}

// Reads a block's literals section and sets `at` to its end. `buffer` has `room` bytes.
DEVICE Cause read_literals(Input& in, u32& at, Shared& shared, History& history, u8* buffer,
                           u32 room, Literals& literals) {
  enum Kind : u32 { RAW, RUN, WITH_TREE, TREELESS };
  in.hold(0, 8);
  u64 header = in.word(0) | u64(in.byte(4)) << 32;
  u32 kind = header % 4, format = header / 4 % 4, len, stored;
  if (kind == RAW || kind == RUN) {
    at = format == 1 ? 2 : format == 3 ? 3 : 1;
    len = low_bits(header, 8 * at) >> (at == 1 ? 3 : 4);
    stored = kind == RAW ? len : 1;
  } else {
    at = max(format, 1u) + 2;
    u32 width = 4 * at - 2;
    len = low_bits(header >> 4, width);
    stored = low_bits(header >> (4 + width), width);
  }
  u32 begin = at;
  at += stored;
  if (at > in.len || len > MAX_BLOCK) return BAD_LITERALS;
  if (len > room) return WRONG_LENGTH;

  literals = {kind == RAW ? in.src + begin : buffer, len};
  if (kind == RUN) fill_bytes(buffer, in.byte(begin), len);
  if (kind == RAW || kind == RUN) return FINE;
  if (kind == WITH_TREE) {
    history.shortest_code = read_tree(in, begin, at, shared.huffman, shared.huffman_work);
  }
  if (!history.shortest_code) return BAD_LITERALS;
  bool four = format != 0;
  bool fine =
      decode_huffman(in, shared.huffman, history.shortest_code, four, begin, at, buffer, len);
  return fine ? FINE : BAD_LITERALS;
}

DEVICE u32 read_sequence_count(Input& in, u32& at) {
  in.hold(at, 3);
  u32 first = in.byte(at++);
  if (first < 128) return first;
  u32 second = in.byte(at++);
  if (first < 255) return (first - 128) << 8 | second;
  return 0x7f00 + (second | in.byte(at++) << 8);
}

DEVICE Cause decode_block(Input in, Shared& shared, History& history, u8* buffer, Output& out) {
  u32 at;
  Literals literals;
  if (Cause cause = read_literals(in, at, shared, history, buffer, out.room(), literals)) {
    return cause;
  }
  if (u32 count = read_sequence_count(in, at)) {
    if (!read_tables(in, at, shared.tables, shared.table_work, history.has_tables)) {
      return BAD_SEQUENCES;
    }
    history.has_tables = true;
    Cause cause =
        run_sequences(in, at, count, shared.tables, shared.tile, history.latest, literals, out);
    if (cause) return cause;
  } else if (at != in.len) {
    return BAD_SEQUENCES;
  }
  if (literals.len > out.room()) return WRONG_LENGTH;
  copy_bytes(out.dst + out.at, literals.bytes, literals.len);
  out.at += literals.len;
  return FINE;
}

// The unread part of a page. Headers are few, so they are read in place.
struct Rest {
  const u8* bytes;
  u32 len;
  // Once set, it stays set, and all fields read as zero.
  bool truncated = false;

  DEVICE const u8* take(u32 count) {
    const u8* taken = bytes;
    if (count > len) truncated = true;
    else bytes += count, len -= count;
    return taken;
  }

  DEVICE u64 field(u32 size) {
    const u8* taken = take(size);
    return truncated ? 0 : little_endian(taken, size);
  }
};

// Decodes blocks up to the last of a frame. None may take or make more than `largest` bytes.
DEVICE Cause decode_blocks(Rest& rest, u32 largest, Shared& shared, u8* buffer, Output& out) {
  enum Kind : u32 { RAW, RUN, COMPRESSED, RESERVED };
  History history;
  for (bool last = false; !last;) {
    u32 header = rest.field(3), kind = header / 2 % 4, size = header / 8, start = out.at;
    last = header % 2;
    if (kind == RESERVED || size > largest) return BAD_BLOCK;
    const u8* block = rest.take(kind == RUN ? 1 : size);
    if (rest.truncated) return TRUNCATED;

    if (kind == COMPRESSED) {
      Input in{shared.stage, block, size};
      if (Cause cause = decode_block(in, shared, history, buffer, out)) return cause;
      if (out.at - start > largest) return BAD_BLOCK;
      continue;
    }
    if (size > out.room()) return WRONG_LENGTH;
    if (kind == RAW) copy_bytes(out.dst + start, block, size);
    else fill_bytes(out.dst + start, *block, size);
    out.at += size;
  }
  return FINE;
}

// Decodes the frame after a magic number.
DEVICE Cause decode_frame(Rest& rest, Shared& shared, u8* buffer, Output& out) {
  constexpr u32 CHECKSUM = 4, RESERVED = 8, ONE_SEGMENT = 32, MAX_WINDOW_LOG = 31;
  u32 flags = rest.field(1), size_code = flags / 64;
  bool one_segment = flags & ONE_SEGMENT;
  u32 window_code = rest.field(one_segment ? 0 : 1), window_log = 10 + window_code / 8;
  u32 dictionary = rest.field(1 << flags % 4 >> 1);
  u32 size_bytes = size_code ? 1 << size_code : one_segment;
  u64 size = rest.field(size_bytes) + (size_code == 1 ? 256 : 0);
  if (rest.truncated) return TRUNCATED;
  if (flags & RESERVED || window_log > MAX_WINDOW_LOG) return BAD_FRAME;
  if (dictionary) return NEEDS_DICTIONARY;

  // All of the output stays at hand, so the window limits only the size of a block.
  u64 window = one_segment ? size : u64(8 + window_code % 8) << (window_log - 3);
  out.floor = out.at;
  if (Cause cause = decode_blocks(rest, min(window, u64(MAX_BLOCK)), shared, buffer, out)) {
    return cause;
  }
  u32 made = out.at - out.floor;
  if (size_bytes && size != made) return WRONG_LENGTH;
  if (!(flags & CHECKSUM)) return FINE;
  u32 checksum = rest.field(4);
  if (rest.truncated) return TRUNCATED;
  return checksum == u32(xxh64(out.dst + out.floor, made)) ? FINE : BAD_CHECKSUM;
}

DEVICE Cause decode_page(Rest rest, Shared& shared, u8* buffer, Output out) {
  constexpr u32 MAGIC = 0xfd2fb528, SKIPPABLE_MAGIC = 0x184d2a50;
  while (rest.len) {
    u32 magic = rest.field(4);
    if (magic == MAGIC) {
      if (Cause cause = decode_frame(rest, shared, buffer, out)) return cause;
    } else if (magic / 16 == SKIPPABLE_MAGIC / 16) {
      rest.take(rest.field(4));
    } else if (!rest.truncated) {
      return BAD_FRAME;
    }
    if (rest.truncated) return TRUNCATED;
  }
  return out.room() ? WRONG_LENGTH : FINE;
}

KERNEL(zstd_decode, WARP, ZstdArgs) {
  __shared__ Shared shared;
  const Job job = args.jobs[blockIdx.x];
  u8* buffer = reinterpret_cast<u8*>(args.literals + job.slot);
  Output out{job.dst, 0, 0, job.dst_len};
  report_cause(args.error, job, decode_page({job.src, job.src_len}, shared, buffer, out));
}
