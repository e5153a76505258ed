// What lies between the matrix products of a packed encoder, and the tape's reductions, on the CPU.
// Matrices are contiguous and of `dtype`. Sums, gains and biases are float64 for float64, else float32.
#pragma once

#include "common.h"

namespace pgmwn {

// An element is dropped where its byte of `noise` is below `threshold`. Without noise, nothing is.
struct Dropout {
  Address noise;
  int threshold;
};

// qkv is [T, 3, heads, head_width], and a title begins at each 0 of positions [T] int64. The noise is
// [T keys, heads, noise_width query positions]. Without `upstream`, result is the output [T, heads,
// head_width]. With that output's gradient as `upstream`, it is the gradient of qkv. `distance_bias`
// [heads, 2 * reach - 1] may be absent. Its column query - key + reach - 1 is added to the scores.
void attention(int dtype, int64_t tokens, int64_t heads, int64_t head_width, Address qkv, Address positions,
               Dropout dropout, int64_t noise_width, Address distance_bias, int64_t reach, Address upstream,
               Address result, int threads);

// `slopes`, the derivative, may be absent.
void gelu(int dtype, int64_t size, Address inputs, Address outputs, Address slopes, int threads);

// outputs = LayerNorm(residual + dropout(branch)). `normalized` is that before gain and bias.
void add_norm(int dtype, int64_t rows, int64_t width, Address branch, Address residual, Dropout dropout,
              Address gain, Address bias, double epsilon, Address outputs, Address normalized,
              Address inverse_deviations, int threads);

// Without noise the two gradients are equal, and `of_branch` is not written.
void add_norm_backward(int dtype, int64_t rows, int64_t width, Address upstream, Dropout dropout,
                       Address gain, Address normalized, Address inverse_deviations, Address of_branch,
                       Address of_residual, int threads);

// sums[owner[t]] += values[t], from zero, for the owners in [0, samples). Without `owner`, all rows are
// sample 0's.
void sample_sums(int dtype, int64_t rows, int64_t width, Address values, Address owner, int64_t samples,
                 Address sums, int threads);

// outputs = inputs [rows, depth] @ weights.T + bias, in float32. The weights are `panels` [panel_count,
// depth, panel_width()], each the transpose of that many rows.
int panel_width();
void few_rows_product(int64_t rows, int64_t panel_count, int64_t depth, Address inputs, Address panels,
                      Address bias, Address outputs, int threads);

void row_dots(int dtype, int64_t rows, int64_t width, Address left, Address right, Address dots, int threads);

}  // namespace pgmwn
