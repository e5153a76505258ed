// A query ranks candidates by product / the candidate's norm: its own norm changes no order.
#include "nearest.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "lanes.h"
#include "runtime.h"

namespace pgmwn {
namespace {

constexpr int64_t kColumnsPerTask = 128;

int64_t category_of(Address rows, int64_t query) { return rows ? at<int64_t>(rows)[query] : query; }

// A zero vector's products are 0, and so are its cosines.
template <class Value>
Value nonzero(Value norm) {
  return norm == 0 ? norm + 1 : norm;
}

// The best of one row of products, less the column `own`: (score, column), or (-inf, -1) without any.
template <class Real>
__attribute__((flatten)) std::pair<Real, int64_t> best_of_row(const Real* products, const Real* norms,
                                                              int64_t width, int64_t own) {
  using Column = Integer<Real>;
  constexpr Real lowest = -Real(INFINITY);
  Lanes<Real> best = splat(lowest);
  Lanes<Column> best_column = splat<Column>(-1);
  for_each_vector_except<Real>(own, width, [&](int64_t start, int count) {
    const Lanes<Real> score =
        first_lanes(load(products + start, count) / nonzero(load(norms + start, count)), count, lowest);
    best_column = score > best ? lane_numbers<Column>() + Column(start) : best_column;
    best = larger(best, score);
  });

  const Real score = reduce(best, larger);
  const auto smaller = [](auto left, auto right) { return right < left ? right : left; };
  return {score, reduce(best == score ? best_column : splat<Column>(width), smaller)};
}

// Offers the rows of `products` to the queries that its columns [begin, end) stand for.
template <class Real>
__attribute__((flatten)) void fold_columns(const Real* products, int64_t height, int64_t width, int64_t begin,
                                           int64_t end, const Real* row_norms, int64_t first_row, Real* best,
                                           int64_t* nearest) {
  using Row = Integer<Real>;
  Row winners[kColumnsPerTask];
  std::fill_n(winners, kColumnsPerTask, -1);
  for (int64_t row = 0; row < height; ++row) {
    const Real norm = nonzero(row_norms[row]);
    for_each_vector<Real>(begin, end, [&](int64_t start, int count) {
      const Lanes<Real> score = load(products + row * width + start, count) / norm;
      const Lanes<Real> kept = load(best + start, count);
      Row* winner = winners + (start - begin);
      store(winner, score > kept ? splat<Row>(row) : load(winner));
      store(best + start, larger(kept, score), count);
    });
  }
  for (int64_t column = begin; column < end; ++column) {
    if (winners[column - begin] >= 0) nearest[column] = first_row + winners[column - begin];
  }
}

// Gives the same bits when its arguments are swapped.
template <class Real>
__attribute__((flatten)) Real dot(const Real* left, const Real* right, int64_t width) {
  Lanes<Real> sums{};
  for_each_vector<Real>(0, width, [&](int64_t start, int count) {
    sums += load(left + start, count) * load(right + start, count);
  });
  return sum(sums);
}

template <class Real>
void add_scaled(Real* __restrict result, Real factor, const Real* __restrict values, int64_t width) {
  for (int64_t i = 0; i < width; ++i) result[i] += factor * values[i];
}

}  // namespace

void nearest_fold(int dtype, Address products, int64_t height, int64_t width, int64_t first_query,
                  int64_t first_column, int64_t mirror_from, Address rows, Address norms, Address best,
                  Address nearest, int threads) {
  with_real_type(dtype, [&](auto real) {
    using Real = decltype(real);
    parallel_for(height, width, threads, [&](int64_t row) {
      const int64_t query = first_query + row;
      const auto [score, column] =
          best_of_row(at<Real>(products) + row * width, at<Real>(norms) + first_column, width,
                      category_of(rows, query) - first_column);
      if (score > at<Real>(best)[query]) {
        at<Real>(best)[query] = score;
        at<int64_t>(nearest)[query] = first_column + column;
      }
    });

    const int64_t begin = std::clamp<int64_t>(mirror_from - first_column, 0, width);
    const int64_t tasks = (width - begin + kColumnsPerTask - 1) / kColumnsPerTask;
    parallel_for(tasks, height * kColumnsPerTask, threads, [&](int64_t task) {
      const int64_t start = begin + task * kColumnsPerTask;
      fold_columns(at<Real>(products), height, width, start, std::min(start + kColumnsPerTask, width),
                   at<Real>(norms) + first_query, first_query, at<Real>(best) + first_column,
                   at<int64_t>(nearest) + first_column);
    });
  });
}

void nearest_finish(int dtype, int64_t queries, int64_t width, Address table, Address norms, Address rows,
                    Address nearest, Address distance, int threads) {
  with_real_type(dtype, [&](auto real) {
    using Real = decltype(real);
    parallel_for(queries, width, threads, [&](int64_t query) {
      const int64_t own = category_of(rows, query);
      int64_t& other = at<int64_t>(nearest)[query];
      if (other < 0) other = own == 0 ? 1 : 0;
      const Real product = dot(at<Real>(table) + own * width, at<Real>(table) + other * width, width);
      at<Real>(distance)[query] = -product / nonzero(at<Real>(norms)[own] * at<Real>(norms)[other]);
    });
  });
}

void nearest_backward(int dtype, int64_t categories, int64_t queries, int64_t width, Address table,
                      Address norms, Address rows, Address nearest, Address distance, Address upstream,
                      Address gradient, int threads) {
  // Lists the queries that touch each category, so that one thread sums its row, in a fixed order.
  std::vector<int64_t> starts(categories + 1), touching(2 * queries);
  const auto for_both_ends = [&](auto body) {
    for (int64_t query = 0; query < queries; ++query) {
      body(category_of(rows, query), query);
      body(at<int64_t>(nearest)[query], query);
    }
  };
  for_both_ends([&](int64_t category, int64_t) { ++starts.at(category); });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for_both_ends([&](int64_t category, int64_t query) { touching[--starts[category]] = query; });

  with_real_type(dtype, [&](auto real) {
    using Real = decltype(real);
    prefer_huge_pages(gradient, categories * width * sizeof(Real));
    parallel_for(categories, width, threads, [&](int64_t own) {
      Real* result = at<Real>(gradient) + own * width;
      std::fill_n(result, width, Real(0));
      const Real norm = at<Real>(norms)[own];
      if (norm == 0 || starts[own] == starts[own + 1]) return;
      // d distance / d own = -(other / |other| + distance * own / |own|) / |own|
      Real along_own = 0;
      for (int64_t i = starts[own]; i < starts[own + 1]; ++i) {
        const int64_t query = touching[i];
        const int64_t other = category_of(rows, query) + at<int64_t>(nearest)[query] - own;
        const Real factor = -at<Real>(upstream)[query] / norm;
        add_scaled(result, factor / nonzero(at<Real>(norms)[other]), at<Real>(table) + other * width, width);
        along_own += factor * at<Real>(distance)[query];
      }
      add_scaled(result, along_own / norm, at<Real>(table) + own * width, width);
    });
  });
}

}  // namespace pgmwn
