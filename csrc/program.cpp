#include "program.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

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

std::vector<int> count_tasks(const std::vector<ParallelLoop>& loops) {
  std::vector<int> counts;
  counts.reserve(loops.size());
  for (const ParallelLoop& loop : loops) counts.push_back(loop.count_tasks());
  return counts;
}

// One run of a program. A loop ends when its tasks are done, not when every thread has arrived, so
// a thread that is slow to wake, or has lost its core between tasks, holds nobody up.
//
// Such a thread may come here after the program is gone. It touches the loops and the scratch only
// while it holds a task, since the run cannot end before that task does.
class Run {
 public:
  Run(const std::vector<ParallelLoop>& loops, int threads, Rows<float> scratch)
      : loops_(loops.data()),
        task_counts_(count_tasks(loops)),
        queues_(threads),
        scratch_(scratch) {}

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
          run_task(loops_[index], task - base, group, scratch_[thread]);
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
  Rows<float> scratch_;  // A row for each thread.
  alignas(64) std::atomic<int> done_{0};
};

struct Started {
  Started(const Program* program, std::shared_ptr<Run> run)
      : program(program),
        run(run),
        offer(program->threads(), [run](int thread) { run->work(thread); }) {}

  const Program* program;
  std::shared_ptr<Run> run;
  Offer offer;
};

thread_local std::optional<Started> started;

// Times laps in the thread's CPU time. Reading that takes as long as a small task, so it is read
// only after a lap that was long enough for the thread to have lost its core.
class Stopwatch {
 public:
  explicit Stopwatch(const std::function<int64_t()>& cpu_time) : cpu_time_(cpu_time) {
    time_away();
  }

  template <class Work>
  int64_t time(const Work& work) {
    constexpr int64_t kLongLap = 50'000;
    const int64_t start = now();
    work();
    const int64_t lap = now() - start;
    return lap < kLongLap ? lap : std::max<int64_t>(0, lap - time_away());
  }

 private:
  static int64_t now() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  // How long the thread has been off its core since the last call.
  int64_t time_away() {
    const int64_t used = cpu_time_(), lag = now() - used;
    return lag - std::exchange(lag_, lag);
  }

  const std::function<int64_t()>& cpu_time_;
  int64_t lag_ = 0;
};

}  // namespace

Rows<float> Program::place_scratch(int threads) {
  const auto whole_lines = [](size_t floats) { return (floats + 15) / 16 * 16; };
  size_t own = 0;
  for (const ParallelLoop& loop : loops_) own = std::max(own, whole_lines(loop.scratch_floats));
  float* scratch = aligned_scratch(own * threads + shared_floats_);
  shared_ = scratch + own * threads;
  return {scratch, ptrdiff_t(own)};
}

Program::~Program() {
  if (started && started->program == this) finish();
}

void Program::run() {
  start();
  finish();
}

void Program::start() {
  finish();
  started.emplace(this, std::make_shared<Run>(loops_, threads_, place_scratch(threads_)));
}

void Program::finish() {
  if (!started) return;
  started->run->work(0);
  started.reset();
}

std::vector<LoopTrace> Program::trace(const std::function<int64_t()>& cpu_time) {
  finish();
  float* scratch = place_scratch(1).data;
  const std::vector<int> counts = count_tasks(loops_);
  std::vector<LoopTrace> traces;
  Stopwatch watch(cpu_time);
  for (size_t index = 0; index < loops_.size(); ++index) {
    const ParallelLoop& loop = loops_[index];
    LoopTrace trace{ops_[index], {}, {}, loop.group_tasks};
    for (int task = 0; task < counts[index]; ++task) {
      if (loop.set_up && task % loop.group_tasks == 0) {
        trace.set_ups.push_back(watch.time([&] { loop.set_up(task / loop.group_tasks, scratch); }));
      }
      trace.tasks.push_back(watch.time([&] { loop.run(task, scratch); }));
    }
    traces.push_back(std::move(trace));
  }
  return traces;
}

}  // namespace inlaid
