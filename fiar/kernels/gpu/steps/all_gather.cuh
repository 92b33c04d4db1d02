// All-gather: two-shot's second half, in which a granule's owner has it already.
//
// A thread holds one vector of the result. The ranks' granules take turns, so all blocks send.
#pragma once

#include "../step.cuh"
#include "../strategies.cuh"

namespace fiar {

// Any bits must arrive as they are, and sending turns kSentinel into kSentinel - 1. So a vector that
// holds either is followed by the lowest bits of its words, in the half that two-shot sums in.
template <typename T>
struct Gather : TwoShot<T> {
  static constexpr bool kRelays = false;

  __device__ void warm_slots(uint32_t) const {}

  __device__ bool sends(uint32_t index) const { return this->owns(index); }

  __device__ void send(uint32_t index, uint4 v) const {
    push_to_all(this->space, this->sum_slot(index), without_sentinel(v));
    if (largest_word(v) < kSentinel - 1) return;
    push_to_all(this->space, this->start() + index, {v.x & 1, v.y & 1, v.z & 1, v.w & 1});
  }

  __device__ uint4 receive(uint32_t index, uint4 peeked) const {
    const uint4 v = this->wait_for_owner(index, this->sum_slot(index), peeked, 1);
    if (largest_word(v) != kSentinel - 1) return v;
    const uint4 low = this->wait_for_owner(index, this->start() + index, sentinels(), 1);
    this->space.local[this->start() + index] = sentinels();
    return {v.x | low.x, v.y | low.y, v.z | low.z, v.w | low.w};
  }
};

// Where in its owner's x the vector is. A launch's `first_token` counts granules.
__device__ __forceinline__ size_t shard_offset_bytes(const Call& call, Position at) {
  const size_t granule = call.first_token + at.index / (kWarp * kWorld);
  return (granule * kWarp + at.index % kWarp) * sizeof(uint4);
}

template <typename T>
struct Shard : Step {
  const uint8_t* x;
  int64_t bytes;

  using Strategy = Gather<T>;
  static constexpr int kRowsInFlight = 4;

  __device__ uint4 load(const Call& call, Position at) const {
    const int64_t offset = shard_offset_bytes(call, at);
    if (offset + 16 <= bytes) return *reinterpret_cast<const uint4*>(x + offset);
    uint32_t words[4] = {};
    if (offset >= bytes) return {};
#pragma unroll
    for (int i = 0; i < 15; ++i) {
      if (offset + i < bytes) words[i / 4] |= uint32_t{x[offset + i]} << i % 4 * 8;
    }
    return {words[0], words[1], words[2], words[3]};
  }
};

template <typename T>
struct Joined : Step {
  uint8_t* out;
  int64_t bytes, row_bytes;  // of one rank

  using Loaded = Nothing;

  __device__ Loaded load(const Call&, Position) const { return {}; }

  template <typename Meanwhile>
  __device__ uint4 finish(const Call& call, Position at, uint4 v, Loaded, Nothing, RowReduction&,
                          Meanwhile meanwhile) const {
    meanwhile();
    const int64_t offset = shard_offset_bytes(call, at);
    if (!at.is_active || offset >= bytes) return v;
    const int64_t row = size_t(offset) / size_t(row_bytes), others_bytes = (kWorld - 1) * row_bytes;
    uint8_t* to = out + offset + row * others_bytes + Gather<T>::owner(at.index) * row_bytes;
    if (row_bytes % sizeof(uint4) == 0) return *reinterpret_cast<uint4*>(to) = v;
    int64_t row_end = (row + 1) * row_bytes;
#pragma unroll 1
    for (int i = 0; i < 16 && offset + i < bytes; ++i) {
      if (offset + i == row_end) to += others_bytes, row_end += row_bytes;
      to[i] = (i < 8 ? (i < 4 ? v.x : v.y) : (i < 12 ? v.z : v.w)) >> i % 4 * 8;
    }
    return v;
  }
};

}  // namespace fiar
