// Products of many rows with a weight. Arithmetic is the limit, so a panel of the weight becomes float32 once for a
// block of rows. The rows lie along the vectors, so no form of weight has to be transposed.
#pragma once

#include "weights.h"

namespace many_rows {

constexpr int TILE_VECTORS = 3, TILE_ROWS = TILE_VECTORS * LANES;
constexpr int TILE_OUTPUTS = LANES == 16 ? 8 : 4;  // with TILE_VECTORS, as many sums as the registers hold
constexpr int PANEL = PackedInt4::OUTPUTS;         // outputs in a task
constexpr int DEPTH = 2048 / LANES;                // this much of a tile of x stays in the first-level cache
constexpr int BLOCK_ROWS = 384;

// Rows of x as tiles [width][TILE_VECTORS], with zeros for the rows past the end.
struct Block {
  Floats* tiles;
  int64_t first_row, rows, width;

  int64_t room() const { return blocks(width, STEP) * STEP; }
  Floats* at(int64_t vector) const { return tiles + vector / TILE_VECTORS * TILE_VECTORS * room() + vector % TILE_VECTORS; }

  void fill(const View& x, int64_t vector, bool is_interleaved) const {
    with_type(x.dtype, [&](auto type) {
      for (int64_t first = 0; first < room(); first += LANES) {
        Floats square[LANES] = {};
        for (int64_t i = 0; i < LANES && vector * LANES + i < rows; i++)
          square[i] = load(x.at<decltype(type)>(first_row + vector * LANES + i, first), width - first);
        transpose(square);
        for (int64_t i = 0, k = first; i < LANES; i++, k++)
          at(vector)[(is_interleaved ? k / STEP * STEP + k % 2 * LANES + k % STEP / 2 : k) * TILE_VECTORS] = square[i];
      }
    });
  }
};

// Some outputs of a weight in float32, and the first output of each LANES of them.
struct Panel {
  float* values;
  int64_t output_stride, element_stride, outputs[PANEL / LANES];
  const char* next;  // the memory that the next task will read
  int64_t next_bytes;
};

template <class Row>
Panel widen(const Layer& layer, int64_t task) {
  int64_t width = layer.weight.size[1], whole = width / STEP, stride = blocks(width, STEP) * STEP + LANES;
  Panel panel{scratch<float, Panel>(PANEL * stride), stride, 1};
  Row row;
  for (int64_t i = 0; i < PANEL; i++) {
    row.open(layer, std::min(task * PANEL + i, layer.out.size[1] - 1), 0);
    Pair* to = reinterpret_cast<Pair*>(panel.values + i * stride);
    for (int64_t step = 0; step < whole; step++) to[step] = row.at(step);
    if (width % STEP) to[whole] = row.last(whole, width % STEP);
  }
  for (int i = 0; i < PANEL / LANES; i++) panel.outputs[i] = task * PANEL + i * LANES;
  panel.next = reinterpret_cast<const char*>(row.values + width), panel.next_bytes = PANEL * whole * Row::STEP_BYTES;
  return panel;
}

inline Panel widen_packed(const Layer& layer, int64_t task) {
  PackedInt4 weight(layer, task);
  int64_t width = layer.weight.size[1];
  Panel panel{scratch<float, Panel>(PANEL * width), 1, PANEL};
  Floats *to = reinterpret_cast<Floats*>(panel.values), values[PackedInt4::VECTORS];
  for (int64_t group = 0, element = 0; group < weight.groups; group++) {
    weight.enter(group);
    for (; element < (group + 1) * weight.group_size; element++) {
      weight.read(element, values);
      UNROLL for (int i = 0; i < PackedInt4::VECTORS; i++) *to++ = values[i] * weight.scales[i] + weight.offsets[i];
    }
  }
  std::copy_n(weight.outputs, PANEL / LANES, panel.outputs);
  panel.next = reinterpret_cast<const char*>(weight.bytes + width * weight.stride), panel.next_bytes = width * weight.stride;
  return panel;
}

// Adds `depth` products to each of a tile's totals, which are [vector][PANEL].
template <int VECTORS, class Row>
__attribute__((noinline)) void tile(const Floats* x, const float* weights, const Panel& panel, int64_t depth, Floats* totals,
                                    const char* ahead, int64_t advance) {
  Floats parts[VECTORS][TILE_OUTPUTS] = {};
  int64_t output_stride = panel.output_stride, element_stride = panel.element_stride;
  for (int64_t k = 0; k < depth; k++, x += TILE_VECTORS, weights += element_stride, ahead += advance) {
    prefetch(ahead);
    UNROLL for (int output = 0; output < TILE_OUTPUTS; output++) {
      Floats weight = in_all_lanes(weights[output * output_stride]);
      UNROLL for (int i = 0; i < VECTORS; i++) parts[i][output] = Row::add_product(parts[i][output], x[i], weight);
    }
  }
  UNROLL for (int i = 0; i < VECTORS; i++) {
    UNROLL for (int output = 0; output < TILE_OUTPUTS; output++) totals[i * PANEL + output] += parts[i][output];
  }
}

template <class Row>
auto tile_of(int64_t vectors) {
  return vectors == 3 ? tile<3, Row> : vectors == 2 ? tile<2, Row> : tile<1, Row>;
}

inline int64_t tasks_of(const Layer& layer) { return blocks(layer.out.size[1], PANEL); }

template <class Row, Panel (*WIDEN)(const Layer&, int64_t)>
void multiply(const Block& x, const Layer& layer, int64_t task) {
  Panel panel = WIDEN(layer, task);
  int64_t vectors = blocks(x.rows, LANES), room = x.room();
  int64_t advance = blocks(panel.next_bytes, blocks(vectors, TILE_VECTORS) * room * (PANEL / TILE_OUTPUTS));
  const char* ahead = panel.next;
  for (int64_t vector = 0; vector < vectors; vector += TILE_VECTORS) {
    int64_t count = std::min<int64_t>(TILE_VECTORS, vectors - vector);
    auto add = tile_of<Row>(count);
    Floats totals[TILE_VECTORS * PANEL] = {};
    for (int64_t k = 0; k < room; k += DEPTH) {
      int64_t depth = std::min<int64_t>(DEPTH, room - k);
      for (int output = 0; output < PANEL; output += TILE_OUTPUTS, ahead += advance * depth) {
        const float* weights = panel.values + output * panel.output_stride + k * panel.element_stride;
        add(x.at(vector) + k * TILE_VECTORS, weights, panel, depth, totals + output, ahead, advance);
      }
    }
    for (int64_t square = 0; square < count * PANEL / LANES; square++) {
      int64_t first_row = (vector + square / (PANEL / LANES)) * LANES, output = panel.outputs[square % (PANEL / LANES)];
      transpose(totals + square * LANES);
      for (int64_t i = 0; i < LANES && first_row + i < x.rows && output < layer.out.size[1]; i++)
        store_outputs(layer, x.first_row + first_row + i, output, totals[square * LANES + i]);
    }
  }
}

}  // namespace many_rows
