// Each kernel takes one row through all its stages while that row is in the first-level cache.
#include "int8.h"

#include "layer_rows.h"
#include "runtime.h"

namespace pgmwn {
namespace {

using Bytes = VectorOf<int8_t, kLanes<float>>::type;

// Adding this rounds to the nearest whole number, and leaves that number in the lowest bits.
constexpr float kRounder = 3 << 22;

inline void quantize_row(const float* inputs, int64_t row, int64_t width, Int8Rows quantized) {
  Lanes<float> largest{}, zeros{};
  for_each_vector<float>(0, width, [&](int64_t start, int count) {
    const Lanes<float> x = load(inputs + start, count);
    largest = larger(largest, larger(x, -x));
    zeros += x * 0;  // NaN if an element is not finite, so that the scale passes the fault on
  });
  const float scale = larger(reduce(largest, larger), 1e-30f) / 127, inverse = 1 / scale;
  at<float>(quantized.scales)[row] = scale + sum(zeros);
  for_each_vector<float>(0, width, [&](int64_t start, int count) {
    const auto rounded = (Lanes<int32_t>)(load(inputs + start, count) * inverse + kRounder);
    store_first(at<int8_t>(quantized.values) + row * width + start, __builtin_convertvector(rounded, Bytes),
                count);
  });
}

inline Lanes<float> dequantized(Int8Product product, int64_t row, int64_t width, int64_t start, int count) {
  const auto sums = load_first<Lanes<int32_t>>(at<int32_t>(product.sums) + row * width + start, count);
  const Lanes<float> scales =
      at<float>(product.row_scales)[row] * load(at<float>(product.column_scales) + start, count);
  return __builtin_convertvector(sums, Lanes<float>) * scales + load(at<float>(product.bias) + start, count);
}

inline void dequantize_row(Int8Product product, int64_t row, int64_t width, float* outputs) {
  for_each_vector<float>(0, width, [&](int64_t start, int count) {
    store(outputs + start, dequantized(product, row, width, start, count), count);
  });
}

}  // namespace

void quantize(int64_t rows, int64_t width, Address inputs, Int8Rows quantized, int threads) {
  parallel_for(rows, width, threads, [=](int64_t row) __attribute__((flatten)) {
    quantize_row(at<float>(inputs) + row * width, row, width, quantized);
  });
}

void dequantize(int64_t rows, int64_t width, Int8Product product, Address outputs, int threads) {
  parallel_for(rows, width, threads, [=](int64_t row) __attribute__((flatten)) {
    dequantize_row(product, row, width, at<float>(outputs) + row * width);
  });
}

void gelu_quantize(int64_t rows, int64_t width, Int8Product product, Int8Rows quantized, int threads) {
  parallel_for(rows, width, threads, [=](int64_t row) __attribute__((flatten)) {
    float* values = row_scratch<float>(width);
    dequantize_row(product, row, width, values);
    gelu_block<float>(values, values, nullptr, 0, width);
    quantize_row(values, row, width, quantized);
  });
}

void add_norm_quantize(int64_t rows, int64_t width, Int8Product product, Address residual, Address gain,
                       Address bias, double epsilon, Address outputs, Int8Rows quantized, int threads) {
  parallel_for(rows, width, threads, [=](int64_t row) __attribute__((flatten)) {
    float *sums = row_scratch<float>(width), *result = at<float>(outputs) + row * width;
    Lanes<float> totals{};
    for_each_vector<float>(0, width, [&](int64_t start, int count) {
      const Lanes<float> added =
          dequantized(product, row, width, start, count) + load(at<float>(residual) + row * width + start, count);
      store(sums + start, added);
      totals += added;
    });
    standardize_row(sums, width, totals, epsilon, [&](int64_t start, int count, Lanes<float> standard) {
      store(result + start, standard * load(at<float>(gain) + start, count) + load(at<float>(bias) + start, count),
            count);
    });
    quantize_row(result, row, width, quantized);
  });
}

}  // namespace pgmwn
