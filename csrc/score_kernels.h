// The kernels that pass over one row of scores, with a score for each token of the vocabulary.
// Like kernels.h, this is a boundary that only plain data crosses.
#pragma once

#include "kernels.h"

namespace inlaid {

constexpr float kRuledOut = -__builtin_inff();  // The score of a token that cannot be chosen.
constexpr int kBins = 2048;

struct Candidate {
  float score;
  int token;
};

struct Extremes {
  Candidate best;  // The first of the highest scores.
  float lowest;    // Of those that are not ruled out.
  bool is_valid;   // No score is NaN or +inf.
};

// A token's weight is exp((score - top) * rate). Scores under `floor` are left out.
struct Weighting {
  float top, rate, floor;
};

// A score from `floor` up lies in bin (top - score) * scale, rounded to the nearest.
struct Binning {
  float top, scale, floor;
};

struct ScoreKernels {
  // Token i is allowed by bit i % 8 of byte i / 8.
  void (*mask)(const float* logits, int count, const uint8_t* allowed, float* scores);
  Extremes (*extremes)(const float* scores, int count);
  // peaks[g] is the highest of the scores g, g + groups, and so on. `groups` fills whole vectors.
  void (*group_peaks)(const float* scores, int count, int groups, float* peaks);
  double (*total_weight)(const float* scores, int count, const Weighting&);
  // Adds each weight to its bin. Returns the total, to which scores in no bin count too.
  double (*histogram)(const float* scores, int count, float rate, const Binning&, double* bins);
  // These list tokens in the order of their ids, and return how many.
  int (*list_from)(const float* scores, int count, float floor, Candidate* found);
  int (*list_bin)(const float* scores, int count, const Binning&, int bin, Candidate* found);
  // Sets each token's score to the product of its row of `table`, in bf16, with `x`.
  void (*dot_rows)(Rows<const uint16_t> table, const float* x, int width, Candidate*, int count);
};

}  // namespace inlaid
