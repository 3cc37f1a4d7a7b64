// The int8 product on x86 without VNNI, where every other multiplication only widens 16-bit sums.
//
// Those can stay short for a run of steps, if what they come to fits: wrapping on the way does no
// harm. A short sum takes 16 products, and by Cauchy-Schwarz it fits if the lengths of its inputs
// and of its weights multiply to less than 2^15. So both are scaled to keep those lengths down.
//
// Widening multiplies anyway, so each short sum's inputs get a scale of their own for nothing. The
// weights are the unsigned operand, so what cancels their offset is found with the inputs too.
#pragma once

#include "kernels/functions.h"
#include "kernels/tile.h"

namespace inlaid::INLAID_ISA {

constexpr int kLongestInputs = 149, kLongestWeights = 215;  // Rounding can add 2.
static_assert((kLongestInputs + 2) * (kLongestWeights + 2) < 1 << 15);
constexpr int kWeightOffset = 128;
constexpr int kRunInputs = 4 * kRunSteps;

// A run of inputs is its steps, then two words that each hold a number for both short sums.
enum RunWord { kRunStart = kRunSteps, kRunScales, kRunWords };

struct Runs {
  static constexpr int kPerWord = 4;
};

#if defined(INLAID_SHORT_SUMS)
using LinearInt8 = Runs;
#else
using LinearInt8 = Int8;
#endif

inline bool sums_in_runs(Precision precision) {
  return HasShortSums<Int8> && precision == Precision::int8;
}

// Joins the lanes that meet in one short sum: two neighbours of every four.
template <class Join>
INLAID_INLINE Floats across_sum(Floats v, const Join& join) {
  v = join(v, exchange<1>(v));
  if constexpr (kLanes > 4) v = join(v, exchange<4>(v));
  if constexpr (kLanes > 8) v = join(v, exchange<8>(v));
  return v;
}

// In each lane, the squared length that its short sum meets in a run times `factor`.
INLAID_INLINE Floats squared_lengths(const float* run, float factor) {
  Floats squares{};
  for (int i = 0; i < kRunInputs; i += kLanes) {
    const Floats v = load(run + i) * factor;
    squares = fma(v, v, squares);
  }
  return across_sum(squares, [](Floats a, Floats b) { return a + b; });
}

// The magnitude that may become 127 in a rotated row of weights whose largest is `peak`.
inline float reach_of_weights(const float* x, int width, float peak) {
  Floats longest{};
  for (int i = 0; i < width; i += kRunInputs) {
    longest = max(longest, squared_lengths(x + i, 1 / peak));
  }
  const float excess = __builtin_sqrtf(max_of(longest)) * (127.0f / kLongestWeights);
  return excess > 1 ? peak * excess : peak;
}

// The same for each short sum of a run of inputs, squared, in units of 1 / `factor`. The
// instruction saturates if two neighbours add up to more than 128, so their sum counts as a
// magnitude.
INLAID_INLINE Floats squared_reach_of_inputs(const float* run, float factor) {
  constexpr float kPerLength = 127.0f / kLongestInputs;
  Floats peaks{};
  for (int i = 0; i < kRunInputs; i += kLanes) {
    const Floats v = load(run + i);
    peaks = max(peaks, max(abs(v), abs(v + exchange<1>(v))));
  }
  peaks = across_sum(peaks, [](Floats a, Floats b) { return max(a, b); }) * factor;
  return max(peaks * peaks, squared_lengths(run, factor) * (kPerLength * kPerLength));
}

// Writes a rotated row of inputs as runs, and returns what one unit of their products is worth.
template <class Format>
float encode_runs(const float* x, int width, float peak, Word* out) {
  using Short = typename Format::Short;
  const Rows<Word> runs{out, kRunWords};
  const int count = width / kRunInputs;
  Floats largest = splat(1.0f);
  for (int run = 0; run < count; ++run) {
    const Floats reach = squared_reach_of_inputs(x + run * kRunInputs, 1 / peak);
    store(runs[run], Words(reach)[0]);  // Kept there until the row's largest is known.
    store(runs[run] + 1, Words(reach)[2]);
    largest = max(largest, reach);
  }
  // Short sums are below 2^15, and with their scales a whole row's must fit in 32 bits.
  const float step = __builtin_sqrtf(max_of(largest)) / (0xFFFF / (2 * count) - 1);
  const float unit = peak * step / 127;

  constexpr int kVectors = kRunInputs / kLanes, kAtOnce = 4 / kVectors;
  for (int first = 0; first < count; first += kAtOnce, x += 4 * kLanes) {
    Floats four[4];
    for (int k = 0; k < kAtOnce; ++k) {
      Word* run = runs[first + k];
      const Floats reach = Floats((lane_numbers() & 2) == 0 ? splat(run[0]) : splat(run[1]));
      const Ints scales = nearest_ints(sqrt(reach) * (1 / step)) + 1;
      const Floats factors = 1 / (__builtin_convertvector(scales, Floats) * unit);
      for (int j = k * kVectors; j < (k + 1) * kVectors; ++j) {
        four[j] = load(x + j * kLanes) * factors;
      }
      run[kRunScales] = Word(scales[0]) | Word(scales[2]) << 16;
    }
    const Words bytes = Format::encode(four);
    auto starts = -Short::products(splat(kWeightOffset * Format::kOnes), bytes);
    starts += decltype(starts)(exchange<1>(Floats(starts)));
    starts += decltype(starts)(exchange<2>(Floats(starts)));
    starts += decltype(starts)(exchange<4>(Floats(starts)));
    for (int k = 0; k < kAtOnce; ++k) {
      const Word* steps = reinterpret_cast<const Word*>(&bytes) + k * kRunSteps;
      __builtin_memcpy(runs[first + k], steps, kRunSteps * sizeof(Word));
      runs[first + k][kRunStart] = Words(starts)[k * kRunSteps];
    }
  }
  return unit;
}

// A run's steps are unrolled, so where two tiles' share of a step is half a line they skip fetches.
template <class Format>
constexpr int kFetchPeriod = __is_same(Format, Runs) ? ceil_div(32, kPanelWidth) : 1;

#if defined(INLAID_SHORT_SUMS)
// The registers hold short sums, and each run adds those to the wide ones in memory.
template <int Height, int Width>
struct Tile<Runs, Height, Width> {
  struct Short {
    using Sum = Int8::Short::Sum;

    INLAID_INLINE static Sum dot(Sum sum, Words inputs, Words weights) {
      return Int8::Short::dot(sum, weights, inputs);
    }
  };

  Ints sums[Height][Width] = {};

  template <class Fetch>
  INLAID_INLINE void accumulate(Rows<const Word> inputs, const Word* const (&columns)[Width],
                                ptrdiff_t stride, int steps, Fetch fetch) {
    const Word* rows[Height];
    for (int r = 0; r < Height; ++r) rows[r] = inputs[r];
    for (ptrdiff_t first = 0; first < steps; first += kRunSteps) {
      Tile<Short, Height, Width> run;
#pragma GCC unroll 8
      for (int r = 0; r < Height; ++r) {
#pragma GCC unroll 16
        for (auto& sum : run.sums[r]) sum = typename Short::Sum(splat(rows[r][kRunStart]));
      }
#pragma GCC unroll 8
      for (int step = 0; step < kRunSteps; ++step) {
        run.add([&](int r) { return splat(rows[r][step]); },
                [&](int c) {
                  fetch(first + step, c);
                  return load<Words>(columns[c] + (first + step) * stride);
                });
      }
      // Hidden from GCC, which would work each address out anew, and keep copies of the wide sums.
      Ints* wide = sums[0];
      asm("" : "+r"(wide));
#pragma GCC unroll 8
      for (int r = 0; r < Height; ++r) {
        const Words scales = splat(rows[r][kRunScales]);
#pragma GCC unroll 16
        for (int c = 0; c < Width; ++c, ++wide) {
          *wide = Int16::dot(*wide, scales, Words(run.sums[r][c]));
        }
        rows[r] += kRunWords;
        asm("" : "+r"(rows[r]));
      }
    }
  }

  INLAID_INLINE void write(Rows<float> out) const {
    for (int r = 0; r < Height; ++r) __builtin_memcpy(out[r], sums[r], sizeof sums[r]);
  }
};
#endif

}  // namespace inlaid::INLAID_ISA
