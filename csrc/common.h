// What crosses the boundary to Python: addresses of contiguous tensors, and a code for their dtype.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define PGMWN_SHARED __host__ __device__ inline
#else
#define PGMWN_SHARED inline
#endif

namespace pgmwn {

// Matches DTYPE_CODES in pgmwn_fast/ops/extension.py.
enum Dtype : int { kFloat64, kFloat32, kBFloat16, kFloat16, kInt64 };

// 0 stands for a tensor that is absent.
using Address = std::uintptr_t;

template <class T>
PGMWN_SHARED T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

}  // namespace pgmwn
