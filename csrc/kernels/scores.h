// Passes over one row of scores. score_kernels.h says what each does.
#pragma once

#include "kernels/functions.h"
#include "score_kernels.h"

namespace inlaid::INLAID_ISA {

constexpr int kScoreBlock = 256;  // Scores that are reduced in fp32 lanes before they are merged.

// Calls `body(i, scores from i on)` for each vector of [first, end). Lanes past it are ruled out.
template <class Body>
INLAID_INLINE void for_each_vector(const float* scores, int first, int end, Body body) {
  int i = first;
#pragma GCC unroll 4
  for (; i + kLanes <= end; i += kLanes) body(i, load(scores + i));
  if (i < end) body(i, lane_numbers() < end - i ? load(scores + i, end - i) : splat(kRuledOut));
}

// The sum of `term(scores)` over all vectors.
template <class Term>
INLAID_INLINE double sum_over(const float* scores, int count, Term term) {
  double total = 0;
  for (int first = 0; first < count; first += kScoreBlock) {
    Floats sum{};
    for_each_vector(scores, first, min(first + kScoreBlock, count),
                    [&](int, Floats v) { sum += term(v); });
    total += sum_of(sum);
  }
  return total;
}

template <class Test>
INLAID_INLINE int list_where(const float* scores, int count, Candidate* found, Test test) {
  int listed = 0;
  for_each_vector(scores, 0, count, [&](int i, Floats v) {
    for (Word lanes = true_lanes(test(v)); lanes; lanes &= lanes - 1) {
      const int token = i + __builtin_ctz(lanes);
      found[listed++] = {scores[token], token};
    }
  });
  return listed;
}

INLAID_INLINE Floats weights_of(Floats scores, float top, float rate) {
  return exp2((scores - top) * (rate * kLog2E));
}

INLAID_INLINE Ints bins_of(Floats scores, const Binning& binning) {
  return nearest_ints((binning.top - scores) * binning.scale);
}

inline void mask_scores(const float* logits, int count, const uint8_t* allowed, float* scores) {
  const Words own_bit = splat(Word(1)) << Words(lane_numbers());
  for_each_vector(logits, 0, count, [&](int i, Floats v) {
    Word bits = allowed[i / 8] >> i % 8;
    if (kLanes > 8 && i + 8 < count) bits |= allowed[i / 8 + 1] << 8;
    store(scores + i, (splat(bits) & own_bit) != 0 ? v : splat(kRuledOut), count - i);
  });
}

inline Extremes extremes(const float* scores, int count) {
  Floats lowest = splat(-kRuledOut);
  Ints is_invalid{};
  Candidate best{kRuledOut, 0};
  for (int first = 0; first < count; first += kScoreBlock) {
    Floats high = splat(kRuledOut), low = splat(-kRuledOut);
    for_each_vector(scores, first, min(first + kScoreBlock, count), [&](int, Floats v) {
      high = max(high, v);
      low = min(low, v > kRuledOut ? v : splat(-kRuledOut));
      is_invalid |= v != v;
    });
    lowest = min(lowest, low);
    if (true_lanes(high > best.score)) best = {max_of(high), first};
  }
  if (true_lanes(is_invalid) || best.score == -kRuledOut) return {best, 0, false};
  while (scores[best.token] != best.score) ++best.token;
  return {best, -max_of(-lowest), true};
}

inline void group_peaks(const float* scores, int count, int groups, float* peaks) {
  for (int g = 0; g < groups; g += kLanes) store(peaks + g, splat(kRuledOut));
  for (int first = 0; first < count; first += groups) {
    for_each_vector(scores + first, 0, min(groups, count - first),
                    [=](int g, Floats v) { store(peaks + g, max(load(peaks + g), v)); });
  }
}

inline double total_weight(const float* scores, int count, const Weighting& weighting) {
  return sum_over(scores, count, [weighting](Floats v) {
    return v >= weighting.floor ? weights_of(v, weighting.top, weighting.rate) : Floats{};
  });
}

inline double histogram(const float* scores, int count, float rate, const Binning& binning,
                        double* bins) {
  return sum_over(scores, count, [=](Floats v) {
    const Floats weights = weights_of(v, binning.top, rate);
    if (const Ints is_in = v >= binning.floor; true_lanes(is_in)) {
      // The other lanes add zero, each to a different bin, so that no addition waits for another.
      int32_t bin[kLanes];
      float added[kLanes];
      store(bin, is_in ? bins_of(v, binning) : lane_numbers());
      store(added, is_in ? weights : Floats{});
      asm("" : "+m"(bin), "+m"(added));  // Lanes come faster from memory than from a register.
      for (int lane = 0; lane < kLanes; ++lane) bins[bin[lane]] += added[lane];
    }
    return weights;
  });
}

inline int list_from(const float* scores, int count, float floor, Candidate* found) {
  return list_where(scores, count, found, [=](Floats v) { return v >= floor; });
}

inline int list_bin(const float* scores, int count, const Binning& binning, int bin,
                    Candidate* found) {
  return list_where(scores, count, found,
                    [=](Floats v) { return (v >= binning.floor) & (bins_of(v, binning) == bin); });
}

INLAID_INLINE Floats widen(const uint16_t* bf16) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  return Floats(__builtin_convertvector(load<Halves>(bf16), Words) << 16);
}

// The rows lie far apart, so several are read at once, while the next few are prefetched.
inline void dot_rows(Rows<const uint16_t> table, const float* x, int width, Candidate* tokens,
                     int count) {
  constexpr int kTogether = 4;
  for (int first = 0; first < count; first += kTogether) {
    const uint16_t* rows[2 * kTogether];
    for (int r = 0; r < 2 * kTogether; ++r)
      rows[r] = table[tokens[min(first + r, count - 1)].token];
    Floats sums[kTogether] = {};
    int i = 0;
    for (; i + kLanes <= width; i += kLanes) {
      for (int r = 0; r < kTogether; ++r) {
        if (i % 32 == 0) __builtin_prefetch(rows[kTogether + r] + i);
        sums[r] = fma(widen(rows[r] + i), load(x + i), sums[r]);
      }
    }
    for (int r = 0; r < min(kTogether, count - first); ++r) {
      float sum = sum_of(sums[r]);
      for (int j = i; j < width; ++j)
        sum += __builtin_bit_cast(float, Word(rows[r][j]) << 16) * x[j];
      tokens[first + r].score = sum;
    }
  }
}

constexpr ScoreKernels kScoreKernels = {
    .mask = mask_scores,
    .extremes = extremes,
    .group_peaks = group_peaks,
    .total_weight = total_weight,
    .histogram = histogram,
    .list_from = list_from,
    .list_bin = list_bin,
    .dot_rows = dot_rows,
};

}  // namespace inlaid::INLAID_ISA
