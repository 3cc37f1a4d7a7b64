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

// The butterflies between vectors. Returns each lane's largest magnitude.
template <int N>
INLAID_INLINE Floats mix_vectors(Floats (&v)[N]) {
#pragma GCC unroll 4
  for (int distance = 1; distance < N; distance *= 2) {
#pragma GCC unroll 16
    for (int j = 0; j < N; ++j) {
      if (j & distance) continue;
      const Floats a = v[j], b = v[j | distance];
      v[j] = a + b;
      v[j | distance] = a - b;
    }
  }
  Floats peak{};
#pragma GCC unroll 16
  for (int j = 0; j < N; ++j) peak = max(peak, abs(v[j]));
  return peak;
}

constexpr int kWideRotation = 8 * kRotationBlock;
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
    peak = max(peak, mix_vectors(v));
#pragma GCC unroll 16
    for (int j = 0; j < kVectors; ++j) store(out + i + j * kLanes, v[j]);
  }
  return max_of(peak);
}

// Arbitrary signs. Without them, a row's mean would all end up in one value.
struct Signs {
  alignas(64) float of[kWideRotation];

  constexpr Signs() {
    for (Word i = 0; i < kWideRotation; ++i) of[i] = i * i * i * 0x9E3779B1u >> 31 ? -1 : 1;
  }
};
constexpr Signs kSigns;

// Where one scale serves a whole row of int8, the block with an outlier would set it. So blocks are
// mixed too: as many as divide the row, by a power of two.
inline int rotation_width(const Matrix& matrix) {
  if (matrix.precision == Precision::int4 || sums_in_runs(matrix.precision)) return kRotationBlock;
  return min(4 * (matrix.steps & -matrix.steps), kWideRotation);
}

// Like `rotate`, with the same gain, over blocks of `span` and after changing signs.
inline float rotate_widely(const float* x, int width, int span, float* out) {
  const int padded = round_up(width, span);
  const float factor = __builtin_sqrtf(float(kRotationBlock) / span);
  for (int i = 0; i < padded; i += kLanes) {
    store(out + i, load(x + i, width - i) * (load(kSigns.of + i % kWideRotation) * factor));
  }
  rotate(out, padded, out);
  Floats peak{};
  with_constant<3>(__builtin_ctz(span / kRotationBlock), [&](auto kDoublings) {
    constexpr int kBlocks = 1 << kDoublings;
    for (float* first = out; first < out + padded; first += span) {
      for (int i = 0; i < kRotationBlock; i += kLanes) {
        Floats v[kBlocks];
        for (int j = 0; j < kBlocks; ++j) v[j] = load(first + j * kRotationBlock + i);
        peak = max(peak, mix_vectors(v));
        for (int j = 0; j < kBlocks; ++j) store(first + j * kRotationBlock + i, v[j]);
      }
    }
  });
  return max_of(peak);
}

// Rotates a row of weights or inputs into `line`. The peak is never zero, and NaN stays NaN.
inline float rotate_for(const Matrix& matrix, const float* x, float* line) {
  const int width = matrix.inputs, span = rotation_width(matrix);
  return 1e-30f +
         (span > kRotationBlock ? rotate_widely(x, width, span, line) : rotate(x, width, line));
}

// No row of int16 is longer than this, so by Cauchy-Schwarz the product of two fits in 32 bits.
constexpr int kLongestRow = 46000;

// What 1 is worth once `x` is rounded to within `peak`. Never zero, and not finite unless `x` is.
INLAID_INLINE float unit_of(const float* x, int size, int peak) {
  Floats peaks{}, squares{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats v = load(x + i, size - i);
    peaks = max(peaks, abs(v));
    squares = fma(v, v, squares);
  }
  const float by_peak = max_of(peaks) / peak;
  const float by_length = __builtin_sqrtf(sum_of(squares)) / kLongestRow;
  return (by_peak > by_length ? by_peak : by_length) + 1e-18f;
}

// Its steps are so fine that it needs no rotation.
inline float encode_int16(const float* x, int width, Word* out) {
  const float unit = unit_of(x, width, Int16::kPeak);
  encode_row<Int16>(x, width, out, 1 / unit);
  return unit;
}

template <class Format>
void encode_floats(const float* x, int width, Word* out) {
  encode_row<Format>(x, width, out);
}

// These two write a row as words, and return what one unit is worth. `x` may be `line`.

inline float encode_weights(const Matrix& matrix, const float* x, Word* out, float* line) {
  if (matrix.precision == Precision::int16) return encode_int16(x, matrix.inputs, out);
  if (!multiplies_bytes(matrix.precision)) {
    (matrix.precision == Precision::bf16 ? encode_floats<Bf16>
                                         : encode_floats<Fp32>)(x, matrix.inputs, out);
    return 1;
  }
  const bool in_runs = sums_in_runs(matrix.precision);
  float peak = rotate_for(matrix, x, line);
  if (in_runs) peak = reach_of_weights(line, 4 * matrix.steps, peak);
  encode_row<Int8>(line, 4 * matrix.steps, out, 127 / peak, in_runs ? kWeightOffset : 0);
  return peak / (127 * kRotationGain);
}

template <class Format = Int8>
float encode_inputs(const Matrix& matrix, const float* x, Word* out, float* line) {
  if (matrix.precision == Precision::int16) return encode_int16(x, matrix.inputs, out);
  if (!multiplies_bytes(matrix.precision)) {
    (matrix.precision == Precision::bf16 ? encode_floats<Bf16::Input>
                                         : encode_floats<Fp32>)(x, matrix.inputs, out);
    return 1;
  }
  const float peak = rotate_for(matrix, x, line);
  if constexpr (HasShortSums<Format>) {
    if (sums_in_runs(matrix.precision)) {
      return encode_runs<Format>(line, 4 * matrix.steps, peak, out) / kRotationGain;
    }
  }
  const InputRange range = Format::kLinearInputs;
  encode_row<Int8>(line, 4 * matrix.steps, out, range.peak / peak, range.offset);
  return peak / (range.peak * kRotationGain);
}

// The words that a row of inputs takes.
inline int input_words(Precision precision, int steps) {
  if (sums_in_runs(precision)) return steps / kRunSteps * kRunWords;
  return precision == Precision::bf16 ? steps * 2 / Bf16::Input::kPerWord : steps;
}

inline void prepare(const Matrix& matrix, Rows<const float> x, int rows, const Norm& norm,
                    const Operand& out, float* line) {
  for (int r = 0; r < rows; ++r) {
    if (norm.weight) normalize(x[r], matrix.inputs, norm, line);
    out.scales[r] = encode_inputs(matrix, norm.weight ? line : x[r], out.words[r], line);
  }
}

}  // namespace inlaid::INLAID_ISA
