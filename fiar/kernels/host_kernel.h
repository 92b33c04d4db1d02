// The CPU all-reduce + residual + RMSNorm. host_protocol.h states the protocol.
#pragma once

#include <algorithm>

#include "host_math.h"
#include "host_protocol.h"

namespace fiar {

// A long call goes in steps of about this size, so that what one rank wrote is still in a cache
// when the others read it.
constexpr size_t kStepBytes = 256 << 10;

template <typename T, int kCount>
void finish_rows(const Operands& operands, Addends<T, kCount> addends, size_t first, size_t last,
                 size_t hidden) {
  if (!operands.weight) return sum_into(operands.out, addends, first * hidden, last * hidden);
  for (size_t row = first; row < last; ++row) {
    sum_and_normalise(operands, addends, row * hidden, hidden);
  }
}

template <typename T>
Outcome run_step(Group& group, const Shape& shape, bool twoshot, size_t rows,
                 const Operands& operands) {
  const size_t hidden = shape.hidden;
  const auto first_row = [&](int rank) { return rows * rank / group.size; };
  group.begin_step();
  char* own = group.buffer(group.rank);
  copy_bytes(own, operands.x, rows * hidden * sizeof(typename T::Scalar));
  if (const Outcome outcome = group.meet_on(shape)) return outcome;

  const void* inputs[kMaxRanks];
  for (int rank = 0; rank < group.size; ++rank) inputs[rank] = group.buffer(rank);
  inputs[group.rank] = operands.x;  // not its copy, whose cache lines the peers are fetching
  if (twoshot) {
    sum_into(own, Addends<T, 0>{inputs, group.size}, first_row(group.rank) * hidden,
             first_row(group.rank + 1) * hidden);
    if (const Outcome outcome = group.meet()) return outcome;
    for (int rank = 0; rank < group.size; ++rank) {
      const void* sums = group.buffer(rank);
      finish_rows(operands, Addends<T, 1>{&sums, 1}, first_row(rank), first_row(rank + 1), hidden);
    }
  } else if (group.size == 2) {
    finish_rows(operands, Addends<T, 2>{inputs, 2}, 0, rows, hidden);
  } else {
    finish_rows(operands, Addends<T, 0>{inputs, group.size}, 0, rows, hidden);
  }
  return kDone;
}

template <typename T>
Outcome all_reduce(Group& group, const Shape& shape, bool twoshot, Operands operands) {
  if (const Outcome outcome = group.verdict()) return outcome;
  const size_t row_bytes = shape.hidden * sizeof(typename T::Scalar);
  size_t step_rows = std::max<size_t>(kStepBytes / row_bytes, 1);
  if (twoshot) step_rows = (step_rows + group.size - 1) / group.size * group.size;
  for (size_t row = 0; row < shape.tokens; row += step_rows) {
    const size_t rows = std::min<size_t>(step_rows, shape.tokens - row);
    if (const Outcome outcome = run_step<T>(group, shape, twoshot, rows, operands)) return outcome;
    const auto advance = [&](auto*& data) {
      if (data) data = (char*)data + rows * row_bytes;
    };
    advance(operands.x), advance(operands.out);
    advance(operands.residual), advance(operands.residual_out);
  }
  return kDone;
}

}  // namespace fiar
