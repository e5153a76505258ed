// GELU and LayerNorm on one row, for the kernels in floating point and in int8.
#pragma once

#include <cmath>
#include <vector>

#include "lanes.h"

namespace pgmwn {

// The normal distribution's mass above `size` >= 0, given exp(-size^2 / 2).
template <class Real>
inline Lanes<Real> upper_tail(Lanes<Real> size, Lanes<Real> bell) {
  if constexpr (sizeof(Real) == 8) {
    for (int lane = 0; lane < kLanes<Real>; ++lane) size[lane] = std::erfc(size[lane] * M_SQRT1_2) / 2;
    return size;
  } else {  // Abramowitz and Stegun 26.2.17, within 7.5e-8
    const Lanes<Real> t = 1 / (1 + 0.2316419f * size);
    const Lanes<Real> series =
        t *
        (0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    return 0.3989422804f * bell * series;
  }
}

template <class Stored, class Real = RealOf<Stored>>
__attribute__((flatten)) void gelu_block(const Stored* inputs, Stored* outputs, Stored* slopes, int64_t begin,
                                         int64_t end) {
  for_each_vector<Real>(begin, end, [=](int64_t start, int count) {
    const Lanes<Real> x = load(inputs + start, count), bell = exp_nonpositive<Real>(Real(-0.5) * x * x);
    const Lanes<Real> tail = upper_tail<Real>(larger(x, -x), bell), below = x < 0 ? tail : 1 - tail;
    store(outputs + start, x * below, count);
    if (slopes) store(slopes + start, below + Real(0.3989422804014327) * x * bell, count);
  });
}

template <class Real>
Real* row_scratch(int64_t width) {
  thread_local std::vector<Real> scratch;
  scratch.resize(width + kLanes<Real>);
  return scratch.data();
}

// Standardises `row`, whose lanes add up to `totals`, and calls write(start, count, vector) for each part of
// the result. Returns the inverse of the standard deviation.
template <class Real, class Write>
inline Real standardize_row(const Real* row, int64_t width, Lanes<Real> totals, double epsilon, Write write) {
  const Real mean = sum(totals) / width;
  Lanes<Real> squares{};
  for_each_vector<Real>(0, width, [&](int64_t start, int count) {
    const Lanes<Real> centred = first_lanes(load(row + start) - mean, count, Real(0));
    squares += centred * centred;
  });
  const Real inverse = 1 / std::sqrt(sum(squares) / width + Real(epsilon));
  for_each_vector<Real>(
      0, width, [&](int64_t start, int count) { write(start, count, (load(row + start) - mean) * inverse); });
  return inverse;
}

}  // namespace pgmwn
