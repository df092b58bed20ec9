// Runs a calculation on encoded pages. One warp for each 512 rows of a slice.
//
// The warp packs the wanted rows into its lanes, and takes 32 at a time through all instructions.
// Its lanes are always at the same instruction, so interpreting makes no branch diverge.
//
// Each lane keeps the words that it still needs in a few numbered registers. These are in shared
// memory, because a thread's real registers cannot be indexed.
#pragma once

#include "arithmetic.cuh"

constexpr u32 TILE_ROWS = 512, TILE_WORDS = TILE_ROWS / 32;
constexpr u32 REGISTERS = 20;

// An argument is a register's number, one of these two, or a constant's number after them.
constexpr u32 ZERO = REGISTERS, NULL_WORD = ZERO + 1, FIRST_CONSTANT = NULL_WORD + 1;

struct alignas(8) Instruction {
  Operation operation;
  // The register for its result.
  u8 to;
  // READ: `b` is the operand's position. YIELD: `a` is a result, and `b` is its position.
  u16 a, b, c;
};
static_assert(sizeof(Instruction) == 8);

enum class Source : u32 { NUMBER, PRESENCE, LOOKUP };

struct Operand {
  Column column;
  // LOOKUP: a word for each dictionary entry, and which of them are valid. Null if all are.
  const i64* words;
  const u32* valid;
  // LOOKUP: the position of the word for NULL rows.
  u32 null_entry;
  Source source;
};
static_assert(sizeof(Operand) == 64);

struct Calculation {
  const Instruction* instructions;
  const i64* constants;
  const Operand* operands;
  // Null for all rows.
  const u32* wanted;
  // Where the results go, in a form that each kernel defines.
  void* output;
  // Starts as zero, and is set if any row gives up.
  u32* gave_up;
  u32 first_tile, first_row, rows;
  u16 instruction_count, operand_count;
};
static_assert(sizeof(Calculation) == 64);

// The bits of a float as a double. A NaN keeps its sign and payload, as it does on the host.
DEVICE i64 widen(u32 bits) {
  float value = __uint_as_float(bits);
  if (value == value) return __double_as_longlong(value);
  return (u64)(bits >> 31) << 63 | 0x7ff8ull << 48 | (u64)(bits & 0x7fffff) << 29;
}

DEVICE Word read_operand(const Operand& operand, Cursor& cursor, u32 row, bool& gives_up) {
  const Column& column = operand.column;
  const bool has_value = cursor.seek(row);
  if (operand.source == Source::LOOKUP) {
    u32 entry = operand.null_entry;
    if (has_value && !cursor.read_code(entry)) return {0, true};
    if (operand.valid && !bit_at(operand.valid, entry)) return {0, true};
    return {operand.words[entry], false};
  }
  if (!has_value || operand.source == Source::PRESENCE) return {0, !has_value};
  if (column.width == 0) return {cursor.read_bit(), false};
  Value value{};
  if (!cursor.read(value)) return {0, true};
  const Key key = cursor.number(value);
  gives_up |= !key.fits_i64();
  return {column.number == FLOAT && column.width == 4 ? widen(key.low) : (i64)key.low, false};
}

// The calling warp's share of a calculation. It may be empty.
struct Tile {
  const Calculation& job;
  // Counted from the slice's first row.
  u32 first, rows;

  DEVICE Tile(const Launch<Calculation>& args) : job(args.owner(warp_in_grid())) {
    first = (warp_in_grid() - job.first_tile) * TILE_ROWS;
    rows = first < job.rows ? min(job.rows - first, TILE_ROWS) : 0;
  }

  // Writes the positions of the wanted rows to `list`, and returns how many there are.
  DEVICE u32 list_wanted(u16* list) const {
    u32 count = 0;
    for (u32 base = 0; base < rows; base += WARP) {
      u32 bits = job.wanted ? job.wanted[(first + base) / 32] : low_mask(rows - base);
      u32 rank = count + __popc(bits & low_mask(lane_id()));
      if (bits >> lane_id() & 1) list[rank] = base + lane_id();
      count += __popc(bits);
    }
    __syncwarp();
    return count;
  }

  // Calculates every wanted row. For each result, the first one first, all lanes together call
  // `yield(position, word, row)`, which returns whether the lane gives up. `row` counts from the
  // tile's first, and is `TILE_ROWS` in a lane that has none.
  template <class Yield> DEVICE void calculate(Status status, Yield yield) const {
    __shared__ i64 registers[REGISTERS][BLOCK];
    __shared__ u16 block_wanted[BLOCK_WARPS][TILE_ROWS];
    u16* wanted = block_wanted[warp_in_block()];
    const u32 count = list_wanted(wanted), first_row = job.first_row + first;
    if (!count) return;
    // Lane `i` finds the page of operand `i` once. Most rows of the tile then need no search.
    u32 own_extent = 0;
    if (lane_id() < job.operand_count) {
      const Column& column = job.operands[lane_id()].column;
      own_extent = find_extent(column.extents, column.extent_count, first_row + wanted[0]);
    }
    const Instruction *const start = job.instructions, *const end = start + job.instruction_count;
    const i64* const constants = job.constants;
    bool gave_up = false;
    for (u32 base = 0; base < count; base += WARP) {
      const u32 row = base + lane_id() < count ? wanted[base + lane_id()] : TILE_ROWS;
      // One bit for each register.
      u32 nulls = 0;
      auto word_of = [&](u32 argument) -> Word {
        if (argument < REGISTERS) {
          return {registers[argument][threadIdx.x], (nulls >> argument & 1) != 0};
        }
        if (argument < FIRST_CONSTANT) return {0, argument == NULL_WORD};
        return {constants[argument - FIRST_CONSTANT], false};
      };
      bool gives_up = false;
      for (const Instruction* next = start; next != end; next++) {
        const Instruction instruction = *next;
        if (instruction.operation == Operation::YIELD) {
          gives_up |= yield(instruction.b, word_of(instruction.a), row);
          continue;
        }
        Word result{0, true};
        if (instruction.operation == Operation::READ) {
          const Operand& operand = job.operands[instruction.b];
          const u32 extent = __shfl_sync(ALL_LANES, own_extent, instruction.b % WARP);
          Cursor cursor{operand.column, status};
          if (instruction.b < WARP) cursor.extent = operand.column.extents[extent];
          if (row < TILE_ROWS) result = read_operand(operand, cursor, first_row + row, gives_up);
        } else {
          const Word a = word_of(instruction.a), b = word_of(instruction.b);
          result = apply(instruction.operation, a, b, word_of(instruction.c), gives_up);
        }
        registers[instruction.to][threadIdx.x] = result.bits;
        nulls = (nulls & ~(1u << instruction.to)) | (u32)result.is_null << instruction.to;
      }
      gave_up |= gives_up && row < TILE_ROWS;
    }
    if (__any_sync(ALL_LANES, gave_up) && lane_id() == 0) atomicOr(job.gave_up, 1u);
  }
};
