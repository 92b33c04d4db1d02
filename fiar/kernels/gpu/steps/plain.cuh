// The steps that do nothing.
#pragma once

#include "../step.cuh"

namespace fiar {

template <typename T>
struct Input : Step {
  const uint4* x;

  static constexpr int kRowsInFlight = 4;

  __device__ uint4 load(const Call&, Position at) const { return x[at.index]; }
};

// The GEMM before this kernel has sent the input.
template <typename T>
struct Product : Step {
  int64_t unused;

  static constexpr bool kIsSent = true;
  static constexpr int kRowsInFlight = 1;

  __device__ uint4 load(const Call&, Position) const { return {}; }
};

template <typename T>
struct Sum : Step {
  uint4* out;

  using Loaded = Nothing;

  __device__ Loaded load(const Call&, Position) const { return {}; }

  template <typename Meanwhile>
  __device__ uint4 finish(const Call&, Position at, uint4 sum, Loaded, Nothing, RowReduction&,
                          Meanwhile meanwhile) const {
    if (at.is_active) out[at.index] = sum;
    meanwhile();
    return sum;
  }
};

}  // namespace fiar
