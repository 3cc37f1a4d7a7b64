// A list of parallel loops that runs on the thread pool, as often as asked.
//
// An op is a loop or two. Running one op and replaying a whole decode step are the same thing.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace inlaid {

// Independent tasks, which all end before any task of the next loop begins.
struct ParallelLoop {
  // Called at the start of each run, since the work may change between replays. It may throw.
  std::function<int()> count_tasks;
  size_t scratch_floats;
  // Does one task, and never throws. `scratch` is the thread's own.
  std::function<void(int task, float* scratch)> run;
  // Fills `scratch` with what a group of `group_tasks` neighbouring tasks share. A thread calls
  // this before its first task of each group.
  std::function<void(int group, float* scratch)> set_up = {};
  int group_tasks = 1;
};

class Program {
 public:
  explicit Program(int threads) : threads_(threads) {}

  int threads() const { return threads_; }
  void add(ParallelLoop loop) { loops_.push_back(std::move(loop)); }
  // Different programs may run at once. One program runs for one caller at a time.
  void run() const;

 private:
  int threads_;
  std::vector<ParallelLoop> loops_;
};

}  // namespace inlaid
