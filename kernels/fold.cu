// Folds the results of calculations into one table of slots, which is the output of them all.
//
// Atomics on one address run one after another, so rows are combined on their way to the table:
//
//   lanes of a warp that have the same slot ─▶ the block's own table, if it fits ─▶ the table
//                  by shuffles                        in shared memory
#include "interpreter.cuh"

// With this much, six blocks still fit the shared memory of an H100's multiprocessor.
constexpr u32 BLOCK_TABLE_BYTES = 12 << 10;

enum class Kind : u32 { COUNT, SUM, FLOAT_SUM, MIN, MAX };

// Where a measure's arrays are, in bytes from the start of the cells. Each has an item a slot.
struct Measure {
  // A sum is its word, which is signed, plus 2^64 times its carries. So only a sum that has left
  // the range of a word has any carries.
  u32 words, carries, nulls;
  // Two `u64`: how many bytes of the carries and of the nulls are worth downloading. Each stays
  // zero while its array does.
  u32 lens;
  Kind kind;
};
static_assert(sizeof(Measure) == 20);

// Every array starts as zeros, which stand for no rows.
struct Table {
  u8* cells;
  const Measure* measures;
  // `bytes` is a multiple of 16, and `rows` is where the counts of rows are.
  u32 bytes, rows, slots, measure_count;
};
static_assert(sizeof(Table) == 32);

// One measure of some rows of one slot.
struct Part {
  i64 word;
  i32 carries;
  u32 nulls;
};

// A row's word as the table keeps it. For MIN and MAX that is an unsigned number which is greater
// the better the word is, so that zero can stand for no rows there too.
DEVICE i64 kept_form(Kind kind, Word word) {
  if (word.is_null) return 0;
  return word.bits ^ (kind == Kind::MIN ? GREATEST_WORD : kind == Kind::MAX ? LEAST_WORD : 0);
}

DEVICE void note_used(u64* len, u32 slots) {
  if (!*(volatile u64*)len) atomicMax(len, slots * 4ull);
}

DEVICE void add_part(u8* cells, u32 slots, const Measure measure, u32 slot, Part part) {
  u64 *word = (u64*)(cells + measure.words) + slot, *lens = (u64*)(cells + measure.lens);
  if (measure.kind == Kind::SUM) {
    part.carries += add_carrying(atomicAdd(word, (u64)part.word), part.word).carry;
  } else if (measure.kind == Kind::FLOAT_SUM) {
    atomicAdd((double*)word, __longlong_as_double(part.word));
  } else if (measure.kind != Kind::COUNT) {
    atomicMax(word, (u64)part.word);
  }
  if (part.carries) {
    atomicAdd((i32*)(cells + measure.carries) + slot, part.carries);
    note_used(lens, slots);
  }
  if (part.nulls) {
    atomicAdd((u32*)(cells + measure.nulls) + slot, part.nulls);
    note_used(lens + 1, slots);
  }
}

DEVICE Part part_in(const u8* cells, const Measure measure, u32 slot) {
  return {measure.kind == Kind::COUNT ? 0 : ((const i64*)(cells + measure.words))[slot],
          measure.kind == Kind::SUM ? ((const i32*)(cells + measure.carries))[slot] : 0,
          ((const u32*)(cells + measure.nulls))[slot]};
}

// The lanes of the warp whose rows have the same slot as this lane's. The lowest is their leader.
//
// They are combined in rounds. In the first each lane takes in the next peer above it, then the
// second above, then the fourth, until the leader has taken in all.
struct Peers {
  // None for a lane that has no slot.
  u32 lanes = 0;
  // Five bits a round: the lane to take in, or this lane if none is left.
  u32 partners = 0;
  // The same in all lanes. It is zero if no two share a slot.
  u32 rounds = 0;

  static DEVICE Peers find(u32 slot, bool has_slot) {
    const u32 lane = lane_id(), same = __match_any_sync(ALL_LANES, has_slot ? slot : ~0u);
    Peers peers{has_slot ? same : 0};
    const u32 above = peers.lanes & ~low_mask(lane + 1);
    u32 partner = above ? __ffs(above) - 1 : lane;
    while (__any_sync(ALL_LANES, partner != lane)) {
      peers.partners |= partner << 5 * peers.rounds++;
      const u32 further = __shfl_sync(ALL_LANES, partner, partner);
      partner = further == partner ? lane : further;
    }
    return peers;
  }

  DEVICE bool is_leader() const { return (lanes & -lanes) == 1u << lane_id(); }

  // Gives the leader the measure of all the peers' words.
  DEVICE Part combine(Kind kind, Word own) const {
    const u32 nulls = __popc(__ballot_sync(ALL_LANES, own.is_null) & lanes);
    Part part{kept_form(kind, own), 0, nulls};
    if (kind == Kind::COUNT) return part;
    for (u32 round = 0; round < rounds; round++) {
      const u32 partner = partners >> 5 * round & 31;
      const i64 word = __shfl_sync(ALL_LANES, part.word, partner);
      const i32 carries = kind == Kind::SUM ? __shfl_sync(ALL_LANES, part.carries, partner) : 0;
      if (partner == lane_id()) continue;
      if (kind == Kind::SUM) {
        const Carried added = add_carrying(part.word, word);
        part.word = added.sum;
        part.carries += carries + added.carry;
      } else if (kind == Kind::FLOAT_SUM) {
        const double sum = __dadd_rn(__longlong_as_double(part.word), __longlong_as_double(word));
        part.word = __double_as_longlong(sum);
      } else {
        part.word = max((u64)part.word, (u64)word);
      }
    }
    return part;
  }
};

// Adds the slots that have rows in a block's own `cells` to the table.
DEVICE void add_block(const Table& table, const u8* cells) {
  const u32 slots = table.slots;
  for (u32 item = threadIdx.x; item < slots * (table.measure_count + 1); item += BLOCK) {
    const u32 slot = item % slots, index = item / slots;
    const u32 rows = ((const u32*)(cells + table.rows))[slot];
    if (!rows) continue;
    if (index == table.measure_count) {
      atomicAdd((u32*)(table.cells + table.rows) + slot, rows);
    } else {
      const Measure measure = table.measures[index];
      add_part(table.cells, slots, measure, slot, part_in(cells, measure, slot));
    }
  }
}

// Zeroes the one table. Its threads take 16 bytes each, in turns.
STAGE(fold_clear, Table) {
  const Table& table = args.jobs[0];
  for (u32 unit = blockIdx.x * BLOCK + threadIdx.x; unit < table.bytes / 16;
       unit += gridDim.x * BLOCK) {
    ((uint4*)table.cells)[unit] = make_uint4(0, 0, 0, 0);
  }
}

// A calculation's first result is the row's slot, and the others are its words for the measures.
STAGE(fold_rows, Calculation) {
  __shared__ u64 block_words[BLOCK_TABLE_BYTES / 8];
  if (args.status().failed_before()) return;
  const Table& table = *(const Table*)args.jobs[0].output;
  u8* const block_cells = (u8*)block_words;
  const bool is_small = table.bytes <= BLOCK_TABLE_BYTES;
  if (is_small) {
    for (u32 word = threadIdx.x; word < table.bytes / 8; word += BLOCK) block_words[word] = 0;
    __syncthreads();
  }
  Peers peers;
  u32 slot = 0;
  // The two tables are named in branches of their own, so that the compiler knows which memory
  // each atomic is for.
  Tile(args).calculate(args.status(), [&](u32 position, Word word, u32 row) {
    if (position == 0) {
      const bool has_slot = row < TILE_ROWS && !word.is_null && (u64)word.bits < table.slots;
      slot = has_slot ? word.bits : 0;
      peers = Peers::find(slot, has_slot);
      if (peers.is_leader()) {
        const u32 rows = __popc(peers.lanes);
        if (is_small) atomicAdd((u32*)(block_cells + table.rows) + slot, rows);
        else atomicAdd((u32*)(table.cells + table.rows) + slot, rows);
      }
      return !has_slot;
    }
    const Measure measure = table.measures[position - 1];
    const Part part = peers.combine(measure.kind, word);
    if (peers.is_leader()) {
      if (is_small) add_part(block_cells, table.slots, measure, slot, part);
      else add_part(table.cells, table.slots, measure, slot, part);
    }
    return false;
  });
  if (is_small) {
    __syncthreads();
    add_block(table, block_cells);
  }
}
