// Attention within each title of a packed batch. One head of one title fits in the first-level cache.
// Scores are held as [key, query], so that softmax runs down whole vectors of queries.
#include <algorithm>
#include <cmath>
#include <vector>

#include "dropout.h"
#include "runtime.h"

namespace pgmwn {
namespace {

constexpr int kTileRows = 4;

int64_t round_up(int64_t size, int64_t step) { return (size + step - 1) / step * step; }

template <class Real>
struct Matrix {
  Real* data;
  int64_t row_step, column_step = 1;

  Real* operator()(int64_t row, int64_t column) const { return data + row * row_step + column * column_step; }
  Matrix transposed() const { return {data, column_step, row_step}; }
};

template <int Vectors, class Real, class Write>
inline void multiply_tile(Matrix<Real> left, Matrix<Real> right, int64_t row, int64_t column, int64_t rows,
                          int64_t depth, Write write) {
  Lanes<Real> sums[kTileRows][Vectors] = {};
  for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 4
    for (int r = 0; r < kTileRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        sums[r][v] += *left(row + r, k) * load(right(k, column) + v * kLanes<Real>);
      }
    }
  }
#pragma GCC unroll 4
  for (int r = 0; r < kTileRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      if (row + r < rows) write(row + r, column + v * kLanes<Real>, sums[r][v]);
    }
  }
}

// Calls write(row, column, vector) for left [rows, depth] @ right [depth, columns]. It reads whole tiles, so
// both need room for that.
template <class Real, class Write>
__attribute__((flatten)) void multiply(Matrix<Real> left, Matrix<Real> right, int64_t rows, int64_t depth,
                                       int64_t columns, Write write) {
  for (int64_t column = 0; column < columns; column += 2 * kLanes<Real>) {
    for (int64_t row = 0; row < rows; row += kTileRows) {
      if (columns - column > kLanes<Real>) {
        multiply_tile<2>(left, right, row, column, rows, depth, write);
      } else {
        multiply_tile<1>(left, right, row, column, rows, depth, write);
      }
    }
  }
}

template <class Stored>
class Head {
  using Real = RealOf<Stored>;
  static constexpr int kStep = std::max(kLanes<Real>, kTileRows);

 public:
  // `all` is the width of all heads together. The noise of a key lies `noise_step` after the last key's.
  // `bias`, if any, is indexed by query - key.
  Head(const Stored* qkv, int64_t length, int64_t width, int64_t all, Dropout dropout, int64_t noise_step,
       const Real* bias)
      : length_(length),
        width_(width),
        all_(all),
        places_(round_up(length, kStep)),
        channels_(round_up(width, kStep)),
        noise_step_(noise_step),
        dropout_(dropout),
        scale_(1 / std::sqrt(Real(width))) {
    thread_local std::vector<Real> scratch;
    scratch.resize(std::max<size_t>(scratch.size(), (6 * channels_ + 2 * places_) * places_ + kStep));
    free_ = at<Real>(round_up(Address(scratch.data()), kVectorBytes));
    queries_ = read(qkv, 3 * all);
    keys_ = read(qkv + all, 3 * all);
    values_ = read(qkv + 2 * all, 3 * all);
    weights_ = against_queries(keys_, queries_);
    for (int64_t key = 0; bias && key < length; ++key) {
      for_each_vector<Real>(0, length, [&](int64_t query, int count) {
        store(weights_(key, query), load(weights_(key, query)) + load(bias + query - key, count) / scale_);
      });
    }
    softmax();
  }

  void forward(Stored* output) {
    if (dropout_.noise) {
      for_each_vector<Real>(0, length_, [&](int64_t query, int count) {
        for (int64_t key = 0; key < length_; ++key) {
          store(weights_(key, query), load(weights_(key, query)) * kept(key, query, count));
        }
      });
    }
    mix(weights_.transposed(), values_, output, all_);
  }

  void backward(const Stored* upstream, Stored* of_qkv) {
    const Matrix<Real> of_output = read(upstream, all_), slopes = against_queries(values_, of_output);
    for_each_vector<Real>(0, length_, [&](int64_t query, int count) {
      Lanes<Real> mean{};
      for (int64_t key = 0; key < length_; ++key) {
        mean += load(slopes(key, query)) * kept(key, query, count) * load(weights_(key, query));
      }
      for (int64_t key = 0; key < length_; ++key) {
        const Lanes<Real> factor = kept(key, query, count), weight = load(weights_(key, query));
        store(slopes(key, query), scale_ * weight * (load(slopes(key, query)) * factor - mean));
        store(weights_(key, query), weight * factor);
      }
    });
    mix(slopes.transposed(), keys_, of_qkv, 3 * all_);
    mix(slopes, queries_, of_qkv + all_, 3 * all_);
    mix(weights_, of_output, of_qkv + 2 * all_, 3 * all_);
  }

 private:
  Matrix<Real> take(int64_t rows, int64_t columns) {
    free_ += rows * columns;
    return {free_ - rows * columns, columns};
  }

  // [places, channels], filled up with zeros.
  Matrix<Real> read(const Stored* source, int64_t row_step) {
    const Matrix<Real> matrix = take(places_, channels_);
    for (int64_t row = 0; row < length_; ++row) {
      for_each_vector<Real>(0, width_, [&](int64_t column, int count) {
        store(matrix(row, column), load(source + row * row_step + column, count));
      });
    }
    std::fill(matrix(length_, 0), matrix(places_, 0), Real(0));
    return matrix;
  }

  // [key, query]: each row of `by_key` times each row of `by_query`.
  Matrix<Real> against_queries(Matrix<Real> by_key, Matrix<Real> by_query) {
    const Matrix<Real> columns = take(channels_, places_), products = take(places_, places_);
    for (int64_t place = 0; place < places_; place += kLanes<Real>) {
      for (int64_t channel = 0; channel < width_; channel += kLanes<Real>) {
        transpose_square(by_query(place, channel), channels_, columns(channel, place), places_);
      }
    }
    multiply(by_key, columns, length_, width_, length_,
             [=](int64_t key, int64_t query, Lanes<Real> sums) { store(products(key, query), sums); });
    return products;
  }

  __attribute__((flatten)) void softmax() {
    const Matrix<Real> weights = weights_;
    const int64_t length = length_;
    const Real scale = scale_;
    for (int64_t query = 0; query < length; query += kLanes<Real>) {
      Lanes<Real> largest = load(weights(0, query)), total{};
      for (int64_t key = 1; key < length; ++key) largest = larger(largest, load(weights(key, query)));
      for (int64_t key = 0; key < length; ++key) {
        const Lanes<Real> weight = exp_nonpositive<Real>(scale * (load(weights(key, query)) - largest));
        store(weights(key, query), weight);
        total += weight;
      }
      total = 1 / total;
      for (int64_t key = 0; key < length; ++key)
        store(weights(key, query), load(weights(key, query)) * total);
    }
  }

  Lanes<Real> kept(int64_t key, int64_t query, int count) const {
    return dropout_factors<Real>(dropout_, key * noise_step_ + query, count);
  }

  // result = shares [length, length] @ rows [length, width].
  void mix(Matrix<Real> shares, Matrix<Real> rows, Stored* result, int64_t row_step) const {
    multiply(shares, rows, length_, length_, width_,
             [=, width = width_](int64_t row, int64_t column, Lanes<Real> sums) {
               store(result + row * row_step + column, sums, std::min<int64_t>(kLanes<Real>, width - column));
             });
  }

  const int64_t length_, width_, all_, places_, channels_, noise_step_;
  const Dropout dropout_;
  const Real scale_;
  Real* free_;
  Matrix<Real> queries_, keys_, values_, weights_;
};

}  // namespace

void attention(int dtype, int64_t tokens, int64_t heads, int64_t head_width, Address qkv, Address positions,
               Dropout dropout, int64_t noise_width, Address distance_bias, int64_t reach, Address upstream,
               Address result, int threads) {
  std::vector<int64_t> starts;
  for (int64_t token = 0; token <= tokens; ++token) {
    if (token == 0 || token == tokens || at<int64_t>(positions)[token] == 0) starts.push_back(token);
    if (dropout.noise && token < tokens && token - starts.back() >= noise_width) {
      throw std::invalid_argument("a title is longer than its dropout noise");
    }
    if (distance_bias && token < tokens && token - starts.back() >= reach) {
      throw std::invalid_argument("a title is longer than its distance bias");
    }
  }
  const int64_t all = heads * head_width;
  with_stored_type(dtype, [&](auto stored) {
    using Stored = decltype(stored);
    // A thread takes the titles that begin in its share of the tokens, or a share of the heads if they are
    // few.
    const int64_t titles = starts.size() - 1, shares = titles < 4 * threads ? 1 : threads;
    parallel_for(shares * heads, tokens * head_width, threads, [&](int64_t job) {
      const int64_t share = job / heads, head = job % heads;
      const auto first_from = [&](int64_t part) {
        return std::lower_bound(starts.begin(), starts.end(), tokens * part / shares) - starts.begin();
      };
      for (int64_t title = first_from(share), end = first_from(share + 1); title < end; ++title) {
        const int64_t first = starts[title], in_qkv = 3 * first * all + head * head_width;
        const int64_t in_output = first * all + head * head_width;
        const Address noise = dropout.noise ? dropout.noise + (first * heads + head) * noise_width : 0;
        const auto* bias = at<RealOf<Stored>>(distance_bias);
        Head<Stored> attending(at<Stored>(qkv) + in_qkv, starts[title + 1] - first, head_width, all,
                               {noise, dropout.threshold}, heads * noise_width,
                               bias ? bias + head * (2 * reach - 1) + reach - 1 : nullptr);
        if (upstream) {
          attending.backward(at<Stored>(upstream) + in_output, at<Stored>(result) + in_qkv);
        } else {
          attending.forward(at<Stored>(result) + in_output);
        }
      }
    });
  });
}

}  // namespace pgmwn
