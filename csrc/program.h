// A list of stages that runs in one parallel region, as often as asked.
//
// An op is a stage or two. Running one op and replaying a whole decode step are the same thing.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace inlaid {

struct Stage {
  // Asked at the start of each run, since the work may change between replays.
  std::function<int()> count_tasks;
  size_t scratch_floats;
  // The tasks of a stage are independent, and never throw. `scratch` is the thread's own.
  std::function<void(int task, float* scratch)> run;
  // Neighbouring tasks may need the same things in `scratch`. A thread calls this before the first
  // of each `group_tasks` that it runs.
  std::function<void(int group, float* scratch)> set_up = {};
  int group_tasks = 1;
};

class Program {
 public:
  explicit Program(int threads) : threads_(threads) {}

  int threads() const { return threads_; }
  void add(Stage stage) { stages_.push_back(std::move(stage)); }
  void run() const;

 private:
  int threads_;
  std::vector<Stage> stages_;
};

}  // namespace inlaid
