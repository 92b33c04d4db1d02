// The residual add and RMSNorm.
#pragma once

#include "../step.cuh"

namespace fiar {

template <typename T>
struct RmsNorm : Step {
  const uint4* weight;
  const uint4* residual;  // may be null
  Number eps, weight_bias;
  uint4* out;  // may be null before a quantiser
  uint4* residual_out;
  int64_t weight_is_fp32;

  static constexpr bool kReducesRows = true;
  using Loaded = uint4;
  struct Weight {  // kept as loaded, so that nothing stalls on it early
    uint4 low, high;
  };

  __device__ bool is_wide() const { return sizeof(T) == 2 && weight_is_fp32; }

  __device__ void warm_inputs(const Call&, Position at) const {
    warm(weight + (is_wide() ? 2 * at.column : at.column));
    if (residual) warm(residual + at.index);
  }

  __device__ Weight load_column(uint32_t column) const {
    const uint4* own = weight + (is_wide() ? 2 * column : column);
    return {own[0], is_wide() ? own[1] : uint4{}};
  }

  __device__ Loaded load(const Call&, Position at) const {
    return residual ? residual[at.index] : uint4{};
  }

  __device__ Floats<T> gains_of(const Weight& loaded) const {
    Floats<T> gains = widen<T>(loaded.low);
    if constexpr (sizeof(T) == 2) {
      const Floats<float> a = widen<float>(loaded.low), b = widen<float>(loaded.high);
      if (is_wide()) gains = {a.at[0], a.at[1], a.at[2], a.at[3], b.at[0], b.at[1], b.at[2], b.at[3]};
    }
#pragma unroll
    for (float& gain : gains.at) gain += weight_bias.value;
    return gains;
  }

  template <typename Meanwhile>
  __device__ __forceinline__ uint4 finish(const Call& call, Position at, uint4 sum, Loaded addend,
                                          const Weight& loaded, RowReduction& row,
                                          Meanwhile meanwhile) const {
    sum = plus<T>(sum, addend);
    Floats<T> values = widen<T>(sum);
    float squares = 0;
#pragma unroll
    for (float value : values.at) squares = fmaf(value, value, squares);
    row.post<Add>(at.is_active ? squares : 0.0f);

    if (at.is_active) residual_out[at.index] = sum;
    meanwhile();
    const Floats<T> gains = gains_of(loaded);

    const float factor = rsqrtf(fmaf(row.collect<Add>(), call.inverse_hidden, eps.value));
#pragma unroll
    for (int i = 0; i < Floats<T>::kCount; ++i) values.at[i] = values.at[i] * factor * gains.at[i];
    const uint4 normed = narrow(values);
    if (at.is_active && out) out[at.index] = normed;
    return normed;
  }
};

}  // namespace fiar
