// Products of a few rows with weight matrices. Reading the weights is the limit, so each is read once for all rows.
// A row's sums are made in one fixed order, so its result does not depend on the other rows or on the threads.
#include <algorithm>
#include <vector>

#include "vectors.h"

struct Linears {
  int64_t threads, count;
  View x;  // [rows, width]
  struct {
    View out, weight, bias;  // [rows, outputs], [outputs, width], [outputs]
  } each[];
};

namespace {

constexpr int STEP = 2 * LANES;                // elements of a row in one turn of the inner loop
constexpr int STREAMS = 4;                     // weight rows read at once, far apart, which memory serves faster than one
constexpr int TILE_ROWS = LANES == 8 ? 2 : 4;  // AVX2 has only 16 registers
constexpr int BLOCK_ROWS = 64;                 // these rows of x stay in the second-level cache
constexpr int PREFETCH_BYTES = 1024;

struct Pair {
  Floats first, second;
};

// STEP elements, in an order of this function's choosing. Weights and x both come through it, so their orders agree.
template <class T>
INLINE Pair load_pair(const T* from) {
  return {load(from), load(from + LANES)};
}

INLINE Pair load_pair(const Bfloat16* from) {
  Words words = read_as<Words>(from);
  return {(Floats)(words << 16), (Floats)(words & 0xffff0000u)};
}

template <class T>
__attribute__((noinline)) Pair load_last_pair(const T* from, int64_t count) {
  T part[STEP] = {};
  std::memcpy(part, from, count * sizeof(T));
  return load_pair(part);
}

// The dot products of ROWS rows of x, each `pairs` long, with STREAMS rows of a weight.
template <class T, int ROWS>
void tile(const Pair* x, int64_t pairs, const T* const* weights, int64_t width, float (*out)[STREAMS]) {
  Floats sums[ROWS][STREAMS] = {};
  auto add = [&](int64_t step, int stream, Pair weight) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int row = 0; row < ROWS; row++) {
      sums[row][stream] += x[row * pairs + step].first * weight.first;
      sums[row][stream] += x[row * pairs + step].second * weight.second;
    }
  };
  int64_t whole = width / STEP;
  for (int64_t step = 0; step < whole; step++) {
#pragma GCC unroll 4
    for (int stream = 0; stream < STREAMS; stream++) {
      const T* from = weights[stream] + step * STEP;
      for (size_t byte = 0; byte < STEP * sizeof(T); byte += 64)
        __builtin_prefetch(reinterpret_cast<const char*>(from) + byte + PREFETCH_BYTES, 0, 2);
      add(step, stream, load_pair(from));
    }
  }
  if (whole < pairs) {
#pragma GCC unroll 4
    for (int stream = 0; stream < STREAMS; stream++)
      add(whole, stream, load_last_pair(weights[stream] + whole * STEP, width - whole * STEP));
  }
#pragma GCC unroll 16
  for (int i = 0; i < ROWS * STREAMS; i++) out[i / STREAMS][i % STREAMS] = sum(sums[i / STREAMS][i % STREAMS]);
}

// Columns [begin, end) of `rows` rows of `out`, from `first_row` on.
template <class T>
void multiply(const Pair* x, int64_t first_row, int64_t rows, const View& out, const View& weight, const View& bias,
              int64_t begin, int64_t end) {
  int64_t width = weight.size[1], pairs = (width + STEP - 1) / STEP, share = (end - begin + STREAMS - 1) / STREAMS;
  for (int64_t turn = 0; turn < share; turn++) {
    int64_t columns[STREAMS];
    const T* weights[STREAMS];
    for (int stream = 0; stream < STREAMS; stream++) {
      columns[stream] = std::min(begin + stream * share + turn, end - 1);  // a short stream repeats the last column
      weights[stream] = weight.at<T>(columns[stream]);
    }
    float sums[BLOCK_ROWS][STREAMS];
    int64_t row = 0;
    for (; row + TILE_ROWS <= rows; row += TILE_ROWS) tile<T, TILE_ROWS>(x + row * pairs, pairs, weights, width, sums + row);
    for (; row < rows; row++) tile<T, 1>(x + row * pairs, pairs, weights, width, sums + row);
    for (int stream = 0; stream < STREAMS; stream++) {
      float offset = bias.data ? load(bias.at<T>(columns[stream]), 1)[0] : 0.0f;
      for (row = 0; row < rows; row++) store(out.at<T>(first_row + row, columns[stream]), sums[row][stream] + offset);
    }
  }
}

// One thread's share of every weight. No thread waits for another between the weights.
template <class T>
void multiply_share(const Linears& args, int64_t thread, int64_t threads) {
  int64_t rows = args.x.size[0], width = args.x.size[1], pairs = (width + STEP - 1) / STEP;
  thread_local std::vector<Pair> block;  // x in float32. It only grows, so a replay allocates nothing.
  block.resize(std::max<size_t>(block.size(), std::min<int64_t>(rows, BLOCK_ROWS) * pairs));
  Pair* x = block.data();
  for (int64_t first = 0; first < rows; first += BLOCK_ROWS) {
    int64_t count = std::min<int64_t>(BLOCK_ROWS, rows - first);
    for (int64_t row = 0; row < count; row++) {
      for (int64_t step = 0; step < pairs; step++) {
        const T* from = args.x.at<T>(first + row) + step * STEP;
        int64_t left = width - step * STEP;
        x[row * pairs + step] = left >= STEP ? load_pair(from) : load_last_pair(from, left);
      }
    }
    for (int64_t index = 0; index < args.count; index++) {
      auto& [out, weight, bias] = args.each[index];
      int64_t outputs = weight.size[0];
      multiply<T>(x, first, count, out, weight, bias, outputs * thread / threads, outputs * (thread + 1) / threads);
    }
  }
}

}  // namespace

extern "C" void linears(const Linears* args) {
  int64_t work = 0;
  for (int64_t index = 0; index < args->count; index++) work += args->each[index].weight.size[0];
  work *= args->x.size[0] * args->x.size[1];
  with_type(args->x.dtype, [&](auto type) {
    if (work < WORK_FOR_THREADS) return multiply_share<decltype(type)>(*args, 0, 1);
#pragma omp parallel num_threads(args->threads)
    multiply_share<decltype(type)>(*args, omp_get_thread_num(), omp_get_num_threads());
  });
}
