// The softmax of one query over one chunk of keys, whose weights are left ready to be multiplied.
#pragma once

#include "kernels/compaction.h"
#include "kernels/functions.h"

namespace inlaid::INLAID_ISA {

constexpr float kHidden = -__builtin_inff();

// Scores are padded with kHidden to a multiple of this.
template <class Format>
constexpr int kScoreUnit = Format::kPerWord * kLanes > kPageTokens ? 2 * kPageTokens : kPageTokens;

// Integer weights take at most half the row that held their scores. Their scales follow here.
constexpr int kWeightScales = kKeyChunk / 2;

INLAID_INLINE float top_score(const float* scores, int count) {
  Floats even = splat(kHidden), odd = even;
  for (int i = 0; i < count; i += 2 * kLanes) {
    even = max(even, load(scores + i));
    odd = max(odd, load(scores + i + kLanes));
  }
  return max_of(max(even, odd));
}

// A row of scores, which become weights in place.
struct Scores {
  float* data;
  int count;
  float factor;  // Takes a score to a power of two.
  float top;     // The largest of those powers.

  INLAID_INLINE Floats weights(int i) const {
    return exp2(fma(load(data + i), splat(factor), splat(top == kHidden ? 0 : -top)));
  }

  // The same times 2^bits, plus `addend`, and right only to 0.4%.
  INLAID_INLINE Floats rough_weights(int i, float bits, float addend) const {
    constexpr float kExponent = 0x1p23f;
    const Floats slope = splat(factor * kExponent), shift = splat((127 + bits - top) * kExponent);
    return rough_exp2(fma(load(data + i), slope, shift), addend);
  }
};

// Each of these returns the sum of the weights, taken before they are rounded.

template <class Format>
INLAID_INLINE float to_floats(const Scores scores) {
  Floats sum{};
  for (int i = 0; i < scores.count; i += Format::kPerWord * kLanes) {
    Floats weights[Format::kPerWord];
    for (int j = 0; j < Format::kPerWord; ++j) sum += weights[j] = scores.weights(i + j * kLanes);
    store(scores.data + i / Format::kPerWord, Format::encode(weights));
  }
  return sum_of(sum);
}

// Each weight takes in its value's unit. Their total is limited, so that no weighted sum overflows.
INLAID_INLINE float to_int16(const Scores scores, const float* units) {
  constexpr int kMostTotal = 0x7FFFFFFF / Int16::kValuePeak - kKeyChunk;
  Floats sum{}, total{}, peak{};
  for (int i = 0; i < scores.count; i += kLanes) {
    const Floats weights = scores.weights(i), scaled = weights * load(units + i);
    sum += weights;
    total += scaled;
    peak = max(peak, scaled);
    store(scores.data + i, scaled);
  }
  const float by_peak = max_of(peak) / Int16::kPeak, by_total = sum_of(total) / kMostTotal;
  const float unit = by_peak > by_total ? by_peak : by_total, factor = 1 / unit;
  for (int i = 0; i < scores.count; i += 2 * kLanes) {
    const Floats two[] = {load(scores.data + i) * factor, load(scores.data + i + kLanes) * factor};
    store(scores.data + i / 2, Int16::encode(two));
  }
  scores.data[kWeightScales] = unit;
  return sum_of(sum);
}

// The chunk's best key gets nearly the largest byte. Many weights round to 0, and what they lose
// goes to the values' mean.
INLAID_INLINE float to_bytes(const Scores scores) {
  Floats sum{};
  for (int i = 0; i < scores.count; i += 4 * kLanes) {
    Floats weights[4];
    for (int j = 0; j < 4; ++j) {
      weights[j] = scores.rough_weights(i + j * kLanes, 7.99f, -kMiddleWeight);
    }
    sum += (weights[0] + weights[1]) + (weights[2] + weights[3]);
    store(scores.data + i / 4, Int8::plus(Int8::encode(weights), Int8::kInputs.offset));
  }
  return sum_of(sum) + scores.count * kMiddleWeight;
}

// For short sums. The weights of each are scaled to their greatest length, and the whole number
// that undoes this is what the sum is multiplied by when it is widened. The two numbers for word w
// of the pages are left in word 4 * w of the scales.
INLAID_INLINE float to_bytes_in_runs(const Scores scores) {
  constexpr int kVectors = kPageTokens / kLanes;
  constexpr float kBits = 9.98f;  // 16 sums, each times 4 * 2^kBits at most, fit in 32 bits.
  constexpr float kLongest = kShortInputs - kRunSlack;
  Floats sums[kVectors] = {}, squares[kVectors] = {};
  for (int i = 0; i < scores.count; i += kPageTokens) {
    for (int j = 0; j < kVectors; ++j) {
      const Floats weights = scores.rough_weights(i + j * kLanes, kBits, 0);
      sums[j] += weights;
      squares[j] = fma(weights, weights, squares[j]);
      store(scores.data + i + j * kLanes, weights);
    }
  }
  Floats sum{}, factors[kVectors];
  Ints lengths[kVectors];
  for (int j = 0; j < kVectors; ++j) {
    sum += sums[j];
    lengths[j] = nearest_ints(sqrt(squares[j] + exchange<1>(squares[j]))) + 1;
    factors[j] = kLongest / __builtin_convertvector(lengths[j], Floats);
  }
  for (int i = 0; i < scores.count; i += 4 * kLanes) {
    Floats four[4];
    for (int j = 0; j < 4; ++j) {
      four[j] = fma(load(scores.data + i + j * kLanes), factors[j % kVectors], splat(-128.0f));
    }
    store(scores.data + i / 4, Int8::plus(Int8::encode(four), 128));
  }
  for (int j = 0; j < kVectors; ++j) {
    const Words pairs = Words(lengths[j]) | Words(exchange<2>(Floats(lengths[j]))) << 16;
    store(scores.data + kWeightScales + j * kLanes, pairs);
  }
  return sum_of(sum) * kLongest;
}

// `units` are those of the values, in a cache that has one for each token.
template <class Format>
INLAID_INLINE Softmax exponentiate(const Scores scores, const float* units) {
  if constexpr (Scaled<Format>) {
    return {scores.top, to_int16(scores, units)};
  } else if constexpr (HasShortSums<Format>) {
    return {scores.top, to_bytes_in_runs(scores)};
  } else if constexpr (Compact<Format>) {
    return {scores.top, to_bytes(scores)};
  } else {
    return {scores.top, to_floats<typename Format::Input>(scores)};
  }
}

inline Softmax& softmax_of(float* partial, int width) {
  return *reinterpret_cast<Softmax*>(partial + width);
}

// Adds the partial `from`, which is over later keys, to `into`.
inline void merge(float* into, float* from, int width) {
  Softmax& ours = softmax_of(into, width);
  const Softmax theirs = softmax_of(from, width);
  if (theirs.sum == 0) return;
  if (ours.sum == 0) {
    for (int i = 0; i < width; i += kLanes) store(into + i, load(from + i));
    ours = theirs;
    return;
  }
  const float top = ours.max > theirs.max ? ours.max : theirs.max;
  const Floats a = exp2(splat(ours.max - top)), b = exp2(splat(theirs.max - top));
  for (int i = 0; i < width; i += kLanes) {
    store(into + i, fma(load(into + i), a, load(from + i) * b));
  }
  ours = {top, ours.sum * a[0] + theirs.sum * b[0]};
}

}  // namespace inlaid::INLAID_ISA
