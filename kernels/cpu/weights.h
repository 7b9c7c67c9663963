// The forms that a linear layer's weight can have, and how each becomes float32 vectors.
#pragma once

#include <type_traits>

#include "vectors.h"

struct Layer {
  View out;     // [rows, outputs]
  View weight;  // [outputs, width], in a floating-point type or int8; or as PackedInt4 describes
  View bias;    // [outputs]
  View scales, zeros;  // for int8, each [outputs, groups]: the weight is (value - zero) * scale
};

constexpr int STEP = 2 * LANES;  // elements of a weight's row in one turn of an inner loop

struct Pair {
  Floats first, second;
};

// One row of a weight, which holds the factors of one output.
template <class T>
struct Row {
  // A Pair then has the even elements and the odd ones, which takes fewer instructions.
  static constexpr bool IS_INTERLEAVED = std::is_same_v<T, Bfloat16>;
  static constexpr int STEP_BYTES = STEP * sizeof(T);
  const T* values;

  static INLINE Floats add_product(Floats total, Floats a, Floats b) { return total + a * b; }

  void open(const Layer& layer, int64_t output, int) { values = layer.weight.at<T>(output); }

  INLINE Pair at(int64_t step) const {
    if constexpr (IS_INTERLEAVED) {
      Words words = read_as<Words>(values + step * STEP);
      return {(Floats)(words << 16), (Floats)(words & 0xffff0000u)};
    } else {
      return {load(values + step * STEP), load(values + step * STEP + LANES)};
    }
  }

  // A last step of fewer than STEP elements, with zeros after them.
  __attribute__((noinline)) Pair last(int64_t step, int64_t count) const {
    T part[STEP] = {};
    std::memcpy(part, values + step * STEP, count * sizeof(T));
    return Row{part}.at(0);
  }
};

// A row of int8 with scales. Groups are whole steps, or there is only one.
struct ScaledRow : Row<int8_t> {
  const float *scales, *zeros;  // for each step

  // Rows that are open at one time need different slots.
  __attribute__((noinline)) void open(const Layer& layer, int64_t output, int slot) {
    int64_t steps = blocks(layer.weight.size[1], STEP), groups = layer.scales.size[1], room = blocks(steps, LANES) * LANES;
    float* both = scratch<float, ScaledRow>(MOST_OPEN * 2 * room) + slot * 2 * room;
    values = layer.weight.at<int8_t>(output), scales = both, zeros = both + room;
    for (const View* view : {&layer.scales, &layer.zeros}) {
      for (int64_t group = 0; group < groups; group += LANES) write(both + group, load_any(*view, output, group, groups - group));
      for (int64_t group = groups - 1, each = steps / groups; each > 1 && group >= 0; group--)
        std::fill_n(both + group * each, each, float(both[group]));
      both += room;
    }
  }

  INLINE Pair at(int64_t step) const { return scaled(Row::at(step), step); }
  INLINE Pair last(int64_t step, int64_t count) const { return scaled(Row::last(step, count), step); }

 private:
  static constexpr int MOST_OPEN = 4;

  INLINE Pair scaled(Pair pair, int64_t step) const {
    return {(pair.first - zeros[step]) * scales[step], (pair.second - zeros[step]) * scales[step]};
  }
};

// bfloat16 that is not widened. Two neighbours pass for one float32, and one instruction adds both of their products.
struct TwinRow : Row<float> {
#ifdef __AVX512BF16__
  static constexpr bool IS_NATIVE = true;
  static INLINE Floats add_product(Floats total, Floats a, Floats b) { return _mm512_dpbf16_ps(total, (__m512bh)a, (__m512bh)b); }
#else
  static constexpr bool IS_NATIVE = false;
#endif
};

// Makes a matrix one of twins, if it can be.
inline bool pair_up(View& view) {
  if (view.dtype != BFLOAT16 || view.size[1] % 2 || view.stride[0] % 2) return false;
  view.dtype = FLOAT32, view.size[1] /= 2, view.stride[0] /= 2;
  return true;
}

// Calls `function` with a row of the right type.
template <class Function>
void with_row_type(const Layer& layer, Function function) {
  if (layer.scales.data) return function(ScaledRow{});
  if (layer.weight.dtype == INT8) return function(Row<int8_t>{});
  with_type(layer.weight.dtype, [&](auto type) { function(Row<decltype(type)>{}); });
}

// Four vectors of outputs of a weight as torch packs it for `_weight_int4pack_mm_for_cpu`.
//
// The weight is [blocks, width, bytes]. Byte i has the block's output i in its low half, and output `bytes + i` in its
// high half. The scales are [groups, 2 * outputs], each followed by an offset: the weight is (value - 8) * scale + offset.
struct PackedInt4 {
  static constexpr int VECTORS = 4, OUTPUTS = VECTORS * LANES;
  const Layer& layer;
  const uint8_t* bytes;
  int64_t stride, groups, group_size, outputs[VECTORS];  // the first output of each vector
  Floats scales[VECTORS], offsets[VECTORS];

  INLINE PackedInt4(const Layer& layer, int64_t index)
      : layer(layer), stride(layer.weight.size[2]), groups(layer.scales.size[0]), group_size(layer.weight.size[1] / groups) {
    int64_t block = index * 2 * LANES / stride, byte = index * 2 * LANES % stride;
    bytes = layer.weight.at<uint8_t>(block, 0, byte);
    for (int i = 0; i < VECTORS; i++) outputs[i] = (2 * block + i / 2) * stride + byte + i % 2 * LANES;
  }

  INLINE void enter(int64_t group) {
    with_type(layer.scales.dtype, [&](auto type) __attribute__((always_inline)) {
      UNROLL for (int i = 0; i < VECTORS; i++) {
        auto* from = layer.scales.at<decltype(type)>(group, 2 * outputs[i]);
        prefetch(from + 4 * stride), prefetch(from + 2 * layer.scales.stride[0]);  // the next block's, and a later group's
        Floats first = load(from), second = load(from + LANES);
        scales[i] = halves<2, 0>(first, second), offsets[i] = halves<2, 1>(first, second);
      }
    });
  }

  // The values less 8, for one element of x.
  INLINE void read(int64_t element, Floats* to) const {
    const uint8_t* from = bytes + element * stride;
    prefetch(from + 2048);
    UNROLL for (int i = 0; i < 2; i++) {
      Words words = load_bytes(from + i * LANES);
      to[i] = centred(words), to[i + 2] = centred(words >> 4);
    }
  }

 private:
  static INLINE Floats centred(Words words) {
#ifdef __AVX512F__
    return _mm512_permutexvar_ps((__m512i)words, Floats{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7});
#else
    return __builtin_convertvector((Ints)(words & 15) - 8, Floats);
#endif
  }
};

// Adds the bias to a vector of one row's outputs from `output` on, and stores as many as the layer has.
inline void store_outputs(const Layer& layer, int64_t row, int64_t output, Floats sums) {
  int64_t count = layer.out.size[1] - output;
  with_type(layer.out.dtype, [&](auto type) {
    using T = decltype(type);
    store(layer.out.at<T>(row, output), layer.bias.data ? sums + load(layer.bias.at<T>(output), count) : sums, count);
  });
}
