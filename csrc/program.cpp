#include "program.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>

#include "thread_pool.h"

namespace inlaid {
namespace {

struct alignas(8) Range {
  int first, end;
};

// What is left of one thread's share of the current loop. The owner takes tasks from the front, so
// that it reads on through memory, and threads that have run out steal from the back.
//
// Tasks are numbered through the whole run, with a gap between loops. So the numbers tell which
// loop a queue is in, and the first thread to reach it in a new loop refills it.
class alignas(64) TaskQueue {
 public:
  // Takes a task of `share`, this queue's part of the caller's loop. Negative if none is left.
  int take(Range share, bool is_owner) {
    for (Range seen = left_.load(std::memory_order_relaxed);;) {
      const Range left = seen.first < share.first ? share : seen;
      if (left.first >= std::min(left.end, share.end)) return -1;
      const Range rest{left.first + is_owner, left.end - !is_owner};
      if (left_.compare_exchange_weak(seen, rest, std::memory_order_relaxed)) {
        return is_owner ? left.first : rest.end;
      }
    }
  }

 private:
  std::atomic<Range> left_{Range{-1, -1}};
};

// Kept by the calling thread between runs, so that it stays in the cache.
float* aligned_scratch(size_t floats) {
  thread_local std::vector<float> buffer;
  if (buffer.size() < floats + 16) buffer = std::vector<float>(floats + 16);
  return buffer.data() + -reinterpret_cast<uintptr_t>(buffer.data()) % 64 / sizeof(float);
}

// One run of a program. A loop ends when its tasks are done, not when every thread has arrived, so
// a thread that is slow to wake, or has lost its core between tasks, holds nobody up.
//
// Such a thread may come here after the program is gone. It touches the loops and the scratch only
// while it holds a task, since the run cannot end before that task does.
class Run {
 public:
  Run(const std::vector<ParallelLoop>& loops, int threads)
      : loops_(loops.data()), queues_(threads) {
    task_counts_.reserve(loops.size());
    for (const ParallelLoop& loop : loops) {
      task_counts_.push_back(loop.count_tasks());
      scratch_floats_ = std::max(scratch_floats_, (loop.scratch_floats + 15) / 16 * 16);
    }
    scratch_ = aligned_scratch(scratch_floats_ * threads);
  }

  // Returns when every task is done.
  void work(int thread) {
    const int threads = int(queues_.size());
    for (int index = 0, goal = 0; index < int(task_counts_.size()); ++index) {
      const int64_t tasks = task_counts_[index];
      const int base = goal + index;
      goal += int(tasks);
      const auto is_done = [&] { return done_.load(std::memory_order_acquire) >= goal; };

      int group = -1;
      for (int i = 0; i < threads && !is_done(); ++i) {
        const int owner = (thread + i) % threads;
        const Range share{base + int(tasks * owner / threads),
                          base + int(tasks * (owner + 1) / threads)};
        int finished = 0;
        for (int task; (task = queues_[owner].take(share, i == 0)) >= 0; ++finished) {
          run_task(loops_[index], task - base, group, scratch_ + scratch_floats_ * thread);
        }
        if (finished) done_.fetch_add(finished, std::memory_order_release);
      }
      spin_until(is_done);
    }
  }

 private:
  // `group` is the group of tasks that `scratch` is set up for.
  static void run_task(const ParallelLoop& loop, int task, int& group, float* scratch) {
    if (loop.set_up && group != task / loop.group_tasks) {
      loop.set_up(group = task / loop.group_tasks, scratch);
    }
    loop.run(task, scratch);
  }

  const ParallelLoop* loops_;
  std::vector<int> task_counts_;
  std::vector<TaskQueue> queues_;
  float* scratch_;
  size_t scratch_floats_ = 0;  // For each thread.
  alignas(64) std::atomic<int> done_{0};
};

}  // namespace

void Program::run() const {
  run_with_workers(
      threads_, [run = std::make_shared<Run>(loops_, threads_)](int thread) { run->work(thread); });
}

}  // namespace inlaid
