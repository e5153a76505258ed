// The Python face of LDAM, the same in the CPU and CUDA modules.
#pragma once

#include <pybind11/pybind11.h>

#include <tuple>

#include "ldam.h"

namespace pgmwn {

using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

// The fields of LdamBatch, in order.
using LdamFields =
    std::tuple<int, int64_t, int64_t, Address, Address, Address, Address, Address, double, double, int>;

inline LdamBatch to_batch(const LdamFields& fields) {
  return std::apply([](auto... field) { return LdamBatch{field...}; }, fields);
}

inline void bind_ldam(pybind11::module_& module) {
  module.def(
      "ldam_forward",
      [](const LdamFields& batch, Address loss, Address executor) {
        ldam_forward(to_batch(batch), loss, executor);
      },
      WithoutGil());
  module.def(
      "ldam_backward",
      [](const LdamFields& batch, Address upstream, int64_t upstream_stride, Address logits_gradient,
         Address weight_gradient, Address executor) {
        ldam_backward(to_batch(batch), {upstream, upstream_stride, logits_gradient, weight_gradient},
                      executor);
      },
      WithoutGil());
  module.def(
      "ldam_curvature",
      [](const LdamFields& batch, Address upstream, int64_t upstream_stride, Address direction,
         Address of_logits, Address of_weight, Address of_upstream, Address executor) {
        const LdamGradients gradients{upstream, upstream_stride, of_logits, of_weight};
        ldam_curvature(to_batch(batch), {gradients, direction, of_upstream}, executor);
      },
      WithoutGil());
}

}  // namespace pgmwn
