// Conversions of 16-byte vectors.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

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
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(words[i]) : "f"(values.at[2 * i + 1]), "f"(values.at[2 * i]));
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

// For two 16-bit terms, rounding once gives the bits of a sum in fp32 that is then narrowed.
template <typename T>
__device__ __forceinline__ uint4 plus(uint4 a, uint4 b) {
  const auto add = [](uint32_t left, uint32_t right) {
    using Word = std::conditional_t<sizeof(T) == 4, float,
                                    std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>>;
    Word terms[2];
    memcpy(&terms[0], &left, sizeof(Word));
    memcpy(&terms[1], &right, sizeof(Word));
    const Word sum = terms[0] + terms[1];
    memcpy(&left, &sum, sizeof(Word));
    return left;
  };
  return {add(a.x, b.x), add(a.y, b.y), add(a.z, b.z), add(a.w, b.w)};
}

// These two round every product, where the compiler would fuse it with an addition.
template <typename T>
__device__ __forceinline__ Floats<T> times(Floats<T> values, float factor) {
#pragma unroll
  for (float& value : values.at) value = __fmul_rn(value, factor);
  return values;
}

template <typename T>
__device__ __forceinline__ void add_product(Floats<T>& total, float factor, uint4 v) {
  const Floats<T> products = times(widen<T>(v), factor);
#pragma unroll
  for (int i = 0; i < Floats<T>::kCount; ++i) total.at[i] += products.at[i];
}

}  // namespace fiar
