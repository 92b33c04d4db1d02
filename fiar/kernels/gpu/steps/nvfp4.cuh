// NVFP4: e2m1 values, two to a byte, with an e4m3 scale for each 16 and one global scale.
#pragma once

#include "scaling.cuh"

namespace fiar {

// The codes step by 0.5, then 1, then 2, so the nearest is the least of three roundings. Adding 2^23
// rounds to an integer, and leaves it in the low bits.
__device__ __forceinline__ uint32_t to_e2m1(float value) {
  constexpr float kRound = 1 << 23;
  const float size = fabsf(value);
  const float code = fminf(fminf(fmaf(size, 2, kRound), size + (kRound + 2)),
                           fminf(fmaf(size, 0.5f, kRound + 4), kRound + 7));
  return (__float_as_uint(code) & 7) | (__float_as_uint(value) >> 28 & 8);  // a GPU's NaN is positive
}

__device__ __forceinline__ uint32_t to_e2m1_pair(float low, float high) {
#if __CUDA_ARCH__ >= 1000
  uint32_t pair;
  asm("{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %2, %1; cvt.u32.u8 %0, pair; }"
      : "=r"(pair)
      : "f"(low), "f"(high));
  return pair;
#else
  return to_e2m1(low) | to_e2m1(high) << 4;
#endif
}

template <typename T>
struct NVFP4 : Step {
  const float* global_scale;
  std::conditional_t<sizeof(T) == 2, uint32_t, uint16_t>* values;
  uint8_t* scales;
  ScaleLayout layout;

  static constexpr uint32_t kLanes = 16 / Floats<T>::kCount;

  __device__ void warm_inputs(const Call&, Position) const {
    if (threadIdx.x == 0) warm(global_scale);
  }
  __device__ float load_column(uint32_t) const { return *global_scale; }

  __device__ void store(const Call& call, Position at, uint4 normed, float global, RowReduction&) const {
    const Floats<T> own = widen<T>(normed);
    const __nv_fp8_e4m3 scale(largest_size(own, kLanes) * (1.0f / 6) * global);
    if (!at.is_active) return;
    const Floats<T> scaled = times(own, float(scale) > 0 ? __fdiv_rn(global, float(scale)) : 0.0f);
    uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < Floats<T>::kCount; i += 2) {
      codes |= to_e2m1_pair(scaled.at[i], scaled.at[i + 1]) << 4 * i;
    }
    values[at.index] = codes;
    if (at.column % kLanes == 0) scales[layout.offset(call, at, at.column / kLanes)] = scale.__x;
  }
};

}  // namespace fiar
