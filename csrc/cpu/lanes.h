// Vectors as wide as the instruction set being compiled for, through GCC's and Clang's vector types.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX512F__
#include <immintrin.h>
#endif

namespace pgmwn {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int Bytes = kVectorBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};

template <class T>
using Lanes = typename VectorOf<T>::type;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

// The integer as wide as Real. Comparing Lanes<Real> gives lanes of it.
template <class Real>
using Integer = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;

template <class T>
inline Lanes<T> splat(T value) {
  return value - Lanes<T>{};
}

template <class T>
inline Lanes<T> lane_numbers() {
  Lanes<T> numbers;
  for (int lane = 0; lane < kLanes<T>; ++lane) numbers[lane] = lane;
  return numbers;
}

struct BFloat16 {
  uint16_t bits;
};

// The type that arithmetic on a stored type is done in.
template <class Stored>
using RealOf = std::conditional_t<std::is_same_v<Stored, BFloat16>, float, Stored>;

// Moves the first `count` elements of a vector and touches no memory beyond them. The rest load as 0.
template <class Vector, class T>
inline Vector load_first(const T* source, int count) {
  Vector vector{};
  if (count * sizeof(T) == sizeof(Vector)) {
    std::memcpy(&vector, source, sizeof(Vector));
  } else {
#ifdef __AVX512F__
    const __m512i bytes = _mm512_maskz_loadu_epi8((uint64_t{1} << count * sizeof(T)) - 1, source);
    std::memcpy(&vector, &bytes, sizeof(Vector));
#else
    Vector partial{};  // apart from `vector`, which can then stay in a register
    std::memcpy(&partial, source, count * sizeof(T));
    vector = partial;
#endif
  }
  return vector;
}

template <class Vector, class T>
inline void store_first(T* destination, Vector vector, int count) {
  if (count * sizeof(T) == sizeof(Vector)) {
    std::memcpy(destination, &vector, sizeof(Vector));
  } else {
#ifdef __AVX512F__
    __m512i bytes{};
    std::memcpy(&bytes, &vector, sizeof(Vector));
    _mm512_mask_storeu_epi8(destination, (uint64_t{1} << count * sizeof(T)) - 1, bytes);
#else
    const Vector partial = vector;
    std::memcpy(destination, &partial, count * sizeof(T));
#endif
  }
}

using HalfWords = VectorOf<uint16_t, kVectorBytes / 2>::type;

template <class Stored>
inline Lanes<RealOf<Stored>> load(const Stored* source, int count = kLanes<RealOf<Stored>>) {
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    return (Lanes<float>)(__builtin_convertvector(load_first<HalfWords>(source, count), Lanes<uint32_t>)
                          << 16);
  } else {
    return load_first<Lanes<Stored>>(source, count);
  }
}

template <class Stored>
inline void store(Stored* destination, Lanes<RealOf<Stored>> values, int count = kLanes<RealOf<Stored>>) {
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    // Rounds to nearest, ties to even.
    const auto bits = (Lanes<uint32_t>)values;
    const auto rounded =
        values == values ? (bits + 0x7fff + ((bits >> 16) & 1)) >> 16 : splat<uint32_t>(0x7fc0);
    store_first(destination, __builtin_convertvector(rounded, HalfWords), count);
  } else {
    store_first(destination, values, count);
  }
}

// Keeps the first `count` lanes and sets the rest to `fill`.
template <class Real>
inline Lanes<Real> first_lanes(Lanes<Real> values, int count, Real fill) {
  return count == kLanes<Real> ? values : lane_numbers<Integer<Real>>() < count ? values : splat(fill);
}

// Calls body(start, count) for each vector of [begin, end). Once inlined, full vectors lose all masking.
template <class Real, class Body>
__attribute__((always_inline, flatten)) inline void for_each_vector(int64_t begin, int64_t end, Body body) {
  for (; begin + kLanes<Real> <= end; begin += kLanes<Real>) body(begin, kLanes<Real>);
  if (begin < end) body(begin, int(end - begin) % kLanes<Real>);
}

// The same over [0, end) without the element `skipped`, which may lie outside it.
template <class Real, class Body>
__attribute__((always_inline)) inline void for_each_vector_except(int64_t skipped, int64_t end, Body body) {
  for_each_vector<Real>(0, skipped < end ? skipped : end, body);
  for_each_vector<Real>(skipped < 0 ? 0 : skipped + 1, end, body);
}

// Takes turns between the lanes of two vectors, from lane `First` on.
template <int First, class Vector, int... Lane>
inline Vector interleave(Vector left, Vector right, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(left, right, (First + Lane / 2 + Lane % 2 * sizeof...(Lane))...);
#else
  return __builtin_shuffle(left, right,
                           decltype(left < right){(First + Lane / 2 + Lane % 2 * sizeof...(Lane))...});
#endif
}

// Transposes a square of as many rows as a vector has lanes, by log2(lanes) perfect shuffles.
template <class Real>
inline void transpose_square(const Real* source, int64_t source_step, Real* result, int64_t result_step) {
  constexpr int size = kLanes<Real>;
  constexpr auto lanes = std::make_integer_sequence<int, size>{};
  Lanes<Real> rows[size], next[size];
#pragma GCC unroll 16
  for (int row = 0; row < size; ++row) rows[row] = load(source + row * source_step);
#pragma GCC unroll 4
  for (int reach = 1; reach < size; reach *= 2) {
#pragma GCC unroll 8
    for (int row = 0; row < size / 2; ++row) {
      next[2 * row] = interleave<0>(rows[row], rows[row + size / 2], lanes);
      next[2 * row + 1] = interleave<size / 2>(rows[row], rows[row + size / 2], lanes);
    }
#pragma GCC unroll 16
    for (int row = 0; row < size; ++row) rows[row] = next[row];
  }
#pragma GCC unroll 16
  for (int row = 0; row < size; ++row) store(result + row * result_step, rows[row]);
}

// Folds the lanes pairwise, in a fixed order.
template <class Vector, class Combine>
inline auto reduce(Vector values, Combine combine) {
  using T = std::decay_t<decltype(values[0])>;
  if constexpr (sizeof(Vector) == 2 * sizeof(T)) {
    return T(combine(values[0], values[1]));
  } else {
    typename VectorOf<T, sizeof(Vector) / 2>::type halves[2];
    std::memcpy(halves, &values, sizeof(Vector));
    return reduce(combine(halves[0], halves[1]), combine);
  }
}

// The second argument wins only if it is greater, so a NaN there is passed over.
inline constexpr auto larger = [](auto kept, auto other) { return other > kept ? other : kept; };

template <class Vector>
inline auto sum(Vector values) {
  return reduce(values, [](auto left, auto right) { return left + right; });
}

constexpr double inverse_factorial(int n) { return n == 0 ? 1 : inverse_factorial(n - 1) / n; }

// The terms of exp's Taylor series from `Power` to `Degree`, over x^Power.
template <class Real, int Power, int Degree>
inline Lanes<Real> exp_series(Lanes<Real> x) {
  constexpr Real coefficient = inverse_factorial(Power);
  if constexpr (Power == Degree) {
    return splat(coefficient);
  } else {
    return coefficient + x * exp_series<Real, Power + 1, Degree>(x);
  }
}

// exp(x) for x <= 0, to about 2 ulp; NaN stays NaN. Results below 1e-26 (1e-282 in double) become 0, so that
// neither they nor their products are subnormal, which is many times slower on x86.
template <class Real>
inline Lanes<Real> exp_nonpositive(Lanes<Real> x) {
  constexpr bool single = sizeof(Real) == 4;
  constexpr int mantissa_bits = single ? 23 : 52;
  constexpr Real cutoff = single ? -60 : -650;
  // Adding this rounds to a whole number, and leaves that number's biased exponent in the lowest bits.
  constexpr Real rounder = Real(int64_t{3} << (mantissa_bits - 1)) + (single ? 127 : 1023);
  // ln 2 in two parts, the first short enough for its product with `power` to be exact.
  constexpr Real ln2_high = 0.693145751953125, ln2_low = 1.42860682030941723212e-6;

  const Lanes<Real> bounded = larger(x, splat(cutoff));
  const Lanes<Real> rounded = bounded * Real(1.44269504088896340736) + rounder;
  const Lanes<Real> power = rounded - rounder;
  const Lanes<Real> rest = (bounded - power * ln2_high) - power * ln2_low;
  const auto two_to_power =
      (Lanes<Real>)((Lanes<std::make_unsigned_t<Integer<Real>>>)rounded << mantissa_bits);
  return x < cutoff ? Lanes<Real>{} : two_to_power * exp_series<Real, 0, single ? 6 : 13>(rest);
}

}  // namespace pgmwn
