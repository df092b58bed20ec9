// Finds the tags of a Snappy stream, 1 KiB of input at a time.
//
// Each tag says where the next one starts, which is a serial chain. To shorten it, each lane takes
// a piece of the input and works out where a parse would leave that piece, for every byte at which
// it might enter. The chain then takes one step a piece, and the lanes read their tags in parallel.
#pragma once

#include "codec.cuh"

// A piece has as many bytes as a word has bits. A window has a piece for each lane.
constexpr u32 PIECE_BYTES = 32, WINDOW_BYTES = WARP * PIECE_BYTES;
// The most bytes that follow a tag's first, not counting literals.
constexpr u32 MAX_TRAILER = 4;
// A tag takes two bytes or more.
constexpr u32 MAX_WINDOW_TAGS = WINDOW_BYTES / 2;

// Stands for the size of a literal whose length is in its trailer. It is more than any other tag
// can reach from the start of its piece.
constexpr u32 LONG_LITERAL = 128;

// What a tag's first byte says.
struct Form {
  u32 packed;

  // `size` is the bytes that the tag takes, and `len` those that it makes. A trailer of `trailer`
  // bytes holds a long literal's length, or the bits of an offset below `high_offset`.
  static constexpr DEVICE Form of(u32 size, u32 len, u32 trailer, u32 high_offset) {
    return {len << 24 | size << 16 | high_offset << 8 | 8 * trailer};
  }

  DEVICE u32 len() const { return packed >> 24; }
  DEVICE u32 size() const { return packed >> 16 & 0xff; }
  DEVICE u32 trailer_bits() const { return packed & 0xff; }
  DEVICE u32 offset_above_trailer() const { return packed & 0xff00; }
};

constexpr DEVICE Form form_of(u32 byte) {
  // From this code on, a literal's length is in a trailer of 1 to 4 bytes.
  constexpr u32 FIRST_LONG_CODE = 60;
  u32 kind = byte % 4, code = byte / 4;
  if (kind == 1) return Form::of(2, code % 8 + 4, 1, code / 8);
  if (kind == 2) return Form::of(3, code + 1, 2, 0);
  if (kind == 3) return Form::of(5, code + 1, 4, 0);
  if (code < FIRST_LONG_CODE) return Form::of(code + 2, code + 1, 0, 0);
  return Form::of(LONG_LITERAL, 0, code - FIRST_LONG_CODE + 1, 0);
}

struct Forms {
  Form of_byte[256];
};

constexpr DEVICE Forms all_forms() {
  Forms forms = {};
  for (u32 byte = 0; byte < 256; byte++) forms.of_byte[byte] = form_of(byte);
  return forms;
}

__device__ const Forms FORMS = all_forms();

struct Tag {
  bool is_literal;
  // A literal's bytes end where the tag does, which may be past the end of a corrupt input.
  u32 end, len, offset;
};

struct TagsWork {
  Stage stage;
  Forms forms;
};

// Reads tags from one window at a time.
struct Tags {
  Input in;
  const Form* forms;

  DEVICE Tags(TagsWork& work, const Job& job)
      : in{work.stage, job.src, job.src_len}, forms(work.forms.of_byte) {
#pragma unroll
    for (u32 first = 0; first < 256; first += WARP) {
      work.forms.of_byte[first + lane_id()] = FORMS.of_byte[first + lane_id()];
    }
    __syncwarp();
  }

  DEVICE void hold(u32 window) { in.hold(window, WINDOW_BYTES + MAX_TRAILER); }

  // These two are one lane's, and read the tag at `at` in the window that is held.
  DEVICE Form form(u32 at) const { return forms[in.byte(at)]; }

  DEVICE Tag read(u32 at) const {
    Form form = this->form(at);
    u32 trailer = in.word(at + 1) & __funnelshift_lc(~0u, 0, form.trailer_bits());
    bool is_literal = in.byte(at) % 4 == 0;
    Tag tag = {is_literal, at + form.size(), form.len(), form.offset_above_trailer() | trailer};
    if (form.size() == LONG_LITERAL) {
      // Capping a length that is too long anyway keeps the end from wrapping.
      tag.len = min(trailer, in.len - at) + 1;
      tag.end = at + 1 + form.trailer_bits() / 8 + tag.len;
    }
    return tag;
  }
};

// For each byte of a window: where a parse from there leaves the piece, counted from the piece's
// start. If it comes to a long literal first, that literal's place plus LONG_LITERAL.
struct Exits {
  // A word of padding puts each lane's row in another bank.
  u8 rows[WARP][PIECE_BYTES + 4];
};

// Holds the window that starts at `window`, and finds its exits.
DEVICE void find_exits(Tags& tags, Exits& exits, u32 window) {
  tags.hold(window);
  u32 sizes[PIECE_BYTES];
#pragma unroll
  for (u32 at = 0; at < PIECE_BYTES; at += 4) {
    u32 word = tags.in.word(window + lane_id() * PIECE_BYTES + at);
#pragma unroll
    for (u32 i = 0; i < 4; i++) sizes[at + i] = tags.forms[word >> 8 * i & 0xff].size();
  }
  // Going backwards, the exit of the next tag is always known.
  u8* mine = exits.rows[lane_id()];
#pragma unroll
  for (i32 at = PIECE_BYTES - 1; at >= 0; at--) {
    u32 next = at + sizes[at];
    mine[at] = next < PIECE_BYTES ? mine[next] : next;
  }
  __syncwarp();
}

// Moves `at` on from piece to piece, to `stop` or beyond. Returns how far into a lane's piece it
// first was, which is PIECE_BYTES or more if it never was. A literal longer than `longest` is taken
// for a misreading, and the parse starts again from the byte after its tag.
DEVICE u32 follow_exits(const Tags& tags, const Exits& exits, u32 window, u32& at, u32 stop,
                        u32 longest) {
  u32 entry = PIECE_BYTES;
  while (at < stop) {
    u32 place = at - window, exit;
    do {
      entry = min(entry, place - lane_id() * PIECE_BYTES);
      exit = exits.rows[place / PIECE_BYTES][place % PIECE_BYTES];
      place = place / PIECE_BYTES * PIECE_BYTES + exit;
    } while (exit < LONG_LITERAL && place < stop - window);
    at = window + place;
    if (exit >= LONG_LITERAL) {
      Tag tag = tags.read(at - LONG_LITERAL);
      at = tag.len > longest ? at - LONG_LITERAL + 1 : tag.end;
    }
  }
  __syncwarp();
  return entry;
}

// Guesses the first tag at or after `start`, where a window other than the first starts. A parse
// from a wrong byte nearly always falls into step with the tags within the window before.
DEVICE u32 guess_tag(Tags& tags, Exits& exits, u32 start) {
  // Bytes that are not tags seldom read as a literal this short, and true ones are seldom longer.
  constexpr u32 PLAUSIBLE_LITERAL = 4096;
  u32 window = start - WINDOW_BYTES, at = window;
  find_exits(tags, exits, window);
  follow_exits(tags, exits, window, at, start, PLAUSIBLE_LITERAL);
  return at;
}

// The tags that start in one piece: a bit for the first byte of each, and the output they make.
struct alignas(8) Piece {
  u32 starts, made;
};

// Gives each lane its piece of the window at `window`. `at` is the first tag that does not start
// before the window, and becomes the first that starts after it, or the end of the last.
DEVICE Piece parse_window(Tags& tags, Exits& exits, u32 window, u32& at) {
  u32 stop = min(window + WINDOW_BYTES, tags.in.len);
  if (at >= stop) return {};
  find_exits(tags, exits, window);
  u32 piece_start = window + lane_id() * PIECE_BYTES;
  u32 mine = piece_start + follow_exits(tags, exits, window, at, stop, ~0u);

  Piece piece = {};
  for (stop = min(piece_start + PIECE_BYTES, stop); mine < stop;) {
    // First bytes are enough until a long literal, whose stand-in size ends this inner loop.
    Form form;
    do {
      form = tags.form(mine);
      piece.starts |= 1u << mine % PIECE_BYTES;
      piece.made += form.len();
      mine += form.size();
    } while (mine < stop);
    if (form.size() == LONG_LITERAL) {
      Tag tag = tags.read(mine - LONG_LITERAL);
      piece.made += tag.len;
      mine = tag.end;
    }
  }
  // The exits of the last piece take the zeros after the input for tags, so this corrects them.
  at = from_lane(mine, floor_log2(vote(piece.starts)));
  return piece;
}
