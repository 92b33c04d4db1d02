// out[m, n] = x[m, k] @ weight[n, k].T for a few tokens, at the speed at which HBM gives the weight.
//
// A cluster of gridDim.x blocks owns `rows` rows of the weight, and splits k. In each block, one warp
// streams the weight through a ring in shared memory, a second does the same for x, and the others
// multiply. The first need not wait for the previous kernel. So behind an all-reduce, the ring fills
// with weights while the sum crosses the wire.
//
// k is counted in chunks of 128 bytes. A stage of the ring holds some chunks of the weight's rows,
// and then the same chunks of x. Partial sums are added in a fixed order.
//
// No block waits for anything outside its cluster but the previous kernel.
#pragma once

#include "../gpu/vectors.cuh"
#include "tiles.cuh"

namespace fiar {

constexpr int kMaxRows = 256, kMaxStages = 32, kScaleBlockRows = 128;
enum Loader { kWeightLoader, kXLoader, kLoaders };  // a block's last warps

// fiar/gemm/kernel.py mirrors these three.
struct Tiling {
  int rows, split, row_warps, k_warps;
  int stage_chunks, stages, stages_in_flight;
  int ring_bytes, shared_bytes;
};

struct Scales {
  const float* values;
  int row_stride, chunk_stride;
};

struct Problem {
  Tiling tiling;
  int m, n, k_bytes;
  int loads_early, has_block_scales;
  const void* bias;  // may be null
  Scales x_scales, weight_scales;  // of FP8 only
};

template <int kTokens>
struct GemmShared {
  Barrier full[kLoaders][kMaxStages], empty[kMaxStages], partial_sums;
  alignas(16) float biases[kMaxRows], channel_scales[kMaxRows], token_scales[kTokens];
};

struct StageCursor {
  int stage = 0, parity = 0;

  __device__ void advance(int stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

// One block's part of the product.
template <typename Tile, typename Out>
struct GemmBlock {
  static constexpr bool kIsFp8 = Tile::kIsFp8;
  static constexpr int kTokens = Tile::kTokenTiles * kTileTokens, kWarpRows = Tile::kRowTiles * kTileRows;
  static constexpr int kChunkScales = kTokens + kMaxRows / kTileRows;  // each token's, then each tile's

  const Problem& problem;
  GemmShared<kTokens>& shared;
  char* const ring;

  const Tiling& tiling = problem.tiling;
  const int split = gridDim.x, split_shift = (split > 1) + (split > 2) + (split > 4);
  const int math_threads = blockDim.x - kLoaders * kLanes;
  // The last block overlaps its neighbour, since a copy that leaves its tensor is slow.
  const int first_row = min(int(blockIdx.y) * tiling.rows, problem.n - tiling.rows);
  const int all_chunks = (problem.k_bytes + kChunkBytes - 1) / kChunkBytes;
  const int first_chunk = all_chunks * int(blockIdx.x) >> split_shift;
  const int chunks = (all_chunks * int(blockIdx.x + 1) >> split_shift) - first_chunk;
  const int weight_stage_bytes = tiling.stage_chunks * tiling.rows * kChunkBytes;
  const int stage_bytes = weight_stage_bytes + tiling.stage_chunks * kTokens * kChunkBytes;
  // After the main loop, token t's partial sums go to the ring of block t % split: [part, token, row].
  const int own_tokens = (problem.m - int(blockIdx.x) + split - 1) >> split_shift;
  const int pitch = tiling.row_warps * kWarpRows + 4, part_floats = (kTokens >> split_shift) * pitch;

  __device__ __forceinline__ float* chunk_scales() const {
    return reinterpret_cast<float*>(ring + tiling.ring_bytes);
  }

  // One thread of each warp. A warp takes tens of nanoseconds for each barrier, so they share the work.
  __device__ __forceinline__ void init_barriers(int warp) const {
#pragma unroll 1
    for (int stage = warp; stage < tiling.stages; stage += blockDim.x / kLanes) {
      shared.full[kWeightLoader][stage].init(1), shared.full[kXLoader][stage].init(1);
      shared.empty[stage].init(math_threads / kLanes);
    }
    if (warp == math_threads / kLanes + kXLoader && split > 1) {
      shared.partial_sums.init(1);
      const int part_bytes = own_tokens * tiling.row_warps * kWarpRows * sizeof(float);
      shared.partial_sums.arrive_and_expect(split * tiling.k_warps * part_bytes);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  // One thread of a loader warp.
  __device__ __forceinline__ void stream(int loader, const CUtensorMap& map) const {
    const bool is_weight = loader == kWeightLoader;
    const int rows = is_weight ? tiling.rows : problem.m, room_rows = is_weight ? tiling.rows : kTokens;
    // More in flight gains no bandwidth, and would queue ahead of the all-reduce's loads on this SM.
    const int paced_from = is_weight ? tiling.stages_in_flight * tiling.stage_chunks : chunks;
    const uint64_t policy = l2_policy(is_weight);
    Barrier* const full = shared.full[loader];
    StageCursor at, landed;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; at.advance(tiling.stages)) {
      if (chunk >= paced_from) full[landed.stage].wait(landed.parity), landed.advance(tiling.stages);
      shared.empty[at.stage].wait(at.parity ^ 1);
      const int end = min(chunk + tiling.stage_chunks, chunks);
      full[at.stage].arrive_and_expect((end - chunk) * rows * kChunkBytes);
      uint32_t to = shared_address(ring) + at.stage * stage_bytes + !is_weight * weight_stage_bytes;
#pragma unroll 1
      for (; chunk < end; ++chunk, to += room_rows * kChunkBytes) {
        copy_box(to, map, (first_chunk + chunk) * kChunkBytes, is_weight * first_row, full[at.stage], policy);
      }
    }
  }

  // Asynchronous, but for the scales that the main loop needs.
  __device__ __forceinline__ void load_scales() const {
    const auto load = [](float* to, bool exists, const Scales& scales, int row, int chunk) {
      if (exists) copy_async(to, scales.values + (row * scales.row_stride + chunk * scales.chunk_stride));
      else *to = 1;
    };
    const int thread = threadIdx.x;
    load(shared.channel_scales + thread, thread < tiling.rows && !problem.has_block_scales,
         problem.weight_scales, first_row + thread, 0);
    if (thread < problem.m) load(shared.token_scales + thread, !Tile::kScalesChunks, problem.x_scales, thread, 0);
    if constexpr (Tile::kScalesChunks) {
#pragma unroll 1
      for (int i = thread; i < chunks * kChunkScales; i += math_threads) {
        const int slot = i % kChunkScales, row = (slot - kTokens) * kTileRows;
        const bool is_token = slot < kTokens;
        load(chunk_scales() + i, is_token ? slot < problem.m : problem.has_block_scales && row < tiling.rows,
             is_token ? problem.x_scales : problem.weight_scales,
             is_token ? slot : (first_row + row) / kScaleBlockRows, first_chunk + i / kChunkScales);
      }
      asm volatile("cp.async.wait_all; bar.sync 1, %0;" ::"r"(math_threads) : "memory");
    }
  }

  // A warp may multiply rows past the block's, and tokens past m. Those sums are dropped.
  __device__ __forceinline__ void multiply(Tile& tile, int row_warp, int k_warp) const {
    const int row = row_warp / Tile::kWarpsTogether * Tile::kWarpsTogether * kWarpRows;
    StageCursor at;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; chunk += tiling.stage_chunks, at.advance(tiling.stages)) {
      const uint32_t stage = shared_address(ring) + at.stage * stage_bytes;
      const int count = min(tiling.stage_chunks, chunks - chunk);
      shared.full[kWeightLoader][at.stage].wait(at.parity);
      shared.full[kXLoader][at.stage].wait(at.parity);
#pragma unroll 1
      for (int i = k_warp; i < count; i += tiling.k_warps) {
        const float* scales = chunk_scales() + (chunk + i) * kChunkScales;
        tile.add_chunk(stage + (i * tiling.rows + row) * kChunkBytes,
                       stage + weight_stage_bytes + i * kTokens * kChunkBytes,
                       {scales, scales + kTokens + row_warp * Tile::kRowTiles});
      }
      if (chunk + tiling.stages * tiling.stage_chunks >= chunks) continue;
      if constexpr (Tile::kWarpsTogether == 1) fence_tensor_copies();  // or a refill can overtake ldmatrix
      __syncwarp();
      if (threadIdx.x % kLanes == 0) shared.empty[at.stage].arrive();
    }
  }

  __device__ __forceinline__ void hand_over(const Tile& tile, int row_warp, int k_warp) const {
    const int lane = threadIdx.x % kLanes;
    float* const part = reinterpret_cast<float*>(ring) + (blockIdx.x * tiling.k_warps + k_warp) * part_floats +
                        row_warp * kWarpRows + (lane & 8) + lane / 16 * 4;
#pragma unroll
    for (int t = 0; t < Tile::kTokenTiles; ++t) {
      const int token = t * kTileTokens + lane % 4 * 2 + lane / 4 % 2;
#pragma unroll
      for (int r = 0; r < Tile::kRowTiles; ++r) {
        const float4 rows = four_rows(tile.sums[r][t]);
        float* const to = part + (token >> split_shift) * pitch + r * kTileRows;
        if (token >= problem.m) continue;
        if (split == 1) *reinterpret_cast<float4*>(to) = rows;
        else store_to_block(token & (split - 1), shared_address(to), rows, shared.partial_sums);
      }
    }
  }

  // A lane holds two tokens of two rows. It trades with three others for four rows of one token.
  static __device__ __forceinline__ float4 four_rows(const float (&sums)[4]) {
    const auto trade = [](float& low, float& high, int distance) {
      const bool is_upper = threadIdx.x & distance;
      const float theirs = __shfl_xor_sync(0xFFFFFFFFu, is_upper ? low : high, distance);
      low = is_upper ? theirs : low, high = is_upper ? high : theirs;
    };
    float4 v{sums[0], sums[1], sums[2], sums[3]};
    trade(v.x, v.y, 4), trade(v.z, v.w, 4), trade(v.x, v.z, 8), trade(v.y, v.w, 8);
    return v;
  }

  // Each thread keeps to 8 rows, which are one vector of out.
  template <typename Sink>
  __device__ __forceinline__ void finish(const Sink& sink) const {
    const int token_shift = 32 - __clz(tiling.rows / 8 - 1), row = (threadIdx.x & ((1 << token_shift) - 1)) * 8;
    if (row >= tiling.rows || first_row + row < int(blockIdx.y) * tiling.rows) return;
#pragma unroll 1
    for (int slot = threadIdx.x >> token_shift; slot < own_tokens; slot += blockDim.x >> token_shift) {
      const int token = slot * split + blockIdx.x;
      const float* parts = reinterpret_cast<const float*>(ring) + slot * pitch + row;
      Floats<Out> total{};
#pragma unroll 4
      for (int part = 0; part < split * tiling.k_warps; ++part, parts += part_floats) {
        const float4 low = reinterpret_cast<const float4*>(parts)[0], high = reinterpret_cast<const float4*>(parts)[1];
        const float terms[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
        for (int i = 0; i < 8; ++i) total.at[i] += terms[i];
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if constexpr (kIsFp8) total.at[i] *= shared.token_scales[token] * shared.channel_scales[row + i];
        total.at[i] += shared.biases[row + i];
      }
      sink.put(uint32_t(token * problem.n + first_row + row) / 8, narrow(total));
    }
  }
};

// The epilogue that writes out. An epilogue's sink takes 16-byte vectors of it, by their index.
struct Store {
  uint4* out;

  __device__ Store open() const { return *this; }
  __device__ void put(uint32_t index, uint4 v) const { out[index] = v; }
  __device__ void close() const {}
};

template <typename Tile, typename Out, typename Epilogue>
__global__ void __maxnreg__(Tile::kRegisters)
    gemm_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Epilogue epilogue,
                const __grid_constant__ CUtensorMap weight_map, const __grid_constant__ CUtensorMap x_map) {
  using Block = GemmBlock<Tile, Out>;
  extern __shared__ __align__(1024) char ring[];
  __shared__ GemmShared<Block::kTokens> shared;
  const Block block{problem, shared, ring};
  const int warp = __shfl_sync(0xFFFFFFFFu, threadIdx.x / kLanes, 0), loader = warp - block.math_threads / kLanes;
  const int k_warp = warp / problem.tiling.row_warps, row_warp = warp % problem.tiling.row_warps;
  const CUtensorMap& map = loader == kWeightLoader ? weight_map : x_map;

  if (elect_one()) {
    if (loader >= 0) prefetch_map(map);
    block.init_barriers(warp);
  }
  __syncthreads();
  if (loader >= 0) {
    if (loader == kXLoader || !problem.loads_early) wait_for_previous_kernel();
    if (elect_one()) block.stream(loader, map);
    __syncwarp();
  }
  wait_for_previous_kernel();
  // No sooner: kernels that start early take it that all before their predecessor has ended.
  launch_next_kernel();

  const auto sink = epilogue.open();
  Tile tile;
  if (loader < 0) {
    const bool has_bias = problem.bias && threadIdx.x < problem.tiling.rows;
    const Out bias = has_bias ? static_cast<const Out*>(problem.bias)[block.first_row + threadIdx.x] : Out{};
    if constexpr (Block::kIsFp8) block.load_scales();
    block.multiply(tile, row_warp, k_warp);
    shared.biases[threadIdx.x] = bias;
    if constexpr (Block::kIsFp8) asm volatile("cp.async.wait_all;" ::: "memory");
  }

  __syncthreads();
  // Every ring of the cluster must be free. A releasing barrier would also wait for global memory.
  if (block.split > 1) asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  if (loader < 0) block.hand_over(tile, row_warp, k_warp);
  if (block.split > 1) shared.partial_sums.wait_for_cluster();
  else __syncthreads();
  block.finish(sink);
  sink.close();
}

}  // namespace fiar
