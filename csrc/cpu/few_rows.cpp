// A linear layer on a title or two. Its time is that of reading the weights from memory, which a BLAS adds to
// that of the arithmetic. Here the next panel is fetched while this one is multiplied.
#include "encoder.h"
#include "lanes.h"
#include "runtime.h"

namespace pgmwn {
namespace {

constexpr int kWidth = 2 * kLanes<float>;
constexpr int kMostRows = kVectorBytes == 64 ? 12 : 6;  // their sums fill most of the registers

struct Tile {
  const float *inputs, *panel, *bias;
  float* outputs;
  int64_t depth, output_step;
  Address ahead, ahead_step;  // what to fetch; a prefetch past the end is harmless
};

template <int Rows>
void multiply(int rows, const Tile tile) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply<Rows - 1>(rows, tile);
  }
  Lanes<float> low[Rows], high[Rows];
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row) low[row] = load(tile.bias), high[row] = load(tile.bias + kWidth / 2);
  for (int64_t k = 0; k < tile.depth; ++k) {
    __builtin_prefetch(at<char>(tile.ahead + k * tile.ahead_step), 0, 2);
    const Lanes<float> first = load(tile.panel + k * kWidth),
                       second = load(tile.panel + k * kWidth + kWidth / 2);
#pragma GCC unroll 12
    for (int row = 0; row < Rows; ++row) {
      const Lanes<float> input = splat(tile.inputs[row * tile.depth + k]);
      low[row] += input * first;
      high[row] += input * second;
    }
  }
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row) {
    store(tile.outputs + row * tile.output_step, low[row]);
    store(tile.outputs + row * tile.output_step + kWidth / 2, high[row]);
  }
}

}  // namespace

int panel_width() { return kWidth; }

void few_rows_product(int64_t rows, int64_t panel_count, int64_t depth, Address inputs, Address panels,
                      Address bias, Address outputs, int threads) {
  const int64_t tiles = (rows + kMostRows - 1) / kMostRows, columns = panel_count * kWidth;
  parallel_for(panel_count, rows * depth * 2, threads, [=](int64_t number) {
    const float* panel = at<float>(panels) + number * depth * kWidth;
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const int64_t first = rows * tile / tiles, end = rows * (tile + 1) / tiles;
      const Address ahead =
          reinterpret_cast<Address>(panel + depth * kWidth) + tile * depth * kWidth * 4 / tiles;
      multiply<kMostRows>(end - first,
                          {at<float>(inputs) + first * depth, panel, at<float>(bias) + number * kWidth,
                           at<float>(outputs) + first * columns + number * kWidth, depth, columns, ahead,
                           Address((kWidth * 4 + tiles - 1) / tiles)});
    }
  });
}

}  // namespace pgmwn
