// Makes a list of launches in one call. A launch is a C function whose arguments are all pointers or 64-bit integers.
#include <cstdio>
#include <stdexcept>
#include <utility>

#include "vectors.h"

// A matrix product by torch's C interface, which takes the address of an at::Tensor. That is itself one pointer.
struct Product {
  void* function;
  void *out, *first, *second, *addend;
  double beta, alpha;
};

namespace {

constexpr size_t MAX_ARGUMENTS = 32;  // as in __init__.py

template <size_t>
using Word = int64_t;

template <size_t... I>
void call(void* function, const int64_t* arguments, std::index_sequence<I...>) {
  reinterpret_cast<void (*)(Word<I>...)>(function)(arguments[I]...);
}

template <size_t... COUNT>
void call_with(size_t count, void* function, const int64_t* arguments, std::index_sequence<COUNT...>) {
  ((count == COUNT ? call(function, arguments, std::make_index_sequence<COUNT>()) : void()), ...);
}

thread_local char message[1024];

int report(const std::exception& error, int kind) {
  std::snprintf(message, sizeof message, "%s", error.what());
  return kind;
}

}  // namespace

// Each launch is its function, the number of its arguments, and the arguments. Returns an index into `_ERRORS`.
extern "C" int run_launches(const int64_t* words, int64_t length) try {
  for (const int64_t* end = words + length; words < end; words += 2 + words[1])
    call_with(words[1], reinterpret_cast<void*>(words[0]), words + 2, std::make_index_sequence<MAX_ARGUMENTS + 1>());
  return 0;
} catch (const std::invalid_argument& error) {
  return report(error, 1);
} catch (const std::out_of_range& error) {
  return report(error, 2);
} catch (const std::exception& error) {
  return report(error, 3);
}

extern "C" const char* last_error() { return message; }

extern "C" void product(Product* args) {
  using Multiply = int32_t (*)(void*, void*, void*);
  using MultiplyAdd = int32_t (*)(void*, void*, void*, void*, double, double);
  int32_t failed = args->addend ? reinterpret_cast<MultiplyAdd>(args->function)(&args->out, &args->addend, &args->first,
                                                                                &args->second, args->beta, args->alpha)
                                : reinterpret_cast<Multiply>(args->function)(&args->out, &args->first, &args->second);
  if (failed) throw std::runtime_error("a matrix product failed; torch has logged the cause");
}
