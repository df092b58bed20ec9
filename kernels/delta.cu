// The three DELTA encodings. One block a page, one thread for each 32 values.
//
// Integers are decoded to a PLAIN page. Byte arrays stay where they are and get offsets. Those of
// DELTA_BYTE_ARRAY are not put together either, since nothing bounds their total size: each gets a
// link to the value that holds the end of its prefix.
#include "page.cuh"

// Every miniblock is a whole number of these.
constexpr u32 GROUP = 32;

DEVICE u64 unzigzag(u64 value) { return value >> 1 ^ (0 - (value & 1)); }

// A DELTA_BINARY_PACKED stream. All threads follow the headers in step, which costs no more than
// if one did and spares them a barrier for each block.
struct Deltas {
  const u8* data;
  u32 len, at;
  u32 cause = 0;
  u32 count = 0, miniblocks = 0, groups = 0;
  // Where the current block's widths are, and what is left of it and of the miniblock.
  u32 widths = 0, miniblocks_left = 0, groups_left = 0;
  u32 width = 0;
  u64 least = 0;

  DEVICE u64 varint() {
    u64 value;
    if (!read_varint(data, len, at, value)) cause = TRUNCATED;
    return value;
  }

  // Returns the first value.
  DEVICE u64 read_header(u32 most) {
    u64 block = varint(), parts = varint(), total = varint(), first = unzigzag(varint());
    if (cause) return 0;
    if (!block || block >> 32 || !parts || parts > block || total > most ||
        (u32)block % (u32)parts || (u32)block / (u32)parts % GROUP) {
      cause = BAD_DELTA;
      return 0;
    }
    count = total;
    miniblocks = parts;
    groups = (u32)block / miniblocks / GROUP;
    return first;
  }

  // Moves over a group of which `used` values count, and returns where its bits are.
  DEVICE u32 next_group(u32 used) {
    if (!groups_left) {
      if (!miniblocks_left) {
        least = unzigzag(varint());
        if (miniblocks > len - at) cause = TRUNCATED;
        if (cause) return 0;
        widths = at;
        at += miniblocks;
        miniblocks_left = miniblocks;
      }
      width = data[widths++];
      if (width > 64) cause = BAD_WIDTH;
      miniblocks_left--;
      groups_left = groups;
    }
    groups_left--;
    u32 start = at;
    if (ceil_div(used * width, 8) > len - at) cause = TRUNCATED;
    at = min(at + width * (GROUP / 8), len);
    return start;
  }

  // Decodes at most `most` values and moves past the stream. Sums are 64 bits wide and cut when
  // stored, which is what 33-bit deltas of INT32 need.
  template <class T> DEVICE void decode(T* out, u32 most) {
    u64 last = read_header(most);
    if (cause || !count) return;
    if (threadIdx.x == 0) out[0] = last;
    for (u32 base = 1; base < count; base += BLOCK * GROUP) {
      u32 own_at = 0, own_width = 0, own_count = 0;
      u64 own_least = 0;
      for (u32 thread = 0; thread < BLOCK && base + thread * GROUP < count; thread++) {
        u32 used = min(count - base - thread * GROUP, GROUP);
        u32 start = next_group(used);
        if (cause) return;
        if (thread != threadIdx.x) continue;
        own_at = start, own_width = width, own_count = used, own_least = least;
      }
      auto delta = [&](u32 i) {
        return own_least + load_wide_bits(data + own_at, i * own_width, own_width);
      };
      u64 sum = 0;
      for (u32 i = 0; i < own_count; i++) sum += delta(i);
      Scanned<u64> sums = block_scan(sum);
      u64 value = last + sums.before;
      for (u32 i = 0; i < own_count; i++) out[base + threadIdx.x * GROUP + i] = value += delta(i);
      last += sums.total;
    }
    // The last miniblock is padded.
    at = min(at + (u64)groups_left * width * (GROUP / 8), (u64)len);
    groups_left = miniblocks_left = 0;
  }
};

// Replaces the `count` lengths after `offsets[0]` by their ends. Returns whether they fit `len`.
DEVICE bool sum_lengths(u32* offsets, u32 count, u32 len) {
  constexpr u32 EACH = 8;
  u64 total = 0;
  if (threadIdx.x == 0) offsets[0] = 0;
  for (u32 base = 0; base < count; base += BLOCK * EACH) {
    u32 first = base + threadIdx.x * EACH, end = min(first + EACH, count);
    u64 sum = 0;
    for (u32 i = first; i < end; i++) sum += offsets[i + 1];
    Scanned<u64> sums = block_scan(sum);
    u64 offset = total + sums.before;
    for (u32 i = first; i < end; i++) offsets[i + 1] = offset += offsets[i + 1];
    total += sums.total;
  }
  __syncthreads();
  return total <= len;
}

// Links each value by pointer jumping. Returns whether every prefix fits the value before it.
DEVICE bool link_prefixes(const Page& page, u32 count) {
  const u32 *offsets = page.offsets, *prefixes = page.prefixes();
  u32* parents = page.parents();
  for (u32 base = 0; base < count; base += BLOCK) {
    u32 i = base + threadIdx.x, prefix = i < count ? prefixes[i] : 0;
    bool fits = !prefix || (i && prefix <= (u64)prefixes[i - 1] + offsets[i] - offsets[i - 1]);
    if (__syncthreads_or(!fits)) return false;
    u32 parent = i - 1;
    bool jumped;
    do {
      if (i < count) parents[i] = parent;
      __syncthreads();
      jumped = prefix && prefixes[parent] >= prefix;
      if (jumped) parent = parents[parent];
    } while (__syncthreads_or(jumped));
  }
  return true;
}

DEVICE u32 decode_byte_arrays(const Page& page, Deltas& deltas) {
  const bool has_prefixes = page.encoding == DELTA_BYTES;
  u32 prefix_count = 0;
#pragma unroll 1
  for (u32 streams = has_prefixes ? 2 : 1; streams; streams--) {
    prefix_count = deltas.count;
    deltas.decode(streams == 2 ? page.prefixes() : page.offsets + 1, page.values);
    if (deltas.cause) return deltas.cause;
  }
  if (has_prefixes && prefix_count != deltas.count) return BAD_DELTA;
  __syncthreads();
  if (!sum_lengths(page.offsets, deltas.count, deltas.len - deltas.at)) return TRUNCATED;
  return has_prefixes && !link_prefixes(page, deltas.count) ? BAD_LENGTH : 0;
}

STAGE(delta_decode, Page) {
  if (args.status().failed_before()) return;
  Page& page = args.jobs[blockIdx.x];
  if (!page.present) return;
  Deltas deltas{page.data, page.len, 0};
  const bool integers = page.encoding == DELTA;
  if (!integers) deltas.cause = decode_byte_arrays(page, deltas);
  else if (page.width == 4) deltas.decode(page.offsets, page.values);
  else deltas.decode((u64*)page.offsets, page.values);
  __syncthreads();
  if (threadIdx.x) return;
  if (deltas.cause) return args.status().fail(page.label, deltas.cause);
  page.available = deltas.count;
  page.data = integers ? (const u8*)page.offsets : page.data + deltas.at;
}
