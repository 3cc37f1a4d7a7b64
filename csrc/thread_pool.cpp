// Nothing here takes a lock, so a worker that loses its core never holds up a caller, and a fork
// finds no lock held. Pools are never destroyed, so nothing has to be joined when the process ends.
//
// Workers are not pinned to cores. A process cannot know which cores are free, and only the
// operating system can move a worker off a core that another process has taken.
#include "thread_pool.h"

#include <atomic>
#include <cfenv>
#include <cstdint>
#include <system_error>
#include <vector>

#if !defined(_WIN32)
#include <pthread.h>
#endif

namespace inlaid {

// Longer than Python takes between two decode steps, so that workers stay awake through an answer.
constexpr std::chrono::milliseconds kSpinBeforeSleeping{2};

// A fixed number of workers, which serve one caller at a time.
class ThreadPool {
 public:
  // A pool for `threads` that no other caller is using. `withdraw` gives it back.
  static ThreadPool& claim(int threads) {
    for (ThreadPool* pool = newest_.load(); pool; pool = pool->older_) {
      if (int(pool->slots_.size()) == threads && !pool->is_claimed_.exchange(true)) return *pool;
    }
    ThreadPool* pool = new ThreadPool(threads);
    while (!newest_.compare_exchange_weak(pool->older_, pool)) {
    }
    return *pool;
  }

  // For the child of a fork, which inherits the pools without their threads.
  static void forget_all() { newest_ = nullptr; }

  void offer(std::function<void(int)> job) {
    Slot& slot = unused_slot();
    slot.job = std::move(job);
    std::fegetenv(&slot.float_modes);
    offered_ = &slot;
    ++offers_;
    offers_.notify_all();
  }

  void withdraw() {
    offered_ = nullptr;
    is_claimed_ = false;
  }

 private:
  // Keeps a job alive for the workers that are still in it after its caller has left.
  struct alignas(64) Slot {
    std::function<void(int)> job;
    // The caller's rounding and flush-to-zero modes, so that a result is the same on any thread.
    std::fenv_t float_modes;
    std::atomic<int> users{0};
  };

  explicit ThreadPool(int threads) : slots_(threads) {
    try {
      for (int thread = 1; thread < threads; ++thread) {
        std::thread(&ThreadPool::serve, this, thread).detach();
      }
    } catch (const std::system_error&) {
      // The system allows no more threads. No job depends on a worker, so fewer will do.
    }
  }

  // There is one more slot than there are workers, and a worker uses one at a time.
  Slot& unused_slot() {
    for (size_t i = 0;; i = (i + 1) % slots_.size()) {
      if (slots_[i].users == 0) return slots_[i];
    }
  }

  void serve(int thread) {
    for (uint32_t seen = 0;;) {
      if (!spin_until([&] { return offers_ != seen; }, kSpinBeforeSleeping)) offers_.wait(seen);
      seen = offers_;
      Slot* slot = offered_;
      if (!slot) continue;
      ++slot->users;
      if (offered_ == slot) {  // Otherwise a caller may be refilling the slot.
        std::fesetenv(&slot->float_modes);
        slot->job(thread);
      }
      --slot->users;
    }
  }

  static inline std::atomic<ThreadPool*> newest_{nullptr};
  ThreadPool* older_ = nullptr;
  std::vector<Slot> slots_;
  std::atomic<bool> is_claimed_{true};
  // Idle workers poll this cache line.
  alignas(64) std::atomic<uint32_t> offers_{0};
  std::atomic<Slot*> offered_{nullptr};
};

#if !defined(_WIN32)
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, ThreadPool::forget_all);
#endif

Offer::Offer(int threads, std::function<void(int thread)> job) : pool_(ThreadPool::claim(threads)) {
  pool_.offer(std::move(job));
}

Offer::~Offer() { pool_.withdraw(); }

}  // namespace inlaid
