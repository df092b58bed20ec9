// Decodes the selected rows, and no others, straight into their place in the result.
#include "output.cuh"

DEVICE void store_narrow(u8* to, u32 width, u64 bits) {
  if (width == 8) *(u64*)to = bits;
  else if (width == 4) *(u32*)to = bits;
  else if (width == 2) *(u16*)to = bits;
  else *to = bits;
}

DEVICE void store_bytes(u8* to, u32 width, const Value& value, bool valid) {
  u32 unit = min(width & -width, 8u);
  for (u32 at = 0; at < width; at += unit) {
    store_narrow(to + at, unit, valid ? value.little(at, unit) : 0);
  }
}

DEVICE void store_number(u8* to, u32 width, const Cursor& cursor, const Value& value, bool valid) {
  const Conversion conversion = cursor.column.conversion;
  Key key = valid ? cursor.number(value) : Key{0, 0};
  store_narrow(to, min(width, 8u), key.low);
  if (width > 8) ((u64*)to)[1] = key.high;
  for (u32 word = 2; word < width / 8; word++) {
    bool is_stored = valid && conversion == BIG_ENDIAN_DECIMAL;
    ((u64*)to)[word] = is_stored ? big_endian_word(value, word) : key.high >> 63;
  }
}

// Writes one row that is not a bit, and returns how many bytes of contents it has.
DEVICE u32 store_row(const Output& output, u32 index, const Cursor& cursor, bool valid) {
  const Form form = output.form;
  const u32 width = output.width;
  u8* to = output.values + (u64)index * width;
  if (form == CODES || (form == LENGTHS_OR_CODES && valid && cursor.has_code())) {
    u32 code = 0;
    if (valid) cursor.read_code(code);
    store_narrow(to, width, form == CODES ? code : code | IS_CODE);
    return 0;
  }
  Value value{};
  valid = valid && cursor.read(value);
  if (form != VALUES) return *(u32*)to = value.len;
  if (cursor.column.conversion == COPY) store_bytes(to, width, value, valid);
  else store_number(to, width, cursor, value, valid);
  return 0;
}

// One warp a tile.
STAGE(gather_rows, Output) {
  if (args.status().failed_before()) return;
  const Tile tile(args);
  if (tile.is_empty()) return;
  const Output& output = tile.output;
  Cursor cursor{output.column, args.status()};
  u64 contents = 0;
  for (u32 base = tile.first; base < tile.end; base += WARP) {
    u32 index = base + lane_id();
    bool valid = index < tile.end && cursor.seek(output.row(index));
    if (output.width == 0) {
      u32 bits = __ballot_sync(ALL_LANES, valid && cursor.read_bit());
      if (lane_id() == 0) ((u32*)output.values)[base / 32] = bits;
    } else if (index < tile.end) {
      contents += store_row(output, index, cursor, valid);
    }
    store_validity(output.validity, output.summary, base, tile.len, valid);
  }
  tile.finish(contents);
}

// Turns each tile's sum into where its contents start. One block an output.
STAGE(gather_sums, Output) {
  if (args.status().failed_before()) return;
  const Output& output = args.jobs[blockIdx.x];
  const u64 total = sums_to_starts(output.sums, ceil_div(output.len(), TILE));
  if (threadIdx.x) return;
  output.summary->total = total;
  output.summary->contents_len = total <= output.capacity ? total : 0;
  if (output.offsets) output.offsets[0] = 0;
}
