// Tests of the thread pool that need no Python. CI runs them under ThreadSanitizer, on Arm and on
// Windows.
#include "thread_pool.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <vector>

#include "program.h"

using namespace inlaid;
using namespace std::chrono_literals;

namespace {

void check(bool condition, const char* claim) {
  if (condition) return;
  std::fprintf(stderr, "False: %s\n", claim);
  std::abort();
}

// Runs a program of random loops, and frees it at once. Tasks share plain integers, so a missing
// barrier is a race, and a late worker that touches the program uses freed memory.
void run_random_program(int threads, std::minstd_rand& random) {
  constexpr int kLoops = 6, kGroupTasks = 3;
  std::vector<std::vector<int>> runs(kLoops);  // How often each task has run.
  const auto all_ran_once = [&](int loop) {
    return std::count(runs[loop].begin(), runs[loop].end(), 1) == int(runs[loop].size());
  };
  Program program(threads);
  for (int loop = 0; loop < kLoops; ++loop) {
    runs[loop].resize(random() % 3 ? random() % (3 * threads) : 0);
    const auto run = [&, loop](int task, float* scratch) {
      check(loop == 0 || all_ran_once(loop - 1), "a loop waits for the one before it");
      if (task % 5 == 0) std::this_thread::yield();  // Lets workers in, however few the cores.
      check(scratch[0] == loop && scratch[1] == task / kGroupTasks, "scratch is set up");
      ++runs[loop][task];
    };
    const auto set_up = [loop](int group, float* scratch) {
      scratch[0] = loop;
      scratch[1] = group;
    };
    program.add({[&, loop] { return int(runs[loop].size()); }, 2, run, set_up, kGroupTasks});
  }
  program.run();
  for (int loop = 0; loop < kLoops; ++loop) check(all_ran_once(loop), "each task runs once");
}

void test_callers_at_once() {
  std::vector<std::thread> callers;
  for (const int threads : {1, 2, 2, 5, 64}) {
    callers.emplace_back([threads, seed = callers.size() + 1] {
      std::minstd_rand random(seed);
      for (int i = 0; i < 400 / threads; ++i) run_random_program(threads, random);
    });
  }
  for (std::thread& caller : callers) caller.join();
}

void test_stalled_workers_hold_nobody_up() {
  constexpr int kThreads = 4;
  const auto stalled = std::make_shared<std::atomic<int>>(0);
  {
    const Offer offer(kThreads, [stalled](int) {
      ++*stalled;
      for (;;) std::this_thread::sleep_for(1h);
    });
    check(spin_until([&] { return *stalled == kThreads - 1; }, 60s), "every worker comes");
  }
  std::minstd_rand random;
  for (int i = 0; i < 20; ++i) run_random_program(kThreads, random);
}

void test_started_programs_run_in_order_without_their_caller() {
  std::atomic<int> done = 0;
  const auto after = [&](int earlier) {
    return ParallelLoop{[] { return 50; }, 0,
                        [&done, earlier](int, float*) {
                          check(done++ >= earlier, "a program waits for the one before it");
                        }};
  };
  {
    Program first(3), second(3), third(1);
    first.add(after(0));
    second.add(after(50));
    third.add(after(100));
    first.start();
    second.start();
    check(spin_until([&] { return done == 100; }, 60s), "workers do the caller's share");
    third.start();
  }
  check(done == 150, "a program finishes before it is destroyed");
}

void test_sleeping_workers_wake_and_round_as_the_caller_does() {
  for (const int mode : {FE_TONEAREST, FE_UPWARD, FE_TONEAREST}) {
    std::this_thread::sleep_for(20ms);
    std::fesetround(mode);
    const auto sum = std::make_shared<std::atomic<float>>(0);
    const Offer offer(2, [sum](int) {
      volatile float one = 1;
      *sum = one + 1e-20f;
    });
    check(spin_until([&] { return *sum != 0; }, 60s), "a worker wakes");
    check((*sum > 1) == (mode == FE_UPWARD), "a worker rounds as its caller does");
  }
}

}  // namespace

int main() {
  test_callers_at_once();
  test_stalled_workers_hold_nobody_up();
  test_started_programs_run_in_order_without_their_caller();
  test_sleeping_workers_wake_and_round_as_the_caller_does();
  std::puts("The thread pool passed.");
}
