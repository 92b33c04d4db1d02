// Combines one value per thread over a row, in an order that never varies.
#pragma once

#include "call.h"

namespace fiar {

struct Add {
  static __device__ __forceinline__ float pair(float a, float b) { return a + b; }
  // A butterfly, two levels at a time, since shuffles that are in flight together cost one wait.
  static __device__ __forceinline__ float warp(float value) {
    const auto at = [&](int distance) { return __shfl_xor_sync(0xFFFFFFFFu, value, distance); };
    value = (value + at(16)) + (at(8) + at(24));
    value = (value + at(4)) + (at(2) + at(6));
    return value + at(1);
  }
};

// Of values with no sign. As integers they keep their order, and NaN is the largest.
struct Largest {
  static __device__ __forceinline__ float pair(float a, float b) {
    return __uint_as_float(max(__float_as_uint(a), __float_as_uint(b)));
  }
  static __device__ __forceinline__ float warp(float value) {
    return __uint_as_float(__reduce_max_sync(0xFFFFFFFFu, __float_as_uint(value)));
  }
};

// A row is held by the gridDim.x blocks of one cluster. Warp w of the row always holds vectors 32w
// to 32w + 31, and the warps' values are always combined in the same tree, so the result does not
// depend on how the row is spread over blocks.
//
// Blocks hand each other their values by st.async. A releasing cluster barrier would also wait for
// this block's pushes to cross the wire.
class RowReduction {
 public:
  static constexpr int kMaxWarps = 128;  // a row of 64 KiB

  // Two sets: a warp can be a turn ahead of the slowest reader, but not two.
  struct Shared {
    float of_warps[2][kMaxWarps];
    uint64_t barriers[2];
  };

  __device__ explicit RowReduction(Shared& shared) : shared_(shared) {}

  __device__ __forceinline__ void begin_set_up() {
#if __CUDA_ARCH__ >= 900
    if (gridDim.x == 1) return;
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; mbarrier.init.shared::cta.b64 [%0 + 8], 1;"
                   :
                   : "r"(address(shared_.barriers))
                   : "memory");
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#endif
  }

  __device__ __forceinline__ void finish_set_up() {
#if __CUDA_ARCH__ >= 900
    if (gridDim.x > 1) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
#endif
  }

  // Every thread of the cluster calls both. Work between the two hides the hand-over.
  template <typename Combine>
  __device__ __forceinline__ void post(float value) {
    const uint32_t lane = threadIdx.x % kWarp;
    float* own = &shared_.of_warps[turn_ % 2][(blockIdx.x * blockDim.x + threadIdx.x) / kWarp];
    value = Combine::warp(value);
    if (gridDim.x == 1) {
      if (lane == 0) *own = value;
      return;
    }
#if __CUDA_ARCH__ >= 900
    const uint32_t barrier = address(&shared_.barriers[turn_ % 2]);
    asm volatile(
        "{ .reg .b32 slot, barrier; .reg .pred sends, first;\n"
        "setp.lt.u32 sends, %2, %4;\n"
        "setp.eq.u32 first, %5, 0;\n"
        "@sends mapa.shared::cluster.u32 slot, %0, %2;\n"
        "@sends mapa.shared::cluster.u32 barrier, %1, %2;\n"
        "@sends st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [slot], %3, [barrier];\n"
        "@first mbarrier.arrive.expect_tx.shared::cta.b64 _, [%1], %6; }"
        :
        : "r"(address(own)), "r"(barrier), "r"(lane), "r"(__float_as_uint(value)), "r"(gridDim.x),
          "r"(threadIdx.x), "r"(row_warps() * 4)
        : "memory");
#endif
  }

  // Needs no deadline: every warp of the cluster posts, whether or not it has failed.
  template <typename Combine>
  __device__ __forceinline__ float collect() {
    if (gridDim.x == 1) __syncthreads();
#if __CUDA_ARCH__ >= 900
    for (bool done = gridDim.x == 1; !done;) done = try_wait();
#endif
    float total = 0;
#pragma unroll
    for (uint32_t first = 0; first < kMaxWarps; first += kWarp) {
      const uint32_t warp = first + threadIdx.x % kWarp;
      total = Combine::pair(total, warp < row_warps() ? shared_.of_warps[turn_ % 2][warp] : 0.0f);
    }
    ++turn_;
    return Combine::warp(total);
  }

 private:
#if __CUDA_ARCH__ >= 900
  // st.async releases at cluster scope, so the wait must acquire there. From CUDA 12.8 it can do so
  // for shared memory alone, which leaves the L1 cache as it is.
  __device__ __forceinline__ bool try_wait() {
    uint32_t done;
    asm volatile(
        "{ .reg .pred done;\n"
#if CUDART_VERSION >= 12080
        "mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 done, [%1], %2;\n"
        "fence.acquire.sync_restrict::shared::cluster.cluster;\n"
#else
        "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%1], %2;\n"
#endif
        "selp.u32 %0, 1, 0, done; }"
        : "=r"(done)
        : "r"(address(&shared_.barriers[turn_ % 2])), "r"(turn_ / 2 % 2)
        : "memory");
    return done;
  }
#endif

  static __device__ __forceinline__ uint32_t row_warps() { return gridDim.x * blockDim.x / kWarp; }

  static __device__ __forceinline__ uint32_t address(const void* shared) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  }

  Shared& shared_;
  uint32_t turn_ = 0;
};

}  // namespace fiar
