// Nearest category on the CPU: everything but the matrix products, which torch's BLAS does a block at a time.
//
// table is [C, D] and norms its rows' lengths [C]. There are R queries: the categories in `rows` [R] int64,
// already checked, or all C if that is absent. nearest is [R] int64; other tensors have the table's dtype.
#pragma once

#include "common.h"

namespace pgmwn {

// Folds `products` [height, width], of the queries from first_query and the categories from first_column,
// into `best` [R] and `nearest`. Columns from mirror_from on are queries too, and take the same products.
// Each query must meet its candidates in ascending order, for the lowest index to win a tie.
void nearest_fold(int dtype, Address products, int64_t height, int64_t width, int64_t first_query,
                  int64_t first_column, int64_t mirror_from, Address rows, Address norms, Address best,
                  Address nearest, int threads);

// Writes distance [R], after giving a neighbour to the queries that met only NaN (nearest still -1).
void nearest_finish(int dtype, int64_t queries, int64_t width, Address table, Address norms, Address rows,
                    Address nearest, Address distance, int threads);

// Writes all of gradient [C, D], from upstream [R].
void nearest_backward(int dtype, int64_t categories, int64_t queries, int64_t width, Address table,
                      Address norms, Address rows, Address nearest, Address distance, Address upstream,
                      Address gradient, int threads);

}  // namespace pgmwn
