// Chooses a token from each of some rows of logits. ops/sampling.py defines the result.
#pragma once

#include <span>
#include <vector>

#include "program.h"
#include "score_kernels.h"

namespace inlaid {

// What a row gives in place of a token.
constexpr int kAllRuledOut = -1, kNotFinite = -2;

struct Draw {
  const float* logits;
  const uint8_t* allowed;  // May be null.
  std::span<const int> repeated;
  float repetition_penalty;
  std::span<const int> shifted;
  const float* shifts;
  float temperature;
  int top_k;
  double top_p, min_p, uniform;
  // Results: the likeliest tokens, if log-probabilities are wanted, and last the chosen one.
  std::span<int> tokens;
  double* logprobs;  // One for each of `tokens`; may be null.
};

// Each draw is one task, so its result depends on no other, nor on the number of threads.
void add_sampling(Program&, const Kernels&, int vocabulary, std::vector<Draw>);

}  // namespace inlaid
