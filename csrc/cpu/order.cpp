// Once rows are sorted by key, a row's partners are one run of earlier rows. So each pair is visited once,
// for both the loss and the gradient, and pairs within groups cost no more than there are of them.
#include "order.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "lanes.h"
#include "runtime.h"

namespace pgmwn {
namespace {

// Rows are dealt to a number of tasks that depends on N alone, which fixes the order of every sum.
constexpr int64_t kRowsPerTask = 64, kMaxTasks = 64;

// A product of this many factors of at most 2 fits a float in each lane, and a double across the lanes.
constexpr int kVectorsPerLogarithm = 48;

struct SortedRow {
  int64_t source;
  int64_t partners_begin, partners_end;
};

struct Totals {
  double loss = 0;
  int64_t pairs = 0;
};

// Sorts by key, within each group if `group` is given. Rows with a NaN key are left out.
template <class Key>
std::vector<SortedRow> sort_rows(const Key* keys, const int64_t* group, int64_t rows) {
  std::vector<std::tuple<int64_t, Key, int64_t>> entries;
  entries.reserve(rows);
  for (int64_t row = 0; row < rows; ++row) {
    if (keys[row] == keys[row]) entries.emplace_back(group ? group[row] : 0, keys[row], row);
  }
  std::sort(entries.begin(), entries.end());

  std::vector<SortedRow> sorted(entries.size());
  int64_t group_begin = 0, key_begin = 0;
  for (size_t i = 0; i < entries.size(); ++i) {
    const auto [its_group, its_key, source] = entries[i];
    if (its_group != std::get<0>(entries[group_begin])) group_begin = key_begin = i;
    if (its_key != std::get<1>(entries[key_begin])) key_begin = i;
    sorted[i] = {source, group_begin, key_begin};
  }
  return sorted;
}

// Renumbers groups below N, so that they fit a lane beside the scores.
std::vector<int64_t> group_ranks(const int64_t* group, int64_t rows) {
  std::vector<int64_t> ranks(rows);
  for (const SortedRow& row : sort_rows(group, nullptr, rows)) ranks[row.source] = row.partners_end;
  return ranks;
}

// Adds the pairs of sorted row i to the totals and the gradient. It skips partners whose label is
// `own_label`.
template <class Real>
__attribute__((flatten)) void add_pairs(int64_t i, const SortedRow& row, const Real* scores,
                                        const Integer<Real>* labels, Integer<Real> own_label, Real* gradient,
                                        Totals& totals) {
  const Lanes<Real> zero{};
  const Real score = scores[i];
  constexpr int64_t chunk = kVectorsPerLogarithm * kLanes<Real>;
  for (int64_t begin = row.partners_begin; begin < row.partners_end; begin += chunk) {
    // softplus(gap) = max(gap, 0) + log(1 + tail). The logarithms are summed as a product, which is kept
    // less its leading 1 so that small tails are not rounded away.
    Lanes<Real> hinges{}, product_less_one{}, slopes{};
    Lanes<Integer<Real>> pairs{};
    for_each_vector<Real>(begin, std::min(begin + chunk, row.partners_end), [&](int64_t start, int count) {
      const auto allowed = first_lanes(load(labels + start, count), count, own_label) != own_label;
      const Lanes<Real> gap = allowed ? score - load(scores + start, count) : splat(-Real(INFINITY));
      const Lanes<Real> tail = exp_nonpositive<Real>(gap > 0 ? -gap : gap);
      const Lanes<Real> slope = (gap > 0 ? splat(Real(1)) : tail) / (1 + tail);
      hinges += larger(zero, gap);
      product_less_one = product_less_one * (1 + tail) + tail;
      slopes += slope;
      pairs = allowed ? pairs + 1 : pairs;
      store(gradient + start, load(gradient + start, count) - slope, count);
    });
    using Doubles = typename VectorOf<double, kLanes<Real> * sizeof(double)>::type;
    const auto multiply = [](auto left, auto right) { return left * right + left + right; };
    totals.loss +=
        sum(hinges) + std::log1p(reduce(__builtin_convertvector(product_less_one, Doubles), multiply));
    totals.pairs += sum(pairs);
    gradient[i] += sum(slopes);
  }
}

// Returns coefficient * mean loss and writes its gradient. Given `ranks`, pairs within a group are skipped.
template <class Real>
double one_order(const std::vector<SortedRow>& sorted, const Real* scores, const int64_t* ranks,
                 double coefficient, Real* gradient, int threads) {
  const int64_t rows = sorted.size();
  std::vector<Real> sorted_scores(rows);
  std::vector<Integer<Real>> labels(rows);
  int64_t visits = 0;
  for (int64_t i = 0; i < rows; ++i) {
    sorted_scores[i] = scores[sorted[i].source];
    labels[i] = ranks ? ranks[sorted[i].source] : 0;
    visits += sorted[i].partners_end - sorted[i].partners_begin;
  }

  const int64_t tasks = std::clamp<int64_t>(rows / kRowsPerTask, 1, kMaxTasks);
  std::vector<Real> task_gradients(tasks * rows);
  std::vector<Totals> task_totals(tasks);
  parallel_for(tasks, 2 * visits / tasks, threads, [&](int64_t task) {
    Totals totals;
    for (int64_t i = task; i < rows; i += tasks) {
      add_pairs<Real>(i, sorted[i], sorted_scores.data(), labels.data(), ranks ? labels[i] : -1,
                      task_gradients.data() + task * rows, totals);
    }
    task_totals[task] = totals;
  });

  Totals totals = task_totals[0];
  for (int64_t task = 1; task < tasks; ++task) {
    totals.loss += task_totals[task].loss;
    totals.pairs += task_totals[task].pairs;
    for (int64_t i = 0; i < rows; ++i) task_gradients[i] += task_gradients[task * rows + i];
  }
  const double factor = coefficient / std::max<int64_t>(totals.pairs, 1);
  for (int64_t i = 0; i < rows; ++i) gradient[sorted[i].source] = factor * task_gradients[i];
  return factor * totals.loss;
}

}  // namespace

void order_loss(int dtype, int key_dtype, int64_t rows, Address scores, Address keys, Address group,
                const std::vector<int>& rules, const std::vector<double>& coefficients, Address loss,
                Address gradient, int threads) {
  const std::vector<int64_t> ranks = group ? group_ranks(at<int64_t>(group), rows) : std::vector<int64_t>();
  with_real_type(dtype, [&](auto real) {
    using Real = decltype(real);
    std::fill_n(at<Real>(gradient), rules.size() * rows, Real(0));
    double total = 0;
    for (size_t order = 0; order < rules.size(); ++order) {
      std::vector<SortedRow> sorted;
      const auto sort = [&](auto key) {
        sorted = sort_rows(at<decltype(key)>(keys) + order * rows,
                           rules[order] == kWithinGroups ? ranks.data() : nullptr, rows);
      };
      key_dtype == kInt64 ? sort(int64_t{}) : with_real_type(key_dtype, sort);
      total += one_order(sorted, at<Real>(scores) + order * rows,
                         rules[order] == kAcrossGroups ? ranks.data() : nullptr, coefficients[order],
                         at<Real>(gradient) + order * rows, threads);
    }
    *at<Real>(loss) = total;
  });
}

}  // namespace pgmwn
