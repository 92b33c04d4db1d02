// What a step's functor builds on. Its fields are its operands and constants, 8 bytes each.
//
//   prologue   uint4 load(call, at)                          this rank's part of the sum
//   epilogue   Loaded load(call, at)                         its inputs, asked for ahead of the sum
//              uint4 finish(call, at, sum, loaded, column, row, meanwhile)
//   quantiser  void store(call, at, normed, column, row)     `normed` is what finish() returned
//
// Every thread calls finish() and store(). One that is not `at.is_active` must write nothing and add
// nothing to a row. Its `normed` is zeros. finish() calls `meanwhile` once, where it would wait.
#pragma once

#include "protocol.cuh"
#include "row_reduction.cuh"
#include "vectors.cuh"

namespace fiar {

struct Position {  // of one 16-byte vector in this launch's rows
  uint32_t token, column, index;
  bool is_active;
};

struct alignas(8) Number {
  float value;
};

struct Nothing {};

struct Step {
  using Strategy = void;  // a prologue's own, in place of one-shot and two-shot
  static constexpr bool kReducesRows = false;
  static constexpr bool kIsSent = false;  // of a prologue: the kernel before made the send half
  static constexpr int kMaxThreads = 1024;  // fewer leave each more registers

  // Runs before the previous kernel has ended, so it may only warm().
  __device__ void warm_inputs(const Call&, Position) const {}
  // What a thread needs for all its rows.
  __device__ Nothing load_column(uint32_t) const { return {}; }
};

struct NoQuantiser : Step {
  __device__ void store(const Call&, Position, uint4, Nothing, RowReduction&) const {}
};

}  // namespace fiar
