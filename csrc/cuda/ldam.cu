// Weighted LDAM on CUDA: a block per row, which reads it once. There are no atomics, so results repeat.
#undef NDEBUG  // The check on targets is part of the op.
#include <assert.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "ldam.h"

namespace pgmwn {
namespace {

constexpr int kWarp = 32, kMaxThreads = 512;

// Loads that a thread has in flight at once.
constexpr int kUnroll = 8;

template <class Stored>
using RealOf = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

// Every thread of the block gets the result.
template <class Real, class Combine>
__device__ Real block_reduce(Real value, Combine combine) {
  __shared__ Real of_warp[kMaxThreads / kWarp];
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffff, value, distance));
  }
  __syncthreads();  // The previous reduction may still be reading.
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, of_warp[warp]);
  return value;
}

template <class Real>
__device__ Real block_sum(Real value) {
  return block_reduce(value, [](Real left, Real right) { return left + right; });
}

// Calls body(values, first) on this thread's share of a row, where values[i] is column first + i *
// blockDim.x. The target's column and those past the end read as -inf.
template <class Stored, class Body>
__device__ void for_others(const LdamBatch& batch, int64_t row, int64_t target, Body body) {
  using Real = RealOf<Stored>;
  const Stored* logits = at<Stored>(batch.logits) + row * batch.classes;
  for (int64_t first = threadIdx.x; first < batch.classes; first += kUnroll * blockDim.x) {
    Stored stored[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int64_t column = first + i * blockDim.x;
      stored[i] = column < batch.classes && column != target ? logits[column] : Stored(-INFINITY);
    }
    Real values[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) values[i] = Real(stored[i]);
    body(values, first);
  }
}

template <class Stored, class Real = RealOf<Stored>>
__device__ LdamRow<Real> forward_row(const LdamBatch& batch, int64_t row) {
  const int64_t target = at<int64_t>(batch.target)[row];
  assert(is_valid_target(batch, target) && "weighted_ldam_loss: target out of range");
  if (target == kIgnoredTarget) return {};
  const Real scale = batch.scale;

  // exp_sum is relative to the maximum so far, and is rescaled whenever that rises.
  Real maximum = -Real(INFINITY), exp_sum = 0;
  const auto raise_maximum = [&](Real raised) {
    exp_sum *= exp(scale * (maximum - shift_for(raised)));
    maximum = raised;
  };
  for_others<Stored>(batch, row, target, [&](const Real(&values)[kUnroll], int64_t) {
    Real raised = maximum;
    for (Real value : values) raised = fmax(raised, value);
    raise_maximum(raised);
    for (Real value : values) exp_sum += exp(scale * (value - shift_for(maximum)));
  });
  raise_maximum(block_reduce(maximum, [](Real left, Real right) { return fmax(left, right); }));
  const Real shift = shift_for(maximum);

  const Stored* logits = at<Stored>(batch.logits) + row * batch.classes;
  Real z_sum = 0;
  if (batch.smoothing > 0) {
    for (int64_t column = threadIdx.x; column < batch.classes; column += blockDim.x) {
      if (column != target) z_sum += scale * (Real(logits[column]) - shift);
    }
    z_sum = block_sum(z_sum);
  }
  return finish_row<Real>(batch, target, Real(logits[target]), shift, block_sum(exp_sum), z_sum);
}

template <class Stored, class Real = RealOf<Stored>>
__global__ void __launch_bounds__(kMaxThreads) forward_kernel(LdamBatch batch, Real* loss) {
  for (int64_t row = blockIdx.x; row < batch.rows; row += gridDim.x) {
    const LdamRow<Real> saved = forward_row<Stored>(batch, row);
    if (threadIdx.x == 0) {
      at<LdamRow<Real>>(batch.saved)[row] = saved;
      if (batch.reduction == kNone) loss[row] = weighted_loss<Real>(batch, row);
    }
  }
}

template <class Real>
__global__ void __launch_bounds__(kMaxThreads) total_kernel(LdamBatch batch, Real* loss) {
  double total = 0;
  for (int64_t row = threadIdx.x; row < batch.rows; row += blockDim.x)
    total += weighted_loss<Real>(batch, row);
  total = block_sum(total);
  if (threadIdx.x == 0) *loss = total / divisor(batch);
}

template <class Stored, class Real = RealOf<Stored>>
__global__ void __launch_bounds__(kMaxThreads) backward_kernel(LdamBatch batch, LdamGradients gradients) {
  const Real scale = batch.scale;
  for (int64_t row = blockIdx.x; row < batch.rows; row += gridDim.x) {
    const LdamRowGradient<Real> gradient = row_gradient<Real>(batch, gradients, row);
    if (gradients.weight && threadIdx.x == 0) at<Real>(gradients.weight)[row] = gradient.of_weight;
    if (!gradients.logits) continue;

    const int64_t target = at<int64_t>(batch.target)[row];
    Stored* result = at<Stored>(gradients.logits) + row * batch.classes;
    for_others<Stored>(batch, row, target, [&](const Real(&values)[kUnroll], int64_t first) {
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        const int64_t column = first + i * blockDim.x;
        Real value = gradient.slope * exp(scale * (values[i] - gradient.shift)) - gradient.offset;
        if (column == target) value = gradient.at_target;
        if (column < batch.classes) result[column] = Stored(target == kIgnoredTarget ? Real(0) : value);
      }
    });
  }
}

template <class Stored, class Real = RealOf<Stored>>
__global__ void __launch_bounds__(kMaxThreads) curvature_kernel(LdamBatch batch, LdamCurvature curvature) {
  for (int64_t row = blockIdx.x; row < batch.rows; row += gridDim.x) {
    const int64_t target = at<int64_t>(batch.target)[row], first = row * batch.classes;
    const Stored* direction = at<Stored>(curvature.direction) + first;
    const Real scale = batch.scale, shift = at<LdamRow<Real>>(batch.saved)[row].shift;
    const auto exponential = [&](int64_t column) {
      return exp(scale * (Real(at<Stored>(batch.logits)[first + column]) - shift));
    };

    LdamRowCurvature<Real> terms{};
    if (target != kIgnoredTarget) {
      Real exp_dot = 0, direction_sum = 0;
      for (int64_t column = threadIdx.x; column < batch.classes; column += blockDim.x) {
        if (column == target) continue;
        exp_dot += exponential(column) * Real(direction[column]);
        direction_sum += Real(direction[column]);
      }
      exp_dot = block_sum(exp_dot);
      direction_sum = block_sum(direction_sum);
      terms = row_curvature(batch, curvature.gradients, row, Real(direction[target]), exp_dot, direction_sum);
    }
    if (threadIdx.x == 0) store_row_terms(curvature, row, terms);
    for (int64_t column = threadIdx.x; column < batch.classes; column += blockDim.x) {
      const Real value = terms.slope * exponential(column) * (Real(direction[column]) - terms.centre);
      const bool is_other = target != kIgnoredTarget && column != target;
      at<Stored>(curvature.gradients.logits)[first + column] = Stored(is_other ? value : terms.at_target);
    }
  }
}

// Calls launch(value of the logits' type, blocks, threads), and reports a launch that failed.
template <class Launch>
void over_rows(const LdamBatch& batch, Launch launch) {
  const unsigned blocks = batch.rows < INT32_MAX ? batch.rows : INT32_MAX;
  unsigned threads = kWarp;
  while (threads < kMaxThreads && threads * kUnroll < batch.classes) threads *= 2;
  switch (batch.dtype) {
    case kFloat64: launch(double{}, blocks, threads); break;
    case kFloat32: launch(float{}, blocks, threads); break;
    case kBFloat16: launch(__nv_bfloat16{}, blocks, threads); break;
    case kFloat16: launch(__half{}, blocks, threads); break;
    default: throw std::invalid_argument("the CUDA kernel does not take this dtype");
  }
  const cudaError_t error = cudaGetLastError();
  if (error != cudaSuccess)
    throw std::runtime_error(std::string("LDAM kernel: ") + cudaGetErrorString(error));
}

}  // namespace

int cuda_major() { return CUDART_VERSION / 1000; }

void ldam_forward(const LdamBatch& batch, Address loss, Address stream) {
  over_rows(batch, [&](auto stored, unsigned blocks, unsigned threads) {
    using Real = RealOf<decltype(stored)>;
    forward_kernel<decltype(stored)><<<blocks, threads, 0, at<CUstream_st>(stream)>>>(batch, at<Real>(loss));
    if (batch.reduction != kNone) {
      total_kernel<<<1, kMaxThreads, 0, at<CUstream_st>(stream)>>>(batch, at<Real>(loss));
    }
  });
}

void ldam_backward(const LdamBatch& batch, const LdamGradients& gradients, Address stream) {
  over_rows(batch, [&](auto stored, unsigned blocks, unsigned threads) {
    backward_kernel<decltype(stored)><<<blocks, threads, 0, at<CUstream_st>(stream)>>>(batch, gradients);
  });
}

void ldam_curvature(const LdamBatch& batch, const LdamCurvature& curvature, Address stream) {
  over_rows(batch, [&](auto stored, unsigned blocks, unsigned threads) {
    curvature_kernel<decltype(stored)><<<blocks, threads, 0, at<CUstream_st>(stream)>>>(batch, curvature);
  });
}

}  // namespace pgmwn
