// Reads any row of a column whose pages have been indexed, and converts it.
#pragma once

#include "page.cuh"

// A page and the rows that it holds; in a list, its levels, numbered across the pages.
struct Extent {
  const Page* page;
  u32 first, end;
};

enum Conversion : u8 { BITS, LITTLE, COPY, BIG_ENDIAN_DECIMAL, BYTES, INT96, PRESENCE };
enum Number : u8 { NO_NUMBER, SIGNED, UNSIGNED, FLOAT };

// The pages of one column chunk, at least one, and how to convert their values.
struct Column {
  const Extent* extents;
  // Null where only codes are wanted.
  const Page* dictionary;
  i64 nanos_per_unit;
  u32 extent_count;
  u32 entries;
  // Bytes of an Arrow value.
  u32 width;
  Conversion conversion;
  Number number;
  // The definition level that PRESENCE asks about.
  u8 level;
  u8 is_utf8;
};
static_assert(sizeof(Column) == 40);

// The first extent that ends after `row`, or else the last.
DEVICE u32 find_extent(const Extent* extents, u32 count, u32 row) {
  u32 low = 0, high = count - 1;
  while (low < high) {
    u32 middle = (low + high) / 2;
    if (extents[middle].end <= row) low = middle + 1;
    else high = middle;
  }
  return low;
}

// The definition level at `index`. `levels_rank` has checked that it exists.
DEVICE u32 level_at(const Page& page, u32 index) {
  u32 level = page.max_level;
  if (page.valid) run_value(page.definition, index, level);
  return level;
}

// The bytes of a stored value. They are not always next to each other.
struct Value {
  const u8* data;
  // Set if the value begins with bytes of earlier ones; `step` is then its index.
  const Page* shared;
  u32 len, step;

  DEVICE u8 operator[](u32 at) const {
    if (!shared) return data[at * step];
    const u32 *prefixes = shared->prefixes(), *parents = shared->parents();
    u32 index = step;
    while (prefixes[index] > at) index = parents[index];
    return data[shared->offsets[index] + (at - prefixes[index])];
  }

  // At most 8 bytes, as a little-endian number.
  DEVICE u64 little(u32 at, u32 count) const {
    if (!shared && step == 1) return load_wide_bits(data + at, 0, count * 8);
    u64 bits = 0;
#pragma unroll 1
    for (u32 i = 0; i < count; i++) bits |= (u64)(*this)[at + i] << 8 * i;
    return bits;
  }
};

// A 128-bit integer.
struct Key {
  u64 low;
  i64 high;

  DEVICE bool operator<(Key other) const {
    return high != other.high ? high < other.high : low < other.low;
  }
  DEVICE bool fits_i64() const { return high == (i64)low >> 63; }
};

DEVICE Key signed_key(i64 value) { return {(u64)value, value >> 63}; }

// Word `word` of a big-endian number that is sign-extended without end.
DEVICE u64 big_endian_word(const Value& value, u32 word) {
  u64 bits = value.len && value[0] >= 0x80 ? ~0ull : 0;
  if (value.len <= word * 8) return bits;
  u32 end = value.len - word * 8;
#pragma unroll 1
  for (u32 at = end - min(end, 8u); at < end; at++) bits = bits << 8 | value[at];
  return bits;
}

DEVICE bool decimal_fits(const Value& value, u32 width) {
  if (value.len <= width) return true;
  u8 sign = value[value.len - width] >= 0x80 ? 0xff : 0;
  for (u32 at = 0; at < value.len - width; at++) {
    if (value[at] != sign) return false;
  }
  return true;
}

DEVICE Key int96_key(const Value& value, i64 nanos_per_unit) {
  constexpr i64 JULIAN_DAY_OF_1970 = 2440588, NANOS_PER_DAY = 86400000000000;
  i64 nanos = (i64)value.little(0, 8), day = (i32)value.little(8, 4);
  // Undoes the wrap of Spark's last years, as `Conversion::int96` does.
  if (nanos < 0 && day >= -106751991 && day <= -104311404) {
    day += 213503981;
    nanos += 115309551616000;
  }
  u64 days = day - JULIAN_DAY_OF_1970;
  u64 per_day = NANOS_PER_DAY / nanos_per_unit;
  Key rest = signed_key(nanos / nanos_per_unit);
  u64 low = days * per_day + rest.low;
  u64 high = __umul64hi(days, per_day) - ((i64)days < 0 ? per_day : 0);
  return {low, (i64)(high + rest.high + (low < rest.low))};
}

// One thread's place in a column. After a fault it reports, and reads nothing it should not.
struct Cursor {
  const Column& column;
  Status status;
  Extent extent = {nullptr, 0, 0};
  // The position among the page's levels, and among its values.
  u32 position = 0, index = 0;

  DEVICE bool fail(u32 cause) const {
    status.fail(extent.page->label, cause);
    return false;
  }

  // Moves to `row`, and returns whether it has a value.
  DEVICE bool seek(u32 row) {
    if (row < extent.first || row >= extent.end) {
      extent = column.extents[find_extent(column.extents, column.extent_count, row)];
      if (row < extent.first || row >= extent.end) return fail(BAD_ROWS);
    }
    index = position = row - extent.first;
    const Ranked* valid = extent.page->valid;
    if (!valid || column.conversion == PRESENCE) return true;
    Ranked word = valid[position / 32];
    index = word.before + __popc(word.bits & low_mask(position % 32));
    return word.bits >> position % 32 & 1;
  }

  DEVICE bool has_code() const { return extent.page->encoding == DICTIONARY; }

  DEVICE bool read_code(u32& code) const {
    if (!run_value(extent.page->codes, index, code)) return fail(TRUNCATED);
    return code < column.entries || fail(BAD_CODE);
  }

  DEVICE bool read_bit() const {
    const Page& page = *extent.page;
    if (column.conversion == PRESENCE) return level_at(page, position) >= column.level;
    if (page.encoding == PLAIN) {
      return index / 8 < page.len ? load_bits(page.data, index, 1) : fail(TRUNCATED);
    }
    u32 bit;
    return run_value(page.codes, index, bit) ? bit & 1 : fail(TRUNCATED);
  }

  DEVICE bool read(Value& value) const {
    const Page* page = extent.page;
    u32 at = index;
    if (has_code()) {
      if (!read_code(at)) return false;
      page = column.dictionary;
    }
    const u32 width = page->width;
    const Encoding encoding = page->encoding;
    if (encoding == SPLIT) {
      if ((u64)page->present * width > page->len) return fail(TRUNCATED);
      value = {page->data + at, nullptr, width, page->present};
    } else if (width != ANY_WIDTH && encoding != DELTA_BYTES) {
      bool exists = encoding == DELTA ? at < page->available : (at + 1ull) * width <= page->len;
      if (!exists) return fail(TRUNCATED);
      value = {page->data + (u64)at * width, nullptr, width, 1};
    } else {
      if (at >= page->available) return fail(TRUNCATED);
      u32 start = page->offsets[at] + (encoding == PLAIN ? 4 : 0);
      u32 len = page->offsets[at + 1] - start;
      u32 prefix = encoding == DELTA_BYTES ? page->prefixes()[at] : 0;
      value = prefix ? Value{page->data, page, prefix + len, at}
                     : Value{page->data + start, nullptr, len, 1};
      if (width != ANY_WIDTH && value.len != width) return fail(BAD_LENGTH);
    }
    return column.conversion != BIG_ENDIAN_DECIMAL || decimal_fits(value, column.width) ||
           fail(BAD_DECIMAL);
  }

  // The low 128 bits of a number's Arrow value. A float is its bits, sign-extended.
  DEVICE Key number(const Value& value) const {
    if (column.conversion == INT96) {
      Key key = int96_key(value, column.nanos_per_unit);
      if (!key.fits_i64()) fail(INT96_OVERFLOW);
      return key;
    }
    if (column.conversion == BIG_ENDIAN_DECIMAL) {
      return {big_endian_word(value, 0), (i64)big_endian_word(value, 1)};
    }
    u32 bytes = min(value.len, column.width), spare = 64 - 8 * bytes;
    u64 bits = value.little(0, bytes);
    return column.number == UNSIGNED ? Key{bits, 0} : signed_key((i64)(bits << spare) >> spare);
  }
};
