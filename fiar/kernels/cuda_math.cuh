// Conversions of 16-byte vectors, and a row's sum of squares in an order that never varies.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "cuda_protocol.cuh"

namespace fiar {

template <typename T>
struct Floats {  // one vector of T, widened
  static constexpr int kCount = sizeof(uint4) / sizeof(T);
  float at[kCount];
};

template <typename T>
__device__ __forceinline__ Floats<T> widen(uint4 v) {
  const uint32_t words[4] = {v.x, v.y, v.z, v.w};
  Floats<T> result;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      result.at[i] = __uint_as_float(words[i]);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      result.at[2 * i] = __uint_as_float(words[i] << 16);
      result.at[2 * i + 1] = __uint_as_float(words[i] & 0xFFFF0000u);
    } else {
      result.at[2 * i] = __half2float(__ushort_as_half(words[i]));
      result.at[2 * i + 1] = __half2float(__ushort_as_half(words[i] >> 16));
    }
  }
  return result;
}

template <typename T>
__device__ __forceinline__ uint4 narrow(const Floats<T>& values) {
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      words[i] = __float_as_uint(values.at[i]);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      const __nv_bfloat162_raw pair = __floats2bfloat162_rn(values.at[2 * i], values.at[2 * i + 1]);
      words[i] = pair.x | uint32_t{pair.y} << 16;
    } else {
      const __half2_raw pair = __floats2half2_rn(values.at[2 * i], values.at[2 * i + 1]);
      words[i] = pair.x | uint32_t{pair.y} << 16;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

template <typename T>
__device__ __forceinline__ void add_to(Floats<T>& total, uint4 v) {
  const Floats<T> values = widen<T>(v);
#pragma unroll
  for (int i = 0; i < Floats<T>::kCount; ++i) total.at[i] += values.at[i];
}

// Stores the vector at `index` of an e4m3 tensor, saturating.
template <typename T>
__device__ __forceinline__ void store_fp8(void* out, uint32_t index, uint4 v, float factor) {
  const Floats<T> values = widen<T>(v);
  uint32_t words[Floats<T>::kCount / 4];
#pragma unroll
  for (int i = 0; i < Floats<T>::kCount / 4; ++i) {
    const float* four = &values.at[4 * i];
    words[i] = __nv_fp8x4_e4m3(float4{four[0] * factor, four[1] * factor, four[2] * factor,
                                      four[3] * factor})
                   .__x;
  }
  if constexpr (sizeof(T) == 4) {
    static_cast<uint32_t*>(out)[index] = words[0];
  } else {
    static_cast<uint2*>(out)[index] = {words[0], words[1]};
  }
}

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = kWarp / 2; distance; distance /= 2) {
    value += __shfl_xor_sync(0xFFFFFFFFu, value, distance);
  }
  return value;
}

// Sums one value a thread over the gridDim.x blocks that share a row, which are one cluster.
// Warp w of the row always holds vectors 32w to 32w + 31, and the warps' sums are always combined in
// the same tree, so the result does not depend on how the row is spread over blocks.
//
// Blocks hand each other their sums by st.async. A releasing cluster barrier would also wait for
// this block's pushes to cross the wire.
struct RowSum {
  static constexpr int kMaxWarps = 128;  // a row of 64 KiB

  // Two sets: a warp can be a row ahead of the slowest reader, but not two.
  float warp_sums[2][kMaxWarps];
  uint64_t barriers[2];

  __device__ __forceinline__ void begin_set_up() {
#if __CUDA_ARCH__ >= 900
    if (gridDim.x == 1) return;
    if (threadIdx.x < 2) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(address(&barriers[threadIdx.x]))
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

  // `turn` counts this block's rows. Work between post() and collect() hides the hand-over.
  __device__ __forceinline__ void post(float value, uint32_t turn) {
    const uint32_t lane = threadIdx.x % kWarp;
    float* own = &warp_sums[turn % 2][(blockIdx.x * blockDim.x + threadIdx.x) / kWarp];
    value = warp_sum(value);
    if (gridDim.x == 1) {
      if (lane == 0) *own = value;
      return;
    }
#if __CUDA_ARCH__ >= 900
    const uint32_t barrier = address(&barriers[turn % 2]);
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
  __device__ __forceinline__ float collect(uint32_t turn) {
    if (gridDim.x == 1) __syncthreads();
#if __CUDA_ARCH__ >= 900
    for (bool done = gridDim.x == 1; !done;) done = try_wait(turn);
#endif
    float total = 0;
#pragma unroll
    for (uint32_t first = 0; first < kMaxWarps; first += kWarp) {
      const uint32_t warp = first + threadIdx.x % kWarp;
      total += warp < row_warps() ? warp_sums[turn % 2][warp] : 0.0f;
    }
    return warp_sum(total);
  }

 private:
#if __CUDA_ARCH__ >= 900
  // st.async releases at cluster scope, so the wait must acquire there. From CUDA 12.8 it can do so
  // for shared memory alone, which leaves the L1 cache as it is.
  __device__ __forceinline__ bool try_wait(uint32_t turn) {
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
        : "r"(address(&barriers[turn % 2])), "r"(turn / 2 % 2)
        : "memory");
    return done;
  }
#endif

  static __device__ __forceinline__ uint32_t row_warps() { return gridDim.x * blockDim.x / kWarp; }

  static __device__ __forceinline__ uint32_t address(const void* shared) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  }
};

}  // namespace fiar
