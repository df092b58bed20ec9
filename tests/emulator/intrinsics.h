// The CUDA dialect in plain C++. The build puts this ahead of each kernel source. Like NVRTC it
// brings in no standard header.
#pragma once

#include "abi.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((void)0)
// `restrict` promises nothing about other threads, whose writes look to g++ like a callee's.
#define __restrict__
// Blocks run one at a time, so a static can serve them all. No variable exceeds 48 KiB, so this
// alignment leaves a gap after each in which an overrun lands.
#define __shared__ __attribute__((aligned(65536))) static
// CUDA allows alignas after __shared__, but g++ does not allow it after `static`.
#define alignas(...) __attribute__((aligned(emu::alignment<__VA_ARGS__>())))

#define EMU_INLINE static inline __attribute__((always_inline))

using size_t = decltype(sizeof 0);

namespace emu {
template <size_t bytes> constexpr size_t alignment() { return bytes; }
template <class T> constexpr size_t alignment() { return alignof(T); }
}  // namespace emu

// Constant as far as any one thread can see, which also spares them the access checks.
EMU_EXPORT const emu::Dim3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

// Vectors

#define EMU_VECTOR2(name, T)                       \
  struct alignas(2 * sizeof(T)) name { T x, y; };  \
  EMU_INLINE name make_##name(T x, T y) { return {x, y}; }
#define EMU_VECTOR4(name, T)                             \
  struct alignas(4 * sizeof(T)) name { T x, y, z, w; };  \
  EMU_INLINE name make_##name(T x, T y, T z, T w) { return {x, y, z, w}; }
EMU_VECTOR2(int2, int)
EMU_VECTOR2(uint2, unsigned)
EMU_VECTOR2(ushort2, unsigned short)
EMU_VECTOR2(longlong2, long long)
EMU_VECTOR2(ulonglong2, unsigned long long)
EMU_VECTOR4(int4, int)
EMU_VECTOR4(uint4, unsigned)
EMU_VECTOR4(uchar4, unsigned char)
EMU_VECTOR4(ushort4, unsigned short)

namespace emu {

using ull = unsigned long long;

// Keeps a parameter out of template deduction, so that it converts as for CUDA's overloads.
template <class T> struct Identity { using type = T; };
template <class T> using Same = typename Identity<T>::type;

template <class To, class From> EMU_INLINE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T> EMU_INLINE ull to_bits(T value) {
  if constexpr (sizeof(T) == 8) return bit_cast<ull>(value);
  else return bit_cast<unsigned>(value);
}

template <class T> EMU_INLINE T shuffle(unsigned mask, T value, unsigned source_lane) {
  ull bits = emuWarpOp(WarpOp::Shuffle, mask, to_bits(value), source_lane);
  if constexpr (sizeof(T) == 8) return bit_cast<T>(bits);
  else return bit_cast<T>(unsigned(bits));
}

EMU_INLINE unsigned lane() { return threadIdx.x % 32; }

// Without noipa, g++ may move the store into a caller, where it would be checked as a plain one.
template <class T>
static __attribute__((noipa, no_sanitize("thread", "undefined"))) void store(T* address, T value) {
  *address = value;
}

template <class T, class Update> EMU_INLINE T atomic(T* address, Update update) {
  static_assert(sizeof(T) >= 4 && T(0.5) == 0, "atomics take integers of 32 or 64 bits");
  T old = emuAtomic(address, sizeof(T));
  store<T>(address, update(old));
  return old;
}

template <class Args, void (*kernel)(Args)> static void enter(const void* args) {
  kernel(*static_cast<const Args*>(args));
}

}  // namespace emu

// Barriers and fences

EMU_INLINE void __syncthreads(unsigned line = __builtin_LINE()) { emuBarrier(line, false); }
EMU_INLINE int __syncthreads_count(int vote, unsigned line = __builtin_LINE()) {
  emuBarrier(line, vote);
  return emuBarrierVotes();
}
EMU_INLINE int __syncthreads_or(int vote, unsigned line = __builtin_LINE()) {
  return __syncthreads_count(vote, line) != 0;
}
EMU_INLINE int __syncthreads_and(int vote, unsigned line = __builtin_LINE()) {
  return __syncthreads_count(!vote, line) == 0;
}
EMU_INLINE void __syncwarp(unsigned mask = ~0u) { emuWarpOp(emu::WarpOp::Sync, mask, 0, 0); }
EMU_INLINE void __threadfence() { emuFence(); }
EMU_INLINE void __threadfence_block() { emuFence(); }
EMU_INLINE void __threadfence_system() { emuFence(); }

// Votes and shuffles. Unary plus widens a small integer, as CUDA's overloads do.

EMU_INLINE unsigned __ballot_sync(unsigned mask, int vote) {
  return emuWarpOp(emu::WarpOp::Ballot, mask, vote != 0, 0);
}
EMU_INLINE int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
EMU_INLINE int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
template <class T> EMU_INLINE unsigned __match_any_sync(unsigned mask, T value) {
  return emuWarpOp(emu::WarpOp::MatchAny, mask, emu::to_bits(+value), 0);
}

template <class T> EMU_INLINE auto __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return emu::shuffle(mask, +value, (emu::lane() & -width) | (source & (width - 1)));
}
template <class T>
EMU_INLINE auto __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  unsigned lane = emu::lane(), step = delta % 32;
  return emu::shuffle(mask, +value, lane % width >= step ? lane - step : lane);
}
template <class T>
EMU_INLINE auto __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  unsigned lane = emu::lane(), step = delta % 32;
  return emu::shuffle(mask, +value, lane % width + step < unsigned(width) ? lane + step : lane);
}
template <class T>
EMU_INLINE auto __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  unsigned lane = emu::lane(), source = lane ^ (flip & 31);
  return emu::shuffle(mask, +value, source <= (lane | (width - 1)) ? source : lane);
}

// Atomics

#define EMU_ATOMIC(name, result)                                        \
  template <class T> EMU_INLINE T name(T* address, emu::Same<T> value) { \
    return emu::atomic(address, [=]([[maybe_unused]] T old) { return T(result); }); \
  }
EMU_ATOMIC(atomicAdd, emu::ull(old) + emu::ull(value))
EMU_ATOMIC(atomicSub, emu::ull(old) - emu::ull(value))
EMU_ATOMIC(atomicExch, value)
EMU_ATOMIC(atomicMin, value < old ? value : old)
EMU_ATOMIC(atomicMax, value > old ? value : old)
EMU_ATOMIC(atomicAnd, old & value)
EMU_ATOMIC(atomicOr, old | value)
EMU_ATOMIC(atomicXor, old ^ value)
EMU_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
EMU_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
template <class T> EMU_INLINE T atomicCAS(T* address, emu::Same<T> expected, emu::Same<T> value) {
  return emu::atomic(address, [=](T old) { return old == expected ? value : old; });
}
EMU_INLINE double atomicAdd(double* address, double value) {
  auto add = [=](emu::ull old) { return emu::to_bits(emu::bit_cast<double>(old) + value); };
  return emu::bit_cast<double>(emu::atomic(reinterpret_cast<emu::ull*>(address), add));
}

// Bits and arithmetic

EMU_INLINE int __popc(unsigned x) { return __builtin_popcount(x); }
EMU_INLINE int __popcll(emu::ull x) { return __builtin_popcountll(x); }
EMU_INLINE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
EMU_INLINE int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
EMU_INLINE int __ffs(int x) { return __builtin_ffs(x); }
EMU_INLINE int __ffsll(long long x) { return __builtin_ffsll(x); }
EMU_INLINE unsigned __brev(unsigned x) {
  x = (x & 0x55555555) << 1 | (x >> 1 & 0x55555555);
  x = (x & 0x33333333) << 2 | (x >> 2 & 0x33333333);
  x = (x & 0x0f0f0f0f) << 4 | (x >> 4 & 0x0f0f0f0f);
  return __builtin_bswap32(x);
}
EMU_INLINE emu::ull __brevll(emu::ull x) { return emu::ull(__brev(x)) << 32 | __brev(x >> 32); }
EMU_INLINE unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  emu::ull bytes = emu::ull(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
EMU_INLINE unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (emu::ull(high) << 32 | low) << (shift < 32 ? shift : 32) >> 32;
}
EMU_INLINE unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
  return (emu::ull(high) << 32 | low) >> (shift < 32 ? shift : 32);
}
EMU_INLINE unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_lc(low, high, shift % 32);
}
EMU_INLINE unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_rc(low, high, shift % 32);
}
EMU_INLINE unsigned __umulhi(unsigned a, unsigned b) { return emu::ull(a) * b >> 32; }
EMU_INLINE emu::ull __umul64hi(emu::ull a, emu::ull b) { return (unsigned __int128)a * b >> 64; }
EMU_INLINE long long __mul64hi(long long a, long long b) { return (__int128)a * b >> 64; }

// The build turns contraction off, so each of these rounds once.
EMU_INLINE double __dadd_rn(double a, double b) { return a + b; }
EMU_INLINE double __dsub_rn(double a, double b) { return a - b; }
EMU_INLINE double __dmul_rn(double a, double b) { return a * b; }
EMU_INLINE double __ddiv_rn(double a, double b) { return a / b; }
#define fmod __builtin_fmod

// Mixed signedness compares as unsigned, in CUDA as here.
template <class A, class B> EMU_INLINE auto min(A a, B b) {
  decltype(a + b) x = a, y = b;
  return y < x ? y : x;
}
template <class A, class B> EMU_INLINE auto max(A a, B b) {
  decltype(a + b) x = a, y = b;
  return y > x ? y : x;
}

EMU_INLINE float __int_as_float(int x) { return emu::bit_cast<float>(x); }
EMU_INLINE float __uint_as_float(unsigned x) { return emu::bit_cast<float>(x); }
EMU_INLINE int __float_as_int(float x) { return emu::bit_cast<int>(x); }
EMU_INLINE unsigned __float_as_uint(float x) { return emu::bit_cast<unsigned>(x); }
EMU_INLINE double __longlong_as_double(long long x) { return emu::bit_cast<double>(x); }
EMU_INLINE long long __double_as_longlong(double x) { return emu::bit_cast<long long>(x); }

// Memory

template <class T> EMU_INLINE T __ldg(const T* address) { return *address; }

EMU_INLINE void* memcpy(void* to, const void* from, size_t size) {
  if (EMU_CHECKS) emuRange(from, size, false), emuRange(to, size, true);
  return __builtin_memcpy(to, from, size);
}
EMU_INLINE void* memset(void* to, int byte, size_t size) {
  if (EMU_CHECKS) emuRange(to, size, true);
  return __builtin_memset(to, byte, size);
}

// The kernels' own header comes in here, once, so that its KERNEL can be replaced by one that
// also says how to call the kernel.
#include "common.cuh"
#undef KERNEL
#define KERNEL(name, threads, Args)                                                          \
  static void name(Args);                                                                    \
  EMU_EXPORT const emu::Entry emu_kernel_##name{emu::enter<Args, name>, sizeof(Args), threads}; \
  static void name(const Args args)
