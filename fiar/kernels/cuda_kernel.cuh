// The fused all-reduce + residual + RMSNorm kernel. cuda_protocol.cuh states the protocol.
//
// A cluster of gridDim.x blocks holds a row, one 16-byte vector a thread. With kManyRows it strides
// over the rows, pushing all of them before it waits for any, so the wire's latency is paid once.
#pragma once

#include "cuda_math.cuh"

namespace fiar {

struct Call {
  const uint4* x;
  const uint4* residual;  // may be null
  const uint4* weight;    // null for a plain all-reduce
  void* out;
  uint4* residual_out;
  const float* fp8_scale;  // null unless `out` is e4m3
  uint32_t vectors;        // in x
  uint32_t row_vectors;
  float inverse_hidden;  // without the row's padding
  float eps;
  float weight_bias;
  bool weight_is_fp32;
  bool release_early;
};

// Sums one vector a rank, in rank order, in fp32. `address(rank)` says where each arrives; that of
// `local_rank` is read as it is, unsent. NaN if the call has failed.
template <typename T, typename Address>
__device__ __forceinline__ uint4 sum_ranks(const Workspace& space, Progress& progress,
                                           int local_rank, Address address) {
  constexpr int kBatch = kWorld < 8 ? kWorld : 8;  // polled together
  Floats<T> total;
#pragma unroll
  for (float& element : total.at) element = -0.0f;  // the identity of addition
#pragma unroll 1
  for (int first = 0; first < kWorld; first += kBatch) {
    const auto exists = [&](int i) { return kWorld % kBatch == 0 || first + i < kWorld; };
    uint4 values[kBatch] = {};
    const auto is_missing = [&](int i) { return !arrived(values[i]) & (first + i != local_rank); };
    const auto all_arrived = [&] {
      bool any_missing = false;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (exists(i)) values[i] = poll(address(first + i));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) any_missing |= is_missing(i);
      return !any_missing;
    };
    wait_for(space, progress, all_arrived, [&] {
      int rank = first;
#pragma unroll
      for (int i = kBatch - 1; i >= 0; --i) rank = is_missing(i) ? first + i : rank;
      return rank;
    });
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (exists(i)) add_to(total, values[i]);
    }
  }
  return progress.failed ? sentinels() : narrow(total);
}

// The two strategies. Each sends vector `index` of the input, receives its sum, and then clears
// what it read. Clearing is a step of its own so that it can wait until nothing queues behind it.
template <typename T>
struct OneShot {
  using Element = T;
  static constexpr int kMaxThreads = 512;
  static constexpr bool kRelays = false;

  const Workspace& space;
  const Call& call;
  Progress& progress;

  __device__ uint32_t slot(int rank, uint32_t index) const {
    return progress.epoch % 2 * space.buffer_vectors + index + rank * call.vectors;
  }

  __device__ void send(uint32_t index, uint4 v) const {
    push_to_all(space, slot(space.rank, index), v);
  }

  __device__ uint4 prefetch(uint32_t) const { return {}; }

  __device__ uint4 receive(uint32_t index, uint4) const {
    const int unawaited = -1;  // its own slot too, which is how the echo is waited for
    return sum_ranks<T>(space, progress, unawaited,
                        [&](int rank) { return space.local + slot(rank, index); });
  }

  __device__ void clear(uint32_t index) const {
#pragma unroll 8
    for (int rank = 0; rank < kWorld; ++rank) space.local[slot(rank, index)] = sentinels();
  }
};

// The buffer's first half takes the owned granules of every rank, its second half the sums.
template <typename T>
struct TwoShot {
  using Element = T;
  static constexpr int kMaxThreads = 1024;
  static constexpr bool kRelays = true;

  const Workspace& space;
  const Call& call;
  Progress& progress;

  __device__ uint32_t start() const { return progress.epoch % 2 * space.buffer_vectors; }
  __device__ uint32_t sum_slot(uint32_t index) const {
    return start() + space.buffer_vectors / 2 + index;
  }
  static __device__ int owner(uint32_t index) { return index / kWarp % kWorld; }

  __device__ void send(uint32_t index, uint4 v) const {
    const int to = owner(index);
    if (to != space.rank) push(space.peers[to] + (start() + index + (space.rank - to) * kWarp), v);
  }

  // Deals the owned granules over the blocks first, so that all SMs share the work.
  __device__ void relay() const {
    const uint32_t blocks = gridDim.x * gridDim.y, block = blockIdx.y * gridDim.x + blockIdx.x;
    const uint32_t round = threadIdx.x / kWarp * blocks + block;
    uint32_t index = (round * kWorld + space.rank) * kWarp + threadIdx.x % kWarp;
#pragma unroll 1
    for (; index < call.vectors; index += blocks * blockDim.x * kWorld) {
      uint4* slots = space.local + (start() + index - space.rank * kWarp);
      const uint4 sum = sum_ranks<T>(space, progress, space.rank, [&](int rank) {
        return rank == space.rank ? call.x + index : slots + rank * kWarp;
      });
      if (!progress.failed) push_to_all(space, sum_slot(index), without_sentinel(sum));
#pragma unroll 8
      for (int rank = 0; rank < kWorld; ++rank) {
        if (rank != space.rank) slots[rank * kWarp] = sentinels();
      }
    }
  }

  __device__ uint4 prefetch(uint32_t index) const { return poll(space.local + sum_slot(index)); }

  __device__ uint4 receive(uint32_t index, uint4 sum) const {
    if (!arrived(sum)) {
      wait_for(
          space, progress, [&] { return arrived(sum = prefetch(index)); },
          [&] { return owner(index); });
    }
    return progress.failed ? sentinels() : sum;
  }

  __device__ void clear(uint32_t index) const { space.local[sum_slot(index)] = sentinels(); }
};

// A thread's slice of the norm's weight, kept as loaded so that nothing stalls on it early.
template <typename T>
struct Weight {
  uint4 low{}, high{};

  __device__ void load(const Call& call, uint32_t column) {
    if (sizeof(T) == 2 && call.weight_is_fp32) {
      low = call.weight[2 * column];
      high = call.weight[2 * column + 1];
    } else {
      low = call.weight[column];
    }
  }

  __device__ Floats<T> values(const Call& call) const {
    if constexpr (sizeof(T) == 2) {
      if (call.weight_is_fp32) {
        const Floats<float> a = widen<float>(low), b = widen<float>(high);
        return {a.at[0], a.at[1], a.at[2], a.at[3], b.at[0], b.at[1], b.at[2], b.at[3]};
      }
    }
    return widen<T>(low);
  }
};

// Called by every thread of the cluster. Those that are not `active` hold zeros.
template <typename Strategy, typename T>
__device__ __forceinline__ void add_and_normalise(const Strategy& strategy, RowSum& row_sum,
                                                  uint32_t turn, bool active, uint32_t index,
                                                  uint4 sum, uint4 residual, const Weight<T>& weight) {
  const Call& call = strategy.call;
  Floats<T> values = widen<T>(sum);
  add_to(values, residual);
  sum = narrow(values);
  values = widen<T>(sum);
  float squares = 0;
#pragma unroll
  for (float value : values.at) squares = fmaf(value, value, squares);
  row_sum.post(squares, turn);

  const float scale = call.fp8_scale ? *call.fp8_scale : 1.0f;
  if (active) {
    call.residual_out[index] = sum;
    strategy.clear(index);
  }
  Floats<T> gains = weight.values(call);
#pragma unroll
  for (float& gain : gains.at) gain += call.weight_bias;

  const float factor = rsqrtf(fmaf(row_sum.collect(turn), call.inverse_hidden, call.eps));
  if (!active) return;
#pragma unroll
  for (int i = 0; i < Floats<T>::kCount; ++i) values.at[i] = values.at[i] * factor * gains.at[i];
  if (call.fp8_scale) {
    store_fp8<T>(call.out, index, narrow(values), __frcp_rn(scale));
  } else {
    static_cast<uint4*>(call.out)[index] = narrow(values);
  }
}

template <typename Strategy, bool kManyRows>
__global__ void __launch_bounds__(Strategy::kMaxThreads, 1)
    all_reduce_kernel(const __grid_constant__ Call call, const __grid_constant__ Workspace space) {
  __shared__ RowSum row_sum;
  const uint32_t blocks = gridDim.x * gridDim.y, block = blockIdx.y * gridDim.x + blockIdx.x;
  const uint32_t column = blockIdx.x * blockDim.x + threadIdx.x;
  const uint32_t first = blockIdx.y * call.row_vectors + column;
  const uint32_t step = gridDim.y * call.row_vectors;
  const uint32_t end = column < call.row_vectors ? call.vectors : 0;

#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");  // the epoch is the previous launch's output
#endif
  constexpr int kInFlight = kManyRows ? 4 : 1;
  uint4 values[kInFlight];
  const auto load_rows = [&](uint32_t index) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (index + i * step < end) values[i] = call.x[index + i * step];
    }
  };
  uint4 residual{};
  Weight<typename Strategy::Element> weight;
  const auto load_first_operands = [&] {
    if (first < end && call.residual) residual = call.residual[first];
    if (first < end && call.weight) weight.load(call, column);
  };

  Control& control = *space.control;
  const uint32_t epoch = load_word(&control.epochs[block]), failed = load_word(&control.failed);
  load_rows(first);
  // As early as registers allow, and always before the wait for the sum.
  constexpr bool kLoadsEarly = !kManyRows && !Strategy::kRelays;
  if constexpr (kLoadsEarly) load_first_operands();
  row_sum.begin_set_up();  // while those loads are in flight
  Progress progress{epoch, failed != 0, -1};
  const Strategy strategy{space, call, progress};

#pragma unroll 1
  for (uint32_t index = first; index < end && !progress.failed;) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, index += step) {
      if (index < end) strategy.send(index, without_sentinel(values[i]));
    }
    if constexpr (!kManyRows) break;
    load_rows(index);
  }
  if (block == 0 && threadIdx.x == 0 && !progress.failed) {
    store_word(&control.entered, progress.epoch + 1);
  }
#if __CUDA_ARCH__ >= 900
  if (call.release_early) asm volatile("griddepcontrol.launch_dependents;");
#endif
  __syncwarp();
  row_sum.finish_set_up();

  if constexpr (Strategy::kRelays) strategy.relay();

  if constexpr (!kLoadsEarly) load_first_operands();
  uint4 ahead = first < end ? strategy.prefetch(first) : uint4{};
#pragma unroll 1
  for (uint32_t index = first, turn = 0; index - column < call.vectors; index += step, ++turn) {
    const bool active = index < end;
    const uint4 sum = active ? strategy.receive(index, ahead) : uint4{};
    const uint4 row_residual = residual;
    if (kManyRows && index + step < end) {
      ahead = strategy.prefetch(index + step);
      if (call.residual) residual = call.residual[index + step];
    }
    if (call.weight) {
      add_and_normalise(strategy, row_sum, turn, active, index, sum, row_residual, weight);
    } else if (active) {
      static_cast<uint4*>(call.out)[index] = sum;
      strategy.clear(index);
    }
    if constexpr (!kManyRows) break;
  }

  // Every thread must have read the block's epoch by now. The row sum has seen to that.
  if (!call.weight) __syncthreads();
  // A block advances its own word and its share of those that belong to no running block.
#pragma unroll 1
  for (uint32_t word = block + threadIdx.x * blocks; word < kMaxBlocks; word += blockDim.x * blocks) {
    control.epochs[word] = progress.epoch + 1;
  }
  if (progress.failed) report_failure(space, progress);
}

}  // namespace fiar
