// Finds the levels of the selected rows of a leaf in a list, and which of them are the leaf's
// entries. `gather_rows` then reads the entries like the rows of a flat column.
//
// `list_pages` numbers each page's rows and entries, `list_spans` measures each selected row,
// `list_sums` adds the measures up, and `list_levels` writes the result.
#include "output.cuh"

// A selected row.
struct Span {
  // Its first level in the chunk, and how many levels the earlier rows of its tile have.
  u32 first, before;
  // An entry's number in the chunk, less this, is its number in the tile.
  u32 entry_shift;
};
static_assert(sizeof(Span) == 12);

// The selected rows of one leaf.
struct List {
  // Each page with its levels, with the rows that it shares with its neighbours, and with its own.
  const Extent *levels, *shared_rows;
  Extent* own_rows;
  // The entries before each page, and then all of them.
  u32* entries_before;
  // The rows to read. If null they are consecutive from `first_row`.
  const u32* rows;
  Span* spans;
  // For each tile of rows, its levels in the low half and its entries in the high half.
  u64* sums;
  Summary* summary;
  // The level of each selected entry.
  u32* positions;
  // For the host: the bitmaps of `Levels` in src/decode/levels.rs, each padded to whole words.
  u32* planes;
  // Or else, of a plain list that stays on the device: Arrow's buffers.
  u32 *validity, *offsets;
  u32 first_tile, first_row, count, page_count;
  u8 depth, max_level, element_level;
  u8 unused[5];

  // Where the levels of the `index`th selected row start in the result.
  DEVICE u32 start(u32 index) const { return (u32)sums[index / TILE] + spans[index].before; }
};
static_assert(sizeof(List) == 120);

// How many of a page's first `count` levels are entries.
DEVICE u32 entries_among(const Page& page, u32 count) {
  if (!page.valid || !count) return count;
  const Ranked word = page.entries()[(count - 1) / 32];
  return word.before + __popc(word.bits & low_mask((count - 1) % 32 + 1));
}

// Without an offset index all pages share the row group's rows, and only the levels tell which
// start in each. One block a leaf, one thread a page.
STAGE(list_pages, List) {
  if (args.status().failed_before()) return;
  const List& list = args.jobs[blockIdx.x];
  const Extent* pages = list.shared_rows;
  const u32 count = list.page_count;
  u32 entries = 0;
  for (u32 base = 0; base < count; base += BLOCK) {
    u32 index = base + threadIdx.x, own = 0;
    if (index < count) {
      const Extent shared = pages[index];
      u64 first = shared.first;
      u32 head = index;
      while (head && pages[head - 1].first == shared.first) first += pages[--head].page->rows;
      u64 end = first + shared.page->rows;
      bool is_last = index + 1 == count || pages[index + 1].first != shared.first;
      bool starts_in_a_row = head == index && !(shared.page->starts[0].bits & 1);
      if ((is_last && end != shared.end) || starts_in_a_row) {
        args.status().fail(shared.page->label, BAD_ROWS);
      }
      list.own_rows[index] = {shared.page, (u32)first, (u32)end};
      own = entries_among(*shared.page, shared.page->values);
    }
    Scanned<u32> scanned = block_scan(own);
    if (index < count) list.entries_before[index] = entries + scanned.before;
    entries += scanned.total;
  }
  if (threadIdx.x == 0) list.entries_before[count] = entries;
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

// So many levels and entries: of a row, or in the chunk before some level.
struct Counts {
  u32 levels, entries;
};

// What precedes the level at `position` in page `index`.
DEVICE Counts counts_before(const List& list, u32 index, u32 position) {
  const Extent extent = list.levels[index];
  return {extent.first + position,
          list.entries_before[index] + entries_among(*extent.page, position)};
}

struct Row {
  Counts before, own;
  // Only for a plain list that stays on the device.
  bool valid;
};

DEVICE Row find_row(const List& list, u32 row, Status status) {
  const u32 count = list.page_count;
  u32 index = find_extent(list.own_rows, count, row);
  const Extent rows = list.own_rows[index];
  if (row < rows.first || row >= rows.end) {
    status.fail(rows.page->label, BAD_ROWS);
    return {};
  }
  const u32 position = row_start(*rows.page, row - rows.first);
  const Counts from = counts_before(list, index, position);

  // The row ends where the next starts, which may be pages later.
  u32 next = row + 1 - rows.first;
  while (index < count && next == list.levels[index].page->rows) index++, next = 0;
  const Counts to = index < count
                        ? counts_before(list, index, row_start(*list.levels[index].page, next))
                        : Counts{list.levels[count - 1].end, list.entries_before[count]};
  const Counts own{to.levels - from.levels, to.entries - from.entries};
  if (!list.offsets) return {from, own, true};
  // The host will not see these levels. Only a list with no elements has one that is no entry.
  if (own.levels > 1 && own.entries != own.levels) status.fail(rows.page->label, BAD_LEVEL);
  return {from, own, level_at(*rows.page, position) + 1 >= list.element_level};
}

// One warp a tile of rows, one lane a row.
STAGE(list_spans, List) {
  if (args.status().failed_before()) return;
  const List& list = args.owner(warp_in_grid());
  const u32 tile = warp_in_grid() - list.first_tile, count = list.count;
  if (tile * TILE >= count) return;
  u64 total = 0;
  for (u32 base = tile * TILE; base < min(tile * TILE + TILE, count); base += WARP) {
    const u32 index = base + lane_id();
    Row row{};
    if (index < count) {
      row = find_row(list, list.rows ? list.rows[index] : list.first_row + index, args.status());
    }
    const u64 own = (u64)row.own.entries << 32 | row.own.levels;
    const u64 through = total + warp_scan(own), before = through - own;
    if (index < count) {
      const u32 entry_shift = row.before.entries - (u32)(before >> 32);
      list.spans[index] = {row.before.levels, (u32)before, entry_shift};
    }
    total = __shfl_sync(ALL_LANES, through, WARP - 1);
    store_validity(list.validity, list.summary, base, count, row.valid);
  }
  if (lane_id() == 0) list.sums[tile] = total;
}

// One block a leaf. A chunk has under 2^31 levels, so the halves of a sum stay apart.
STAGE(list_sums, List) {
  if (args.status().failed_before()) return;
  const List& list = args.jobs[blockIdx.x];
  const u64 total = sums_to_starts(list.sums, ceil_div(list.count, TILE));
  if (threadIdx.x) return;
  const u32 levels = total, entries = total >> 32;
  list.summary->levels = levels;
  list.summary->entries = entries;
  list.summary->values_len = 4ull * ceil_div(levels, 32) * (list.depth + list.max_level);
  if (list.offsets) list.offsets[list.count] = entries;
}

// The selected row from `low` to before `high` that has level `at` of the result.
DEVICE u32 find_span(const List& list, u32 low, u32 high, u32 at) {
  while (high - low > 1) {
    u32 middle = (low + high) / 2;
    if (list.start(middle) <= at) low = middle;
    else high = middle;
  }
  return low;
}

// Writes whether the lanes' levels are above 0, 1 and so on, to a word of each of `count` planes.
DEVICE void store_planes(u32* word, u32 stride, u32 count, u32 level) {
#pragma unroll 1
  for (u32 plane = 0; plane < count; plane++) {
    u32 bits = __ballot_sync(ALL_LANES, level > plane);
    if (lane_id() == 0) word[(u64)plane * stride] = bits;
  }
}

// One warp a tile of the result's levels, one lane a level, so a long row is shared by many warps.
STAGE(list_levels, List) {
  if (args.status().failed_before()) return;
  const List& list = args.owner(warp_in_grid());
  const u32 first = (warp_in_grid() - list.first_tile) * TILE, total = list.summary->levels;
  const u32 words = ceil_div(total, 32), depth = list.depth;
  // Every row has a level, so a lane's next level is at most a warp of rows further on.
  u32 row = 0, reach = first + WARP;
  for (u32 base = first; base < min(first + TILE, total); base += WARP, reach = WARP) {
    const u32 at = base + lane_id();
    u32 repetition = 0, definition = 0;
    if (at < total) {
      row = find_span(list, row, min(row + reach + 1, list.count), at);
      const Span span = list.spans[row];
      const u64 sums = list.sums[row / TILE];
      const u32 level = span.first + (at - (u32)sums - span.before);
      const u32 index = find_extent(list.levels, list.page_count, level);
      const Page& page = *list.levels[index].page;
      const u32 position = level - list.levels[index].first;

      repetition = level != span.first;
      if (repetition && depth > 1) run_value(page.repetition, position, repetition);
      if (repetition > depth) args.status().fail(page.label, BAD_LEVEL);
      definition = level_at(page, position);
      const u32 in_tile = counts_before(list, index, position).entries - span.entry_shift;
      const u32 entry = (u32)(sums >> 32) + in_tile;
      if (definition >= list.element_level) list.positions[entry] = level;
      if (list.offsets && !repetition) list.offsets[row] = entry;
    }
    if (!list.planes) continue;
    store_planes(list.planes + base / 32, words, depth, repetition);
    store_planes(list.planes + (u64)depth * words + base / 32, words, list.max_level, definition);
  }
}
