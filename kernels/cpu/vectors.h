// What the kernels share: tensors as Python packs them, and float32 vectors of the CPU's own width.
#pragma once

#include <omp.h>

#include <cstdint>
#include <cstring>

#ifdef __F16C__
#include <immintrin.h>
#endif

// The order of `_DTYPES` in __init__.py.
enum Dtype : int64_t { FLOAT32, BFLOAT16, FLOAT16, INT32, INT64, BOOL };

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
void with_type(Dtype dtype, Function function) {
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

#define INLINE inline __attribute__((always_inline))

template <class To>
INLINE To read_as(const void* bytes) {
  To value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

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

// The first `count` elements, and zeros after them. Nothing past them is read.
template <class T>
INLINE Floats load(const T* from, int64_t count) {
  if (count >= LANES) return load(from);
  T part[LANES] = {};
  for (int64_t i = 0; i < count; i++) part[i] = from[i];
  return load(part);
}

// These round to the nearest value, and ties to even, as torch does.
INLINE void store(float* to, float value) { *to = value; }

INLINE void store(Bfloat16* to, float value) {
  uint32_t bits = read_as<uint32_t>(&value);
  to->bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE void store(Half* to, float value) {
#ifdef __F16C__
  to->bits = _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
#else
  _Float16 rounded = value;
  to->bits = read_as<uint16_t>(&rounded);
#endif
}

template <int N = LANES>
INLINE float sum(typename Vector<float, N>::type values) {
  if constexpr (N == 4) {
    return (values[0] + values[2]) + (values[1] + values[3]);
  } else {
    typename Vector<float, N / 2>::type halves[2];
    std::memcpy(halves, &values, sizeof values);
    return sum<N / 2>(halves[0] + halves[1]);
  }
}

// Waking other threads costs about as much as this many products.
constexpr int64_t WORK_FOR_THREADS = 1 << 15;
