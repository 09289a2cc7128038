// Numbered tasks on a framework's own threads. No result depends on which thread runs a task.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>

#include "vectors.h"

struct Threads {
  using Work = std::function<void()>;

  Index count;
  Index grain;  // how many multiplications it takes to make one more thread worth waking
  // Runs `work` here, and has so many other threads run a copy of it now or later.
  std::function<void(const Work& work, Index others)> share;

  // Runs `task(i)` for each i below `tasks`, which together cost about `cost` multiplications.
  void run(Index tasks, Index cost, const std::function<void(Index)>& task) const {
    const Index others = std::min({count, tasks, 1 + cost / grain}) - 1;
    if (others <= 0) {
      for (Index i = 0; i < tasks; i++) task(i);
      return;
    }
    struct State {
      std::atomic<Index> next{0}, done{0};
      std::atomic<bool> failed{false};
      std::fenv_t rounding;
    };
    // A busy pool may start a helper after all is done. It then finds no task, and needs only this.
    auto state = std::make_shared<State>();
    std::fegetenv(&state->rounding);
    share(
        [state, tasks, task = &task] {
          std::fenv_t own;
          std::fegetenv(&own), std::fesetenv(&state->rounding);  // Tiny numbers are flushed alike.
          for (Index i; (i = state->next++) < tasks; state->done++) {
            try {
              (*task)(i);
            } catch (const std::bad_alloc&) {
              state->failed = true;
            }
          }
          std::fesetenv(&own);
        },
        others);
    while (state->done < tasks) std::this_thread::yield();
    if (state->failed) throw std::bad_alloc();
  }
};

// Helpers for a library that has no pool to lend. They start when first needed, and never end.
class Pool {
 public:
  // A forked process has none of the threads, and may have been given a held lock.
  static Pool& of_process() {
    static Pool* pool = (pthread_atfork(nullptr, nullptr, [] { pool = new Pool; }), new Pool);
    return *pool;
  }

  void offer(const Threads::Work& work, Index helpers) {
    const std::lock_guard lock(mutex_);
    try {
      for (; started_ < helpers; started_++) std::thread([this] { help(); }).detach();
    } catch (const std::system_error&) {  // Those that did start take all the tasks.
    }
    for (Index i = 0; i < std::min(helpers, started_); i++)
      queue_.push_back(work), offered_++, wake_.notify_one();
  }

 private:
  [[noreturn]] void help() {
    while (true) {
      // Waking takes longer than the gaps between the links of a chain, so wait awake for a moment.
      const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(50);
      while (!offered_ && std::chrono::steady_clock::now() < until) std::this_thread::yield();
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [this] { return offered_ > 0; });
      const Threads::Work work = std::move(queue_.front());
      queue_.pop_front(), offered_--;
      lock.unlock();
      work();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Threads::Work> queue_;
  std::atomic<Index> offered_{0};
  Index started_ = 0;
};

inline Threads own_threads(Index count) {
  return {count, 2'000'000, [](const Threads::Work& work, Index others) {
            Pool::of_process().offer(work, others);
            work();
          }};
}

// `GOMP_parallel` of the OpenMP runtime that a framework has loaded. Linking one would add a
// second.
using OpenMp = void(void (*function)(void*), void* data, unsigned threads, unsigned flags);

inline Threads openmp_threads(Index count, OpenMp* parallel) {
  // Always the whole team: the runtime ends the threads that a smaller one leaves out.
  return {count, 400'000, [=](const Threads::Work& work, Index) {
            auto call = [](void* data) { (*static_cast<Threads::Work*>(data))(); };
            parallel(call, const_cast<Threads::Work*>(&work), count, 0);
          }};
}
