// Worker threads that help whichever thread runs a program, and the way that threads wait.
#pragma once

#include <chrono>
#include <functional>
#include <thread>

namespace inlaid {

class ThreadPool;

// While it lives, offers `job(1)` to `job(threads - 1)` to a worker each. The caller is thread 0.
// It never waits for the workers. One may make its call late, twice or never, so `job` must own
// whatever such a call touches. `job` must not throw.
//
// Any number of threads may make offers at once, and so may the child of a fork.
class Offer {
 public:
  Offer(int threads, std::function<void(int thread)> job);
  Offer(const Offer&) = delete;
  ~Offer();

 private:
  ThreadPool& pool_;
};

// Polls `is_ready` for at most `limit`, and returns its last answer. After a short while it yields
// between polls, since the thread that it waits for may need this very core.
template <class Condition>
bool spin_until(const Condition& is_ready,
                std::chrono::nanoseconds limit = std::chrono::nanoseconds::max()) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds kBeforeYielding{50};
  constexpr int kPollsPerClockReading = 16;

  if (is_ready()) return true;
  for (const auto start = Clock::now();;) {
    for (int poll = 0; poll < kPollsPerClockReading; ++poll) {
#if defined(__x86_64__)
      __builtin_ia32_pause();
#else
      asm volatile("yield");
#endif
      if (is_ready()) return true;
    }
    const auto waited = Clock::now() - start;
    if (waited > limit) return false;
    if (waited > kBeforeYielding) std::this_thread::yield();
  }
}

}  // namespace inlaid
