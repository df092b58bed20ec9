// Finds where each PLAIN byte array starts. One block a page.
//
// Each length says where the next one is, so the chain is serial. But four bytes of text are never
// a possible length, so a thread can guess where the chain enters its own stretch of the page and
// walk from there. The guesses are then checked against each other, and wrong ones walked again.
// Each round settles at least the first wrong one, so the outcome never depends on the guesses.
#include "page.cuh"

constexpr u32 NOWHERE = ~0u;
constexpr u32 SHORTEST_STRETCH = 32;
// Lengths in a row that must be possible for a guess to be made.
constexpr u32 HOPS_TO_GUESS = 3;

struct Chain {
  const u8* data;
  u32 len;

  // Where the value at `at` ends, if it lies within the page.
  DEVICE u32 after(u32 at) const {
    if (len - at < 4) return NOWHERE;
    u32 size = load_u32(data + at);
    return size > len - at - 4 ? NOWHERE : at + 4 + size;
  }

  DEVICE u32 guess(u32 begin, u32 end) const {
    for (u32 start = begin; start < end; start++) {
      u32 at = start;
      for (u32 hop = 0; hop < HOPS_TO_GUESS && at < len; hop++) at = after(at);
      if (at != NOWHERE) return start;
    }
    return NOWHERE;
  }

  // Visits the end of each value that starts from `at` up to `end`. Returns where the chain
  // leaves: the end of the page if it breaks, and zero if there is none.
  template <class Visit> DEVICE u32 walk(u32 at, u32 end, Visit visit) const {
    if (at == NOWHERE) return 0;
    while (at < end) {
      at = after(at);
      if (at == NOWHERE) return len;
      visit(at);
    }
    return at;
  }
};

STAGE(plain_offsets, Page) {
  if (args.status().failed_before()) return;
  Page& page = args.jobs[blockIdx.x];
  const Chain chain{page.data, page.len};
  // Whole words, so that a page of empty strings is guessed right.
  const u32 stretch = max(ceil_div(chain.len, 4 * BLOCK) * 4, SHORTEST_STRETCH);
  const u32 begin = min(threadIdx.x * stretch, chain.len), end = min(begin + stretch, chain.len);
  const u32 guess = begin == 0 && end > 0 ? 0 : chain.guess(begin, end);

  u32 start = NOWHERE, wanted = guess, leaves = 0, count = 0;
  do {
    if (wanted != start) {
      start = wanted;
      count = 0;
      leaves = chain.walk(start, end, [&](u32) { count++; });
    }
    u32 enters = block_scan(leaves, Greatest{}).before;
    // A chain that stops short of this stretch is not settled yet, so the guess stands.
    wanted = enters >= end ? NOWHERE : enters >= begin ? enters : guess;
  } while (__syncthreads_or(wanted != start));

  const Scanned<u32> counts = block_scan(count);
  const u32 present = page.present;
  u32* offsets = page.offsets;
  u32 index = counts.before;
  chain.walk(start, end, [&](u32 at) {
    if (++index <= present) offsets[index] = at;
  });
  if (threadIdx.x == 0) {
    offsets[0] = 0;
    page.available = min(counts.total, present);
  }
}
