// A mixture of experts: each row is routed, and the pairs of row and expert are sorted by expert,
// so that the ordinary product runs over each expert's weights where they lie.
#pragma once

#include <vector>

#include "kernels.h"
#include "program.h"

namespace inlaid {

// Scores are the softmax or the sigmoids of a row's logits. The `chosen` best by score plus bias
// are taken, and the last `shared` experts always. Their scores are made to sum to `scale`.
struct Routing {
  bool sigmoid;
  int chosen, shared;
  float scale;
  const float* bias;  // For the experts that are not shared; may be null.
};

struct Mixture {
  std::vector<Matrix> up, down;  // One of each for every expert, all of one shape.
  Routing routing;
  Activation activation;
  Norm norm;
  Rows<const float> x, logits, residual;
  Rows<float> out;
  // Scratch: [rows][width + kRotationBlock], then [pairs][hidden width] and [pairs][width].
  Rows<float> prepared, hidden, products;
};

void add_experts(Program&, const Kernels&, int rows, Mixture);

}  // namespace inlaid
