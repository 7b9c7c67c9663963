// Attention of a few query heads over keys that arrive one by one, in one pass and without scratch memory.
#pragma once

#include <cfloat>
#include <cmath>

#include "vectors.h"

constexpr int MAX_HEAD_SIZE = 256;  // as in kernels/checks.py
constexpr int MAX_GROUP = 8;        // query heads that share one reading of the keys

template <class T>
class Softmax {
 public:
  // The queries of `heads` heads lie `stride` elements apart.
  Softmax(const T* queries, int64_t stride, int heads, int key_size, int value_size, float scale)
      : heads_(heads), key_size_(key_size), value_size_(value_size), value_vectors_(blocks(value_size, WIDE * LANES) * WIDE) {
    for (int head = 0; head < heads; head++) {
      peak_[head] = -FLT_MAX, total_[head] = 0;
      for (int i = 0; i < key_size; i += LANES) queries_[head][i / LANES] = load(queries + head * stride + i, key_size - i) * scale;
      std::fill_n(sums_[head], value_vectors_, Floats{});
    }
  }

  INLINE void add(const T* key, const T* value) {
    keys_[count_] = key, values_[count_] = value;
    if (++count_ == 2 * BLOCK) add_block();
  }

  // A head that saw no key gets zeros, and a log-sum-exp of -inf. `lse` may be null.
  template <class Out>
  void finish(Out* out, int64_t stride, float* lse) {
    while (count_) add_block();
    for (int head = 0; head < heads_; head++) {
      float factor = total_[head] == 0 ? 0 : 1 / total_[head];
      for (int i = 0; i < value_size_; i += LANES) store(out + head * stride + i, sums_[head][i / LANES] * factor, value_size_ - i);
      if (lse) lse[head] = peak_[head] + std::log(total_[head]);
    }
  }

 private:
  static constexpr int BLOCK = 32, VECTORS = MAX_HEAD_SIZE / LANES;
  static constexpr int WIDE = 4;  // vectors of a value that are summed together

  // Asks memory for one key and value of the next block. Calls are spread over this block's work, so that the two overlap.
  INLINE void fetch(int key) const {
    if (BLOCK + key >= count_) return;
    for (int i = 0; i < key_size_; i += 64 / sizeof(T)) prefetch(keys_[BLOCK + key] + i);
    for (int i = 0; i < value_size_; i += 64 / sizeof(T)) prefetch(values_[BLOCK + key] + i);
  }

  // Converts the block's rows to float32 once, for all heads.
  INLINE void load_rows(const T* const* from, int count, int size, int vectors, int first_fetch) {
    for (int key = 0; key < BLOCK; key += 4) {
      fetch(first_fetch + key / 4);
      int i = 0;
      for (; key + 4 <= count && (i + 1) * LANES <= size; i++) {
        UNROLL for (int k = key; k < key + 4; k++) rows_[i][k] = load(from[k] + i * LANES);
      }
      for (; i < vectors; i++)
        for (int k = key; k < key + 4; k++) rows_[i][k] = k < count ? load(from[k] + i * LANES, size - i * LANES) : Floats{};
    }
  }

  // One head's share of a quarter of the next block.
  INLINE void fetch_for(int head, int first_fetch) const {
    for (int key = head; key < BLOCK / 4; key += heads_) fetch(first_fetch + key);
  }

  // The weights of the block's keys. Returns the factor on all that came before them.
  INLINE float weigh(int head, int count, int vectors, Floats* weights) {
    Floats peaks = Floats{} + peak_[head], total = {};
    for (int first = 0; first < BLOCK; first += LANES) {
      Floats products[LANES] = {};
      for (int i = 0; i < vectors; i++) {
        UNROLL for (int key = 0; key < LANES; key++) products[key] += queries_[head][i] * rows_[i][first + key];
      }
      Floats scores = lane_numbers() < count - first ? sums<LANES>(products) : Floats{} - INFINITY;
      weights[first / LANES] = scores, peaks = scores > peaks ? scores : peaks;
    }
    float peak = largest(peaks), shrink = peak == peak_[head] ? 1 : std::exp(peak_[head] - peak);
    for (int i = 0; i < BLOCK / LANES; i++) total += weights[i] = exp_of(weights[i] - peak);
    total_[head] = total_[head] * shrink + sum(total), peak_[head] = peak;
    return shrink;
  }

  // The oldest BLOCK of the keys that wait.
  __attribute__((noinline)) void add_block() {
    Floats weights[MAX_GROUP][BLOCK / LANES];
    float shrink[MAX_GROUP];
    int count = std::min(count_, BLOCK), vectors = blocks(key_size_, LANES);
    load_rows(keys_, count, key_size_, vectors, 0);
    for (int head = 0; head < heads_; head++) fetch_for(head, BLOCK / 4), shrink[head] = weigh(head, count, vectors, weights[head]);
    load_rows(values_, count, value_size_, value_vectors_, BLOCK / 2);
    for (int head = 0; head < heads_; head++) {
      fetch_for(head, 3 * BLOCK / 4);
      const float* factors = reinterpret_cast<const float*>(weights[head]);
      for (int first = 0; first < value_vectors_; first += WIDE) {
        Floats parts[2][WIDE] = {};  // eight sums, as each addition must wait for the last one to the same sum
        for (int key = 0; key < count; key += 2) {
          UNROLL for (int i = 0; i < 2 * WIDE; i++) parts[i / WIDE][i % WIDE] += factors[key + i / WIDE] * rows_[first + i % WIDE][key + i / WIDE];
        }
        UNROLL for (int i = 0; i < WIDE; i++) sums_[head][first + i] = sums_[head][first + i] * shrink[head] + (parts[0][i] + parts[1][i]);
      }
    }
    count_ -= count;
    std::copy_n(keys_ + BLOCK, count_, keys_), std::copy_n(values_ + BLOCK, count_, values_);
  }

  int heads_, key_size_, value_size_, value_vectors_, count_ = 0;
  const T *keys_[2 * BLOCK], *values_[2 * BLOCK];
  float peak_[MAX_GROUP], total_[MAX_GROUP];
  Floats queries_[MAX_GROUP][VECTORS], sums_[MAX_GROUP][VECTORS], rows_[VECTORS][BLOCK + 1];
};
