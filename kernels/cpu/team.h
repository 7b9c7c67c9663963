// How the kernels share their work among torch's threads.
//
// Starting and ending an OpenMP region waits for every thread. That is slow where OpenMP lets its threads sleep, as it
// does once a second thread has called it, and very slow where another program has one of the cores. So one region
// lasts for many kernels. The caller posts each kernel's tasks, and waits only for those that a helper has begun.
#pragma once

#include <omp.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>
#include <vector>

// Sharing work costs about as much as this many products.
constexpr int64_t WORK_FOR_THREADS = 1 << 15;

class Team {
 public:
  static inline thread_local Team* current = nullptr;
  // The size of the last team that this thread started for one kernel alone.
  static inline thread_local int64_t last_size = 0;

  // Calls `body` on this thread, while the others wait for tasks.
  template <class Body>
  static void gather(int64_t threads, Body body) {
    thread_local std::vector<Share> shares;
    if (int64_t(shares.size()) < threads) shares = std::vector<Share>(threads);
    Team team(shares.data(), threads);
    std::exception_ptr error;
#pragma omp parallel num_threads(threads)
    if (int thread = omp_get_thread_num()) {
      team.help(thread);
    } else {
      current = &team;
      try {
        body();
      } catch (...) {
        error = std::current_exception();
      }
      current = nullptr;
      team.round_.store(DISMISSED, std::memory_order_release);
    }
    if (error) std::rethrow_exception(error);
  }

  void run(int64_t tasks, void (*function)(const void*, int64_t), const void* context) {
    function_ = function, context_ = context;
    done_.store(0, std::memory_order_relaxed);
    for (int64_t thread = 0; thread < size_; thread++)
      shares_[thread].tasks.store(tasks * thread / size_ | tasks * (thread + 1) / size_ << 32, std::memory_order_release);
    round_.fetch_add(1, std::memory_order_release);
    work(0);
    wait_until([&] { return done_.load(std::memory_order_acquire) == tasks; });
  }

 private:
  static constexpr int64_t DISMISSED = -1, SPINS = 200;

  struct alignas(64) Share {
    std::atomic<int64_t> tasks;  // the first in the low half, and the end in the high half

    // Its owner works from the front, which keeps its reading in order, and the others from the back. -1 if empty.
    int64_t take(bool is_owner) {
      for (int64_t both = tasks.load(std::memory_order_relaxed);;) {
        int64_t first = both & 0xffffffff, end = both >> 32;
        if (first >= end) return -1;
        if (tasks.compare_exchange_weak(both, is_owner ? both + 1 : both - (1ll << 32), std::memory_order_acquire))
          return is_owner ? first : end - 1;
      }
    }
  };

  Team(Share* shares, int64_t size) : shares_(shares), size_(size) {}

  // A round cannot end while a task is taken, so the function is read only after that.
  void work(int64_t thread) {
    int64_t count = 0;
    for (int64_t other = 0; other < size_; other++)
      for (int64_t task; (task = shares_[(thread + other) % size_].take(other == 0)) >= 0; count++) function_(context_, task);
    if (count) done_.fetch_add(count, std::memory_order_release);
  }

  void help(int64_t thread) {
    for (int64_t seen = 0;; work(thread)) {
      wait_until([&, last = seen] { return (seen = round_.load(std::memory_order_acquire)) != last; });
      if (seen == DISMISSED) return;
    }
  }

  template <class Condition>
  static void wait_until(Condition holds) {
    for (int64_t spins = 0; !holds(); spins++) {
      if (spins > SPINS) std::this_thread::yield();  // the thread that it waits for may need this core
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
  }

  Share* shares_;
  int64_t size_;
  void (*function_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  alignas(64) std::atomic<int64_t> round_ = 0;
  alignas(64) std::atomic<int64_t> done_ = 0;
};

inline int64_t threads_for(int64_t work, int64_t threads) { return work < WORK_FOR_THREADS ? 1 : threads; }

// Calls `function(task)`, which must not throw, for each task below `tasks`.
template <class Function>
void for_each_task(int64_t threads, int64_t tasks, Function function) {
  auto call = [](const void* context, int64_t task) { (*static_cast<const Function*>(context))(task); };
  if (threads == 1 || tasks == 1) {
    for (int64_t task = 0; task < tasks; task++) function(task);
  } else if (Team::current) {
    Team::current->run(tasks, call, &function);
  } else {
    Team::gather(Team::last_size = threads, [&] { Team::current->run(tasks, call, &function); });
  }
}
