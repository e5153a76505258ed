// Rounds and lays out both factors as the words of int8_words.h, and multiplies them tile by tile.
#ifdef __AVX2__
#include "int8.h"

#include <algorithm>
#include <vector>

#include "int8_words.h"
#include "runtime.h"

namespace pgmwn {
namespace {

constexpr int kPanelRows = kTileVectors * kVector;
constexpr int kBits = 32 / kPerWord;  // of one number in a word
constexpr float kSmallestRange = 1e-17f;  // its square is not subnormal

int64_t divide_up(int64_t size, int64_t step) { return (size + step - 1) / step; }

// The words of one row, filled up to whole vectors.
int64_t padded_words(int64_t depth) { return divide_up(depth, kPerWord * kVector) * kVector; }

// The sums are widened to 32 bits after each run of words.
int64_t count_runs(int64_t depth) { return kRunWords ? divide_up(depth, kPerWord * std::max(kRunWords, 1)) : 1; }

int64_t words_in_run(int64_t run, int64_t depth) {
  const int64_t left = divide_up(depth, kPerWord) - run * kRunWords;
  return kRunWords ? std::min<int64_t>(left, kRunWords) : left;
}

// A panel holds kPanelRows rows side by side: their scales, each run's sums that cancel the shift, then word after word.
struct Panels {
  int32_t* data;
  int64_t depth;

  int64_t step() const { return (1 + count_runs(depth) + padded_words(depth)) * kPanelRows; }
  int32_t* start(int64_t row) const { return data + row / kPanelRows * step() + row % kPanelRows; }
  float* scales(int64_t row) const { return reinterpret_cast<float*>(start(row)); }
  int32_t* corrections(int64_t row) const { return start(row) + kPanelRows; }
  int32_t* words(int64_t row) const { return corrections(row) + count_runs(depth) * kPanelRows; }
};

// As whole numbers, magnitudes keep their order and NaN is the largest, so a scale passes that fault on.
inline Words magnitudes(Floats values) { return (Words)values & 0x7fffffff; }

// Returns the scales that keep rows within both limits, given their largest magnitudes and sums of squares.
template <const Rounding& Side>
inline Floats scales_for(Words largest, Floats squares) {
  const Floats scales = larger((Floats)largest, splat(kSmallestRange)) / Side.largest;
  return kRunWords ? larger(scales, square_roots(squares) / Side.longest) : scales;
}

// Where a sum of squares starts.
inline Floats no_squares() { return splat(kSmallestRange * kSmallestRange); }

template <class T>
T* aligned_scratch(std::vector<T>& scratch, int64_t size) {
  scratch.resize(std::max<size_t>(scratch.size(), size + kVector));
  return at<T>(divide_up(Address(scratch.data()), kVectorBytes) * kVectorBytes);
}

// Rounds a contiguous row into `padded_words(depth)` words, and returns its scale.
template <const Rounding& Side, class Stored>
inline float round_row(const Stored* row, int64_t depth, int32_t* words) {
  Words largest{};
  Floats most_squares{};
  for (int64_t run = 0; run < count_runs(depth); ++run) {
    const int64_t first = run * kRunWords * kPerWord;
    Words found{};
    Floats squares = no_squares();
    const auto measure = [&](int64_t start, int count) {
      const Floats values = reflected(load(row + first + start, count));
      found = larger(found, magnitudes(values));
      squares += values * values;
    };
    const bool is_whole = kRunWords && first + kRunWords * kPerWord <= depth;
    is_whole ? for_each_vector<float>(0, kRunWords * kPerWord, measure)
             : for_each_vector<float>(0, depth - first, measure);
    largest = larger(largest, found);
    most_squares = larger(most_squares, by_half_words(squares));
  }
  const float scale = scales_for<Side>(splat(reduce(largest, larger)), splat(reduce(most_squares, larger)))[0];
  const float inverse = 1 / scale;
  for_each_vector<int8_t>(0, depth, [&](int64_t start, int count) {
    const auto part = [&](int number) {
      const int skipped = number * kVector;
      return rounded(reflected(load(row + start + skipped, std::clamp(count - skipped, 0, kVector))) * inverse);
    };
    store(words + start / kPerWord, narrowed(part) ^ Side.shift);
  });
  return scale;
}

// Packs the rows [begin, end) of a contiguous matrix. Rows past its last are zero.
template <class Stored>
__attribute__((flatten)) void pack_rows(Factor factor, int64_t begin, int64_t end, Panels panels) {
  thread_local std::vector<int32_t> scratch;
  const int64_t width = padded_words(factor.depth);
  int32_t* unpacked = aligned_scratch(scratch, kVector * width);
  for (int64_t first = begin; first < end; first += kVector) {
    for (int64_t row = first; row < first + kVector; ++row) {
      int32_t* words = unpacked + (row - first) * width;
      if (row < factor.rows) {
        *panels.scales(row) = round_row<kRight>(at<Stored>(factor.data) + row * factor.depth, factor.depth, words);
      } else {
        std::fill_n(words, width, 0);
        *panels.scales(row) = 0;
      }
    }
    for (int64_t word = 0; word < width; word += kVector) {
      transpose_square(unpacked + word, width, panels.words(first) + word * kPanelRows, kPanelRows);
    }
  }
}

// The same for a transposed matrix, which is read in the order of its memory.
template <const Rounding& Side, class Stored>
__attribute__((flatten)) void pack_transposed(Factor factor, int64_t begin, int64_t end, Panels panels) {
  thread_local std::vector<int32_t> scratch;
  const int64_t rows = end - begin;
  int32_t* largest = aligned_scratch(scratch, 4 * rows);
  // Each row's largest sum of squares so far, and those of this run for the two halves of a word.
  int32_t *most_squares = largest + rows, *squares[] = {largest + 2 * rows, largest + 3 * rows};
  std::fill_n(largest, 4 * rows, 0);
  const int64_t filled = std::min(end, factor.rows) - begin, depth = factor.depth, step = factor.rows;
  const Stored* source = at<Stored>(factor.data) + begin;
  // Reads the numbers of a word of each of `count` rows. Those past the depth are zero.
  const auto read_words = [=](int64_t index, int64_t row, int count, Floats(&values)[kPerWord]) {
#pragma GCC unroll 4
    for (int place = 0; place < kPerWord; ++place) {
      values[place] = index + place < depth ? load(source + (index + place) * step + row, count) : Floats{};
    }
    reflect(values);
  };
  for (int64_t index = 0; index < depth; index += kPerWord) {
    const bool starts_run = kRunWords && index / kPerWord % std::max(kRunWords, 1) == 0;
    for_each_vector<float>(0, filled, [&](int64_t start, int count) {
      Words found = load(largest + start);
      Floats values[kPerWord], sums[2];
      read_words(index, start, count, values);
      for (int half : {0, 1}) sums[half] = starts_run ? no_squares() : (Floats)load(squares[half] + start);
#pragma GCC unroll 4
      for (int place = 0; place < kPerWord; ++place) {
        found = larger(found, magnitudes(values[place]));
        sums[place / 2] += values[place] * values[place];
      }
      store(largest + start, found);
      if (kRunWords) {
        for (int half : {0, 1}) store(squares[half] + start, (Words)sums[half]);
        store(most_squares + start, larger(load(most_squares + start), (Words)larger(sums[0], sums[1])));
      }
    });
  }
  for (int64_t start = 0; start < rows; start += kVector) {
    const Floats scales = scales_for<Side>(load(largest + start), (Floats)load(most_squares + start));
    store(panels.scales(begin + start), scales);
    store(largest + start, (Words)(1 / scales));
  }
  for (int64_t index = 0; index < depth; index += kPerWord) {
    int32_t* words = panels.words(begin) + index / kPerWord * kPanelRows;
    for (int64_t first = 0; first < filled; first += kPanelRows, words += panels.step()) {
      for_each_vector<float>(0, std::min<int64_t>(kPanelRows, filled - first), [&](int64_t start, int count) {
        const Floats inverses = (Floats)load(largest + first + start);
        Floats values[kPerWord];
        read_words(index, first + start, count, values);
        Words joined{};
#pragma GCC unroll 4
        for (int place = 0; place < kPerWord; ++place) {
          const auto whole = (Lanes<uint32_t>)rounded(values[place] * inverses);
          joined |= (Words)((whole & ~0u >> (32 - kBits)) << kBits * place);
        }
        store(words + start, joined ^ Side.shift);
      });
    }
  }
}

void write_corrections(Panels panels, int64_t begin, int64_t end) {
  const Words shifts = splat(kLeft.shift);
  for (int64_t row = begin; row < end; row += kPanelRows) {
    const int32_t* words = panels.words(row);
    for (int64_t run = 0; run < count_runs(panels.depth); ++run) {
      Words sums[kTileVectors] = {};
      for (int64_t word = words_in_run(run, panels.depth); word > 0; --word, words += kPanelRows) {
#pragma GCC unroll 3
        for (int v = 0; v < kTileVectors; ++v) sums[v] = add_products(sums[v], shifts, load(words + v * kVector));
      }
      int32_t* corrections = panels.corrections(row) + run * kPanelRows;
      for (int v = 0; v < kTileVectors; ++v) store(corrections + v * kVector, negated(sums[v]));
    }
  }
}

// Calls body(begin, end) for each thread's share of whole panels.
template <class Body>
void for_panel_shares(Factor factor, int threads, Body body) {
  const int64_t count = divide_up(factor.rows, kPanelRows);
  parallel_for(threads, factor.rows * factor.depth / threads, threads, [&](int64_t part) {
    const int64_t begin = count * part / threads, end = count * (part + 1) / threads;
    if (begin < end) body(begin * kPanelRows, end * kPanelRows);
  });
}

template <class Body>
void with_factor_type(int dtype, Body body) {
  if (dtype == kBFloat16) return body(BFloat16{});
  if (dtype == kFloat32) return body(float{});
  throw std::invalid_argument("the int8 kernels take float32 and bfloat16");
}

// kTileRows rows of the left factor.
struct Tile {
  const int32_t* words;
  int64_t row_step, word_step;
  const float* scales;
};

// Multiplies a tile by the panel at `column`, and meanwhile fetches a line per word from `ahead`.
template <class Stored>
__attribute__((flatten, noinline)) void multiply(Tile tile, int64_t rows, Panels right, int64_t column,
                                                 int64_t columns, const float* bias, Stored* outputs,
                                                 const int32_t* ahead) {
  Words totals[kTileRows][kTileVectors] = {};
  const int32_t *left = tile.words, *panel = right.words(column), *corrections = right.corrections(column);
  for (int64_t run = 0; run < count_runs(right.depth); ++run, corrections += kPanelRows) {
    Words sums[kTileRows][kTileVectors];
#pragma GCC unroll 24
    for (int place = 0; place < kTileRows * kTileVectors; ++place) {
      const int v = place % kTileVectors;
      sums[place / kTileVectors][v] = load(corrections + v * kVector);
    }
    for (int64_t word = words_in_run(run, right.depth); word > 0; --word) {
      __builtin_prefetch(ahead, 0, 2);
      const Words first = load(panel), second = load(panel + kVector), third = load(panel + 2 * kVector);
#pragma GCC unroll 8
      for (int row = 0; row < kTileRows; ++row) {
        const Words repeated = splat(left[row * tile.row_step]);
        sums[row][0] = add_products(sums[row][0], repeated, first);
        sums[row][1] = add_products(sums[row][1], repeated, second);
        sums[row][2] = add_products(sums[row][2], repeated, third);
      }
      left += tile.word_step, panel += kPanelRows, ahead += kVector;
    }
#pragma GCC unroll 24
    for (int place = 0; place < kTileRows * kTileVectors; ++place) {
      const int row = place / kTileVectors, v = place % kTileVectors;
      totals[row][v] += widened(sums[row][v]);
    }
  }
  const auto write = [&](int64_t filled_rows, int64_t filled_columns) {
#pragma GCC unroll 3
    for (int v = 0; v < kTileVectors; ++v) {
      const int64_t start = column + v * kVector;
      const int count = std::min<int64_t>(kVector, filled_columns - v * kVector);
      if (count <= 0) break;
      const Floats scales = load(right.scales(column) + v * kVector);
      const Floats added = bias ? load(bias + start, count) : Floats{};
#pragma GCC unroll 8
      for (int row = 0; row < kTileRows; ++row) {
        if (row >= filled_rows) break;
        const Floats products = __builtin_convertvector(totals[row][v], Floats) * scales;
        store(outputs + row * columns + start, products * tile.scales[row] + added, count);
      }
    }
  };
  const bool is_whole = rows >= kTileRows && column + kPanelRows <= columns;
  is_whole ? write(kTileRows, kPanelRows) : write(rows, columns - column);
}

// Takes blocks of the left factor through all panels, each of which then stays in the first-level cache.
template <class Stored, class TileAt>
void multiply_all(int64_t rows, TileAt tile_at, Panels right, int64_t columns, const float* bias,
                  Stored* outputs, int threads) {
  const int64_t tiles = divide_up(rows, kTileRows), panels = divide_up(columns, kPanelRows);
  // With few rows, the threads share out the panels instead, so that each weight is read once.
  const int64_t teams = std::clamp<int64_t>(tiles / 16, 1, threads);
  const int64_t blocks = teams * divide_up(rows * right.depth, teams * kCachedNumbers);
  parallel_for(blocks * panels, rows * right.depth / blocks, threads, [&](int64_t job) {
    const int64_t block = job / panels, column = job % panels * kPanelRows;
    const int64_t first = tiles * block / blocks, end = tiles * (block + 1) / blocks;
    const int32_t* next_panel = right.start((column + kPanelRows) % (panels * kPanelRows));
    for (int64_t tile = first; tile < end; ++tile) {
      const int64_t row = tile * kTileRows;
      const int32_t* ahead = next_panel + (tile - first) * right.step() / (end - first);
      multiply(tile_at(row), rows - row, right, column, columns, bias, outputs + row * columns, ahead);
    }
  });
}

}  // namespace

int64_t int8_packed_size(int64_t rows, int64_t depth) {
  return divide_up(rows, kPanelRows) * Panels{nullptr, depth}.step();
}

void int8_pack(Factor right, Address packed, int threads) {
  const Panels panels{at<int32_t>(packed), right.depth};
  with_factor_type(right.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    for_panel_shares(right, threads, [&](int64_t begin, int64_t end) {
      (right.is_transposed ? pack_transposed<kRight, Stored> : pack_rows<Stored>)(right, begin, end, panels);
      write_corrections(panels, begin, end);
    });
  });
}

void int8_product(Factor left, Address packed_right, int64_t columns, Address bias, int output_dtype,
                  Address outputs, int threads) {
  thread_local std::vector<int32_t> scratch;
  int32_t* words = aligned_scratch(scratch, int8_packed_size(left.rows, left.depth));
  const Panels panels{words, left.depth};
  const int64_t width = padded_words(left.depth);
  float* scales = reinterpret_cast<float*>(words + divide_up(left.rows, kTileRows) * kTileRows * width);
  with_factor_type(left.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    if (left.is_transposed) {
      for_panel_shares(left, threads, [&](int64_t begin, int64_t end) {
        pack_transposed<kLeft, Stored>(left, begin, end, panels);
      });
    } else {
      parallel_for(left.rows, left.depth, threads, [=](int64_t row) __attribute__((flatten)) {
        scales[row] = round_row<kLeft>(at<Stored>(left.data) + row * left.depth, left.depth, words + row * width);
      });
    }
  });
  const auto tile_at = [=](int64_t row) {
    return left.is_transposed ? Tile{panels.words(row), 1, kPanelRows, panels.scales(row)}
                              : Tile{words + row * width, width, 1, scales + row};
  };
  with_factor_type(output_dtype, [&](auto stored) {
    const Panels right{at<int32_t>(packed_right), left.depth};
    multiply_all(left.rows, tile_at, right, columns, at<float>(bias), at<decltype(stored)>(outputs), threads);
  });
}

}  // namespace pgmwn
#endif
