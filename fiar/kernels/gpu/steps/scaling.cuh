// What the quantisers share. Each operation is the reference's own, so that the bits are equal.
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
__device__ __forceinline__ float largest_size(const Floats<T>& values, uint32_t lanes = 1) {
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

}  // namespace fiar
