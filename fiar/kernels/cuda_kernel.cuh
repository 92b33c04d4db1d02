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
  float hidden;  // without the row's padding
  float eps;
  float weight_bias;
  bool weight_is_fp32;
  bool release_early;
};

// Sums kWorld vectors in rank order, in fp32, and clears their slots. Rank r's is at
// slots[r * stride], except that `own` stands for the rank `unsent`. NaN if the call has failed.
template <typename T>
__device__ __forceinline__ uint4 sum_slots(const Workspace& space, Progress& progress, uint4* slots,
                                           uint32_t stride, int unsent, uint4 own) {
  constexpr int kBatch = kWorld < 8 ? kWorld : 8;  // polled together
  Floats<T> total;
#pragma unroll
  for (float& element : total.at) element = -0.0f;  // the identity of addition
#pragma unroll 1
  for (int first = 0; first < kWorld; first += kBatch) {
    const auto exists = [&](int i) { return kWorld % kBatch == 0 || first + i < kWorld; };
    const auto sent = [&](int i) { return exists(i) && first + i != unsent; };
    uint4 values[kBatch];
#pragma unroll
    for (uint4& value : values) value = own;
    wait_for(space, progress, [&] {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (sent(i)) values[i] = poll(slots + (first + i) * stride);
      }
      int missing = -1;
#pragma unroll
      for (int i = kBatch - 1; i >= 0; --i) {
        if (!arrived(values[i])) missing = first + i;
      }
      return missing;
    });
    if (progress.failed) return sentinels();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (sent(i)) slots[(first + i) * stride] = sentinels();
      if (exists(i)) add_to(total, values[i]);
    }
  }
  return narrow(total);
}

// The two strategies. Each sends vector `index` of the input, and later receives its sum.
template <typename T>
struct OneShot {
  using Element = T;
  static constexpr int kMaxThreads = 512;

  const Workspace& space;
  const Call& call;
  Progress& progress;

  __device__ uint32_t start() const { return progress.epoch % 2 * space.buffer_vectors; }

  __device__ void send(uint32_t index, uint4 v) const {
    push_to_all(space, start() + space.rank * call.vectors + index, v, space.rank);
  }

  __device__ void relay() const {}

  __device__ uint4 prefetch(uint32_t index) const { return without_sentinel(call.x[index]); }

  __device__ uint4 receive(uint32_t index, uint4 own) const {
    const int unsent = space.multicast ? -1 : space.rank;  // wait for the echo
    return sum_slots<T>(space, progress, space.local + start() + index, call.vectors, unsent, own);
  }
};

// The buffer's first half takes the owned granules of every rank, its second half the sums.
template <typename T>
struct TwoShot {
  using Element = T;
  static constexpr int kMaxThreads = 1024;

  const Workspace& space;
  const Call& call;
  Progress& progress;

  __device__ uint32_t start() const { return progress.epoch % 2 * space.buffer_vectors; }
  __device__ uint32_t sums_start() const { return start() + space.buffer_vectors / 2; }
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
      const uint4 own = without_sentinel(call.x[index]);
      const uint4 sum = sum_slots<T>(space, progress, slots, kWarp, space.rank, own);
      if (!progress.failed) push_to_all(space, sums_start() + index, without_sentinel(sum), -1);
    }
  }

  __device__ uint4 prefetch(uint32_t index) const {
    return poll(space.local + (sums_start() + index));
  }

  __device__ uint4 receive(uint32_t index, uint4 sum) const {
    uint4* slot = space.local + (sums_start() + index);
    if (!arrived(sum)) {
      wait_for(space, progress, [&] { return arrived(sum = poll(slot)) ? -1 : owner(index); });
    }
    if (progress.failed) return sentinels();
    *slot = sentinels();
    return sum;
  }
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
template <typename T>
__device__ __forceinline__ void add_and_normalise(const Call& call, RowSum& row_sum, uint32_t turn,
                                                  bool active, uint32_t index, uint4 sum,
                                                  uint4 residual, const Weight<T>& weight) {
  if (call.residual) {
    Floats<T> total = widen<T>(sum);
    add_to(total, residual);
    sum = narrow(total);
  }
  if (active) call.residual_out[index] = sum;
  const float scale = call.fp8_scale ? *call.fp8_scale : 1.0f;
  Floats<T> values = widen<T>(sum);
  float squares = 0;
#pragma unroll
  for (float value : values.at) squares = fmaf(value, value, squares);
  const float factor = rsqrtf(fmaf(row_sum.sum(squares, turn), __frcp_rn(call.hidden), call.eps));
  if (!active) return;
  const Floats<T> gains = weight.values(call);
#pragma unroll
  for (int i = 0; i < Floats<T>::kCount; ++i) {
    values.at[i] = values.at[i] * factor * (gains.at[i] + call.weight_bias);
  }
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

  row_sum.begin_set_up();
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");  // the epoch is the previous launch's output
#endif
  Control& control = *space.control;
  Progress progress{load_word(&control.epochs[block]), load_word(&control.failed) != 0, -1};
  const Strategy strategy{space, call, progress};

  uint4 residual{};
  Weight<typename Strategy::Element> weight;
  const auto load_first_operands = [&] {
    if (first < end && call.residual) residual = call.residual[first];
    if (first < end && call.weight) weight.load(call, column);
  };

  constexpr int kInFlight = kManyRows ? 4 : 1;
#pragma unroll 1
  for (uint32_t index = first; index < end; index += kInFlight * step) {
    uint4 values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (index + i * step < end) values[i] = call.x[index + i * step];
    }
    if constexpr (!kManyRows) load_first_operands();
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (index + i * step < end && !progress.failed) {
        strategy.send(index + i * step, without_sentinel(values[i]));
      }
    }
    if constexpr (!kManyRows) break;
  }
  if (block == 0 && threadIdx.x == 0 && !progress.failed) {
    store_word(&control.entered, progress.epoch + 1);
  }
#if __CUDA_ARCH__ >= 900
  if (call.release_early) asm volatile("griddepcontrol.launch_dependents;");
#endif
  __syncwarp();
  row_sum.finish_set_up();

  strategy.relay();

  if constexpr (kManyRows) load_first_operands();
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
      add_and_normalise(call, row_sum, turn, active, index, sum, row_residual, weight);
    } else if (active) {
      static_cast<uint4*>(call.out)[index] = sum;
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
