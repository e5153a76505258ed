// Threads, pages and dtype codes for the CPU kernels.
#pragma once

#include <stdexcept>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "common.h"
#include "lanes.h"

namespace pgmwn {

// Waking the pool costs about as much as this many element operations.
constexpr int64_t kWorkPerThread = 16384;

// Calls body(i) for i in [0, count), on torch's own OpenMP pool. The team is all of `threads` or one thread:
// any other size would make libgomp resize that pool. No kernel's result depends on the number of threads.
template <class Body>
void parallel_for(int64_t count, [[maybe_unused]] int64_t work_per_item, [[maybe_unused]] int threads,
                  Body body) {
#ifdef _OPENMP
  if (threads > 1 && count > 1 && count * work_per_item >= 2 * kWorkPerThread) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t i = 0; i < count; ++i) body(i);
    return;
  }
#endif
  for (int64_t i = 0; i < count; ++i) body(i);
}

// Faulting a large new tensor in 4 KB at a time takes longer than computing it.
inline void prefer_huge_pages([[maybe_unused]] Address start, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr Address huge_page = 2 << 20;
  if (bytes < int64_t{8 * huge_page}) return;
  const Address first = (start + huge_page - 1) / huge_page * huge_page;
  madvise(at<void>(first), (start + bytes - first) / huge_page * huge_page, MADV_HUGEPAGE);
#endif
}

// Calls body with a value of the C++ type that `dtype` names.
template <class Body>
void with_real_type(int dtype, Body body) {
  if (dtype == kFloat64) return body(double{});
  if (dtype == kFloat32) return body(float{});
  throw std::invalid_argument("the CPU kernel does not take this dtype");
}

// The same, for kernels that also take bfloat16.
template <class Body>
void with_stored_type(int dtype, Body body) {
  dtype == kBFloat16 ? body(BFloat16{}) : with_real_type(dtype, body);
}

}  // namespace pgmwn
