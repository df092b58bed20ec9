// Copies the selected strings one after another, and checks them. One warp a tile, one lane a byte.
#include "output.cuh"

DEVICE bool is_continuation(u8 byte) { return (byte & 0xc0) == 0x80; }

// Bytes of the character that starts with `lead`.
DEVICE u32 sequence_len(u8 lead) { return lead < 0x80 ? 1 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4; }

// Whether a byte that is not ASCII is right where it stands. A string is UTF-8 if all of them are.
DEVICE bool fits_utf8(const Value& value, u32 at, u8 byte) {
  if (is_continuation(byte)) {
#pragma unroll 1
    for (u32 back = 1; back <= min(at, 3u); back++) {
      u8 earlier = value[at - back];
      if (!is_continuation(earlier)) return back < sequence_len(earlier);
    }
    return false;
  }
  u32 len = sequence_len(byte);
  if (byte < 0xc2 || byte > 0xf4 || len > value.len - at) return false;
  // The second byte rules out overlong forms, surrogates and what lies past U+10FFFF.
  u8 lowest = byte == 0xe0 ? 0xa0 : byte == 0xf0 ? 0x90 : 0x80;
  u8 highest = byte == 0xed ? 0x9f : byte == 0xf4 ? 0x8f : 0xbf;
#pragma unroll 1
  for (u32 i = 1; i < len; i++) {
    u8 next = value[at + i];
    if (next < lowest || next > highest) return false;
    lowest = 0x80, highest = 0xbf;
  }
  return true;
}

STAGE(bytes_copy, Output) {
  __shared__ Value block_values[BLOCK_WARPS][WARP];
  Value* values = block_values[warp_in_block()];
  const Status status = args.status();
  if (status.failed_before()) return;
  const Tile tile(args);
  const Output& output = tile.output;
  // The host sees the total, and asks again with more room.
  if (tile.is_empty() || output.summary->total > output.capacity) return;
  Cursor cursor{output.column, status};
  const bool is_utf8 = output.column.is_utf8;
  u8* contents = output.contents;
  u64 start = output.sums[tile.number];
  bool is_sound = true;
  for (u32 base = tile.first; base < tile.end; base += WARP) {
    u32 index = base + lane_id();
    u32 len = index < tile.end ? ((const u32*)output.values)[index] : 0;
    Value own{};
    if (len && !(len & IS_CODE) && cursor.seek(output.row(index))) cursor.read(own);
    values[lane_id()] = own;
    tile.spread(base, own.len, start, [&](u32 owner, u32 at, u64 to) {
      const Value value = values[owner];
      u8 byte = contents[to] = value[at];
      if (byte >= 0x80 && is_utf8) is_sound &= fits_utf8(value, at, byte);
    });
  }
  if (!is_sound) status.fail(output.column.extents[0].page->label, BAD_UTF8);
}
