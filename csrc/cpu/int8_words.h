// What differs between instruction sets in the int8 product. A "word" is 32 bits of neighbours along the depth.
// One instruction multiplies two words' numbers in pairs, and adds the products up. Both sets give the same sums.
#pragma once

#include <immintrin.h>

#include "lanes.h"

namespace pgmwn {

using Floats = Lanes<float>;
using Words = Lanes<int32_t>;

constexpr int kVector = kLanes<float>;
constexpr int kTileVectors = 3;

#ifdef __AVX512F__

// VNNI takes four unsigned bytes and four signed ones, so the left factor's are shifted up by 128.
using Number = int8_t;
constexpr int32_t kShift = 0x80808080;
constexpr int kTileRows = 8;  // a tile's sums take 24 of the 32 registers
constexpr int64_t kCachedNumbers = 400'000;  // of the left factor, which stays in the second-level cache
constexpr __mmask16 kAllLanes = 0xffff;  // GCC 12 warns of the intrinsics that take no mask

// In assembly, so that the rest of this build needs no VNNI.
inline Words add_products(Words sums, Words left, Words right) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
  return sums;
}

inline __m512i rounded(Floats values) { return _mm512_maskz_cvtps_epi32(kAllLanes, values); }

// Joins the vectors part(0), part(1)... of 32-bit numbers into one vector of words.
template <class Part>
inline Words narrowed(Part part) {
  const __m512i bytes =
      _mm512_packs_epi16(_mm512_packs_epi32(part(0), part(1)), _mm512_packs_epi32(part(2), part(3)));
  // Packing works within each quarter of a vector, and so leaves the words transposed.
  const Words order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return (Words)_mm512_maskz_permutexvar_epi32(kAllLanes, (__m512i)order, bytes);
}

#else

// AVX2's product of bytes saturates, so each number takes 16 bits. That is still twice the rate of float32.
using Number = int16_t;
constexpr int32_t kShift = 0;
constexpr int kTileRows = 4;  // a tile's sums take 12 of the 16 registers
constexpr int64_t kCachedNumbers = 100'000;

// In assembly, or the compiler keeps several products at once, and moves the sums out of their registers.
inline Words add_products(Words sums, Words left, Words right) {
  Words products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(left), "xm"(right));
  return sums;
}

inline __m256i rounded(Floats values) { return _mm256_cvtps_epi32(values); }

template <class Part>
inline Words narrowed(Part part) {
  return (Words)_mm256_permute4x64_epi64(_mm256_packs_epi32(part(0), part(1)), 0b11'01'10'00);
}

#endif

constexpr int kPerWord = sizeof(int32_t) / sizeof(Number);

}  // namespace pgmwn
