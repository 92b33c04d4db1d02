// The two strategies. Each sends vector `index` of a rank's part, receives its sum, and then clears
// what it read. Clearing is a step of its own so that it can wait until nothing queues behind it.
#pragma once

#include "protocol.cuh"
#include "vectors.cuh"

namespace fiar {

constexpr int kLineVectors = 8;  // in a line of L2
constexpr int kRankBatch = kWorld < 8 ? kWorld : 8;  // whose vectors a thread has in flight
constexpr uint32_t kSampledPolls = 32;  // the first of a wait, counted only if the call is_sampled

struct Exchange {
  const Workspace& space;
  const Call& call;
  Progress& progress;

  __device__ uint32_t start() const { return progress.epoch % 2 * space.buffer_vectors; }

  __device__ bool sends(uint32_t) const { return true; }

  // Sums one vector per rank, in rank order, in fp32. `slots + rank * stride` is where each arrives,
  // this rank's own too, which is how an echo is waited for. NaN if the call has failed.
  // One thread of a call is its timing thread, and counts how long each rank keeps it waiting.
  template <typename T>
  __device__ __forceinline__ uint4 sum_ranks(const uint4* slots, uint32_t stride, bool is_timer) const {
    const uint32_t uncounted_polls = is_sampled(progress.epoch) ? 0 : kSampledPolls;
    Floats<T> total;
#pragma unroll
    for (float& element : total.at) element = -0.0f;  // the identity of addition
#pragma unroll 1
    for (int first = 0; first < kWorld; first += kRankBatch) {
      const auto exists = [&](int i) { return kWorld % kRankBatch == 0 || first + i < kWorld; };
      uint4 values[kRankBatch] = {};
      const auto all_arrived = [&] {
        uint32_t largest = 0;
#pragma unroll
        for (int i = 0; i < kRankBatch; ++i) {
          if (exists(i)) values[i] = poll(slots + (first + i) * stride);
        }
#pragma unroll
        for (int i = 0; i < kRankBatch; ++i) largest = max(largest, largest_word(values[i]));
        return largest != kSentinel && has_crossed(progress, 1);
      };
      const auto missing = [&] {
        uint32_t ranks = 0;
#pragma unroll
        for (int i = 0; i < kRankBatch; ++i) ranks |= !arrived(values[i]) << i;
        return ranks;
      };
      const auto first_missing = [&] { return first + __ffs(missing()) - 1; };
      uint32_t then_ns = 0;
      wait_for(space, call, progress, all_arrived, first_missing, [&](uint32_t spins) {
        if (!is_timer || spins < uncounted_polls) return;
        count_wait(first, missing(), then_ns, spins <= kSampledPolls ? kCallsPerSample : 1);
      });
#pragma unroll
      for (int i = 0; i < kRankBatch; ++i) {
        if (exists(i)) add_to(total, values[i]);
      }
    }
    return progress.failed ? sentinels() : narrow(total);
  }

  __device__ __forceinline__ void count_wait(int first, uint32_t missing, uint32_t& then_ns,
                                             uint64_t weight) const {
    const uint32_t time_ns = now_ns();
#pragma unroll 1
    for (; missing && then_ns; missing &= missing - 1) {
      atomicAdd(&space.control->waited_ns[first + __ffs(missing) - 1], (time_ns - then_ns) * weight);
    }
    then_ns = time_ns;
  }
};

template <typename T>
struct OneShot : Exchange {
  static constexpr int kMaxThreads = 512;
  static constexpr bool kRelays = false;

  // In both buffers, since the epoch is not known yet. The lanes of a line take a rank each.
  // Two-shot's slots are too many for this to pay.
  __device__ void warm_slots(uint32_t index) const {
#pragma unroll
    for (int first = 0; first < kWorld; first += kLineVectors) {
      const int rank = first + index % kLineVectors;
      if (rank >= kWorld) break;
      warm(space.local + (index + rank * call.vectors));
      warm(space.local + (index + rank * call.vectors + space.buffer_vectors));
    }
  }

  __device__ uint32_t own_slot(uint32_t index) const {
    return start() + index + space.rank * call.vectors;
  }

  __device__ void send(uint32_t index, uint4 v) const {
    push_to_all(space, own_slot(index), without_sentinel(v));
  }

  __device__ uint4 peek(uint32_t) const { return {}; }

  __device__ uint4 receive(uint32_t index, uint4) const {
    return sum_ranks<T>(space.local + (start() + index), call.vectors, index == 0);
  }

  __device__ void clear(uint32_t index) const {
#pragma unroll 8
    for (int rank = 0; rank < kWorld; ++rank) {
      space.local[start() + index + rank * call.vectors] = sentinels();
    }
  }
};

// The buffer's first half takes the owned granules of every rank, its second half the sums.
template <typename T>
struct TwoShot : Exchange {
  static constexpr int kMaxThreads = 1024;
  static constexpr bool kRelays = true;

  __device__ uint32_t sum_slot(uint32_t index) const {
    return start() + space.buffer_vectors / 2 + index;
  }
  static __device__ int owner(uint32_t index) { return index / kWarp % kWorld; }

  __device__ void send(uint32_t index, uint4 v) const {
    const int to = owner(index);
    push(space.peers[to] + (start() + index + (space.rank - to) * kWarp), without_sentinel(v));
  }

  __device__ void relay(uint32_t index) const {
    uint4* slots = space.local + (start() + index - space.rank * kWarp);
    const uint4 sum = sum_ranks<T>(slots, kWarp, index == space.rank * kWarp);
    if (!progress.failed) push_to_all(space, sum_slot(index), without_sentinel(sum));
#pragma unroll 8
    for (int rank = 0; rank < kWorld; ++rank) slots[rank * kWarp] = sentinels();
  }

  __device__ bool owns(uint32_t index) const { return owner(index) == space.rank; }

  // Deals the owned granules of all this block's rows over its warps. Left to those that sent them,
  // they would often fall to the same few.
  __device__ void relay_rows() const {
    const uint32_t offset = blockIdx.x * blockDim.x, warps = blockDim.x / kWarp;
    if (offset >= call.row_vectors) return;
    const uint32_t width = min(blockDim.x, call.row_vectors - offset);
    const uint32_t granules = warps + (call.row_vectors % kWarp != 0);  // that a row's part touches
    const uint32_t most_owned = (granules + kWorld - 1) / kWorld;
#pragma unroll 1
    for (uint32_t item = threadIdx.x / kWarp;; item += warps) {
      const uint32_t first = (blockIdx.y + item / most_owned * gridDim.y) * call.row_vectors + offset;
      if (first >= call.vectors) break;
      const uint32_t skipped = (space.rank + kWorld - owner(first)) % kWorld + item % most_owned * kWorld;
      const uint32_t index = (first / kWarp + skipped) * kWarp + threadIdx.x % kWarp;
      if (index - first < width && index < call.vectors) relay(index);
    }
  }

  __device__ uint4 peek(uint32_t index) const { return poll(space.local + sum_slot(index)); }

  __device__ uint4 receive(uint32_t index, uint4 peeked) const {
    return wait_for_owner(index, sum_slot(index), peeked, 2);
  }

  __device__ uint4 wait_for_owner(uint32_t index, uint32_t slot, uint4 v, int hops) const {
    if (arrived(v) && !progress.failed && kSimulatedWireNs == 0) return v;
    wait_for(
        space, call, progress,
        [&] { return arrived(v = poll(space.local + slot)) && has_crossed(progress, hops); },
        [&] { return owner(index); }, [](uint32_t) {});
    return progress.failed ? sentinels() : v;
  }

  __device__ void clear(uint32_t index) const { space.local[sum_slot(index)] = sentinels(); }
};

}  // namespace fiar
