// LZ4's block format, one warp a page. A match may reach back from anywhere, so a page cannot be
// split.
#include "segments.cuh"

struct Lz4Args {
  const Job* jobs;
  u64* error;
};
static_assert(sizeof(Lz4Args) == 16);

// The bytes of input in which one step looks for sequences.
constexpr u32 WINDOW = 4 * WARP;

// Level k says, in one byte for each position of the window, where the 2^k-th sequence after one at
// that position starts. The extra entry makes WINDOW, which stands for "outside", a fixed point.
struct Jumps {
  u32 levels[5][WARP + 1];
};

// Finds 32 sequences in five steps, by pointer doubling. `size_at(p)` is the size that one at
// position p of the window would have. Lane i gets the position of the i-th, or WINDOW.
template <class SizeAt> DEVICE u32 find_sequences(Jumps& jumps, SizeAt size_at) {
  u32 lane = lane_id(), next[4], mine = 0;
#pragma unroll
  for (u32 i = 0; i < 4; i++) next[i] = min(4 * lane + i + size_at(4 * lane + i), WINDOW);
#pragma unroll
  for (u32 level = 0; level < 5; level++) {
    jumps.levels[level][lane] = next[0] | next[1] << 8 | next[2] << 16 | next[3] << 24;
    if (lane == 0) jumps.levels[level][WARP] = WINDOW;
    __syncwarp();
    const u8* jump = reinterpret_cast<const u8*>(jumps.levels[level]);
    if (lane >> level & 1) mine = jump[mine];
    if (level == 4) break;
#pragma unroll
    for (u32 i = 0; i < 4; i++) next[i] = jump[next[i]];
  }
  return mine;
}

// A length of NIBBLE_MAX goes on in the next byte, and from a byte of BYTE_MAX in the one after.
constexpr u32 NIBBLE_MAX = 15, BYTE_MAX = 255;
constexpr u32 MIN_MATCH = 4;
// The most that `parse_short` reads: a token, two length bytes, literals and an offset.
constexpr u32 SHORT_BYTES = 1 + 2 + NIBBLE_MAX + BYTE_MAX + 2;

struct Parsed {
  Sequence sequence;
  u32 end;
  // A length takes more than one extra byte, which leaves the other fields meaningless.
  bool is_long;
};

// One lane's reading of the sequence at `at`.
DEVICE Parsed parse_short(const Input& in, u32 at) {
  u32 token = in.byte(at++), literals = token / 16, match = token % 16;
  if (literals == NIBBLE_MAX) literals += in.byte(at++);
  u32 end = at + literals, rest = in.word(end);
  end += 2;
  if (match == NIBBLE_MAX) match += rest >> 16 & 0xff, end++;
  return {{at, literals, match + MIN_MATCH, rest & 0xffff},
          end,
          max(literals, match) == NIBBLE_MAX + BYTE_MAX};
}

// Completes the length that starts with `nibble`, 32 bytes a step. It saturates at 2 GiB, which no
// page has room for. The zeros after the input end it.
DEVICE u32 read_length(Input& in, u32& at, u32 nibble) {
  if (nibble < NIBBLE_MAX) return nibble;
  u64 len = nibble;
  for (;; at += WARP, len += WARP * BYTE_MAX) {
    in.hold(at, WARP);
    u32 byte = in.byte(at + lane_id());
    if (u32 ends = vote(byte != BYTE_MAX)) {
      u32 last = __ffs(ends) - 1;
      at += last + 1;
      return min(len + last * BYTE_MAX + from_lane(byte, last), 1ull << 31);
    }
  }
}

// The whole warp's reading of a sequence of any length.
DEVICE Parsed parse_long(Input& in, u32 at) {
  u32 token = in.byte(at++);
  Sequence sequence = {};
  sequence.literals = read_length(in, at, token / 16);
  sequence.literals_at = at;
  if (u64(at) + sequence.literals >= in.len) return {sequence, in.len + 1, false};
  at += sequence.literals;
  in.hold(at, 2);
  sequence.offset = in.word(at) & 0xffff;
  at += 2;
  sequence.match = read_length(in, at, token % 16) + MIN_MATCH;
  return {sequence, at, false};
}

// Several steps' segments are written together, so that few tiles are left partly empty.
constexpr u32 LISTED = 384;
using Lz4Segments = Segments<WARP, LISTED>;

DEVICE Cause decode(Input& in, Jumps& jumps, Lz4Segments& segments, Output out) {
  u32 listed = 0, written = 0;
  for (u32 at = 0; at < in.len;) {
    in.hold(at, WINDOW + SHORT_BYTES);
    u32 position = find_sequences(jumps, [&](u32 p) -> u32 {
      Parsed parsed = parse_short(in, at + p);
      return parsed.is_long ? WINDOW : parsed.end - (at + p);
    });
    bool present = position < WINDOW && at + position < in.len;
    Parsed mine = present ? parse_short(in, at + position) : Parsed{};
    // A long sequence is left to be the first of the next step, and has that step to itself.
    u32 count = __popc(vote(present && !mine.is_long));
    if (!count) mine = parse_long(in, at), count = 1;

    // The block ends with a sequence that stops after its literals.
    u64 literals_end = u64(mine.sequence.literals_at) + mine.sequence.literals;
    present = lane_id() < count;
    bool closes = present && literals_end == in.len;
    if (closes) mine.sequence.match = 0;
    if (!present) mine.sequence = {};
    if (vote(present && !closes && mine.end >= in.len)) return TRUNCATED;
    if (vote(mine.sequence.match > out.room())) return WRONG_LENGTH;

    u32 sum = running_sum(mine.sequence.len()), total = from_lane(sum, WARP - 1);
    if (total > out.room()) return WRONG_LENGTH;
    u32 start = out.at + sum - mine.sequence.len();
    if (vote(strays(mine.sequence, start - out.floor))) return BAD_OFFSET;
    listed = segments.append(listed, out.dst, in.src, start, mine.sequence);
    out.at += total;

    bool closed = vote(closes);
    if (closed || listed > LISTED - 2 * WARP) {
      segments.write(listed, out.dst, written, out.at);
      listed = 0, written = out.at;
    }
    if (closed) return out.room() ? WRONG_LENGTH : FINE;
    at = from_lane(mine.end, count - 1);
  }
  return TRUNCATED;
}

KERNEL(lz4_decode, WARP, Lz4Args) {
  __shared__ Stage stage;
  __shared__ Jumps jumps;
  __shared__ Lz4Segments segments;
  segments.prepare();
  const Job job = args.jobs[blockIdx.x];
  Input in{stage, job.src, job.src_len};
  report_cause(args.error, job, decode(in, jumps, segments, {job.dst, 0, 0, job.dst_len}));
}
