// The CPU's collectives, with the residual add and RMSNorm. host_protocol.h states the protocol.
#pragma once

#include <algorithm>

#include "host_math.h"
#include "host_protocol.h"

namespace fiar {

// A long call goes in steps of about this size, so that what one rank wrote is still in a cache
// when the others read it. More ranks take longer to meet.
constexpr size_t kStepBytes = 256 << 10, kPairStepBytes = 128 << 10;
// Four tensors of this size outgrow a core's share of the cache, so the output would not stay there.
constexpr size_t kStreamedBytes = 6 << 20, kLineBytes = 64;

inline bool should_stream_out(const Operands& operands, size_t tokens, size_t row_bytes) {
  const bool is_cached = operands.out == operands.x || operands.out == operands.residual;
  const bool is_aligned = (reinterpret_cast<uintptr_t>(operands.out) | row_bytes) % kLineBytes == 0;
  return tokens * row_bytes >= kStreamedBytes && is_aligned && !is_cached;
}

template <typename T, typename Summands>
void finish_rows(const Operands& operands, Summands addends, size_t first, size_t last,
                 size_t hidden) {
  if (!operands.weight) return sum_into<T>(operands.out, addends, first * hidden, last * hidden);
  for (size_t row = first; row < last; ++row) {
    sum_and_normalise<T>(operands, addends, row * hidden, hidden);
  }
}

template <typename T>
Outcome run_step(Group& group, const Shape& shape, bool twoshot, size_t rows,
                 const Operands& operands) {
  const size_t hidden = shape.hidden;
  group.begin_step();
  char* own = group.buffer(group.rank);
  copy_bytes(own, operands.x, rows * hidden * sizeof(typename T::Scalar));
  if (const Outcome outcome = group.meet_on(shape)) return outcome;

  const void* inputs[kMaxRanks];
  for (int rank = 0; rank < group.size; ++rank) inputs[rank] = group.buffer(rank);
  inputs[group.rank] = operands.x;  // not its copy, whose cache lines the peers are fetching
  const Addends<T, 0> all{inputs, group.size};
  if (!twoshot) {
    finish_rows<T>(operands, all, 0, rows, hidden);
    return kDone;
  }

  const auto first_row = [&](int rank) { return rows * rank / group.size; };
  const auto finish_share = [&](int rank) {
    const void* sums = group.buffer(rank);
    finish_rows<T>(operands, Addends<T, 1>{&sums, 1}, first_row(rank), first_row(rank + 1), hidden);
  };
  sum_into<T>(own, all, first_row(group.rank) * hidden, first_row(group.rank + 1) * hidden);
  finish_share(group.rank);  // now: after the meeting, a pair's buffer belongs to the other rank
  if (const Outcome outcome = group.meet()) return outcome;
  for (int rank = 0; rank < group.size; ++rank) {
    if (rank != group.rank) finish_share(rank);
  }
  return kDone;
}

// One-shot for two ranks, starting at `row`. It sends the next step's rows as it sums its own.
template <typename T>
Outcome run_pair_step(Group& group, const Shape& shape, size_t row, size_t rows,
                      const Operands& operands) {
  const size_t bytes = rows * shape.hidden * sizeof(typename T::Scalar);
  group.begin_step();
  if (row == 0) copy_bytes(group.buffer(group.rank), operands.x, bytes);
  if (const Outcome outcome = group.meet_on(shape)) return outcome;

  char* traded = group.buffer(1 - group.rank);
  const void* inputs[] = {traded, traded};
  inputs[group.rank] = operands.x;
  const size_t next_rows = std::min<size_t>(rows, shape.tokens - row - rows);
  const char* next = static_cast<const char*>(operands.x) + bytes;
  finish_rows<T>(operands, TradedAddends<T>{inputs[0], inputs[1], next, traded}, 0, next_rows,
                 shape.hidden);
  finish_rows<T>(operands, Addends<T, 2>{inputs, 2}, next_rows, rows, shape.hidden);
  return kDone;
}

template <typename T>
Outcome all_reduce(Group& group, const Shape& shape, bool twoshot, Operands operands) {
  if (const Outcome outcome = group.verdict()) return outcome;
  const bool is_pair = group.size == 2 && !twoshot;
  const size_t row_bytes = shape.hidden * sizeof(typename T::Scalar);
  size_t step_rows = std::max<size_t>((is_pair ? kPairStepBytes : kStepBytes) / row_bytes, 1);
  if (twoshot) step_rows = (step_rows + group.size - 1) / group.size * group.size;
  operands.streams_out = should_stream_out(operands, shape.tokens, row_bytes);
  Outcome outcome = kDone;
  for (size_t row = 0; row < shape.tokens && !outcome; row += step_rows) {
    const size_t rows = std::min<size_t>(step_rows, shape.tokens - row);
    outcome = is_pair ? run_pair_step<T>(group, shape, row, rows, operands)
                      : run_step<T>(group, shape, twoshot, rows, operands);
    const auto advance = [&](auto*& data) {
      if (data) data = (char*)data + rows * row_bytes;
    };
    advance(operands.x), advance(operands.out);
    advance(operands.residual), advance(operands.residual_out);
  }
  if (operands.streams_out) end_streaming();
  return outcome;
}

// Rows of each rank's share, which start `share_bytes` apart in x.
template <typename T>
Outcome reduce_scatter(Group& group, const Shape& shape, size_t share_bytes, const Operands& operands) {
  if (const Outcome outcome = group.verdict()) return outcome;
  const size_t bytes = shape.tokens * shape.hidden * sizeof(typename T::Scalar);
  const char* x = static_cast<const char*>(operands.x);
  const void* inputs[kMaxRanks];
  group.begin_step();
  for (int rank = 0; rank < group.size; ++rank) {
    const bool is_own = rank == group.rank;
    if (!is_own) copy_bytes(group.buffer(group.rank) + rank * bytes, x + rank * share_bytes, bytes);
    inputs[rank] = is_own ? x + rank * share_bytes : group.buffer(rank) + group.rank * bytes;
  }
  if (const Outcome outcome = group.meet_on(shape)) return outcome;
  finish_rows<T>(operands, Addends<T, 0>{inputs, group.size}, 0, shape.tokens, shape.hidden);
  return kDone;
}

// Bytes `begin` to `end` of each rank's x. A row of `out` has every rank's row.
inline Outcome all_gather(Group& group, const Shape& shape, size_t row_bytes, size_t begin, size_t end,
                          const char* x, char* out) {
  if (const Outcome outcome = group.verdict()) return outcome;
  group.begin_step();
  std::memcpy(group.buffer(group.rank), x + begin, end - begin);
  if (const Outcome outcome = group.meet_on(shape)) return outcome;
  for (size_t offset = begin, bytes; offset < end; offset += bytes) {
    const size_t row = offset / row_bytes, column = offset % row_bytes;
    bytes = std::min(row_bytes - column, end - offset);
    for (int rank = 0; rank < group.size; ++rank) {
      const char* from = rank == group.rank ? x + offset : group.buffer(rank) + (offset - begin);
      std::memcpy(out + (row * group.size + rank) * row_bytes + column, from, bytes);
    }
  }
  return kDone;
}

}  // namespace fiar
