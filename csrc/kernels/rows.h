// What happens to one row before it is multiplied: norm, Hadamard rotation, quantization.
#pragma once

#include "kernels/runs.h"

namespace inlaid::INLAID_ISA {

// `out` may be `x`.
inline void normalize(const float* x, int width, const Norm& norm, float* out) {
  float mean = 0;
  if (norm.centered) {
    Floats sum{};
    for (int i = 0; i < width; i += kLanes) sum += load(x + i, width - i);
    mean = sum_of(sum) / width;
  }
  Floats squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Floats v = lane_numbers() < width - i ? load(x + i, width - i) - mean : Floats{};
    squares = fma(v, v, squares);
  }
  const float factor = 1 / __builtin_sqrtf(sum_of(squares) / width + norm.eps);
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    const Floats v = (load(x + i, left) - mean) * factor * load(norm.weight + i, left);
    store(out + i, norm.bias ? v + load(norm.bias + i, left) : v, left);
  }
}

// The butterflies of a Walsh-Hadamard transform that lie within one vector.
template <int D = 1>
INLAID_INLINE Floats mix_lanes(Floats v) {
  if constexpr (D == kLanes) {
    return v;
  } else {
    const Floats signs = (lane_numbers() & D) != 0 ? splat(-1.0f) : splat(1.0f);
    return mix_lanes<2 * D>(fma(v, signs, exchange<D>(v)));
  }
}

constexpr int kRotationGain = 8;  // Dividing by it makes the rotation orthonormal.
static_assert(kRotationGain * kRotationGain == kRotationBlock);

// Multiplies each block of x by the Hadamard matrix, unnormalised, which spreads an outlier over
// the whole block. Returns the largest magnitude. `out` is padded to whole blocks, and may be `x`.
inline float rotate(const float* x, int width, float* out) {
  constexpr int kVectors = kRotationBlock / kLanes;
  Floats peak{};
  for (int i = 0; i < width; i += kRotationBlock) {
    Floats v[kVectors];
#pragma GCC unroll 16
    for (int j = 0; j < kVectors; ++j) {
      v[j] = mix_lanes(load(x + i + j * kLanes, width - i - j * kLanes));
    }
#pragma GCC unroll 4
    for (int distance = 1; distance < kVectors; distance *= 2) {
#pragma GCC unroll 16
      for (int j = 0; j < kVectors; ++j) {
        if (j & distance) continue;
        const Floats a = v[j], b = v[j | distance];
        v[j] = a + b;
        v[j | distance] = a - b;
      }
    }
    Floats block_peak{};
#pragma GCC unroll 16
    for (int j = 0; j < kVectors; ++j) {
      block_peak = max(block_peak, abs(v[j]));
      store(out + i + j * kLanes, v[j]);
    }
    peak = max(peak, block_peak);
  }
  return max_of(peak);
}

inline InputRange input_range(const Matrix& matrix) {
  return matrix.precision == Precision::int4 ? Int8::kInt4Inputs : Int8::kInputs;
}

// The magnitude that a rotated row of weights must round to 127, for all its pairs to fit.
inline float reach_of(const float* x, int width) {
  Floats reach{};
  for (int i = 0; i < width; i += kLanes) {
    reach = max(reach, Int8::reach(load(x + i), exchange<1>(load(x + i))));
  }
  return max_of(reach);
}

enum class Side { inputs, weights };

// Writes a row as words, and returns what one int8 unit is worth. `x` may be `line`.
inline float to_words(const Matrix& matrix, const float* x, Side side, Word* out, float* line) {
  const int width = matrix.inputs, padded = matrix.steps * 4;
  if (is_integer(matrix.precision)) {
    const InputRange range = side == Side::inputs ? input_range(matrix) : InputRange{127, 0};
    float peak = rotate(x, width, line);
    if (side == Side::weights && Int8::kPairPeak < 254) peak = reach_of(line, padded);
    peak += 1e-30f;  // Never zero, and NaN stays NaN.
    if (sums_in_runs(matrix)) {
      const int limit = side == Side::inputs ? kLongestInputs : kLongestWeights;
      const float needed = longest_run(line, padded, peak) / limit * range.peak;
      if (needed > peak) peak = needed;
    }
    Word* words = sums_in_runs(matrix) ? reinterpret_cast<Word*>(line) : out;
    encode_row<Int8>(line, padded, words, range.peak / peak, range.offset);
    if (words != out) deal_into_runs(words, matrix.steps, out);
    return peak / (range.peak * kRotationGain);
  }
  if (matrix.precision == Precision::bf16 &&
      (side == Side::weights || Bf16::Input::kPerWord == 2)) {
    encode_row<Bf16>(x, width, out);
  } else {
    encode_row<Fp32>(x, width, out);
  }
  return 1;
}

}  // namespace inlaid::INLAID_ISA
