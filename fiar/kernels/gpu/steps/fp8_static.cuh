// FP8 with one scale, which is given.
#pragma once

#include "scaling.cuh"

namespace fiar {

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

}  // namespace fiar
