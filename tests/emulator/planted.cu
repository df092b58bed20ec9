// Kernels for the emulator's own tests. Each is correct until `bug` is set.
#include "common.cuh"

constexpr u32 THREADS = 64;

struct Args {
  const u32* in;
  u32* out;
  u32 count;
  u32 bug;
};
static_assert(sizeof(Args) == 24);

DEVICE u32 index() { return blockIdx.x * THREADS + threadIdx.x; }

// Unless it says otherwise, a kernel copies `in` to `out`.

KERNEL(planted_overrun, THREADS, Args) {
  u32 i = index();
  if (i < args.count) args.out[i] = args.in[i];
  if (args.bug && i == 0) args.out[args.count] = 0;
}

KERNEL(planted_shared_overrun, THREADS, Args) {
  __shared__ alignas(16) u32 first[THREADS], second[THREADS];
  u32* tile = args.count % 2 ? first : second;
  u32* other = args.count % 2 ? second : first;
  other[threadIdx.x] = 0;
  tile[threadIdx.x + args.bug] = args.in[index()];
  __syncthreads();
  args.out[index()] = tile[threadIdx.x] + other[threadIdx.x];
}

KERNEL(planted_warp_race, THREADS, Args) {
  __shared__ u32 tile[THREADS];
  tile[threadIdx.x] = 0;
  __syncthreads();
  tile[threadIdx.x ^ 1] = args.in[index() ^ 1];
  if (!args.bug) __syncwarp();
  args.out[index()] = tile[threadIdx.x];
}

// Lanes meet in pairs, and the bug reads from outside the pair.
KERNEL(planted_partial_warp_race, THREADS, Args) {
  __shared__ u32 tile[THREADS];
  tile[threadIdx.x] = 0;
  __syncthreads();
  u32 flip = args.bug ? 2 : 1;
  tile[threadIdx.x ^ flip] = args.in[index() ^ flip];
  __syncwarp(3u << (lane_id() & ~1u));
  args.out[index()] = tile[threadIdx.x];
}

KERNEL(planted_block_race, THREADS, Args) {
  __shared__ u32 tile[THREADS];
  tile[threadIdx.x] = 0;
  __syncthreads();
  tile[threadIdx.x ^ WARP] = args.in[index() ^ WARP];
  if (args.bug) __syncwarp();
  else __syncthreads();
  args.out[index()] = tile[threadIdx.x];
}

KERNEL(planted_grid_race, THREADS, Args) {
  args.out[args.bug ? threadIdx.x : index()] = args.in[index()];
}

KERNEL(planted_uninitialised, THREADS, Args) {
  u32 i = index();
  if (!args.bug) args.out[i] = 0;
  atomicAdd(args.out + i, args.in[i]);
}

// Only the first block fills the tile, so the others find what it left or nothing at all.
KERNEL(planted_shared_uninitialised, THREADS, Args) {
  __shared__ u32 tile[THREADS];
  if (!args.bug || blockIdx.x == 0) tile[threadIdx.x] = args.in[index()];
  __syncthreads();
  args.out[index()] = tile[threadIdx.x];
}

KERNEL(planted_misaligned, THREADS, Args) {
  u32 i = index();
  if (i >= args.count / 4) return;
  const u32* from = args.in + 4 * i + (i == 0 ? 2 * args.bug : 0);
  reinterpret_cast<uint4*>(args.out)[i] = *reinterpret_cast<const uint4*>(from);
}

KERNEL(planted_divergent_barrier, THREADS, Args) {
  if (args.bug && threadIdx.x < WARP) {
    __syncthreads();
  } else {
    __syncthreads();
  }
  args.out[index()] = args.in[index()];
}

KERNEL(planted_divergent_shuffle, THREADS, Args) {
  u32 value = args.in[index()];
  if (!args.bug || lane_id() < 16) value = __shfl_sync(ALL_LANES, value, lane_id());
  __syncthreads();
  args.out[index()] = value;
}

KERNEL(planted_shift, THREADS, Args) {
  args.out[index()] = args.in[index()] >> 32 * args.bug;
}

// The first thread waits for a flag that its own block raises, or that none ever does.
KERNEL(planted_wait, THREADS, Args) {
  __shared__ u32 flag;
  if (threadIdx.x == 0) flag = 0;
  __syncthreads();
  if (threadIdx.x == THREADS - 1 && !args.bug) atomicExch(&flag, 1);
  while (threadIdx.x == 0 && !atomicAdd(&flag, 0)) {
  }
  args.out[index()] = args.in[index()];
}

// The last block to finish reads what the others wrote. `in[0]` starts at 1 and counts them.
KERNEL(planted_fence, THREADS, Args) {
  __shared__ bool last;
  u32 i = index();
  if (i) args.out[i] = args.in[i];
  if (!args.bug) __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) last = atomicAdd(const_cast<u32*>(args.in), 1) == gridDim.x;
  __syncthreads();
  if (last && threadIdx.x == 0) args.out[0] = args.out[1] < args.out[args.count - 1];
}

// With the bug, one lane of each warp does the whole warp's work.
KERNEL(planted_serial, THREADS, Args) {
  u32 i = index();
  if (!args.bug) {
    args.out[i] = args.in[i];
  } else if (lane_id() == 0) {
    for (u32 j = i; j < i + WARP; j++) args.out[j] = args.in[j];
  }
}

// `in` holds the address of the data.
KERNEL(planted_indirect, THREADS, Args) {
  const u32* data = *reinterpret_cast<const u32* const*>(args.in);
  args.out[index()] = data[index()];
}

// Writes the block's threads in the order they ran.
KERNEL(planted_order, THREADS, Args) {
  __shared__ u32 next;
  if (threadIdx.x == 0) next = 0;
  __syncthreads();
  args.out[blockIdx.x * THREADS + atomicAdd(&next, 1)] = index();
}

__constant__ u8 PRIMES[] = {2, 3, 5, 7};

// Copies, and adds the line of an intrinsic that disagrees with its definition in CUDA.
KERNEL(planted_intrinsics, THREADS, Args) {
  u32 lane = lane_id(), wrong = 0;
#define EXPECT(condition) wrong = (condition) ? wrong : __LINE__
  EXPECT(__shfl_sync(ALL_LANES, lane, 37) == 5);
  EXPECT(__shfl_sync(ALL_LANES, (u64)lane << 40, 1, 8) == (u64)(lane / 8 * 8 + 1) << 40);
  EXPECT(__shfl_up_sync(ALL_LANES, lane, 3) == (lane < 3 ? lane : lane - 3));
  EXPECT(__shfl_down_sync(ALL_LANES, lane, 3, 16) == (lane % 16 > 12 ? lane : lane + 3));
  EXPECT(__shfl_xor_sync(ALL_LANES, -(i32)lane, 5) == -(i32)(lane ^ 5));
  EXPECT(__ballot_sync(ALL_LANES, lane & 2) == 0xccccccccu);
  EXPECT(__ballot_sync(lane < 16 ? 0xffffu : 0xffff0000u, lane % 16 == 1) == 2u << (lane & 16));
  EXPECT(__any_sync(ALL_LANES, lane == 9) && !__all_sync(ALL_LANES, lane != 9));
  EXPECT(__match_any_sync(ALL_LANES, lane / 4) == 0xfu << lane / 4 * 4);
  EXPECT(__syncthreads_count(lane < 3) == 6);
  EXPECT(__syncthreads_or(threadIdx.x == 40) && !__syncthreads_and(threadIdx.x != 40));
  EXPECT(__clz(0) == 32 && __clz(1) == 31 && __clzll(1) == 63 && __ffs(0) == 0 && __ffs(8) == 4);
  EXPECT(__brev(0x12345678) == 0x1e6a2c48 && __brevll(3) == 3ull << 62);
  EXPECT(__byte_perm(0x33221100, 0x77665544, 0x0527) == 0x00552277);
  EXPECT(__funnelshift_r(0x11223344, 0x55667788, 40) == 0x88112233);
  EXPECT(__funnelshift_l(0x11223344, 0x55667788, 8) == 0x66778811);
  EXPECT(__funnelshift_rc(1, 2, 40) == 2 && __funnelshift_lc(1, 2, 40) == 1);
  EXPECT(__umulhi(0x80000000u, 6) == 3 && min(-1, 2) == -1 && max(1u, ~0u) == ~0u);
  EXPECT(210 % PRIMES[lane % 4] == 0);
  args.out[index()] = __ldg(args.in + index()) + wrong;
}
