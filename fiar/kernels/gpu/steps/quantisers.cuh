// The quantisers of fiar/quant.py. Each operation is the reference's own, so that the bits are equal.
#pragma once

#include <cuda_fp8.h>

#include <cfloat>

#include "../step.cuh"

namespace fiar {

constexpr float kFp8Max = 448.0f;

struct ScaleLayout {
  int64_t is_swizzled;  // then `token_stride` is that of a tile of 128 tokens
  int64_t token_stride, four_groups_stride, group_stride;

  __device__ uint32_t offset(const Call& call, Position at, uint32_t group) const {
    const uint32_t token = call.first_token + at.token, stride = token_stride;
    const uint32_t start =
        is_swizzled ? token / 128 * stride + token % 32 * 16 + token % 128 / 32 * 4 : token * stride;
    return start + group / 4 * uint32_t(four_groups_stride) + group % 4 * uint32_t(group_stride);
  }
};

// Over a group of `lanes` threads. NaN if any is.
template <typename T>
__device__ __forceinline__ float amax(const Floats<T>& values, uint32_t lanes = 1) {
  float largest = 0;
#pragma unroll
  for (float value : values.at) {
    largest = Largest::pair(largest, __uint_as_float(__float_as_uint(value) & 0x7FFFFFFFu));
  }
#pragma unroll
  for (uint32_t distance = 1; distance < kWarp; distance *= 2) {
    if (distance >= lanes) break;
    largest = Largest::pair(largest, __shfl_xor_sync(0xFFFFFFFFu, largest, distance));
  }
  return largest;
}

// UE8M0, rounded up. NaN and infinity give its NaN.
__device__ __forceinline__ uint32_t to_exponent(float scale) {
  return min((__float_as_uint(scale) + 0x7FFFFFu) >> 23, 255u);
}

__device__ __forceinline__ float from_exponent(uint32_t exponent) {  // of at least 1
  return __uint_as_float(exponent == 255 ? 0x7FFFFFFFu : exponent << 23);
}

__device__ __forceinline__ float reciprocal_of_exponent(uint32_t exponent) {
  return from_exponent(exponent == 255 ? 255 : 254 - exponent);
}

// One reciprocal, and a correction that makes each quotient that of a division. It can underflow
// only where FP8 rounds to zero. Its signs keep -0.0, and its divisor is finite so that 1 / inf is 0.
template <typename T>
__device__ __forceinline__ Floats<T> divided(Floats<T> values, float scale) {
  const float reciprocal = __frcp_rn(scale), divisor = fminf(scale, FLT_MAX);
#pragma unroll
  for (float& value : values.at) {
    const float quotient = __fmul_rn(value, reciprocal);
    value = __fmaf_rn(-__fmaf_rn(quotient, divisor, -value), reciprocal, quotient);
  }
  return values;
}

// Stores the vector at `index` of an e4m3 tensor, saturating.
template <typename T>
__device__ __forceinline__ void store_fp8(void* out, uint32_t index, const Floats<T>& values) {
  uint32_t words[Floats<T>::kCount / 4];
#pragma unroll
  for (int i = 0; i < Floats<T>::kCount / 4; ++i) {
    const float* four = &values.at[4 * i];
    words[i] = __nv_fp8x4_e4m3(float4{four[0], four[1], four[2], four[3]}).__x;
  }
  if constexpr (sizeof(T) == 4) {
    static_cast<uint32_t*>(out)[index] = words[0];
  } else {
    static_cast<uint2*>(out)[index] = {words[0], words[1]};
  }
}

template <typename T>
struct FP8Static : Step {
  const float* scale;
  void* values;

  __device__ void warm_inputs(const Call&, Position) const {
    if (threadIdx.x == 0) warm(scale);
  }
  __device__ float load_column(uint32_t) const { return *scale; }

  __device__ void store(const Call&, Position at, uint4 normed, float loaded, RowReduction&) const {
    if (at.is_active) store_fp8(values, at.index, times(widen<T>(normed), __frcp_rn(loaded)));
  }
};

template <typename T>
struct FP8PerToken : Step {
  void* values;
  float* scales;

  static constexpr bool kReducesRows = true;
  static constexpr float kLeastScale = 1 / (kFp8Max * 512);

  __device__ void store(const Call&, Position at, uint4 normed, Nothing, RowReduction& row) const {
    const Floats<T> own = widen<T>(normed);
    row.post<Largest>(amax(own));
    const float scale = Largest::pair(__fdiv_rn(row.collect<Largest>(), kFp8Max), kLeastScale);
    if (!at.is_active) return;
    store_fp8(values, at.index, divided(own, scale));
    if (at.column == 0) scales[at.token] = scale;
  }
};

template <typename T>
struct FP8Group : Step {
  void* values;
  void* scales;
  int64_t lanes_log2, power_of_two, is_packed;
  ScaleLayout layout;

  static constexpr float kFloor = 1e-10f;

  __device__ void store(const Call& call, Position at, uint4 normed, Nothing, RowReduction&) const {
    const Floats<T> own = widen<T>(normed);
    const uint32_t lanes = 1u << lanes_log2;
    float scale = __fdiv_rn(Largest::pair(amax(own, lanes), kFloor), kFp8Max);
    if (!at.is_active) return;
    const uint32_t exponent = to_exponent(Largest::pair(scale, kFloor));
    if (power_of_two) {
      scale = __uint_as_float(exponent << 23);  // infinity for NaN, on which DeepGEMM would trap
      store_fp8(values, at.index, times(own, reciprocal_of_exponent(exponent)));
    } else {
      store_fp8(values, at.index, divided(own, scale));
    }
    if (at.column & (lanes - 1)) return;
    const uint32_t offset = layout.offset(call, at, at.column >> lanes_log2);
    if (is_packed) {
      static_cast<uint8_t*>(scales)[offset] = exponent;
    } else {
      static_cast<float*>(scales)[offset] = scale;
    }
  }
};

template <typename T>
struct MXFP8 : Step {
  void* values;
  uint8_t* scales;
  ScaleLayout layout;

  static constexpr uint32_t kLanes = 32 / Floats<T>::kCount;

  __device__ void store(const Call& call, Position at, uint4 normed, Nothing, RowReduction&) const {
    const Floats<T> own = widen<T>(normed);
    const uint32_t exponent = to_exponent(__fdiv_rn(amax(own, kLanes), kFp8Max));
    if (!at.is_active) return;
    store_fp8(values, at.index, times(own, reciprocal_of_exponent(exponent)));
    if (at.column % kLanes == 0) scales[layout.offset(call, at, at.column / kLanes)] = exponent;
  }
};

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
    const __nv_fp8_e4m3 scale(amax(own, kLanes) * (1.0f / 6) * global);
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
