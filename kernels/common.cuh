// Types and conventions that every kernel shares. No CUDA header is needed: the sources
// compile under NVRTC, nvcc and the test emulator alike.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

// Declares an entry point. It takes one struct by value, as `args`, whose Rust twin is
// `#[repr(C)]`; both sides assert its size.
#define KERNEL(name, threads, Args) \
  extern "C" __global__ void __launch_bounds__(threads) name(const Args args)

#define DEVICE __device__ __forceinline__

// A pass has one error word, all ones while nothing is wrong. The lowest report wins, so the
// message does not depend on scheduling. `page` is the host's label for the page at fault.
// Causes below 0x100 are the codecs'.
DEVICE void report(u64* error, u32 page, u32 cause) { atomicMin(error, (u64)page << 32 | cause); }

DEVICE u32 lane_id() { return threadIdx.x % WARP; }
