// What differs between instruction sets in the int8 product. A "word" is four bytes, neighbours along the depth.
// One instruction multiplies two words' bytes in pairs, and adds the products up.
#pragma once

#include <immintrin.h>

#include "lanes.h"

namespace pgmwn {

using Floats = Lanes<float>;
using Words = Lanes<int32_t>;

constexpr int kVector = kLanes<float>;
constexpr int kPerWord = 4;
constexpr int kTileVectors = 3;

// How one factor's rows are rounded. `int8_reference` in ops/_encoder/int8.py has the same numbers.
struct Rounding {
  int32_t shift;  // the instructions take unsigned bytes on the left, so those are shifted up by 128
  float largest;  // of the whole numbers
  float longest;  // the Euclidean length of the numbers that go into one 16-bit sum
};

#ifdef __AVX512F__

constexpr int kRunWords = 0;  // VNNI adds in 32 bits, so a whole row is one run
constexpr Rounding kLeft{int32_t(0x80808080), 127, 0}, kRight{0, 127, 0};
constexpr int kTileRows = 8;  // a tile's sums take 24 of the 32 registers
constexpr int64_t kCachedNumbers = 400'000;  // of the left factor, which stays in the second-level cache
constexpr __mmask16 kAllLanes = 0xffff;  // GCC 12 warns of the intrinsics that take no mask

// In assembly, so that the rest of this build needs no VNNI.
inline Words add_products(Words sums, Words left, Words right) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
  return sums;
}

inline Words negated(Words sums) { return -sums; }

inline Words widened(Words sums) { return sums; }

inline Floats by_half_words(Floats values) { return values; }  // with no 16-bit sums, nothing reads it

inline Floats reflected(Floats values) { return values; }

inline void reflect(Floats (&)[kPerWord]) {}

inline Floats square_roots(Floats values) { return _mm512_maskz_sqrt_ps(kAllLanes, values); }

inline __m512i rounded(Floats values) { return _mm512_maskz_cvtps_epi32(kAllLanes, values); }

// Joins the vectors part(0) to part(3) of 32-bit numbers into one vector of words.
template <class Part>
inline Words narrowed(Part part) {
  const __m512i bytes =
      _mm512_packs_epi16(_mm512_packs_epi32(part(0), part(1)), _mm512_packs_epi32(part(2), part(3)));
  // Packing works within each quarter of a vector, and so leaves the words transposed.
  const Words order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return (Words)_mm512_maskz_permutexvar_epi32(kAllLanes, (__m512i)order, bytes);
}

#else

// AVX2 adds each half of a word into a sum of 16 bits. To widen those at every word would halve the rate, so they
// last for a run of words, and the rounding rules out an overflow:
// - Two products saturate above 32767, and 2 x 255 x 64 is less.
// - A run's sum is a dot product of 24 numbers. Rounding adds at most sqrt(24) / 2 to each side's length, so by
//   Cauchy-Schwarz it is at most (210 + 2.5) x (150 + 2.5) = 32407. The shift may wrap it around, but cancels.
constexpr int kRunWords = 12;
constexpr Rounding kLeft{int32_t(0x80808080), 127, 210}, kRight{0, 64, 150};
constexpr int kTileRows = 4;  // a tile's sums take 12 of the 16 registers
constexpr int64_t kCachedNumbers = 200'000;

// In assembly, or the compiler keeps several products at once, and moves the sums out of their registers.
inline Words add_products(Words sums, Words left, Words right) {
  Words products;
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(left), "xm"(right));
  return sums;
}

inline Words negated(Words sums) { return (Words)(-(Lanes<uint16_t>)sums); }

inline Words widened(Words sums) { return (Words)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

// Gives each lane the sum of the lanes whose numbers go into the same half of a word.
inline Floats by_half_words(Floats values) {
  values += _mm256_permute_ps(values, 0b10'11'00'01);
  return values + _mm256_permute2f128_ps(values, values, 1);
}

// Takes each number of a word from half of the word's sum. Done to both factors, this reflection keeps their product.
// It spreads an outlier over four places, which wins back the precision that the narrow limits cost.
inline Floats reflected(Floats values) {
  const Floats pairs = values + _mm256_permute_ps(values, 0b10'11'00'01);
  return 0.5f * (pairs + _mm256_permute_ps(pairs, 0b01'00'11'10)) - values;
}

// The same, for words whose numbers lie in one lane of four vectors.
inline void reflect(Floats (&values)[kPerWord]) {
  const Floats sums = (values[0] + values[1]) + (values[2] + values[3]);
  for (Floats& value : values) value = 0.5f * sums - value;
}

inline Floats square_roots(Floats values) { return _mm256_sqrt_ps(values); }

inline __m256i rounded(Floats values) { return _mm256_cvtps_epi32(values); }

template <class Part>
inline Words narrowed(Part part) {
  const __m256i bytes =
      _mm256_packs_epi16(_mm256_packs_epi32(part(0), part(1)), _mm256_packs_epi32(part(2), part(3)));
  return (Words)_mm256_permutevar8x32_epi32(bytes, (__m256i)Words{0, 4, 1, 5, 2, 6, 3, 7});
}

#endif

}  // namespace pgmwn
