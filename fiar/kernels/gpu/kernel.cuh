// The kernel: prologue -> sum over the ranks -> epilogue -> quantiser. protocol.cuh has the protocol.
//
// gridDim.x blocks hold a row, one 16-byte vector per thread. With kManyRows they stride over the
// rows, pushing all of them before they wait for any, so the wire's latency is paid once.
#pragma once

#include "step.cuh"
#include "strategies.cuh"

namespace fiar {

template <typename... Parts>
constexpr int max_threads() {
  int most = 1024;
  ((most = Parts::kMaxThreads < most ? Parts::kMaxThreads : most), ...);
  return most;
}

template <typename Strategy, bool kManyRows, typename Prologue, typename Epilogue, typename Quantiser>
__global__ void __launch_bounds__((max_threads<Strategy, Prologue, Epilogue, Quantiser>()), 1)
    all_reduce_kernel(const __grid_constant__ Call call, const __grid_constant__ Prologue prologue,
                      const __grid_constant__ Epilogue epilogue,
                      const __grid_constant__ Quantiser quantiser,
                      const __grid_constant__ Workspace space) {
  constexpr bool kIsCluster = Epilogue::kReducesRows || Quantiser::kReducesRows;
  __shared__ RowReduction::Shared shared;
  RowReduction row(shared);
  const uint32_t blocks = gridDim.x * gridDim.y, block = blockIdx.y * gridDim.x + blockIdx.x;
  const uint32_t column = blockIdx.x * blockDim.x + threadIdx.x;
  const uint32_t end = column < call.row_vectors ? call.vectors : 0;
  const auto position = [&](uint32_t token) {
    const uint32_t index = token * call.row_vectors + column;
    return Position{token, column, index, index < end};
  };
  const Position first = position(blockIdx.y);
  // Idle threads load too. A branch around the first loads would make some wait for the others.
  const Position nearest{first.token, min(column, call.row_vectors - 1),
                         min(first.index, call.vectors - 1), true};
  Control& control = *space.control;
  Progress progress{};
  const Strategy strategy{{space, call, progress}};

  // Between two calls a layer's weights pass through L2, and push out all that this one needs.
  if (!kManyRows && call.starts_early) {
    if (threadIdx.x == 0) warm(&control.epochs[block]), warm(&control.failed);
    prologue.warm_inputs(call, nearest);
    epilogue.warm_inputs(call, nearest);
    quantiser.warm_inputs(call, nearest);
    if constexpr (!Strategy::kRelays) strategy.warm_slots(nearest.index);
  }
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");  // the epoch is the previous launch's output
  // No sooner: kernels that start early take it that all before their predecessor has ended.
  if (call.release_early) asm volatile("griddepcontrol.launch_dependents;");
#endif
  const uint32_t epoch = load_settled_word(&control.epochs[block]);
  const uint32_t failed = load_settled_word(&control.failed);

  constexpr int kInFlight = kManyRows ? Prologue::kRowsInFlight : 1;
  decltype(prologue.load(call, first)) parts[kInFlight];
  const auto load_parts = [&](uint32_t token) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Position at = position(token + i * gridDim.y);
      if (at.is_active && strategy.sends(at.index)) parts[i] = prologue.load(call, at);
    }
  };
  decltype(epilogue.load_column(0)) for_epilogue{};
  decltype(quantiser.load_column(0)) for_quantiser{};
  typename Epilogue::Loaded loaded{};
  const auto load_first_operands = [&] {
    loaded = epilogue.load(call, nearest);
    for_epilogue = epilogue.load_column(nearest.column);
    for_quantiser = quantiser.load_column(nearest.column);
  };
  if constexpr (kManyRows) {
    load_parts(first.token);
  } else {
    parts[0] = prologue.load(call, nearest);
  }
  // As early as registers allow, and always before the wait for the sum.
  constexpr bool kLoadsEarly = !kManyRows && !Strategy::kRelays;
  if constexpr (kLoadsEarly) load_first_operands();
  if constexpr (kIsCluster) row.begin_set_up();  // while those loads are in flight
  progress = {epoch, failed != 0, -1};

#pragma unroll 1
  for (uint32_t token = first.token; !Prologue::kIsSent && position(token).is_active && !progress.failed;) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, token += gridDim.y) {
      const Position at = position(token);
      if (at.is_active && strategy.sends(at.index)) strategy.send(at.index, parts[i]);
    }
    if constexpr (!kManyRows) break;
    load_parts(token);
  }
  const bool handles_tags = block == 0 && threadIdx.x < kWarp;
  if (handles_tags && !progress.failed) {
    send_tag(space, call, epoch);
    store_word(&control.entered, epoch + 1);
  }
  if constexpr (kSimulatedWireNs > 0) progress.sent_ns = Prologue::kIsSent ? control.gemm_sent_ns : now_ns();
  __syncwarp();
  if constexpr (kIsCluster) row.finish_set_up();

  if constexpr (Strategy::kRelays && kManyRows) {
    strategy.relay_rows();
  } else if constexpr (Strategy::kRelays) {
    if (first.is_active && strategy.owns(first.index)) strategy.relay(first.index);
  }

  if constexpr (!kLoadsEarly) load_first_operands();
  uint4 ahead = strategy.peek(nearest.index), tag{};
#pragma unroll 1
  for (uint32_t token = first.token;; token += gridDim.y) {
    const Position at = position(token), next = position(token + gridDim.y);
    const uint4 sum = at.is_active ? strategy.receive(at.index, ahead) : uint4{};
    if (!kManyRows && handles_tags) tag = peek_tag(space, epoch);  // it came with the data
    const auto own = loaded;
    if (kManyRows && next.is_active) {
      ahead = strategy.peek(next.index);
      loaded = epilogue.load(call, next);
    }
    const uint4 result = epilogue.finish(call, at, sum, own, for_epilogue, row, [&] {
      if (at.is_active) strategy.clear(at.index);
    });
    quantiser.store(call, at, at.is_active ? result : uint4{}, for_quantiser, row);
    if (!kManyRows || next.token * call.row_vectors >= call.vectors) break;
  }

  // Every thread must have read the block's epoch by now. A row's reduction has seen to that.
  if constexpr (!kIsCluster) __syncthreads();
  if (threadIdx.x == 0) control.epochs[block] = epoch + 1;
  if (block == 0) {  // for a later launch of more blocks
#pragma unroll 1
    for (uint32_t absent = blocks + threadIdx.x; absent < kMaxBlocks; absent += blockDim.x) {
      control.epochs[absent] = epoch + 1;
    }
  }
  if (handles_tags) receive_tags(space, call, progress, tag);
  if (progress.failed) report_failure(space, progress);
}

template <typename Strategy, typename... Steps>
const void* kernel_of(bool many_rows) {
  return reinterpret_cast<const void*>(many_rows ? all_reduce_kernel<Strategy, true, Steps...>
                                                 : all_reduce_kernel<Strategy, false, Steps...>);
}

template <typename T, typename Prologue, typename... Steps>
const void* find_kernel(bool twoshot, bool many_rows) {
  if constexpr (std::is_void_v<typename Prologue::Strategy>) {
    return twoshot ? kernel_of<TwoShot<T>, Prologue, Steps...>(many_rows)
                   : kernel_of<OneShot<T>, Prologue, Steps...>(many_rows);
  } else {
    return kernel_of<typename Prologue::Strategy, Prologue, Steps...>(many_rows);
  }
}

}  // namespace fiar
