// What the decoding kernels share: their argument, their faults, and warp and block scans.
#pragma once

#include "common.cuh"

constexpr u32 BLOCK = 128;
constexpr u32 BLOCK_WARPS = BLOCK / WARP;

// In the order of `FAULTS` in src/decode/gpu/queue.rs.
enum Cause : u32 {
  TRUNCATED = 0x100,
  BAD_CODE,
  BAD_LEVEL,
  BAD_UTF8,
  BAD_DECIMAL,
  INT96_OVERFLOW,
  BAD_WIDTH,
  BAD_DELTA,
  BAD_LENGTH,
  BAD_ROWS,
};

// One error word for each launch of a call. A launch writes its own and reads only earlier ones,
// so all its threads agree on whether to run, and none reads what a failed stage left unwritten.
struct Status {
  u64* words;
  u32 stage;

  DEVICE bool failed_before() const {
    return __any_sync(ALL_LANES, lane_id() < stage && words[lane_id()] != ~0ull);
  }
  DEVICE void fail(u32 page, u32 cause) const { report(words + stage, page, cause); }
};

// The argument of every decoding kernel.
template <class Job> struct Launch {
  Job* jobs;
  u64* words;
  u32 count;
  u32 stage;

  DEVICE Status status() const { return {words, stage}; }

  // The job that owns a tile, for jobs that number their tiles in order.
  DEVICE const Job& owner(u32 tile) const {
    u32 low = 0, high = count;
    while (high - low > 1) {
      u32 middle = (low + high) / 2;
      if (jobs[middle].first_tile <= tile) low = middle;
      else high = middle;
    }
    return jobs[low];
  }
};
static_assert(sizeof(Launch<u8>) == 24);

// Declares a decoding kernel. Unless it is told how many blocks are enough for a multiprocessor,
// ptxas spills a few registers to fit one more.
#ifdef __CUDACC__
#define STAGE(name, Job) \
  extern "C" __global__ void __launch_bounds__(BLOCK, 6) name(const Launch<Job> args)
#else
#define STAGE(name, Job) KERNEL(name, BLOCK, Launch<Job>)
#endif

DEVICE u32 warp_in_block() { return threadIdx.x / WARP; }
DEVICE u32 warp_in_grid() { return blockIdx.x * BLOCK_WARPS + warp_in_block(); }

DEVICE u32 ceil_div(u32 value, u32 unit) { return (value + unit - 1) / unit; }
DEVICE u32 low_mask(u32 bits) { return bits >= 32 ? ~0u : (1u << bits) - 1; }
DEVICE bool bit_at(const u32* words, u32 index) { return words[index / 32] >> index % 32 & 1; }

struct Sum {
  template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Greatest {
  template <class T> DEVICE T operator()(T a, T b) const { return a > b ? a : b; }
};

// Combines the values of this lane and all below it.
template <class T, class Op = Sum> DEVICE T warp_scan(T value, Op op = {}) {
  for (u32 step = 1; step < WARP; step *= 2) {
    T below = __shfl_up_sync(ALL_LANES, value, step);
    if (lane_id() >= step) value = op(value, below);
  }
  return value;
}

template <class T> struct Scanned {
  T before, total;
};

// Combines the values of the threads before this one, and of all. It is also a barrier.
template <class T, class Op = Sum> DEVICE Scanned<T> block_scan(T value, Op op = {}) {
  __shared__ T totals[BLOCK_WARPS];
  T through = warp_scan(value, op);
  T below = __shfl_up_sync(ALL_LANES, through, 1);
  __syncthreads();
  if (lane_id() == WARP - 1) totals[warp_in_block()] = through;
  __syncthreads();
  Scanned<T> result{lane_id() ? below : T(0), 0};
  for (u32 warp = 0; warp < BLOCK_WARPS; warp++) {
    if (warp < warp_in_block()) result.before = op(result.before, totals[warp]);
    result.total = op(result.total, totals[warp]);
  }
  return result;
}
