// A quantized head scores every token coarsely. The few tokens that hold nearly all the probability
// are then scored again from unquantized rows, which removes nearly all of the head's error.
#pragma once

#include "program.h"
#include "score_kernels.h"

namespace inlaid {

// A token's exact logit is scale * table[token] . states[row] + addend[row][token].
struct Rescoring {
  Rows<const float> states;
  Rows<const uint16_t> table;  // bf16
  int width, vocabulary;
  float scale;
  Rows<const float> addend;  // May be null.
  Rows<float> logits;        // Changed in place.
};

void add_rescoring(Program&, const Kernels&, int rows, const Rescoring&);

}  // namespace inlaid
