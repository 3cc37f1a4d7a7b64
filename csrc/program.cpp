#include "program.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>

namespace inlaid {
namespace {

// A stage ends when its tasks are done, not when every thread has arrived: a thread that is slow
// to wake, or has lost its core between tasks, holds nobody up.
struct Progress {
  alignas(64) std::atomic<int> claimed{0};
  alignas(64) std::atomic<int> done{0};
  int tasks = 0;
};

void work(const Stage& stage, Progress& progress, int threads, float* scratch) {
  const int tasks = progress.tasks;
  int first = progress.claimed.load(std::memory_order_relaxed), finished = 0;
  while (first < tasks) {
    // Claims shrink as the stage runs out, so they are few and the threads finish together.
    const int end = first + std::max(1, (tasks - first) / (2 * threads));
    if (!progress.claimed.compare_exchange_weak(first, end, std::memory_order_relaxed)) continue;
    finished += end - first;
    while (first < end) stage.run(first++, scratch);
  }
  if (finished) progress.done.fetch_add(finished, std::memory_order_release);

  constexpr int kSpinsBeforeYielding = 2000;
  for (int spins = 0; progress.done.load(std::memory_order_acquire) < tasks;) {
    if (spins == kSpinsBeforeYielding) {
      std::this_thread::yield();
      continue;
    }
    ++spins;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
  }
}

// Kept by the calling thread between runs, so that it stays in the cache.
float* aligned_scratch(size_t floats) {
  thread_local std::vector<float> buffer;
  if (buffer.size() < floats + 16) buffer = std::vector<float>(floats + 16);
  return buffer.data() + -reinterpret_cast<uintptr_t>(buffer.data()) % 64 / sizeof(float);
}

}  // namespace

void Program::run() const {
  std::vector<Progress> progress(stages_.size());
  size_t share = 0;
  for (size_t i = 0; i < stages_.size(); ++i) {
    progress[i].tasks = stages_[i].count_tasks();
    share = std::max(share, (stages_[i].scratch_floats + 15) / 16 * 16);
  }
  float* scratch = aligned_scratch(share * threads_);

#pragma omp parallel num_threads(threads_)
  for (size_t i = 0; i < stages_.size(); ++i) {
    work(stages_[i], progress[i], threads_, scratch + share * omp_get_thread_num());
  }
}

}  // namespace inlaid
