// Zstandard (RFC 8878). The host has walked the headers of frames, blocks and sections, so every
// block's entropy decoding can start at once:
//
//   zstd_literals   decodes each block's literals to scratch space, one warp a block
//   zstd_sequences  decodes each block's sequences to records in scratch space, one lane a block
//   zstd_execute    writes each page from those, and reports its first fault
//   zstd_checksum   verifies the frames that have a checksum, one warp a frame
//
// The structs here have twins in src/decode/gpu/codec/zstd/. "Block" always means zstd's.
#include "segments.cuh"
#include "zstd_checksum.cuh"
#include "zstd_huffman.cuh"
#include "zstd_sequences.cuh"

// Literals that are not stored as they are.
struct Literals {
  // The tree may be that of an earlier block.
  const u8 *tree, *src;
  u32 tree_len, src_len, block;
  // One or four Huffman streams, or zero for a run of the byte at `src`.
  u32 streams;
};
static_assert(sizeof(Literals) == 32);

struct Frame {
  u32 first_block, block_count;
  // The most that one block may make.
  u32 largest_block;
  // What the frame must make, or ANY_LEN.
  u32 len;
  u32 has_checksum, checksum;
  // The label of its page.
  u32 page;
  // Its output. These start as zeros, and stay so unless it is executed without a fault.
  u32 made_len;
  const u8* made;
};
static_assert(sizeof(Frame) == 40);

constexpr u32 ANY_LEN = 0xffffffff;

struct Page {
  // Its slot is the index of its first frame.
  Job job;
  u32 frame_count;
  // A fault in the headers.
  Cause cause;
};
static_assert(sizeof(Page) == 40);

struct ZstdArgs {
  const Page* pages;
  Frame* frames;
  Block* blocks;
  const Literals* literals;
  const Section* sections;
  u64* error;
  u32 section_count, unused;
};
static_assert(sizeof(ZstdArgs) == 56);

KERNEL(zstd_literals, WARP, ZstdArgs) {
  __shared__ Stage stage;
  __shared__ HuffmanTable table;
  __shared__ HuffmanWork work;
  const Literals coded = args.literals[blockIdx.x];
  Block& block = args.blocks[coded.block];
  u8* to = block.literals;
  u32 len = block.literal_count;
  if (!coded.streams) {
    if (lane_id() < len) to[lane_id()] = *coded.src;
    __syncwarp();
    if (len > WARP) write_segment<WARP>(to + WARP, WARP, len - WARP);
    return;
  }
  u32 shortest = read_tree({stage, coded.tree, coded.tree_len}, table, work);
  Piece piece{table, coded.src, coded.src_len};
  bool fine = shortest && decode_huffman(piece, shortest, coded.streams, to, len);
  if (!fine && lane_id() == 0) block.cause = BAD_LITERALS;
}

KERNEL(zstd_sequences, WARP, ZstdArgs) {
  __shared__ ChainsWork work;
  u32 first = blockIdx.x * CHAINS, count = min(args.section_count - first, CHAINS);
  decode_sections(args.sections + first, count, args.blocks, work);
}

// The threads that write a page, each placing one sequence of a batch. This is the most whose
// segments one list can hold.
constexpr u32 PAGE_THREADS = 512;
using PageSegments = Segments<PAGE_THREADS, 2 * PAGE_THREADS>;

// One thread's read of a record. The literals after the last match count as one more sequence.
DEVICE Record record_of(const Block& block, u32 index) {
  if (index >= block.sequence_count) return {block.literal_count, block.matched, 0};
  return Record::unpacked(block.records[index]);
}

// Appends a block, which is known to fit, to the output. `latest` are the offsets it inherits.
DEVICE Cause execute_block(const Block& block, Offsets latest, PageSegments& segments,
                           Output& out) {
  u32 block_at = out.at;
  for (u32 first = 0; first <= block.sequence_count; first += PAGE_THREADS) {
    u32 index = first + threadIdx.x, after = first + PAGE_THREADS;
    Record record = record_of(block, index);
    Sequence mine;
    mine.literals_at = index ? record_of(block, index - 1).literals : 0;
    mine.literals = record.literals - mine.literals_at;
    mine.match = record_of(block, index + 1).matched - record.matched;
    mine.offset = latest.resolve(record.offset);
    u32 start = block_at + mine.literals_at + record.matched;
    u32 end = block_at + record_of(block, after - 1).literals + record_of(block, after).matched;

    if (__syncthreads_or(strays(mine, start - out.floor))) return BAD_OFFSET;
    u32 count = segments.append(0, out.dst, block.literals, start, mine);
    segments.write(count, out.dst, out.at, end);
    out.at = end;
  }
  return FINE;
}

DEVICE Cause execute_frame(Frame& frame, const Block* blocks, PageSegments& segments, Output& out) {
  Offsets latest = {1, 4, 8};
  out.floor = out.at;
  for (u32 i = 0; i < frame.block_count; i++) {
    const Block& block = blocks[frame.first_block + i];
    if (block.cause) return block.cause;
    u32 len = block.literal_count + block.matched;
    if (len > out.room()) return WRONG_LENGTH;
    if (len > frame.largest_block) return BAD_BLOCK;
    if (Cause cause = execute_block(block, latest, segments, out)) return cause;
    if (block.sequence_count) latest = latest.resolve(block.latest);
  }
  u32 made = out.at - out.floor;
  if (frame.len != ANY_LEN && frame.len != made) return WRONG_LENGTH;
  if (threadIdx.x == 0) frame.made = out.dst + out.floor, frame.made_len = made;
  return FINE;
}

KERNEL(zstd_execute, PAGE_THREADS, ZstdArgs) {
  __shared__ PageSegments segments;
  segments.prepare();
  const Page& page = args.pages[blockIdx.x];
  Output out{page.job.dst, 0, 0, page.job.dst_len};
  Cause cause = page.cause;
  for (u32 i = 0; i < page.frame_count && !cause; i++) {
    cause = execute_frame(args.frames[page.job.slot + i], args.blocks, segments, out);
  }
  if (!cause && out.room()) cause = WRONG_LENGTH;
  report_cause(args.error, page.job, cause);
}

KERNEL(zstd_checksum, WARP, ZstdArgs) {
  const Frame frame = args.frames[blockIdx.x];
  if (!frame.has_checksum || !frame.made) return;
  bool differs = frame.checksum != u32(xxh64(frame.made, frame.made_len));
  if (differs && lane_id() == 0) report(args.error, frame.page, BAD_CHECKSUM);
}
