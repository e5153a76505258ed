// GELU, and dropout + residual + LayerNorm: one pass over memory each.
#include <algorithm>
#include <cmath>
#include <vector>

#include "dropout.h"
#include "runtime.h"

namespace pgmwn {
namespace {

constexpr int64_t kBlock = 4096;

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

// The normal distribution's mass below x, from a polynomial. It gives GELU within 2e-4 for |x| <= 4, and beyond that
// within 5e-5 |x|, in a third of the time.
inline Lanes<float> rough_mass_below(Lanes<float> x) {
  constexpr float kCoefficients[] = {2.258878311e-08, -1.588858880e-06, 4.776456933e-05, -8.121946455e-04,
                                     8.763728683e-03, -6.455450202e-02, 3.978703379e-01};
  const Lanes<float> bounded = -larger(-larger(x, splat(-4.0f)), splat(-4.0f));
  Lanes<float> series{};
#pragma GCC unroll 7
  for (const float coefficient : kCoefficients) series = series * (bounded * bounded) + coefficient;
  return 0.5f + bounded * series;
}

template <class Stored, class Real = RealOf<Stored>>
__attribute__((flatten)) void gelu_block(const Stored* inputs, Stored* outputs, Stored* slopes, int64_t begin,
                                         int64_t end) {
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    if (!slopes) {  // for prediction, where bfloat16 rounds more than this does
      return for_each_vector<float>(begin, end, [=](int64_t start, int count) {
        const Lanes<float> x = load(inputs + start, count);
        store(outputs + start, x * rough_mass_below(x), count);
      });
    }
  }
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

}  // namespace

void gelu(int dtype, int64_t size, Address inputs, Address outputs, Address slopes, int threads) {
  with_stored_type(dtype, [&](auto stored) {
    using Stored = decltype(stored);
    parallel_for((size + kBlock - 1) / kBlock, kBlock, threads, [&](int64_t block) {
      gelu_block(at<Stored>(inputs), at<Stored>(outputs), at<Stored>(slopes), block * kBlock,
                 std::min(size, (block + 1) * kBlock));
    });
  });
}

void add_norm(int dtype, int64_t rows, int64_t width, Address branch, Address residual, Dropout dropout,
              Address gain, Address bias, double epsilon, Address outputs, Address normalized,
              Address inverse_deviations, int threads) {
  with_stored_type(dtype, [&](auto stored) {
    using Stored = decltype(stored);
    using Real = RealOf<Stored>;
    parallel_for(rows, width, threads, [=](int64_t row) __attribute__((flatten)) {
      const int64_t first = row * width;
      Real* sums = row_scratch<Real>(width);
      Lanes<Real> totals{}, squares{};
      for_each_vector<Real>(0, width, [&](int64_t start, int count) {
        const Lanes<Real> added = load(at<Stored>(branch) + first + start, count) *
                                      dropout_factors<Real>(dropout, first + start, count) +
                                  load(at<Stored>(residual) + first + start, count);
        store(sums + start, added);
        totals += added;
      });
      const Real mean = sum(totals) / width;
      for_each_vector<Real>(0, width, [&](int64_t start, int count) {
        const Lanes<Real> centred = first_lanes(load(sums + start) - mean, count, Real(0));
        squares += centred * centred;
      });
      const Real inverse = 1 / std::sqrt(sum(squares) / width + Real(epsilon));
      at<Real>(inverse_deviations)[row] = inverse;
      for_each_vector<Real>(0, width, [&](int64_t start, int count) {
        const Lanes<Real> standard = (load(sums + start) - mean) * inverse;
        store(at<Stored>(normalized) + first + start, standard, count);
        store(at<Stored>(outputs) + first + start,
              standard * load(at<Real>(gain) + start, count) + load(at<Real>(bias) + start, count), count);
      });
    });
  });
}

void add_norm_backward(int dtype, int64_t rows, int64_t width, Address upstream, Dropout dropout,
                       Address gain, Address normalized, Address inverse_deviations, Address of_branch,
                       Address of_residual, int threads) {
  with_stored_type(dtype, [&](auto stored) {
    using Stored = decltype(stored);
    using Real = RealOf<Stored>;
    parallel_for(rows, width, threads, [=](int64_t row) __attribute__((flatten)) {
      const int64_t first = row * width;
      const Stored* standard = at<Stored>(normalized) + first;
      const auto of_standard = [&](int64_t start, int count) {
        return load(at<Stored>(upstream) + first + start, count) * load(at<Real>(gain) + start, count);
      };
      Lanes<Real> totals{}, dots{};
      for_each_vector<Real>(0, width, [&](int64_t start, int count) {
        totals += of_standard(start, count);
        dots += of_standard(start, count) * load(standard + start, count);
      });
      const Real mean = sum(totals) / width, along = sum(dots) / width;
      const Real inverse = at<Real>(inverse_deviations)[row];
      for_each_vector<Real>(0, width, [&](int64_t start, int count) {
        const Lanes<Real> of_sum =
            inverse * (of_standard(start, count) - mean - along * load(standard + start, count));
        store(at<Stored>(of_residual) + first + start, of_sum, count);
        if (dropout.noise) {
          store(at<Stored>(of_branch) + first + start,
                of_sum * dropout_factors<Real>(dropout, first + start, count), count);
        }
      });
    });
  });
}

}  // namespace pgmwn
