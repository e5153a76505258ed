// GELU, and dropout + residual + LayerNorm: one pass over memory each.
#include <algorithm>

#include "dropout.h"
#include "layer_rows.h"
#include "runtime.h"

namespace pgmwn {
namespace {

constexpr int64_t kBlock = 4096;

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
      Lanes<Real> totals{};
      for_each_vector<Real>(0, width, [&](int64_t start, int count) {
        const Lanes<Real> added = load(at<Stored>(branch) + first + start, count) *
                                      dropout_factors<Real>(dropout, first + start, count) +
                                  load(at<Stored>(residual) + first + start, count);
        store(sums + start, added);
        totals += added;
      });
      at<Real>(inverse_deviations)[row] =
          standardize_row(sums, width, totals, epsilon, [&](int64_t start, int count, Lanes<Real> standard) {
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
