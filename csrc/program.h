// A list of parallel loops that runs on the thread pool, as often as asked.
//
// An op is a loop or two. Running one op and replaying a whole decode step are the same thing.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "kernels.h"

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

// What each part of a loop cost on one thread, in nanoseconds.
struct LoopTrace {
  const char* op;
  std::vector<int64_t> tasks, set_ups;  // `set_ups` has one for each group, or none.
  int group_tasks;
};

class Program {
 public:
  explicit Program(int threads) : threads_(threads) {}
  Program(const Program&) = delete;  // Its loops may refer to it.
  ~Program();

  int threads() const { return threads_; }
  // `op` names the loop in a trace.
  void add(ParallelLoop loop, const char* op = __builtin_FUNCTION()) {
    loops_.push_back(std::move(loop));
    ops_.push_back(op);
  }

  // Scratch in which one loop of an op leaves results for the next. All ops use the same, and it
  // has an address only while the program runs.
  void reserve_shared(size_t floats) { shared_floats_ = std::max(shared_floats_, floats); }
  float* shared() const { return shared_; }

  // Different programs may run at once. One program runs for one caller at a time.
  void run();
  // Sets the workers going, and returns. The programs that one thread starts run in order, so it
  // first finishes the last. That thread must also be the one to finish or destroy this.
  void start();
  // Helps with the program that this thread started, if there is one, until it is done.
  static void finish();
  // Does the same tasks on the calling thread alone, and times each. `cpu_time` gives that thread's
  // CPU time in nanoseconds.
  std::vector<LoopTrace> trace(const std::function<int64_t()>& cpu_time);

 private:
  // Finds room for the shared scratch and for that of `threads` threads, and returns the latter.
  Rows<float> place_scratch(int threads);

  int threads_;
  std::vector<ParallelLoop> loops_;
  std::vector<const char*> ops_;
  size_t shared_floats_ = 0;
  float* shared_ = nullptr;
};

}  // namespace inlaid
