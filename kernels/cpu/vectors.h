// What the kernels share: tensors as Python packs them, and float32 vectors of the CPU's own width.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#ifdef __F16C__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// The order of `_DTYPES` in native.py.
enum Dtype : int64_t { FLOAT32, BFLOAT16, FLOAT16, INT32, INT64, BOOL, INT8, UINT8, FLOAT64 };

// A tensor of at most four axes. An absent one has no data.
struct View {
  void* data;
  Dtype dtype;
  int64_t size[4], stride[4];

  template <class T>
  T* at(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return static_cast<T*>(data) + i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3];
  }

  int64_t integer(int64_t i, int64_t j = 0) const { return dtype == INT32 ? *at<int32_t>(i, j) : *at<int64_t>(i, j); }
};

struct Bfloat16 {
  uint16_t bits;
};
struct Half {
  uint16_t bits;
};

// Calls `function` with a value of the C++ type of `dtype`.
template <class Function>
INLINE void with_type(Dtype dtype, Function function) {
  if (dtype == BFLOAT16) return function(Bfloat16{});
  if (dtype == FLOAT16) return function(Half{});
  function(0.0f);
}

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

template <class T, int N>
struct Vector {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
using Floats = Vector<float, LANES>::type;
using Words = Vector<uint32_t, LANES>::type;
using Ints = Vector<int32_t, LANES>::type;

// How many blocks of this size hold `count` things.
constexpr int64_t blocks(int64_t count, int64_t size) { return (count + size - 1) / size; }

// This thread's memory for one purpose, aligned for vectors. It only grows, so a replay allocates nothing.
template <class T, class Purpose>
static T* scratch(int64_t count) {
  thread_local std::vector<Floats> memory;
  if (memory.size() * sizeof(Floats) < count * sizeof(T)) memory = std::vector<Floats>(blocks(count * sizeof(T), sizeof(Floats)));
  return reinterpret_cast<T*>(memory.data());
}

INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

template <class To>
INLINE To read_as(const void* bytes) {
  To value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

INLINE Floats in_all_lanes(float value) { return (Floats)(Words{} + read_as<uint32_t>(&value)); }

INLINE Floats load(const float* from) { return read_as<Floats>(from); }

INLINE Floats load(const Bfloat16* from) {
#if defined(__AVX512F__)
  Words words = (Words)_mm512_cvtepu16_epi32(read_as<__m256i>(from));
#elif defined(__AVX2__)
  Words words = (Words)_mm256_cvtepu16_epi32(read_as<__m128i>(from));
#else
  Words words = __builtin_convertvector(read_as<Vector<uint16_t, LANES>::type>(from), Words);
#endif
  return (Floats)(words << 16);
}

INLINE Floats load(const Half* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read_as<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read_as<__m128i>(from));
#else
  return __builtin_convertvector(read_as<Vector<_Float16, LANES>::type>(from), Floats);
#endif
}

template <class Byte>
INLINE Words load_bytes(const Byte* from) {
  constexpr bool IS_SIGNED = Byte(-1) < 0;
#if defined(__AVX512F__)
  return (Words)(IS_SIGNED ? _mm512_cvtepi8_epi32(read_as<__m128i>(from)) : _mm512_cvtepu8_epi32(read_as<__m128i>(from)));
#elif defined(__AVX2__)
  __m128i bytes = _mm_cvtsi64_si128(read_as<int64_t>(from));
  return (Words)(IS_SIGNED ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  return (Words) __builtin_convertvector(read_as<typename Vector<Byte, LANES>::type>(from), Ints);
#endif
}

INLINE Floats load(const int8_t* from) { return __builtin_convertvector((Ints)load_bytes(from), Floats); }

template <class T>
__attribute__((noinline)) Floats load_part(const T* from, int64_t count) {
  T part[LANES] = {};
  std::memcpy(part, from, count * sizeof(T));
  return load(part);
}

// The first `count` elements, and zeros after them. Nothing past them is read.
template <class T>
INLINE Floats load(const T* from, int64_t count) {
  return count >= LANES ? load(from) : count > 0 ? load_part(from, count) : Floats{};
}

// The same from a row of a tensor of floats or int8. An absent tensor gives zeros.
INLINE Floats load_any(const View& view, int64_t row, int64_t first, int64_t count) {
  Floats values = {};
  if (view.dtype == INT8) return load(view.at<int8_t>(row, first), count);
  if (view.data) with_type(view.dtype, [&](auto type) { values = load(view.at<decltype(type)>(row, first), count); });
  return values;
}

// These round to the nearest value, and ties to even, as torch does.
INLINE void write(float* to, Floats values) { std::memcpy(to, &values, sizeof values); }

INLINE void write(Bfloat16* to, Floats values) {
  Words bits = (Words)values;
  bits = values != values ? Words{} + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  auto narrow = __builtin_convertvector(bits, Vector<uint16_t, LANES>::type);
  std::memcpy(to, &narrow, sizeof narrow);
}

INLINE void write(Half* to, Floats values) {
#if defined(__AVX512F__)
  auto narrow = _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  auto narrow = _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#else
  auto narrow = __builtin_convertvector(values, Vector<_Float16, LANES>::type);
#endif
  std::memcpy(to, &narrow, sizeof narrow);
}

// The first `count` lanes, which is at least one.
template <class T>
INLINE void store(T* to, Floats values, int64_t count) {
  if (count >= LANES) return write(to, values);
  T all[LANES];
  write(all, values);
  std::memcpy(to, all, count * sizeof(T));
}

// Cuts `a` and `b` into runs of RUN lanes, and gives the first or the second half of each.
template <int RUN, int HALF, int... LANE>
INLINE Floats halves(Floats a, Floats b, std::integer_sequence<int, LANE...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (LANE + (LANE / (RUN / 2) + HALF) * (RUN / 2))...);
#else
  return __builtin_shuffle(a, b, Ints{(LANE + (LANE / (RUN / 2) + HALF) * (RUN / 2))...});
#endif
}

template <int RUN, int HALF>
INLINE Floats halves(Floats a, Floats b) {
  return halves<RUN, HALF>(a, b, std::make_integer_sequence<int, LANES>());
}

// Lane i has the sum of vector i, for a power of two of them up to LANES.
template <int COUNT, int RUN = LANES>
INLINE Floats sums(const Floats* vectors) {
  if constexpr (RUN == 1) {
    return vectors[0];
  } else {
    Floats folded[(COUNT + 1) / 2];
    UNROLL for (int i = 0; i < COUNT; i += 2) {
      Floats a = vectors[i], b = vectors[i + (COUNT > 1)];
      folded[i / 2] = halves<RUN, 0>(a, b) + halves<RUN, 1>(a, b);
    }
    return sums<(COUNT + 1) / 2, RUN / 2>(folded);
  }
}

template <int N = LANES, class Combine>
INLINE float reduce(typename Vector<float, N>::type values, Combine combine) {
  if constexpr (N == 4) {
    return combine(combine(values[0], values[2]), combine(values[1], values[3]));
  } else {
    typename Vector<float, N / 2>::type parts[2];
    std::memcpy(parts, &values, sizeof values);
    return reduce<N / 2>(combine(parts[0], parts[1]), combine);
  }
}

INLINE float sum(Floats values) {
  return reduce(values, [](auto a, auto b) { return a + b; });
}

INLINE float largest(Floats values) {
  return reduce(values, [](auto a, auto b) { return a > b ? a : b; });
}

// For the result of a comparison.
INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

INLINE Ints lane_numbers() {
  constexpr int32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read_as<Ints>(NUMBERS);
}

// LANES vectors, in place.
inline void transpose(Floats* square) {
  UNROLL for (int round = 1; round < LANES; round *= 2) {
    Floats next[LANES];
    UNROLL for (int i = 0; i < LANES; i += 2) {
      next[i / 2] = halves<2, 0>(square[i], square[i + 1]);
      next[(i + LANES) / 2] = halves<2, 1>(square[i], square[i + 1]);
    }
    UNROLL for (int i = 0; i < LANES; i++) square[i] = next[i];
  }
}

// For x <= 0, within 2 units in the last place. NaN stays NaN, and what is too small for a normal float becomes 0.
INLINE Floats exp_of(Floats x) {
  constexpr float ROUNDER = 12582912.0f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  Words is_tiny = (Words)(x < -87.0f);
  x = (Floats)((Words)x & ~is_tiny);
  Floats shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // x - n ln 2, with ln 2 in two parts
  Floats series = r * (1.0f / 5040) + 1.0f / 720;
  UNROLL for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + term;
  Floats power = (Floats)(((Words)shifted + 127) << 23);
  return (Floats)((Words)(series * power) & ~is_tiny);
}
