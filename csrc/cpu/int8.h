// What lies between the int8 products of a packed encoder. Matrices are contiguous [rows, width], and all that
// is not an integer is float32.
#pragma once

#include "common.h"

namespace pgmwn {

// Stands for values[t, c] * scales[t]. A row's largest magnitude becomes 127.
struct Int8Rows {
  Address values, scales;
};

// Stands for sums[t, c] * row_scales[t] * column_scales[c] + bias[c], with int32 sums.
struct Int8Product {
  Address sums, row_scales, column_scales, bias;
};

void quantize(int64_t rows, int64_t width, Address inputs, Int8Rows quantized, int threads);

void dequantize(int64_t rows, int64_t width, Int8Product product, Address outputs, int threads);

void gelu_quantize(int64_t rows, int64_t width, Int8Product product, Int8Rows quantized, int threads);

// Writes LayerNorm(residual + product) both to `outputs` and to `quantized`.
void add_norm_quantize(int64_t rows, int64_t width, Int8Product product, Address residual, Address gain,
                       Address bias, double epsilon, Address outputs, Int8Rows quantized, int threads);

}  // namespace pgmwn
