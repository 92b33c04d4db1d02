// Reduce-scatter: one-shot, but that each rank is sent its own share of the input.
#pragma once

#include "../step.cuh"
#include "../strategies.cuh"

namespace fiar {

struct ShareVectors {  // one vector of each rank's share, a batch of ranks at a time
  const uint4* first;
  size_t stride;
  uint4 batch[kRankBatch];

  __device__ void load(int first_rank) {
#pragma unroll
    for (int i = 0; i < kRankBatch; ++i) {
      if (first_rank + i < kWorld) batch[i] = first[(first_rank + i) * stride];
    }
  }
};

template <typename T>
struct Scatter : OneShot<T> {
  __device__ void send(uint32_t index, ShareVectors shares) const {
    const uint32_t slot = this->own_slot(index);
#pragma unroll 1
    for (int first = 0; first < kWorld; first += kRankBatch) {
      if (first) shares.load(first);
#pragma unroll
      for (int i = 0; i < kRankBatch; ++i) {
        if (first + i >= kWorld) break;
        push(this->space.peers[first + i] + slot, without_sentinel(shares.batch[i]));
      }
    }
  }
};

template <typename T>
struct Shares : Step {
  const uint4* x;
  int64_t share_vectors;

  using Strategy = Scatter<T>;
  static constexpr int kRowsInFlight = 1;

  __device__ ShareVectors load(const Call&, Position at) const {
    ShareVectors shares{x + at.index, size_t(share_vectors)};
    shares.load(0);
    return shares;
  }
};

}  // namespace fiar
