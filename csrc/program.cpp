#include "program.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <span>
#include <thread>

namespace inlaid {
namespace {

// What is left of one thread's part of a stage. It takes tasks from the front, so that it reads on
// through memory, and threads that have run out take them from the back.
class alignas(64) Part {
 public:
  void assign(int first, int end) { left_.store({first, end}, std::memory_order_relaxed); }

  // Negative if there is none.
  int take(bool is_owner) {
    for (Range left = left_.load(std::memory_order_relaxed); left.first < left.end;) {
      const Range rest{left.first + is_owner, left.end - !is_owner};
      if (left_.compare_exchange_weak(left, rest, std::memory_order_relaxed)) {
        return is_owner ? left.first : rest.end;
      }
    }
    return -1;
  }

 private:
  struct alignas(8) Range {
    int first, end;
  };
  std::atomic<Range> left_;
};

// A stage ends when its tasks are done, not when every thread has arrived: a thread that is slow
// to wake, or has lost its core between tasks, holds nobody up.
struct alignas(64) Progress {
  std::atomic<int> done{0};
  int tasks = 0;
};

void work(const Stage& stage, Progress& progress, std::span<Part> parts, size_t thread,
          float* scratch) {
  const int tasks = progress.tasks;
  int group = -1;
  for (size_t i = 0; i < parts.size() && progress.done.load(std::memory_order_relaxed) < tasks;
       ++i) {
    Part& part = parts[(thread + i) % parts.size()];
    int finished = 0;
    for (int task; (task = part.take(i == 0)) >= 0; ++finished) {
      if (stage.set_up && group != task / stage.group_tasks) {
        stage.set_up(group = task / stage.group_tasks, scratch);
      }
      stage.run(task, scratch);
    }
    if (finished) progress.done.fetch_add(finished, std::memory_order_release);
  }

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
  std::vector<Part> parts(stages_.size() * threads_);
  const auto parts_of = [&](size_t stage) {
    return std::span(parts).subspan(stage * threads_, threads_);
  };
  size_t share = 0;
  for (size_t i = 0; i < stages_.size(); ++i) {
    const int64_t tasks = progress[i].tasks = stages_[i].count_tasks();
    for (int t = 0; t < threads_; ++t) {
      parts_of(i)[t].assign(int(tasks * t / threads_), int(tasks * (t + 1) / threads_));
    }
    share = std::max(share, (stages_[i].scratch_floats + 15) / 16 * 16);
  }
  float* scratch = aligned_scratch(share * threads_);

#pragma omp parallel num_threads(threads_)
  for (size_t i = 0; i < stages_.size(); ++i) {
    const size_t thread = omp_get_thread_num();
    work(stages_[i], progress[i], parts_of(i), thread, scratch + share * thread);
  }
}

}  // namespace inlaid
