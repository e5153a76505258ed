// Weighted LDAM: the arguments, and the arithmetic of a row, which the CPU and CUDA kernels share.
//
// A kernel only sweeps a row's *other* logits, for their maximum and their sum of exponentials. The target
// joins afterwards as one scalar, so the margin is never rounded against a large logit and a small loss
// keeps its digits.
#pragma once

#include <math.h>

#include "common.h"

namespace pgmwn {

constexpr int64_t kIgnoredTarget = -100;

// Matches _REDUCTIONS in pgmwn_fast/ops/ldam_launch.py.
enum Reduction : int { kNone, kSum, kMean };

// Tensors other than the logits, their gradient and the target hold `Real`: double for float64, else float.
struct LdamBatch {
  int dtype;
  int64_t rows, classes;
  Address logits;   // [N, C]
  Address target;   // [N] int64
  Address margins;  // [C]
  Address weight;   // [N], optional
  Address saved;    // [N] LdamRow, written by the forward pass
  double scale, smoothing;
  int reduction;
};

struct LdamGradients {
  Address upstream;         // [N], or one number
  int64_t upstream_stride;  // 0 for one number
  Address logits;           // [N, C], optional
  Address weight;           // [N], optional
};

// The second derivative: the gradients of <direction, the logits' gradient>.
struct LdamCurvature {
  LdamGradients gradients;  // none of them optional
  Address direction;        // [N, C], of the logits' dtype
  Address of_upstream;      // [N], to be summed if upstream is one number
};

// `executor` is the number of threads on the CPU, and the stream on CUDA.
void ldam_forward(const LdamBatch& batch, Address loss, Address executor);
void ldam_backward(const LdamBatch& batch, const LdamGradients& gradients, Address executor);
void ldam_curvature(const LdamBatch& batch, const LdamCurvature& curvature, Address executor);

template <class Real>
struct LdamRow {
  Real shift;       // taken off the logits before exp
  Real normaliser;  // another class has probability normaliser * exp(scale * (logit - shift))
  Real miss;        // 1 - probability of the target
  Real loss;        // unweighted
};

PGMWN_SHARED bool is_valid_target(const LdamBatch& batch, int64_t target) {
  return target == kIgnoredTarget || (target >= 0 && target < batch.classes);
}

// With no finite logit among the others, any finite shift makes their exponentials 0.
template <class Real>
PGMWN_SHARED Real shift_for(Real others_max) {
  return others_max == -Real(INFINITY) ? Real(0) : others_max;
}

// With z = scale * (logit - shift) over the other classes, exp_sum is the sum of exp(z), and z_sum that of
// z, which only label smoothing reads.
template <class Real>
PGMWN_SHARED LdamRow<Real> finish_row(const LdamBatch& batch, int64_t target, Real target_logit, Real shift,
                                      Real exp_sum, Real z_sum) {
  const Real target_z = Real(batch.scale) * ((target_logit - shift) - at<Real>(batch.margins)[target]);
  const Real others_z = log(exp_sum);
  const Real odds = others_z - target_z;  // log(miss / (1 - miss))
  const Real tail = exp(-fabs(odds));
  const Real log_tail = log1p(tail);
  const Real miss = (odds > 0 ? Real(1) : tail) / (1 + tail);

  Real loss = (odds > 0 ? odds : Real(0)) + log_tail;
  if (batch.smoothing > 0) {
    const Real share = Real(batch.smoothing / batch.classes);
    const Real log_total = (odds > 0 ? others_z : target_z) + log_tail;
    loss = (Real(1 - batch.smoothing) + share) * loss + share * (Real(batch.classes - 1) * log_total - z_sum);
  }
  return {shift, exp_sum == 0 ? Real(0) : miss / exp_sum, miss, loss};
}

template <class Real>
PGMWN_SHARED Real row_weight(const LdamBatch& batch, int64_t row) {
  if (at<int64_t>(batch.target)[row] == kIgnoredTarget) return 0;
  return batch.weight ? at<Real>(batch.weight)[row] : Real(1);
}

template <class Real>
PGMWN_SHARED Real weighted_loss(const LdamBatch& batch, int64_t row) {
  return row_weight<Real>(batch, row) * at<LdamRow<Real>>(batch.saved)[row].loss;
}

PGMWN_SHARED double divisor(const LdamBatch& batch) { return batch.reduction == kMean ? batch.rows : 1; }

template <class Real>
PGMWN_SHARED Real row_upstream(const LdamBatch& batch, const LdamGradients& gradients, int64_t row) {
  return at<Real>(gradients.upstream)[row * gradients.upstream_stride] / Real(divisor(batch));
}

// Another class's logit gets slope * exp(scale * (logit - shift)) - offset.
template <class Real>
struct LdamRowGradient {
  Real shift, slope, offset, at_target;
  Real of_weight;
};

template <class Real>
PGMWN_SHARED LdamRowGradient<Real> row_gradient(const LdamBatch& batch, const LdamGradients& gradients,
                                                int64_t row) {
  const LdamRow<Real> saved = at<LdamRow<Real>>(batch.saved)[row];
  const Real upstream = row_upstream<Real>(batch, gradients, row);
  const Real factor = upstream * row_weight<Real>(batch, row) * Real(batch.scale);
  const Real share = Real(batch.smoothing / batch.classes);
  return {saved.shift, factor * saved.normaliser, factor * share,
          factor * (Real(batch.smoothing) - share - saved.miss), upstream * saved.loss};
}

// Another class's logit gets slope * exp(scale * (logit - shift)) * (direction - centre).
template <class Real>
struct LdamRowCurvature {
  Real slope, centre, at_target;
  Real of_weight, of_upstream;
};

// Over the other classes, exp_dot is the sum of exp(z) * direction, and direction_sum that of direction.
template <class Real>
PGMWN_SHARED LdamRowCurvature<Real> row_curvature(const LdamBatch& batch, const LdamGradients& gradients,
                                                  int64_t row, Real target_direction, Real exp_dot,
                                                  Real direction_sum) {
  const LdamRow<Real> saved = at<LdamRow<Real>>(batch.saved)[row];
  const Real upstream = row_upstream<Real>(batch, gradients, row), weight = row_weight<Real>(batch, row);
  const Real scale = batch.scale, share = Real(batch.smoothing / batch.classes);
  // The mean of the direction under the softmax, less its value at the target.
  const Real excess = saved.normaliser * exp_dot - saved.miss * target_direction;
  const Real loss_slope =
      scale * (excess + (Real(batch.smoothing) - share) * target_direction - share * direction_sum);
  const Real factor = upstream * weight * scale * scale;
  return {factor * saved.normaliser, target_direction + excess, factor * (saved.miss - 1) * excess,
          upstream * loss_slope, weight * loss_slope / Real(divisor(batch))};
}

template <class Real>
PGMWN_SHARED void store_row_terms(const LdamCurvature& curvature, int64_t row,
                                  const LdamRowCurvature<Real>& terms) {
  at<Real>(curvature.gradients.weight)[row] = terms.of_weight;
  at<Real>(curvature.of_upstream)[row] = terms.of_upstream;
}

}  // namespace pgmwn
