// Turns a vector of noise bytes into dropout's factors.
#pragma once

#include "encoder.h"
#include "lanes.h"

namespace pgmwn {

template <class Real>
inline Lanes<Real> dropout_factors(Dropout dropout, int64_t start, int count) {
  if (!dropout.noise) return splat(Real(1));
  using Bytes = typename VectorOf<uint8_t, kLanes<Real>>::type;
  const Bytes bytes = load_first<Bytes>(at<uint8_t>(dropout.noise) + start, count);
  const auto is_kept = __builtin_convertvector(bytes, Lanes<Integer<Real>>) >= dropout.threshold;
  return is_kept ? splat(Real(256) / (256 - dropout.threshold)) : Lanes<Real>{};
}

}  // namespace pgmwn
