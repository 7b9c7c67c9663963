// Makes a list of launches in one call. A launch is a C function whose arguments are all pointers or 64-bit integers.
#include <cstdio>
#include <stdexcept>
#include <utility>

#include "team.h"

// A matrix product by torch's C interface, which takes the address of an at::Tensor. That is itself one pointer.
struct Product {
  void* function;
  void *out, *first, *second, *addend;
  double beta, alpha;
};

namespace {

constexpr size_t MAX_ARGUMENTS = 32;  // as in native.py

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

struct Launch {
  void* function;
  int64_t starts_threads, count, arguments[];

  // Returns the next launch.
  const Launch* run() const {
    call_with(count, function, arguments, std::make_index_sequence<MAX_ARGUMENTS + 1>());
    return reinterpret_cast<const Launch*>(arguments + count);
  }
};

thread_local char message[1024];

int report(const std::exception& error, int kind) {
  std::snprintf(message, sizeof message, "%s", error.what());
  return kind;
}

}  // namespace

// Returns an index into `_ERRORS`. Once a kernel has needed a team, one stays until a launch that starts its own threads.
extern "C" int run_launches(const int64_t* words, int64_t length) try {
  auto next = reinterpret_cast<const Launch*>(words), end = reinterpret_cast<const Launch*>(words + length);
  auto suits_a_team = [&] { return next < end && !next->starts_threads; };
  while (next < end) {
    Team::last_size = 0;
    next = next->run();
    if (Team::last_size && suits_a_team())
      Team::gather(Team::last_size, [&] {
        while (suits_a_team()) next = next->run();
      });
  }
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
