// The GEMM's main loop for one chunk of k. The weight is the instruction's A operand and the tokens
// its B, so a batch is padded only to a multiple of 8.
//
// Both operands are rows of 128 bytes in shared memory, in the tensor copy's 128-byte swizzle.
#pragma once

#include "instructions.cuh"

namespace fiar {

constexpr int kChunkBytes = 128, kTileRows = 16, kTileTokens = 8;

// The scales of one chunk's products: one for each token, and one for each of a warp's row tiles.
struct ChunkScales {
  const float *tokens, *row_tiles;

  __device__ __forceinline__ float2 of(int row_tile, int token_tile) const {
    const float2 pair = reinterpret_cast<const float2*>(tokens)[token_tile * 4 + threadIdx.x % 4];
    return {pair.x * row_tiles[row_tile], pair.y * row_tiles[row_tile]};
  }
};

// mma.sync, which Hopper and Blackwell both have. FP8 goes through fp16, and is summed in fp32.
template <typename In, bool kScalesChunks_, int kTokenTiles_>
struct WarpTile {
  using Element = In;
  static constexpr bool kScalesChunks = kScalesChunks_, kIsFp8 = sizeof(In) == 1;
  static constexpr int kRowTiles = 2, kTokenTiles = kTokenTiles_, kWarpsTogether = 1;
  // Few enough to leave an all-reduce's blocks room on the SM.
  static constexpr int kRegisters = kTokenTiles < 8 ? 96 : kScalesChunks ? 168 : 128;
  static constexpr int kSteps = kIsFp8 ? 4 : 2;  // of mma, in half a chunk

  float sums[kRowTiles][kTokenTiles][4] = {};

  __device__ __forceinline__ void add_chunk(uint32_t weight, uint32_t x, ChunkScales scales) {
    const int lane = threadIdx.x % kLanes;
#pragma unroll(kTokenTiles < 4 ? 2 : 1)
    for (int half = 0; half < 2; ++half) {
      uint4 a[kRowTiles][kSteps];
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int row = r * kTileRows + lane % 16, column = half * 4 + i * 2 + lane / 16;
          const uint4 v = load_matrices(weight + row * kChunkBytes + (column ^ lane % 8) * 16);
          if constexpr (kIsFp8) {  // this permutes k, and x's alike
            const uint2 p = fp8_to_halves(v.x), q = fp8_to_halves(v.y);
            const uint2 s = fp8_to_halves(v.z), t = fp8_to_halves(v.w);
            a[r][2 * i] = {p.x, q.x, p.y, q.y}, a[r][2 * i + 1] = {s.x, t.x, s.y, t.y};
          } else {
            a[r][i] = v;
          }
        }
      }
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) {
        const int row = t * kTileTokens + lane % 8, column = half * 4 + lane / 8;
        const uint4 v = load_matrices(x + row * kChunkBytes + (column ^ lane % 8) * 16);
        uint2 b[4] = {{v.x, v.y}, {v.z, v.w}};
        if constexpr (kIsFp8) {
          b[0] = fp8_to_halves(v.x), b[1] = fp8_to_halves(v.y);
          b[2] = fp8_to_halves(v.z), b[3] = fp8_to_halves(v.w);
        }
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) {
          // With one token tile, a single chain of dependent mma would leave the tensor core idle.
          constexpr bool kStartsAtZero = kScalesChunks || kTokenTiles == 1;
          float products[4] = {};
#pragma unroll
          for (int step = 0; step < kSteps; ++step) {
            mma<In>(kStartsAtZero ? products : sums[r][t], a[r][step], b[step]);
          }
          const float2 scale = kScalesChunks ? scales.of(r, t) : float2{1, 1};
#pragma unroll
          for (int i = 0; kStartsAtZero && i < 4; ++i) {
            sums[r][t][i] = fmaf(products[i], i % 2 ? scale.y : scale.x, sums[r][t][i]);
          }
        }
      }
    }
  }
};

// Hopper's wgmma, for 16 tokens and more, where mma.sync cannot keep up with HBM on that chip. Four
// warps multiply together, and each is left with its sums as a WarpTile would be.
template <typename In, bool kScalesChunks_, int kTokenTiles_>
struct WarpgroupTile {
  using Element = In;
  static constexpr bool kScalesChunks = kScalesChunks_, kIsFp8 = sizeof(In) == 1;
  static constexpr int kRowTiles = 1, kTokenTiles = kTokenTiles_, kWarpsTogether = 4;
  static constexpr int kRegisters = kIsFp8 && kTokenTiles == 8 ? 112 : 80;
  using Sums = float[kTokenTiles][4];

  Sums sums[kRowTiles] = {};

  __device__ __forceinline__ void add_chunk(uint32_t weight, uint32_t x, ChunkScales scales) {
    // FP8's accumulator keeps fewer bits than fp32, so it holds no more than one chunk.
    Sums products;
    Sums& target = kIsFp8 ? products : sums[0];
    pin(sums[0]);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      multiply(target, descriptor(weight) + 2 * step, descriptor(x) + 2 * step, !kIsFp8 || step > 0);
    }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(target);
#pragma unroll
    for (int t = 0; kIsFp8 && t < kTokenTiles; ++t) {
      const float2 scale = kScalesChunks ? scales.of(0, t) : float2{1, 1};
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[0][t][i] = fmaf(products[t][i], i % 2 ? scale.y : scale.x, sums[0][t][i]);
    }
  }

 private:
#define FIAR_TILE(t) "+f"(d[t][0]), "+f"(d[t][1]), "+f"(d[t][2]), "+f"(d[t][3])
#define FIAR_SUMS_16 "%3, %4, %5, %6, %7, %8, %9, %10"
#define FIAR_SUMS_32 FIAR_SUMS_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define FIAR_SUMS_64 FIAR_SUMS_32 ", %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34"
#define FIAR_WGMMA(n, kind, transposes, ...)                                                    \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %0, 0; wgmma.mma_async.sync.aligned.m64n" #n \
               kind " {" FIAR_SUMS_##n "}, %1, %2, adds, 1, 1" transposes "; }"                 \
               : "+r"(adds), "+l"(a), "+l"(b), __VA_ARGS__)
#define FIAR_ANY_WGMMA(n, ...)                                                                  \
  if constexpr (kIsFp8) FIAR_WGMMA(n, "k32.f32.e4m3.e4m3", "", __VA_ARGS__);                    \
  else if constexpr (std::is_same_v<In, __half>) FIAR_WGMMA(n, "k16.f32.f16.f16", ", 0, 0", __VA_ARGS__); \
  else FIAR_WGMMA(n, "k16.f32.bf16.bf16", ", 0, 0", __VA_ARGS__)

  static __device__ __forceinline__ void multiply(Sums& d, uint64_t a, uint64_t b, int adds) {
    if constexpr (kTokenTiles == 2) {
      FIAR_ANY_WGMMA(16, FIAR_TILE(0), FIAR_TILE(1));
    } else if constexpr (kTokenTiles == 4) {
      FIAR_ANY_WGMMA(32, FIAR_TILE(0), FIAR_TILE(1), FIAR_TILE(2), FIAR_TILE(3));
    } else {
      FIAR_ANY_WGMMA(64, FIAR_TILE(0), FIAR_TILE(1), FIAR_TILE(2), FIAR_TILE(3), FIAR_TILE(4),
                     FIAR_TILE(5), FIAR_TILE(6), FIAR_TILE(7));
    }
  }

  // Keeps the compiler from moving these registers' uses across an asynchronous wgmma.
  static __device__ __forceinline__ void pin(Sums& d) {
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) asm volatile("" : FIAR_TILE(t)::"memory");
  }

  // In units of 16 bytes: the start, 8 rows every 1024 bytes, and the 128-byte swizzle.
  static __device__ __forceinline__ uint64_t descriptor(uint32_t address) {
    return address / 16 % (1 << 14) | 1 << 16 | uint64_t{1024 / 16} << 32 | uint64_t{1} << 62;
  }
};

}  // namespace fiar
