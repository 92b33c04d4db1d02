// FP8 with a scale for each group of a row.
#pragma once

#include "scaling.cuh"

namespace fiar {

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
    float scale = __fdiv_rn(Largest::pair(largest_size(own, lanes), kFloor), kFp8Max);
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

}  // namespace fiar
