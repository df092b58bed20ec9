// Snappy's raw format.
//
// Common compressors restart at every 64 KiB of output, so a large page is cut into fragments of
// that size, one for each warp. The stream does not say where a fragment's tags start:
//
//   snappy_probe   measures equal spans of the input in parallel, from a guess at their first tag
//   snappy_stitch  chains the spans of a page, and measures again those whose guess was wrong
//   snappy_decode  decodes each fragment, and each page that is not split
//   snappy_redo    decodes in one piece the pages of which a fragment did not stand alone
#include "codec.cuh"

// These two and the size of a Span have twins in src/decode/gpu/codec/snappy.rs.
constexpr u32 FRAGMENT = 64 * 1024;
constexpr u32 SPANS_PER_FRAGMENT = 4;

// The tags that start in one span of the input.
struct alignas(16) Span {
  // Where the first of them starts, and where the last ends.
  u32 entry, exit;
  // How much output they make, and how much all earlier tags make.
  u32 made, before;
};

struct SnappyArgs {
  // Split pages come first. A page's slot is the index of its first fragment.
  const Job* jobs;
  Span* spans;
  // A flag for each split page.
  u32* redo;
  u64* error;
  u32 job_count, split_count;
};
static_assert(sizeof(SnappyArgs) == 40);

constexpr u32 NOWHERE = 0xffffffff;
// A parse from a wrong start nearly always falls into step with the tags within this many bytes.
constexpr u32 RUN_UP = 512;
// A literal longer than this, met in a run-up, is more likely to be a misreading.
constexpr u32 PLAUSIBLE_LITERAL = 4096;
// A literal's length code from which the length follows the tag, in 1 to 4 bytes.
constexpr u32 LONG_LITERAL = 60;

// Returns where the tags start, or NOWHERE unless the stream announces the page's length.
DEVICE u32 read_preamble(const Job& job) {
  u64 len = 0;
  for (u32 at = 0; at < min(job.src_len, 5u); at++) {
    u32 byte = job.src[at];
    len |= u64(byte & 0x7f) << 7 * at;
    if (byte < 0x80) return len == job.dst_len ? at + 1 : NOWHERE;
  }
  return NOWHERE;
}

struct Tag {
  Sequence sequence;
  // `end` is NOWHERE for a tag that runs past the input, which is the last of its batch.
  u32 at, end;
  bool present;
};

// Gives the lanes, in order, up to 32 tags from `at` that start before `until`.
DEVICE Tag parse_tags(Input& in, Jumps& jumps, u32 at, u32 until) {
  in.hold(at, WINDOW + 4);
  u32 position = find_tags(jumps, [&](u32 p) -> u32 {
    u32 byte = in.byte(at + p), kind = byte % 4, code = byte / 4;
    if (kind) return kind == 3 ? 5 : kind + 1;
    return code < LONG_LITERAL ? code + 2 : WINDOW;
  });

  Tag tag = {};
  tag.at = at + position;
  tag.present = position < WINDOW && tag.at < until;
  if (!tag.present) return tag;

  u32 byte = in.byte(tag.at), kind = byte % 4, code = byte / 4, rest = in.word(tag.at + 1);
  Sequence& sequence = tag.sequence;
  if (kind == 0) {
    u32 extra = code < LONG_LITERAL ? 0 : code - LONG_LITERAL + 1;
    u32 less_one = extra ? rest & 0xffffffffu >> (32 - 8 * extra) : code;
    sequence.literals_at = tag.at + 1 + extra;
    sequence.literals = min(less_one, in.len) + 1;
    tag.end = min(u64(sequence.literals_at) + sequence.literals, u64(NOWHERE));
  } else {
    sequence.match = kind == 1 ? code % 8 + 4 : code + 1;
    sequence.offset = kind == 1 ? code / 8 << 8 | (rest & 0xff) : kind == 2 ? rest & 0xffff : rest;
    tag.end = tag.at + (kind == 3 ? 5 : kind + 1);
  }
  if (tag.end > in.len) tag.end = NOWHERE;
  return tag;
}

// Passes over the tags that start before `until`, but stops once they make `enough` output, which
// is returned. `at` becomes NOWHERE if one is cut short.
DEVICE u32 skim(Input& in, Jumps& jumps, u32& at, u32 until, u32 enough) {
  u32 made = 0;
  while (at < until && made < enough) {
    Tag tag = parse_tags(in, jumps, at, until);
    u32 len = tag.sequence.len(), sum = running_sum(len);
    u32 last = __popc(vote(tag.present && sum - len < enough - made)) - 1;
    at = from_lane(tag.end, last);
    made += from_lane(sum, last);
  }
  return made;
}

// Fills `out` from the tags at `at`. The input must end where the page does.
DEVICE Cause decode(Input& in, Jumps& jumps, Tile& tile, u32 at, Output out, u32 page_len) {
  while (out.room()) {
    if (at >= in.len) return TRUNCATED;
    Tag tag = parse_tags(in, jumps, at, in.len);
    u32 len = tag.sequence.len(), sum = running_sum(len);
    u32 last = __popc(vote(tag.present && sum - len < out.room())) - 1;
    at = from_lane(tag.end, last);
    if (at == NOWHERE) return TRUNCATED;
    u32 total = from_lane(sum, last);
    if (lane_id() > last) tag.sequence = {}, sum = total;
    if (Cause cause = execute(tile, out, in.src, tag.sequence, sum)) return cause;
  }
  return out.end == page_len && at != in.len ? WRONG_LENGTH : FINE;
}

DEVICE u32 job_of_fragment(const SnappyArgs& args, u32 fragment) {
  u32 low = 0, high = args.job_count;
  while (high - low > 1) {
    u32 middle = (low + high) / 2;
    if (args.jobs[middle].slot <= fragment) low = middle;
    else high = middle;
  }
  return low;
}

DEVICE u32 span_count(const Job& job) {
  return (job.dst_len + FRAGMENT - 1) / FRAGMENT * SPANS_PER_FRAGMENT;
}

DEVICE u32 span_start(const Job& job, u32 span) {
  return min(span * (job.src_len / span_count(job) + 1), job.src_len);
}

// Guesses the first tag at or after `start`.
DEVICE u32 guess_entry(Input& in, Jumps& jumps, u32 first_tag, u32 start) {
  if (start <= first_tag) return first_tag;
  u32 at = start - min(start - first_tag, RUN_UP);
  while (at < start) {
    Tag tag = parse_tags(in, jumps, at, start);
    bool doubtful = tag.end == NOWHERE || tag.sequence.literals > PLAUSIBLE_LITERAL;
    at = from_lane(doubtful ? tag.at + 1 : tag.end, __popc(vote(tag.present)) - 1);
  }
  return at;
}

KERNEL(snappy_probe, WARP, SnappyArgs) {
  __shared__ Stage stage;
  __shared__ Jumps jumps;
  const Job job = args.jobs[job_of_fragment(args, blockIdx.x / SPANS_PER_FRAGMENT)];
  u32 first_tag = read_preamble(job), span = blockIdx.x - job.slot * SPANS_PER_FRAGMENT;
  if (first_tag == NOWHERE) return;

  Input in{stage, job.src, job.src_len};
  u32 entry = guess_entry(in, jumps, first_tag, span_start(job, span)), at = entry;
  u32 made = skim(in, jumps, at, span_start(job, span + 1), job.dst_len + 1);
  if (lane_id() == 0) args.spans[blockIdx.x] = {entry, at, made, 0};
}

KERNEL(snappy_stitch, WARP, SnappyArgs) {
  __shared__ Stage stage;
  __shared__ Jumps jumps;
  const Job job = args.jobs[blockIdx.x];
  if (lane_id() == 0) args.redo[blockIdx.x] = 0;
  u32 at = read_preamble(job), before = 0, count = span_count(job);
  if (at == NOWHERE) return;

  Input in{stage, job.src, job.src_len};
  Span* spans = args.spans + job.slot * SPANS_PER_FRAGMENT;
  for (u32 first = 0; first < count; first += WARP) {
    bool present = first + lane_id() < count;
    Span mine = present ? spans[first + lane_id()] : Span{};
    for (u32 i = 0; i < min(count - first, WARP); i++) {
      u32 entry = at, made;
      if (from_lane(mine.entry, i) == at) {
        at = from_lane(mine.exit, i);
        made = from_lane(mine.made, i);
      } else {
        made = skim(in, jumps, at, span_start(job, first + i + 1), job.dst_len + 1);
      }
      if (lane_id() == i) mine = {entry, at, made, before};
      // No fragment starts in the spans after a fault. One of them will run into it.
      if (at == NOWHERE || made > job.dst_len - before) at = before = NOWHERE;
      else before += made;
    }
    if (present) spans[first + lane_id()] = mine;
  }
}

// Returns the tag whose output starts at `target`, or NOWHERE if there is none.
DEVICE u32 find_fragment(Input& in, Jumps& jumps, const Span* spans, u32 count, u32 target) {
  u32 low = 0, high = count;
  while (high - low > 1) {
    u32 middle = (low + high) / 2;
    if (spans[middle].before <= target) low = middle;
    else high = middle;
  }
  u32 at = spans[low].entry, gap = target - spans[low].before;
  return skim(in, jumps, at, in.len, gap) == gap ? at : NOWHERE;
}

KERNEL(snappy_decode, WARP, SnappyArgs) {
  __shared__ Stage stage;
  __shared__ Jumps jumps;
  __shared__ Tile tile;
  u32 index = job_of_fragment(args, blockIdx.x);
  const Job job = args.jobs[index];
  u32 at = read_preamble(job);
  if (at == NOWHERE) return report_cause(args.error, job, WRONG_LENGTH);

  Input in{stage, job.src, job.src_len};
  bool split = index < args.split_count;
  u32 start = (blockIdx.x - job.slot) * FRAGMENT;
  Output out{job.dst, start, start, split ? min(start + FRAGMENT, job.dst_len) : job.dst_len};
  if (start) {
    const Span* spans = args.spans + job.slot * SPANS_PER_FRAGMENT;
    at = find_fragment(in, jumps, spans, span_count(job), start);
  }
  Cause cause = decode(in, jumps, tile, at, out, job.dst_len);
  if (!split) report_cause(args.error, job, cause);
  else if (cause && lane_id() == 0) atomicOr(&args.redo[index], 1u);
}

KERNEL(snappy_redo, WARP, SnappyArgs) {
  __shared__ Stage stage;
  __shared__ Jumps jumps;
  __shared__ Tile tile;
  if (!args.redo[blockIdx.x]) return;
  const Job job = args.jobs[blockIdx.x];
  Input in{stage, job.src, job.src_len};
  Output out{job.dst, 0, 0, job.dst_len};
  report_cause(args.error, job, decode(in, jumps, tile, read_preamble(job), out, job.dst_len));
}
