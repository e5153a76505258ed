// Matrix products in int8, for processors with AVX2 or with AVX-512 VNNI. The baseline build lacks them.
// Each row of each factor is rounded by a scale of its own, and the sums are exact.
#pragma once

#include "common.h"

namespace pgmwn {

// A matrix [rows, depth] of float32 or bfloat16. It is contiguous, or else its transpose is.
struct Factor {
  int dtype;
  Address data;
  int64_t rows, depth;
  bool is_transposed;
};

// The number of 32-bit words that `int8_pack` writes.
int64_t int8_packed_size(int64_t rows, int64_t depth);

// Rounds a right factor, and lays it out for `int8_product`.
void int8_pack(Factor right, Address packed, int threads);

// outputs [left.rows, columns] = left @ right.T + bias. The bias is float32, and may be absent.
void int8_product(Factor left, Address packed_right, int64_t columns, Address bias, int output_dtype,
                  Address outputs, int threads);

}  // namespace pgmwn
