// Turns levels into bitmaps with ranks: which have a value and, in a list, which start a row and
// which are entries. One block a page, one thread for each 32 levels.
#include "page.cuh"

// The levels from `low` to `high`, in a stream that may have none above `limit`.
struct Wanted {
  u32 low, high, limit;

  DEVICE bool has(u32 level) const { return low <= level && level <= high; }
};

// Sets a bit for each of the `count` levels of word `word` that is wanted. Returns the cause of a
// fault, or zero.
DEVICE u32 match_levels(const Runs& runs, u32 word, u32 count, Wanted wanted, u32& bits) {
  Checkpoint from = runs.index[word];
  for (u32 done = 0; done < count;) {
    if (from.at >= runs.len) return TRUNCATED;
    Run run = read_run(runs, from.at);
    u32 skip = word * 32 + done - from.first;
    u32 take = min(run.count - skip, count - done);
    if (run.packed && runs.width == 1) {
      u32 ones = load_bits(runs.data + run.body, skip, take);
      bits |= ((wanted.has(1) ? ones : 0) | (wanted.has(0) ? ~ones & low_mask(take) : 0)) << done;
    } else {
      u32 step = run.packed ? 1 : take;
      for (u32 i = 0; i < take; i += step) {
        u32 level = run.value(runs, skip + i);
        if (level > wanted.limit) return BAD_LEVEL;
        if (wanted.has(level)) bits |= low_mask(step) << (done + i);
      }
    }
    done += take;
    from = {run.next, from.first + run.count};
  }
  return 0;
}

// Returns how many levels are wanted.
DEVICE u32 rank_levels(const Page& page, const Runs runs, Wanted wanted, Ranked* out, Status status) {
  const u32 values = page.values, words = ceil_div(values, 32);
  u32 total = 0;
  for (u32 base = 0; base < words; base += BLOCK) {
    u32 word = base + threadIdx.x, bits = 0;
    if (word < words) {
      u32 cause = match_levels(runs, word, min(values - word * 32, 32u), wanted, bits);
      if (cause) status.fail(page.label, cause);
    }
    Scanned<u32> ones = block_scan<u32>(__popc(bits));
    if (word < words) out[word] = {bits, total + ones.before};
    total += ones.total;
  }
  return total;
}

STAGE(levels_rank, Page) {
  const Status status = args.status();
  if (status.failed_before()) return;
  Page& page = args.jobs[blockIdx.x];
  if (page.valid) {
    u32 level = page.max_level;
    u32 present = rank_levels(page, page.definition, {level, level, level}, page.valid, status);
    if (threadIdx.x == 0) page.present = present;
    if (page.starts && page.element_level != level) {
      const Wanted entries{page.element_level, level, level};
      rank_levels(page, page.definition, entries, page.entries(), status);
    }
  }
  if (page.starts) {
    // `list_levels` holds the selected ones to the column's own depth.
    u32 limit = low_mask(page.repetition.width);
    u32 rows = rank_levels(page, page.repetition, {0, 0, limit}, page.starts, status);
    if (threadIdx.x == 0) page.rows = rows;
  }
}
