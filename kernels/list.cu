// Turns the selected rows of a list into lengths, and into the positions of their elements, which
// `gather_rows` then reads like the rows of a flat column.
#include "output.cuh"

// Finds the rows that start in each page. Without an offset index all pages share the row group's
// rows, and only the levels tell. One block an output, one thread a page.
STAGE(list_pages, Output) {
  if (args.status().failed_before()) return;
  const Output& output = args.jobs[blockIdx.x];
  const Extent* pages = output.shared_rows;
  const u32 count = output.column.extent_count;
  for (u32 index = threadIdx.x; index < count; index += BLOCK) {
    const Extent shared = pages[index];
    u64 first = shared.first;
    for (u32 i = index; i && pages[i - 1].first == shared.first; i--) {
      first += pages[i - 1].page->rows;
    }
    u64 end = first + shared.page->rows;
    bool is_last = index + 1 == count || pages[index + 1].first != shared.first;
    if (is_last && end != shared.end) args.status().fail(shared.page->label, BAD_ROWS);
    output.own_rows[index] = {shared.page, (u32)first, (u32)end};
  }
}

// The position in `page` of the level that starts its `nth` row.
DEVICE u32 row_start(const Page& page, u32 nth) {
  u32 low = 0, high = ceil_div(page.values, 32);
  while (high - low > 1) {
    u32 middle = (low + high) / 2;
    if (page.starts[middle].before <= nth) low = middle;
    else high = middle;
  }
  Ranked word = page.starts[low];
  for (u32 skipped = word.before; skipped < nth; skipped++) word.bits &= word.bits - 1;
  return low * 32 + __ffs(word.bits) - 1;
}

struct List {
  u32 first, len;
  bool valid;
};

DEVICE List find_list(const Output& output, u32 row, Status status) {
  const Extent* levels = output.column.extents;
  const u32 count = output.column.extent_count;
  u32 index = find_extent(output.own_rows, count, row);
  const Extent rows = output.own_rows[index];
  if (row < rows.first || row >= rows.end) {
    status.fail(rows.page->label, BAD_ROWS);
    return {0, 0, false};
  }
  u32 position = row_start(*rows.page, row - rows.first);
  u32 level = level_at(*rows.page, position), first = levels[index].first + position;
  if (level < output.element_level) return {first, 0, level >= output.valid_level};

  // The row ends where the next starts, which may be pages later.
  u32 next = row + 1 - rows.first;
  while (index < count && next == levels[index].page->rows) index++, next = 0;
  u32 end = index < count ? levels[index].first + row_start(*levels[index].page, next)
                          : levels[count - 1].end;
  return {first, end - first, level >= output.valid_level};
}

// One warp a tile.
STAGE(list_lengths, Output) {
  if (args.status().failed_before()) return;
  const Tile tile(args);
  if (tile.is_empty()) return;
  u64 elements = 0;
  for (u32 base = tile.first; base < tile.end; base += WARP) {
    u32 index = base + lane_id();
    List list{0, 0, false};
    if (index < tile.end) {
      list = find_list(tile.output, tile.output.row(index), args.status());
      elements += ((u32*)tile.output.values)[index] = list.len;
    }
    tile.store_validity(base, list.valid);
  }
  tile.finish(elements);
}

// One warp a tile, one lane an element.
STAGE(list_elements, Output) {
  __shared__ u32 block_firsts[BLOCK_WARPS][WARP];
  u32* firsts = block_firsts[warp_in_block()];
  if (args.status().failed_before()) return;
  const Tile tile(args);
  u32* positions = (u32*)tile.output.contents;
  if (tile.is_empty() || !positions) return;
  u64 start = tile.output.sums[tile.number];
  for (u32 base = tile.first; base < tile.end; base += WARP) {
    u32 index = base + lane_id();
    List list{0, 0, false};
    if (index < tile.end) list = find_list(tile.output, tile.output.row(index), args.status());
    firsts[lane_id()] = list.first;
    tile.spread(base, list.len, start,
                [&](u32 owner, u32 at, u64 to) { positions[to] = firsts[owner] + at; });
  }
}
