// Runs a filter program on encoded pages. One warp for each 1,024 rows of a slice.
//
// The host has flattened the program to steps that each test one thing and name a later step for
// either outcome. The warp takes the steps in order and packs the rows that wait at one into its
// lanes, so a row costs nothing once it is decided. A dictionary is tested as a slice of its own.
#include "sieve.cuh"

constexpr u32 TILE_WORDS = 32, TILE_ROWS = TILE_WORDS * 32;
constexpr u16 PASS = 0xffff, FAIL = 0xfffe;

enum Test : u8 { ALWAYS, KEY_RANGES, BYTE_RANGES, LIKE, COMPARE };
// Sets of these say which orders pass a COMPARE.
enum Order : u8 { LESS = 1, EQUAL = 2, GREATER = 4 };

struct Text {
  const u8* data;
  u32 len;
  // Stands for a string after all others.
  u32 is_endless;
};

struct Step {
  const Column *column, *other;
  // KEY_RANGES: `count` pairs of keys. BYTE_RANGES: `count` pairs of texts.
  // LIKE: the prefix, the suffix and `count` middles.
  const void* data;
  // If set, a value that it lacks fails without being tested.
  const Sieve* sieve;
  // Which dictionary entries pass, if that is known.
  const u32* codes;
  u32 count;
  u16 if_true, if_false;
  Test test;
  // ALWAYS: the answer. COMPARE: the orders that pass.
  u8 option;
  u8 null_passes;
  // Whether the values that fail the sieve or the test are the ones that pass.
  u8 is_negated;
  u8 unused[4];
};
static_assert(sizeof(Step) == 56);

struct Filter {
  const Step* steps;
  // Null for all rows.
  const u32* wanted;
  u32* passed;
  u32 first_tile, first_row, rows;
  u16 step_count, entry;
};
static_assert(sizeof(Filter) == 40);

template <class Left, class Right>
DEVICE Order order_bytes(const Left& left, u32 left_len, const Right& right, u32 right_len) {
  for (u32 at = 0; at < min(left_len, right_len); at++) {
    u8 a = left[at], b = right[at];
    if (a != b) return a < b ? LESS : GREATER;
  }
  return left_len == right_len ? EQUAL : left_len < right_len ? LESS : GREATER;
}

DEVICE bool is_before(const Value& value, const Text text) {
  return text.is_endless || order_bytes(value, value.len, text.data, text.len) == LESS;
}

// The first of `count` sorted ranges that `reaches`.
template <class Reaches> DEVICE u32 first_range(u32 count, Reaches reaches) {
  u32 low = 0;
  while (low < count) {
    u32 middle = (low + count) / 2;
    if (reaches(middle)) count = middle;
    else low = middle + 1;
  }
  return low;
}

DEVICE bool in_byte_ranges(const Value& value, const Text* bounds, u32 count) {
  u32 range = first_range(count, [&](u32 i) { return is_before(value, bounds[2 * i + 1]); });
  return range < count && !is_before(value, bounds[2 * range]);
}

DEVICE bool has_at(const Value& value, u32 at, const Text& text) {
  for (u32 i = 0; i < text.len; i++) {
    if (value[at + i] != text.data[i]) return false;
  }
  return true;
}

DEVICE bool is_like(const Value& value, const Text* parts, u32 middles) {
  const Text prefix = parts[0], suffix = parts[1];
  if ((u64)prefix.len + suffix.len > value.len) return false;
  u32 at = prefix.len, end = value.len - suffix.len;
  if (!has_at(value, 0, prefix) || !has_at(value, end, suffix)) return false;
  for (u32 i = 0; i < middles; i++) {
    const Text middle = parts[2 + i];
    for (;; at++) {
      if (middle.len > end - at) return false;
      if (has_at(value, at, middle)) break;
    }
    at += middle.len;
  }
  return true;
}

DEVICE bool in_key_ranges(Key key, const Key* bounds, u32 count) {
  u32 range = first_range(count, [&](u32 i) { return !(bounds[2 * i + 1] < key); });
  return range < count && !(key < bounds[2 * range]);
}

// Whether a value is in the step's sieve, if it has one, and passes its test of one column.
DEVICE bool is_member(const Step& step, const Value& value, Key key) {
  if (step.sieve) {
    if (step.column->number == NO_NUMBER) key = signed_key(fingerprint(value));
    if (!step.sieve->contains(key)) return false;
  }
  if (step.test == ALWAYS) return step.option;
  if (step.test == BYTE_RANGES) return in_byte_ranges(value, (const Text*)step.data, step.count);
  if (step.test == LIKE) return is_like(value, (const Text*)step.data, step.count);
  return in_key_ranges(key, (const Key*)step.data, step.count);
}

// Reads the value under `cursor`, and its key if it has one.
DEVICE bool read_operand(const Cursor& cursor, Value& value, Key& key) {
  const Column& column = cursor.column;
  if (column.width == 0) {
    key = {cursor.read_bit(), 0};
    return true;
  }
  if (!cursor.read(value)) return false;
  if (column.number != NO_NUMBER) key = cursor.number(value);
  if (column.number == FLOAT && key.high < 0) {
    key = signed_key(-(i64)(key.low & ~0ull >> (65 - 8 * column.width)));
  }
  return true;
}

DEVICE bool passes(const Step& step, Cursor& cursor, Cursor& other, u32 row) {
  if (!cursor.seek(row)) return step.null_passes;
  if (step.codes && cursor.has_code()) {
    u32 code;
    return cursor.read_code(code) && bit_at(step.codes, code);
  }
  if (step.test == ALWAYS && !step.sieve) return step.option != step.is_negated;
  Value value{}, other_value{};
  Key key{}, other_key{};
  if (!read_operand(cursor, value, key)) return false;
  if (step.test != COMPARE) return is_member(step, value, key) != step.is_negated;
  if (!other.seek(row) || !read_operand(other, other_value, other_key)) return false;
  if (cursor.column.number == NO_NUMBER) {
    return step.option & order_bytes(value, value.len, other_value, other_value.len);
  }
  return step.option & (key < other_key ? LESS : other_key < key ? GREATER : EQUAL);
}

STAGE(filter_rows, Filter) {
  __shared__ u16 block_next[BLOCK_WARPS][TILE_ROWS], block_waiting[BLOCK_WARPS][TILE_ROWS];
  u16 *next = block_next[warp_in_block()], *waiting = block_waiting[warp_in_block()];
  if (args.status().failed_before()) return;
  const Filter& filter = args.owner(warp_in_grid());
  const u32 lane = lane_id(), first_word = (warp_in_grid() - filter.first_tile) * TILE_WORDS;
  if (first_word >= ceil_div(filter.rows, 32)) return;
  const u32 rows = min(filter.rows - first_word * 32, TILE_ROWS), words = ceil_div(rows, 32);

  for (u32 row = lane; row < words * 32; row += WARP) {
    bool wanted = row < rows && (!filter.wanted || bit_at(filter.wanted + first_word, row));
    next[row] = wanted ? filter.entry : FAIL;
  }
  for (u32 index = 0; index < filter.step_count; index++) {
    u32 count = 0;
    for (u32 row = lane; row < words * 32; row += WARP) {
      u32 here = __ballot_sync(ALL_LANES, next[row] == index);
      if (here >> lane & 1) waiting[count + __popc(here & low_mask(lane))] = row;
      count += __popc(here);
    }
    __syncwarp();
    const Step& step = filter.steps[index];
    Cursor cursor{*step.column, args.status()}, other{*step.other, args.status()};
    for (u32 i = lane; i < count; i += WARP) {
      u32 row = waiting[i];
      bool passed = passes(step, cursor, other, filter.first_row + first_word * 32 + row);
      next[row] = passed ? step.if_true : step.if_false;
    }
    __syncwarp();
  }
  u32 own = 0;
  for (u32 word = 0; word < words; word++) {
    u32 bits = __ballot_sync(ALL_LANES, next[word * 32 + lane] == PASS);
    if (word == lane) own = bits;
  }
  if (lane < words) filter.passed[first_word + lane] = own;
}
