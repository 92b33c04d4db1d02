// The GEMM's epilogue that is the send half of an all-reduce. protocol.cuh has the argument.
#pragma once

#include "../gpu/strategies.cuh"

namespace fiar {

struct Send {
  Destination<kWorld> to;

  struct Sink {
    const Destination<kWorld>& to;
    uint32_t epoch, failed;

    __device__ __forceinline__ void put(uint32_t index, uint4 v) const {
      if (failed) return;
      const Call call{to.vectors};
      Progress progress{epoch};
      if (to.is_twoshot) TwoShot<float>{{to.space, call, progress}}.send(index, v);
      else OneShot<float>{{to.space, call, progress}}.send(index, v);
    }

    __device__ __forceinline__ void close() const {
      if constexpr (kSimulatedWireNs > 0) {
        __syncthreads();
        if (threadIdx.x == 0) atomicMax(&to.space.control->gemm_sent_ns, now_ns());
      }
    }
  };

  __device__ __forceinline__ Sink open() const {
    const Control& control = *to.space.control;
    return {to, load_settled_word(&control.epochs[0]), load_settled_word(&control.failed)};
  }
};

}  // namespace fiar
