// Snappy's raw format. The input is parsed in spans of equal size, and the output is written in
// fragments of 64 KiB, after which common compressors restart. Each has a warp to itself:
//
//   snappy_probe   finds the tags of each span, from a guess at the first
//   snappy_stitch  chains the spans of a page, and parses again those whose guess was wrong
//   snappy_decode  writes each fragment, from the tags that were found
//   snappy_redo    writes in one go the pages of which a fragment did not stand alone
//
// The sizes and structs here have twins in src/decode/gpu/codec/snappy.rs.
#include "segments.cuh"
#include "snappy_tags.cuh"

constexpr u32 FRAGMENT_BYTES = 64 * 1024;
// A guess costs about one window more, and a wrong one has the span parsed again on its own.
constexpr u32 SPAN_BYTES = 8 * WINDOW_BYTES;

// The tags that start in one span of the input.
struct alignas(16) Span {
  // Where the first of them starts, and where the last ends.
  u32 entry, exit;
  // How much output they make, and how much all earlier tags make.
  u32 made, before;
};

struct Page {
  // Its slot is the index of its first window.
  Job job;
  u32 first_span, first_fragment;
  // Flags that start as zeros: its tags do not add up to the page, or it is left to snappy_redo.
  u32 refused, redo;
};
static_assert(sizeof(Page) == 48);

struct SnappyArgs {
  Page* pages;
  Span* spans;
  Piece* pieces;
  u64* error;
  u32 page_count, unused;
};
static_assert(sizeof(SnappyArgs) == 40);

// The last index below `count` whose key is at most `target`. The keys rise from zero.
template <class KeyAt> DEVICE u32 last_at_most(u32 count, u32 target, KeyAt key_at) {
  u32 low = 0, high = count;
  while (high - low > 1) {
    u32 middle = (low + high) / 2;
    if (key_at(middle) <= target) low = middle;
    else high = middle;
  }
  return low;
}

DEVICE u32 span_count(const Job& job) { return (job.src_len + SPAN_BYTES - 1) / SPAN_BYTES; }

// A lane's piece of the window that starts at `window`.
DEVICE Piece& piece_of(const SnappyArgs& args, const Job& job, u32 window) {
  return args.pieces[u64(job.slot + window / WINDOW_BYTES) * WARP + lane_id()];
}

// Returns where the tags start, or zero unless the stream announces the page's length.
DEVICE u32 read_preamble(const Job& job) {
  u64 len = 0;
  for (u32 at = 0; at < min(job.src_len, 5u); at++) {
    u32 byte = job.src[at];
    len |= u64(byte & 0x7f) << 7 * at;
    if (byte < 0x80) return len == job.dst_len ? at + 1 : 0;
  }
  return 0;
}

// Stores the pieces of the page's span `index`, whose first tag is taken to be at `entry`.
DEVICE Span parse_span(const SnappyArgs& args, const Job& job, Tags& tags, Exits& exits, u32 index,
                       u32 entry) {
  u32 at = entry, made = 0, end = min((index + 1) * SPAN_BYTES, job.src_len);
  for (u32 window = index * SPAN_BYTES; window < end; window += WINDOW_BYTES) {
    Piece piece = parse_window(tags, exits, window, at);
    piece_of(args, job, window) = piece;
    made += piece.made;
  }
  return {entry, at, from_lane(running_sum(made), WARP - 1), 0};
}

KERNEL(snappy_probe, WARP, SnappyArgs) {
  __shared__ TagsWork work;
  __shared__ Exits exits;
  auto first_span = [&](u32 page) { return args.pages[page].first_span; };
  const Page page = args.pages[last_at_most(args.page_count, blockIdx.x, first_span)];
  Tags tags(work, page.job);
  u32 index = blockIdx.x - page.first_span;
  u32 entry = index ? guess_tag(tags, exits, index * SPAN_BYTES) : read_preamble(page.job);
  Span span = parse_span(args, page.job, tags, exits, index, entry);
  if (lane_id() == 0) args.spans[blockIdx.x] = span;
}

// Makes the page's spans follow on from each other, and checks that they add up to the page.
DEVICE Cause stitch(const SnappyArgs& args, const Job& job, Span* spans, Tags& tags, Exits& exits) {
  u32 at = read_preamble(job), before = 0, count = span_count(job);
  if (!at) return WRONG_LENGTH;
  for (u32 first = 0; first < count; first += WARP) {
    bool present = first + lane_id() < count;
    Span mine = present ? spans[first + lane_id()] : Span{};
    for (u32 i = 0; i < min(count - first, WARP); i++) {
      Span span = {from_lane(mine.entry, i), from_lane(mine.exit, i), from_lane(mine.made, i)};
      if (span.entry != at) span = parse_span(args, job, tags, exits, first + i, at);
      if (span.exit > job.src_len) return TRUNCATED;
      if (span.made > job.dst_len - before) return WRONG_LENGTH;
      span.before = before;
      if (lane_id() == i) mine = span;
      at = span.exit;
      before += span.made;
    }
    if (present) spans[first + lane_id()] = mine;
  }
  return before < job.dst_len ? TRUNCATED : FINE;
}

KERNEL(snappy_stitch, WARP, SnappyArgs) {
  __shared__ TagsWork work;
  __shared__ Exits exits;
  Page& page = args.pages[blockIdx.x];
  const Job job = page.job;
  Tags tags(work, job);
  Cause cause = stitch(args, job, args.spans + page.first_span, tags, exits);
  if (cause && lane_id() == 0) page.refused = true;
  report_cause(args.error, job, cause);
}

struct DecodeWork {
  TagsWork tags;
  Segments<WARP, MAX_WINDOW_TAGS> segments;
};

// Writes the page's output from `floor` to `end`. Fails if a match there reaches before `floor`.
DEVICE bool decode(const SnappyArgs& args, const Page& page, DecodeWork& work, u32 floor, u32 end) {
  const Job job = page.job;
  const Span* spans = args.spans + page.first_span;
  u32 span = last_at_most(span_count(job), floor, [&](u32 index) { return spans[index].before; });
  Tags tags(work.tags, job);
  work.segments.prepare();

  for (u32 window = span * SPAN_BYTES, before = spans[span].before; before < end;) {
    Piece piece = piece_of(args, job, window);
    u32 made = running_sum(piece.made), after = before + from_lane(made, WARP - 1);
    u32 next = window + WINDOW_BYTES;
    // The span's first windows may lie before the fragment, or have no tag.
    if (after > max(floor, before)) {
      tags.hold(window);
      u32 listed = running_sum(__popc(piece.starts)), index = listed - __popc(piece.starts);
      u32 start = before + made - piece.made;
      bool has_stray = false;
      for (u32 bits = piece.starts; bits; bits &= bits - 1) {
        Tag tag = tags.read(window + lane_id() * PIECE_BYTES + __ffs(bits) - 1);
        u64 to_literal = distance_between(job.dst + start, job.src + (tag.end - tag.len));
        work.segments.set(index++, start, tag.is_literal ? to_literal : tag.offset);
        // A tag that ends before `floor` is not written here. The operators avoid branches.
        bool is_inside = tag.is_literal | is_within(tag.offset, max(start, floor) - floor);
        start += tag.len;
        has_stray |= !is_inside & (start > floor);
        next = tag.end;
      }
      if (vote(has_stray)) return false;
      u32 count = from_lane(listed, WARP - 1);
      work.segments.write(count, job.dst, max(before, floor), min(after, end));
      // This passes over the windows inside a long literal.
      next = from_lane(next, floor_log2(vote(piece.starts)));
    }
    window = next - next % WINDOW_BYTES;
    before = after;
  }
  return true;
}

KERNEL(snappy_decode, WARP, SnappyArgs) {
  __shared__ DecodeWork work;
  auto first_fragment = [&](u32 page) { return args.pages[page].first_fragment; };
  Page& page = args.pages[last_at_most(args.page_count, blockIdx.x, first_fragment)];
  if (page.refused) return;
  u32 floor = (blockIdx.x - page.first_fragment) * FRAGMENT_BYTES;
  u32 end = min(floor + FRAGMENT_BYTES, page.job.dst_len);
  bool stands_alone = decode(args, page, work, floor, end);
  if (!stands_alone && lane_id() == 0) atomicOr(&page.redo, 1u);
}

KERNEL(snappy_redo, WARP, SnappyArgs) {
  __shared__ DecodeWork work;
  const Page& page = args.pages[blockIdx.x];
  if (page.redo && !decode(args, page, work, 0, page.job.dst_len)) {
    report_cause(args.error, page.job, BAD_OFFSET);
  }
}
