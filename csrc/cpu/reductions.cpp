// The tape's sums, taken in float32 or better with no converted copy.
#include <algorithm>

#include "encoder.h"
#include "lanes.h"
#include "runtime.h"

namespace pgmwn {

void sample_sums(int dtype, int64_t rows, int64_t width, Address values, Address owner, int64_t samples,
                 Address sums, int threads) {
  with_stored_type(dtype, [&](auto stored) {
    using Stored = decltype(stored);
    using Real = RealOf<Stored>;
    std::fill_n(at<Real>(sums), samples * width, Real(0));
    // Threads take columns, so each sum has one order.
    const int64_t share = (width + 64 * threads - 1) / (64 * threads) * 64;
    parallel_for(threads, rows * share, threads, [=](int64_t part) __attribute__((flatten)) {
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t sample = owner ? at<int64_t>(owner)[row] : 0;
        if (sample < 0 || sample >= samples) continue;
        Real* total = at<Real>(sums) + sample * width;
        const Stored* added = at<Stored>(values) + row * width;
        for_each_vector<Real>(
            part * share, std::min(width, (part + 1) * share), [=](int64_t start, int count) {
              store(total + start, load(total + start, count) + load(added + start, count), count);
            });
      }
    });
  });
}

void row_dots(int dtype, int64_t rows, int64_t width, Address left, Address right, Address dots,
              int threads) {
  with_stored_type(dtype, [&](auto stored) {
    using Stored = decltype(stored);
    using Real = RealOf<Stored>;
    parallel_for(rows, width, threads, [=](int64_t row) __attribute__((flatten)) {
      Lanes<Real> products{};
      for_each_vector<Real>(row * width, (row + 1) * width, [&](int64_t start, int count) {
        products += load(at<Stored>(left) + start, count) * load(at<Stored>(right) + start, count);
      });
      at<Real>(dots)[row] = sum(products);
    });
  });
}

}  // namespace pgmwn
