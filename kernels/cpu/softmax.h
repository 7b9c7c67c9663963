// Attention of a few query heads over keys that arrive one by one, in one pass and without scratch memory.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "vectors.h"

constexpr int MAX_HEAD_SIZE = 256;  // as in kernels/checks.py
constexpr int MAX_GROUP = 8;        // query heads that share one reading of the keys

// For x <= 0, within 2 units in the last place. NaN stays NaN, and what is too small for a normal float becomes 0.
INLINE Floats exp_of(Floats x) {
  constexpr float ROUNDER = 12582912.0f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  Words is_tiny = (Words)(x < -87.0f);
  x = (Floats)((Words)x & ~is_tiny);
  Floats shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // x - n ln 2, with ln 2 in two parts
  Floats series = r * (1.0f / 5040) + 1.0f / 720;
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + term;
  Floats power = (Floats)(((Words)shifted + 127) << 23);
  return (Floats)((Words)(series * power) & ~is_tiny);
}

template <class T>
class Softmax {
 public:
  // The queries of `heads` heads lie `stride` elements apart.
  Softmax(const T* queries, int64_t stride, int heads, int key_size, int value_size, float scale)
      : heads_(heads), key_size_(key_size), value_size_(value_size) {
    for (int head = 0; head < heads; head++) {
      peak_[head] = -FLT_MAX, total_[head] = 0;
      for (int i = 0; i < key_size; i += LANES) queries_[head][i / LANES] = load(queries + head * stride + i, key_size - i) * scale;
      for (int i = 0; i < value_size; i += LANES) sums_[head][i / LANES] = Floats{};
    }
  }

  INLINE void add(const T* key, const T* value) {
    for (int i = 0; i < key_size_; i += 64 / sizeof(T)) __builtin_prefetch(key + i, 0, 2);
    for (int i = 0; i < value_size_; i += 64 / sizeof(T)) __builtin_prefetch(value + i, 0, 2);
    keys_[count_] = key, values_[count_] = value;
    if (++count_ == BLOCK) add_block();
  }

  // A head that saw no key gets zeros, and a log-sum-exp of -inf. `lse` may be null.
  void finish(T* out, int64_t stride, float* lse) {
    if (count_) add_block();
    for (int head = 0; head < heads_; head++) {
      float factor = total_[head] == 0 ? 0 : 1 / total_[head];
      for (int i = 0; i < value_size_; i++) store(out + head * stride + i, sums_[head][i / LANES][i % LANES] * factor);
      if (lse) lse[head] = peak_[head] + std::log(total_[head]);
    }
  }

 private:
  static constexpr int BLOCK = 32, VECTORS = MAX_HEAD_SIZE / LANES;

  // Converts the block's rows to float32 once, for all heads. Returns the vectors in a row.
  int load_rows(const T* const* from, int size) {
    int vectors = (size + LANES - 1) / LANES;
    for (int key = 0; key < count_; key++)
      for (int i = 0; i < vectors; i++) rows_[key * vectors + i] = load(from[key] + i * LANES, size - i * LANES);
    return vectors;
  }

  __attribute__((noinline)) void add_block() {
    float weights[MAX_GROUP][BLOCK], shrink[MAX_GROUP];
    int vectors = load_rows(keys_, key_size_);
    for (int head = 0; head < heads_; head++) {
      float *scores = weights[head], peak = peak_[head];
      for (int key = 0; key < count_; key++) {
        Floats products = {};
        for (int i = 0; i < vectors; i++) products += queries_[head][i] * rows_[key * vectors + i];
        scores[key] = sum(products);
        peak = std::max(peak, scores[key]);
      }
      std::fill(scores + count_, scores + BLOCK, -INFINITY);
      Floats total = {};
      for (int key = 0; key < BLOCK; key += LANES) {
        Floats some = exp_of(load(scores + key) - peak);
        std::memcpy(scores + key, &some, sizeof some);
        total += some;
      }
      shrink[head] = peak == peak_[head] ? 1 : std::exp(peak_[head] - peak);
      total_[head] = total_[head] * shrink[head] + sum(total);
      peak_[head] = peak;
    }
    vectors = load_rows(values_, value_size_);
    std::fill(rows_ + count_ * vectors, rows_ + (count_ + 3) / 4 * 4 * vectors, Floats{});
    for (int head = 0; head < heads_; head++) {
      for (int i = 0; i < vectors; i++) {
        Floats parts[4] = {};  // four sums, as each addition must wait for the last one to the same sum
        for (int key = 0; key < count_; key += 4)
#pragma GCC unroll 4
          for (int part = 0; part < 4; part++) parts[part] += weights[head][key + part] * rows_[(key + part) * vectors + i];
        sums_[head][i] = sums_[head][i] * shrink[head] + ((parts[0] + parts[1]) + (parts[2] + parts[3]));
      }
    }
    count_ = 0;
  }

  int heads_, key_size_, value_size_, count_ = 0;
  const T *keys_[BLOCK], *values_[BLOCK];
  float peak_[MAX_GROUP], total_[MAX_GROUP];
  Floats queries_[MAX_GROUP][VECTORS], sums_[MAX_GROUP][VECTORS], rows_[BLOCK * VECTORS];
};
