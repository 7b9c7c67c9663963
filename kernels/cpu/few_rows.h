// Products of a few rows with a weight. Reading the weight is the limit, so it is read once for all rows.
// A row's sums are made in one fixed order, so its result does not depend on the other rows or on the threads.
#pragma once

#include "weights.h"

namespace few_rows {

constexpr int MOST_ROWS = 3 * LANES / 2;
constexpr int STREAMS = 4;                      // weight rows read at once, far apart, which memory serves faster than one
constexpr int TURNS = 4;                        // rows of each stream in a task
constexpr int TILE_ROWS = LANES == 8 ? 2 : 4;   // AVX2 has only 16 registers
constexpr int PREFETCH_BYTES = 1024;

// x in float32, in the order in which the weight's elements come. Rows end with zeros.
inline const Pair* arrange(const View& x, bool is_interleaved) {
  int64_t width = x.size[1], steps = blocks(width, STEP);
  Pair* pairs = scratch<Pair, Pair>(x.size[0] * steps);
  with_type(x.dtype, [&](auto type) {
    for (int64_t row = 0; row < x.size[0]; row++) {
      for (int64_t step = 0; step < steps; step++) {
        auto* from = x.at<decltype(type)>(row, step * STEP);
        Floats first = load(from, width - step * STEP), second = load(from + LANES, width - step * STEP - LANES);
        pairs[row * steps + step] = is_interleaved ? Pair{halves<2, 0>(first, second), halves<2, 1>(first, second)} : Pair{first, second};
      }
    }
  });
  return pairs;
}

// Calls `tile(first, count)` for all rows, with each count as a type.
template <int MOST, class Tile>
void for_tiles(int64_t rows, Tile tile) {
  int64_t row = 0;
  for (; row + MOST <= rows; row += MOST) tile(row, std::integral_constant<int, MOST>());
  for (; row + 2 <= rows; row += 2) tile(row, std::integral_constant<int, 2>());
  if (row < rows) tile(row, std::integral_constant<int, 1>());
}

// Where a tile prefetches, from the start of each weight row. Several tiles share that, so that memory is never idle.
struct Ahead {
  int64_t start, advance;
};

// The dot products of ROWS rows of x with STREAMS rows of a weight.
template <int ROWS, class Row>
__attribute__((noinline)) void tile(const Pair* x, const Row* weights, int64_t width, Ahead ahead, float (*out)[STREAMS]) {
  Floats totals[ROWS][STREAMS] = {};
  int64_t whole = width / STEP, steps = blocks(width, STEP);
  auto add = [&](int64_t step, int stream, Pair weight) __attribute__((always_inline)) {
    UNROLL for (int row = 0; row < ROWS; row++) {
      totals[row][stream] = Row::add_product(totals[row][stream], x[row * steps + step].first, weight.first);
      totals[row][stream] = Row::add_product(totals[row][stream], x[row * steps + step].second, weight.second);
    }
  };
  for (int64_t step = 0; step < whole; step++, ahead.start += ahead.advance) {
    UNROLL for (int stream = 0; stream < STREAMS; stream++) {
      UNROLL for (int byte = 0; byte < Row::STEP_BYTES; byte += 64)
        prefetch(reinterpret_cast<const char*>(weights[stream].values) + ahead.start + byte);
      add(step, stream, weights[stream].at(step));
    }
  }
  if (whole < steps) {
    UNROLL for (int stream = 0; stream < STREAMS; stream++) add(whole, stream, weights[stream].last(whole, width % STEP));
  }
  UNROLL for (int row = 0; row < ROWS; row++) {
    Floats found = sums<STREAMS>(totals[row]);
    std::memcpy(out[row], &found, sizeof out[row]);
  }
}

inline int64_t tasks_of(const Layer& layer) { return blocks(layer.out.size[1], STREAMS * TURNS); }

template <class Row>
void multiply(const Pair* x, const Layer& layer, int64_t task) {
  int64_t rows = layer.out.size[0], outputs = layer.out.size[1], width = layer.weight.size[1], steps = blocks(width, STEP);
  int64_t share = tasks_of(layer) * TURNS, tiles = rows / TILE_ROWS + (rows % TILE_ROWS + 1) / 2;
  int64_t advance = blocks(Row::STEP_BYTES, tiles), lead = std::max<int64_t>(PREFETCH_BYTES, tiles > 1 ? steps * Row::STEP_BYTES : 0);
  float totals[TURNS][MOST_ROWS][STREAMS];
  for (int turn = 0; turn < TURNS; turn++) {
    Row weights[STREAMS];
    for (int stream = 0; stream < STREAMS; stream++)  // past the end, the last output is repeated
      weights[stream].open(layer, std::min(stream * share + task * TURNS + turn, outputs - 1), stream);
    Ahead ahead{lead, advance};
    for_tiles<TILE_ROWS>(rows, [&](int64_t row, auto count) {
      tile<count()>(x + row * steps, weights, width, ahead, totals[turn] + row);
      ahead.start += advance * steps;
    });
  }
  with_type(layer.out.dtype, [&](auto type) {
    using T = decltype(type);
    for (int stream = 0; stream < STREAMS; stream++) {
      int64_t first = stream * share + task * TURNS, count = std::min<int64_t>(TURNS, outputs - first);
      if (count <= 0) break;
      Floats bias = layer.bias.data ? load(layer.bias.at<T>(first), count) : Floats{};
      for (int64_t row = 0; row < rows; row++) {
        Floats some = Floats{totals[0][row][stream], totals[1][row][stream], totals[2][row][stream], totals[3][row][stream]} + bias;
        count == TURNS ? store(layer.out.at<T>(row, first), some, TURNS) : store(layer.out.at<T>(row, first), some, count);
      }
    }
  });
}

// Here the outputs lie along the vectors. A group's products are summed first, and scaled once.
template <int ROWS>
__attribute__((noinline)) void packed_tile(const float* x, int64_t stride, const Layer& layer, int64_t task, int64_t first_row) {
  constexpr int VECTORS = PackedInt4::VECTORS;
  PackedInt4 weight(layer, task);
  Floats totals[ROWS][VECTORS] = {};
  for (int64_t group = 0; group < weight.groups; group++) {
    Floats parts[ROWS][VECTORS] = {}, values[VECTORS];
    int64_t begin = group * weight.group_size, end = begin + weight.group_size;
    for (int64_t element = begin; element < end; element++) {
      weight.read(element, values);
      UNROLL for (int i = 0; i < ROWS * VECTORS; i++) parts[i / VECTORS][i % VECTORS] += x[i / VECTORS * stride + element] * values[i % VECTORS];
    }
    weight.enter(group);
    UNROLL for (int row = 0; row < ROWS; row++) {
      Floats inputs = {};
      for (int64_t element = begin; element < end; element += LANES) inputs += load(x + row * stride + element);
      float input = sum(inputs);
      UNROLL for (int i = 0; i < VECTORS; i++) totals[row][i] += parts[row][i] * weight.scales[i] + input * weight.offsets[i];
    }
  }
  for (int i = 0; i < ROWS * VECTORS; i++)
    store_outputs(layer, first_row + i / VECTORS, weight.outputs[i % VECTORS], totals[i / VECTORS][i % VECTORS]);
}

inline void multiply_packed(const Pair* x, const Layer& layer, int64_t task) {
  int64_t steps = layer.weight.size[1] / STEP;
  for_tiles<TILE_ROWS>(layer.out.size[0], [&](int64_t row, auto count) {
    packed_tile<count()>(reinterpret_cast<const float*>(x + row * steps), steps * STEP, layer, task, row);
  });
}

}  // namespace few_rows
