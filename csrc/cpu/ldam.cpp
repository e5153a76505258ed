// Weighted LDAM on the CPU: threads over rows, vectors along a row.
#include "ldam.h"

#include <string>

#include "lanes.h"
#include "runtime.h"

namespace pgmwn {
namespace {

void check_targets(const LdamBatch& batch) {
  for (int64_t row = 0; row < batch.rows; ++row) {
    const int64_t target = at<int64_t>(batch.target)[row];
    if (!is_valid_target(batch, target)) {
      throw std::out_of_range("target " + std::to_string(target) + " of row " + std::to_string(row) +
                              " is out of range for " + std::to_string(batch.classes) + " classes");
    }
  }
}

template <class Stored, class Real = RealOf<Stored>>
__attribute__((flatten)) LdamRow<Real> forward_row(const LdamBatch& batch, int64_t row) {
  const int64_t target = at<int64_t>(batch.target)[row];
  if (target == kIgnoredTarget) return {};
  const Stored* logits = at<Stored>(batch.logits) + row * batch.classes;
  constexpr Real lowest = -Real(INFINITY);

  Lanes<Real> maxima = splat(lowest);
  for_each_vector_except<Real>(target, batch.classes, [&](int64_t start, int count) {
    maxima = larger(maxima, first_lanes(load(logits + start, count), count, lowest));
  });
  const Real shift = shift_for(reduce(maxima, larger)), scale = batch.scale;

  // The row is in cache by now. Meanwhile, fetch the next one, which the pass above would wait for.
  const Stored* next = row + 1 < batch.rows ? logits + batch.classes : logits;
  Lanes<Real> exp_sums{}, z_sums{};
  for_each_vector_except<Real>(target, batch.classes, [&](int64_t start, int count) {
    __builtin_prefetch(next + start, 0, 2);
    const Lanes<Real> z = scale * (load(logits + start, count) - shift);
    exp_sums += exp_nonpositive<Real>(first_lanes(z, count, lowest));
    z_sums += first_lanes(z, count, Real(0));
  });
  return finish_row<Real>(batch, target, load(logits + target, 1)[0], shift, sum(exp_sums), sum(z_sums));
}

template <class Stored, class Real = RealOf<Stored>>
__attribute__((flatten)) void backward_row(const LdamBatch& batch, const LdamGradients& gradients,
                                           int64_t row) {
  const LdamRowGradient<Real> gradient = row_gradient<Real>(batch, gradients, row);
  if (gradients.weight) at<Real>(gradients.weight)[row] = gradient.of_weight;
  if (!gradients.logits) return;

  const int64_t target = at<int64_t>(batch.target)[row];
  const Stored* logits = at<Stored>(batch.logits) + row * batch.classes;
  Stored* result = at<Stored>(gradients.logits) + row * batch.classes;
  if (target == kIgnoredTarget) {
    std::memset(result, 0, batch.classes * sizeof(Stored));
    return;
  }
  const Real scale = batch.scale;
  for_each_vector<Real>(0, batch.classes, [&](int64_t start, int count) {
    const Lanes<Real> z = scale * (load(logits + start, count) - gradient.shift);
    store(result + start, gradient.slope * exp_nonpositive<Real>(z) - gradient.offset, count);
  });
  // The target alone can lie above the shift, where the loop's value means nothing.
  store(result + target, splat(gradient.at_target), 1);
}

template <class Stored, class Real = RealOf<Stored>>
__attribute__((flatten)) LdamRowCurvature<Real> curvature_row(const LdamBatch& batch,
                                                              const LdamCurvature& curvature, int64_t row) {
  const int64_t target = at<int64_t>(batch.target)[row], first = row * batch.classes;
  const Stored* direction = at<Stored>(curvature.direction) + first;
  Stored* result = at<Stored>(curvature.gradients.logits) + first;
  if (target == kIgnoredTarget) {
    std::memset(result, 0, batch.classes * sizeof(Stored));
    return {};
  }
  const Real scale = batch.scale, shift = at<LdamRow<Real>>(batch.saved)[row].shift;
  const auto exponentials = [&](int64_t start, int count) {
    const Lanes<Real> z = scale * (load(at<Stored>(batch.logits) + first + start, count) - shift);
    return exp_nonpositive<Real>(first_lanes(z, count, Real(0)));
  };

  Lanes<Real> exp_dots{}, direction_sums{};
  for_each_vector_except<Real>(target, batch.classes, [&](int64_t start, int count) {
    exp_dots += exponentials(start, count) * load(direction + start, count);
    direction_sums += load(direction + start, count);
  });
  const auto terms = row_curvature<Real>(batch, curvature.gradients, row, load(direction + target, 1)[0],
                                         sum(exp_dots), sum(direction_sums));
  for_each_vector_except<Real>(target, batch.classes, [&](int64_t start, int count) {
    const Lanes<Real> centred = load(direction + start, count) - terms.centre;
    store(result + start, terms.slope * exponentials(start, count) * centred, count);
  });
  store(result + target, splat(terms.at_target), 1);
  return terms;
}

}  // namespace

void ldam_forward(const LdamBatch& batch, Address loss, Address threads) {
  check_targets(batch);
  with_stored_type(batch.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    using Real = RealOf<Stored>;
    parallel_for(batch.rows, batch.classes, threads,
                 [&](int64_t row) { at<LdamRow<Real>>(batch.saved)[row] = forward_row<Stored>(batch, row); });
    double total = 0;
    for (int64_t row = 0; row < batch.rows; ++row) {
      const Real value = weighted_loss<Real>(batch, row);
      if (batch.reduction == kNone) at<Real>(loss)[row] = value;
      total += value;
    }
    if (batch.reduction != kNone) *at<Real>(loss) = total / divisor(batch);
  });
}

void ldam_backward(const LdamBatch& batch, const LdamGradients& gradients, Address threads) {
  check_targets(batch);
  with_stored_type(batch.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    if (gradients.logits) prefer_huge_pages(gradients.logits, batch.rows * batch.classes * sizeof(Stored));
    parallel_for(batch.rows, batch.classes, threads,
                 [&](int64_t row) { backward_row<Stored>(batch, gradients, row); });
  });
}

void ldam_curvature(const LdamBatch& batch, const LdamCurvature& curvature, Address threads) {
  check_targets(batch);
  with_stored_type(batch.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    prefer_huge_pages(curvature.gradients.logits, batch.rows * batch.classes * sizeof(Stored));
    parallel_for(batch.rows, batch.classes, threads, [&](int64_t row) {
      store_row_terms(curvature, row, curvature_row<Stored>(batch, curvature, row));
    });
  });
}

}  // namespace pgmwn
