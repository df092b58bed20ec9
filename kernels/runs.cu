// Finds a page's streams of runs (levels, dictionary codes, RLE booleans) and indexes them.
// Only the chain of headers is serial, so that is all this kernel reads. One warp a page.
#include "page.cuh"

// Each lane parses a header at its own byte of a window. Following the true chain through the
// window then costs shuffles, not loads.
DEVICE void index_runs(const Runs& runs, u32 values) {
  u32 at = 0, done = 0;
  while (at < runs.len && done < values) {
    const u32 window = at;
    Run guess = read_run(runs, window + lane_id());
    do {
      u32 end = min(done + __shfl_sync(ALL_LANES, guess.count, at - window), values);
      for (u32 group = ceil_div(done, 32) + lane_id(); group * 32 < end; group += WARP) {
        runs.index[group] = {at, done};
      }
      at = __shfl_sync(ALL_LANES, guess.next, at - window);
      done = end;
    } while (at - window < WARP && at < runs.len && done < values);
  }
  // Codes end early where there are nulls. Asking for one past the end is then a fault.
  for (u32 group = ceil_div(done, 32) + lane_id(); group * 32 < values; group += WARP) {
    runs.index[group] = {runs.len, 0};
  }
}

// Moves a stream that has a 4-byte length from the front of the page's data into `runs`.
DEVICE bool take_prefixed(Page& page, Runs& runs) {
  if (page.len < 4) return false;
  u32 len = load_u32(page.data);
  if (len > page.len - 4) return false;
  runs.data = page.data + 4;
  runs.len = len;
  page.data += 4 + len;
  page.len -= 4 + len;
  return true;
}

// Returns the cause of a fault, or zero.
DEVICE u32 find_streams(Page& page) {
  if (page.is_v1) {
    if (page.repetition.index && !take_prefixed(page, page.repetition)) return TRUNCATED;
    if (page.definition.index && !take_prefixed(page, page.definition)) return TRUNCATED;
  }
  // A page of nulls may have no values at all.
  if (!page.len) return 0;
  if (page.encoding == RLE) return take_prefixed(page, page.codes) ? 0 : TRUNCATED;
  if (page.encoding == DICTIONARY) {
    page.codes = {page.data + 1, page.codes.index, page.len - 1, page.data[0]};
    if (page.codes.width > 32) return BAD_WIDTH;
  }
  return 0;
}

// Most nullable columns have no nulls, and writers then emit a single run.
DEVICE bool has_no_nulls(const Page& page) {
  Run run = read_run(page.definition, 0);
  return !run.packed && run.count >= page.values && run.value(page.definition, 0) == page.max_level;
}

STAGE(runs_index, Page) {
  if (warp_in_grid() >= args.count || args.status().failed_before()) return;
  Page page = args.jobs[warp_in_grid()];
  if (u32 cause = find_streams(page)) return args.status().fail(page.label, cause);
  if (page.repetition.index) index_runs(page.repetition, page.values);
  if (page.definition.index) {
    if (has_no_nulls(page)) page.valid = nullptr;
    else index_runs(page.definition, page.values);
  }
  if (page.codes.index) index_runs(page.codes, page.values);
  __syncwarp();
  if (lane_id() == 0) args.jobs[warp_in_grid()] = page;
}
