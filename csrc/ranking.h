// Finds the highest scores of a row without sorting it.
#pragma once

#include <algorithm>
#include <functional>
#include <limits>
#include <span>

#include "score_kernels.h"

namespace inlaid {

// Higher scores come first, and lower ids among equals.
constexpr auto kLikelier = [](const Candidate& a, const Candidate& b) {
  return a.score > b.score || (a.score == b.score && a.token < b.token);
};

// Floats of scratch that hold a candidate for each of `count` scores.
constexpr size_t candidate_floats(int count) { return 2 * size_t(round_up(count, 16)); }

// The `wanted` likeliest tokens in no order, or fewer if the others are ruled out. No score may be
// NaN. The result lies in `scratch`.
inline std::span<Candidate> likeliest(const Kernels& kernels, const float* scores, int count,
                                      int wanted, float* scratch) {
  if (!wanted) return {};
  // If that many groups of tokens peak at or above a score, so many tokens reach it. Likely tokens
  // seldom share a group, so few more do.
  constexpr int kGroupsForEach = 4;
  float floor = std::numeric_limits<float>::lowest();
  if (wanted < count / (2 * kGroupsForEach)) {
    const int groups = round_up(kGroupsForEach * wanted, 64);
    if (groups < count) {
      kernels.scores->group_peaks(scores, count, groups, scratch);
      std::nth_element(scratch, scratch + wanted - 1, scratch + groups, std::greater());
      floor = std::max(floor, scratch[wanted - 1]);
    }
  }
  Candidate* found = reinterpret_cast<Candidate*>(scratch);
  const int listed = kernels.scores->list_from(scores, count, floor, found);
  if (listed > wanted) std::nth_element(found, found + wanted, found + listed, kLikelier);
  return {found, size_t(std::min(listed, wanted))};
}

}  // namespace inlaid
