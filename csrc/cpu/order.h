// Pairwise order losses on the CPU.
#pragma once

#include <vector>

#include "common.h"

namespace pgmwn {

// Matches pgmwn_fast/ops/order/reference.py.
enum Pairs : int { kAllPairs, kWithinGroups, kAcrossGroups };

// scores, keys and gradient are [P, N], with one of `rules` and `coefficients` for each of the P orders.
// group is [N] int64, absent if every rule is kAllPairs. loss is one number of the scores' dtype.
void order_loss(int dtype, int key_dtype, int64_t rows, Address scores, Address keys, Address group,
                const std::vector<int>& rules, const std::vector<double>& coefficients, Address loss,
                Address gradient, int threads);

}  // namespace pgmwn
