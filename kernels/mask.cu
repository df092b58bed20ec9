// Row masks cross the bus packed. One block for each segment of 32,768 rows.
//
// A segment in which few rows are set, or few are clear, is the 16-bit positions of those few.
// Any other is its bits. The count tells which, so nothing else has to.
#include "stage.cuh"

constexpr u32 SEGMENT_WORDS = 1024;

struct Segment {
  u32* packed;
  u32* bits;
  // Where the numbers of the set rows go, the segment's first row being `first_row`.
  u32* rows;
  u32 len, count, first_row;
  // Whether `packed` is bits whatever the count, as it is if it never left the device.
  u32 is_bits;

  DEVICE u32 words() const { return ceil_div(len, 32); }
  DEVICE u32 listed() const { return min(count, len - count); }
  DEVICE bool is_list() const { return !is_bits && listed() * 16 < len; }
  // Turns a word of the mask into one of the listed rows, and back.
  DEVICE u32 flip(u32 word) const { return listed() == count ? 0 : low_mask(len - word * 32); }
};
static_assert(sizeof(Segment) == 40);

// Calls `visit(rank, position)` for each set bit of the `count` words that `word_at` gives.
template <class WordAt, class Visit>
DEVICE void for_each_bit(u32 count, WordAt word_at, Visit visit) {
  u32 total = 0;
  for (u32 base = 0; base < count; base += BLOCK) {
    u32 word = base + threadIdx.x, bits = word < count ? word_at(word) : 0;
    Scanned<u32> ones = block_scan<u32>(__popc(bits));
    for (u32 rank = total + ones.before; bits; bits &= bits - 1) {
      visit(rank++, word * 32 + __ffs(bits) - 1);
    }
    total += ones.total;
  }
}

// Writes `bits` or `rows`, whichever is not null.
STAGE(mask_unpack, Segment) {
  __shared__ u32 words[SEGMENT_WORDS];
  const Segment segment = args.jobs[blockIdx.x];
  for (u32 word = threadIdx.x; word < segment.words(); word += BLOCK) {
    words[word] = segment.is_list() ? segment.flip(word) : segment.packed[word];
  }
  __syncthreads();
  for (u32 i = threadIdx.x; segment.is_list() && i < segment.listed(); i += BLOCK) {
    u32 row = ((const u16*)segment.packed)[i];
    atomicXor(&words[row / 32], 1u << row % 32);
  }
  __syncthreads();
  if (segment.bits) {
    for (u32 word = threadIdx.x; word < segment.words(); word += BLOCK) {
      segment.bits[word] = words[word];
    }
    return;
  }
  for_each_bit(
      segment.words(), [&](u32 word) { return words[word]; },
      [&](u32 rank, u32 row) { segment.rows[rank] = segment.first_row + row; });
}

// Writes the count and then the packed form of `bits` to `packed`, which is host memory.
STAGE(mask_pack, Segment) {
  // Staged here so that the bus sees whole lines.
  __shared__ u16 list[2 * SEGMENT_WORDS];
  if (args.status().failed_before()) return;
  Segment segment = args.jobs[blockIdx.x];
  u32 ones = 0;
  for (u32 word = threadIdx.x; word < segment.words(); word += BLOCK) {
    ones += __popc(segment.bits[word]);
  }
  segment.count = block_scan(ones).total;
  if (threadIdx.x == 0) segment.packed[0] = segment.count;
  if (!segment.is_list()) {
    for (u32 word = threadIdx.x; word < segment.words(); word += BLOCK) {
      segment.packed[1 + word] = segment.bits[word];
    }
    return;
  }
  if (!segment.listed()) return;
  for_each_bit(
      segment.words(), [&](u32 word) { return segment.bits[word] ^ segment.flip(word); },
      [&](u32 rank, u32 row) { list[rank] = row; });
  __syncthreads();
  for (u32 i = threadIdx.x; i < segment.listed(); i += BLOCK) {
    ((u16*)(segment.packed + 1))[i] = list[i];
  }
}
