// Vectorised row arithmetic for the CPU kernel, at the widest vector that the build's target has.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace fiar {

#if defined(__AVX512F__)
constexpr size_t kLanes = 16;
#elif defined(__AVX2__)
constexpr size_t kLanes = 8;
#else
constexpr size_t kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Words __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));

struct Float32 {
  using Scalar = float;
  using Packed = Floats;
  static Floats widen(Floats v) { return v; }
  static Floats narrow(Floats v) { return v; }
  static Floats round_sum(Floats v) { return v; }
};

struct BFloat16 {
  using Scalar = uint16_t;
  using Packed = Halves;

  static Floats widen(Halves v) {
#if defined(__AVX512F__)  // GCC would convert in two halves
    return Floats(Words(_mm512_cvtepu16_epi32(__m256i(v))) << 16);
#elif defined(__AVX2__)
    return Floats(Words(_mm256_cvtepu16_epi32(__m128i(v))) << 16);
#else
    return Floats(__builtin_convertvector(v, Words) << 16);
#endif
  }

  // A NaN that comes of summing bfloat16 values has no low bits to carry into its exponent.
  static Floats round_sum(Floats v) { return Floats(rounded_bits(v) & 0xFFFF0000); }

  // To nearest even, by hand: the AVX-512 instruction for it flushes subnormals.
  static Words rounded_bits(Floats v) { return Words(v) + 0x7FFF + ((Words(v) >> 16) & 1); }

  static Halves narrow(Floats v) {
    const Words bits = (rounded_bits(v) | Words(v != v)) >> 16;
#if defined(__AVX2__) && !defined(__AVX512F__)  // GCC would mask and permute as well
    const __m128i high = _mm256_extracti128_si256(__m256i(bits), 1);
    return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(bits)), high));
#else
    return __builtin_convertvector(bits, Halves);
#endif
  }
};

struct Float16 {
  using Scalar = uint16_t;
  using Packed = Halves;

#if defined(__AVX512F__)
  static Floats widen(Halves v) { return _mm512_cvtph_ps(__m256i(v)); }
  static Halves narrow(Floats v) { return Halves(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__AVX2__) && defined(__F16C__)
  static Floats widen(Halves v) { return _mm256_cvtph_ps(__m128i(v)); }
  static Halves narrow(Floats v) { return Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__aarch64__)
  static Floats widen(Halves v) { return Floats(vcvt_f32_f16(float16x4_t(v))); }
  static Halves narrow(Floats v) { return Halves(vcvt_f16_f32(float32x4_t(v))); }
#else
  typedef _Float16 Native __attribute__((vector_size(kLanes * 2)));
  static Floats widen(Halves v) { return __builtin_convertvector(Native(v), Floats); }
  static Halves narrow(Floats v) { return Halves(__builtin_convertvector(v, Native)); }
#endif
  static Floats round_sum(Floats v) { return widen(narrow(v)); }
};

// Lanes past `count` read as zero.
template <typename T>
inline Floats load(const void* data, size_t index, size_t count) {
  typename T::Packed packed{};
  const auto* scalars = static_cast<const typename T::Scalar*>(data);
  std::memcpy(&packed, scalars + index, count * sizeof(*scalars));
  return T::widen(packed);
}

template <typename T>
inline void store(void* data, size_t index, size_t count, Floats values) {
  const typename T::Packed packed = T::narrow(values);
  auto* scalars = static_cast<typename T::Scalar*>(data);
  std::memcpy(scalars + index, &packed, count * sizeof(*scalars));
}

// A whole, aligned vector, past the caches: its line is not read first. end_streaming() must follow.
template <typename T>
inline void stream(void* data, size_t index, Floats values) {
#if defined(__AVX2__)
  auto* to = reinterpret_cast<typename T::Packed*>(static_cast<typename T::Scalar*>(data) + index);
  asm volatile("vmovntdq %1, %0" : "=m"(*to) : "v"(T::narrow(values)));
#else
  store<T>(data, index, kLanes, values);
#endif
}

inline void end_streaming() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

// Calls visit(index, count, way) over [begin, end). Four independent `way`s hide the adds' latency.
constexpr size_t kWays = 4;
template <typename Visit>
inline void for_each_vector(size_t begin, size_t end, Visit visit) {
  for (; begin + kWays * kLanes <= end; begin += kWays * kLanes) {
#pragma GCC unroll 4
    for (size_t way = 0; way < kWays; ++way) visit(begin + way * kLanes, kLanes, way);
  }
  for (; begin + kLanes <= end; begin += kLanes) visit(begin, kLanes, 0);
  if (begin < end) visit(begin, end - begin, 0);
}

struct Operands {
  const void* x;
  void* out;
  const void* weight;    // null for a plain all-reduce
  const void* residual;  // may be null
  void* residual_out;
  float eps, weight_bias;
  bool weight_is_fp32;
  bool streams_out = false;
};

// Arrays to be summed in order, in fp32. kCount is their number, or 0 if only `count` has it.
template <typename T, int kCount>
struct Addends {
  static constexpr bool kNeedsRounding = kCount != 1;
  const void* const* arrays;
  int count;

  Floats sum(size_t index, size_t lanes) const {
    Floats total = load<T>(arrays[0], index, lanes);
    for (int i = 1; i < (kCount ? kCount : count); ++i) total += load<T>(arrays[i], index, lanes);
    return total;
  }
};

// The inputs of two ranks. Once read, the peer's is replaced by `reply`, while its line is at hand.
template <typename T>
struct TradedAddends {
  static constexpr bool kNeedsRounding = true;
  const void *first, *second, *reply;
  void* traded;  // `first` or `second`

  Floats sum(size_t index, size_t lanes) const {
    const Floats total = load<T>(first, index, lanes) + load<T>(second, index, lanes);
    using Scalar = typename T::Scalar;
    std::memcpy(static_cast<Scalar*>(traded) + index, static_cast<const Scalar*>(reply) + index,
                lanes * sizeof(Scalar));
    return total;
  }
};

template <typename T, typename Summands>
__attribute__((flatten)) void sum_into(void* out, Summands addends, size_t begin, size_t end) {
  for_each_vector(begin, end, [=](size_t index, size_t count, size_t) {
    store<T>(out, index, count, addends.sum(index, count));
  });
}

// Faster than memcpy's string instruction on lines that another core has read.
__attribute__((flatten)) inline void copy_bytes(char* to, const void* from, size_t bytes) {
  const size_t words = bytes / 4;
  sum_into<Float32>(to, Addends<Float32, 1>{&from, 1}, 0, words);  // one addend: no arithmetic
  std::memcpy(to + words * 4, static_cast<const char*>(from) + words * 4, bytes % 4);
}

// One row, read from memory once: the second loop finds the new residual in the cache.
template <typename T, typename Summands>
__attribute__((flatten)) void sum_and_normalise(const Operands operands, Summands addends,
                                                size_t begin, size_t hidden) {
  Floats squares[kWays] = {};
  for_each_vector(begin, begin + hidden, [&](size_t index, size_t count, size_t way) {
    // For the second loop, which would otherwise wait on this one stream alone.
    if (!operands.streams_out) {
      __builtin_prefetch(static_cast<typename T::Scalar*>(operands.out) + index, 1, 2);
    }
    Floats total = addends.sum(index, count);
    if (operands.residual) {
      if constexpr (Summands::kNeedsRounding) total = T::round_sum(total);
      total += load<T>(operands.residual, index, count);
    }
    store<T>(operands.residual_out, index, count, total);
    total = T::round_sum(total);
    squares[way] += total * total;
  });
  const Floats lanes = (squares[0] + squares[1]) + (squares[2] + squares[3]);
  float sum_of_squares = 0;
  for (size_t lane = 0; lane < kLanes; ++lane) sum_of_squares += lanes[lane];
  const float factor = 1 / std::sqrt(sum_of_squares / hidden + operands.eps);
  for_each_vector(0, hidden, [&](size_t column, size_t count, size_t) {
    const Floats gain = operands.weight_is_fp32 ? load<Float32>(operands.weight, column, count)
                                                : load<T>(operands.weight, column, count);
    const Floats value = load<T>(operands.residual_out, begin + column, count);
    const Floats normed = value * factor * (gain + operands.weight_bias);
    if (operands.streams_out) return stream<T>(operands.out, begin + column, normed);
    store<T>(operands.out, begin + column, count, normed);
  });
}

}  // namespace fiar
