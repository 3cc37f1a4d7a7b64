// The int8 product on x86 without VNNI, where every other multiplication only widens 16-bit sums.
//
// Those can stay short for a run of steps, if what they come to fits: wrapping on the way does no
// harm. A short sum takes 16 products, and by Cauchy-Schwarz it fits if the lengths of its inputs
// and of its weights multiply to less than 2^15. So rows are scaled to keep those lengths down.
//
// A run takes one step from each eighth of its row. An outlier, which the rotation has spread over
// one block, is so shared among many runs, and the limits add only 1 to 4% to the error.
#pragma once

#include "kernels/tile.h"

namespace inlaid::INLAID_ISA {

constexpr int kLongestInputs = 165, kLongestWeights = 194;  // Rounding can add 2.
static_assert((kLongestInputs + 2) * (kLongestWeights + 2) < 1 << 15);

inline bool sums_in_runs(const Matrix& matrix) {
  return HasShortSums<Int8> && matrix.precision == Precision::int8;
}

// The greatest length that one short sum will meet in a rotated row. `unit` keeps squares in range.
inline float longest_run(const float* x, int width, float unit) {
  const int part = width / kRunSteps;
  const Floats factor = splat(1 / unit);
  Floats longest{};
  for (int i = 0; i < part; i += kLanes) {
    Floats squares{};
    for (int step = 0; step < kRunSteps; ++step) {
      const Floats v = load(x + step * part + i, part - i) * factor;
      squares = fma(v, v, squares);
    }
    longest = max(longest, squares + exchange<1>(squares));
  }
  return __builtin_sqrtf(max_of(longest)) * unit;
}

// Brings each run's words together.
inline void deal_into_runs(const Word* words, int steps, Word* out) {
  const int runs = steps / kRunSteps;
  for (int run = 0; run < runs; ++run) {
    for (int step = 0; step < kRunSteps; ++step) *out++ = words[step * runs + run];
  }
}

// Writes [runs][kPanelWidth] words: what short sums start from, to cancel the inputs' offset.
template <class Format>
void find_starts(const Word* panel, int steps, Word* starts) {
  using Short = typename Format::Short;
  const Words offsets = splat(Format::kInputs.offset * Format::kOnes);
  for (int step = 0; step < steps; step += kRunSteps, starts += kPanelWidth) {
    for (int c = 0; c < kPanelWidth; c += kLanes) {
      typename Short::Sum sum{};
#pragma GCC unroll 8
      for (int i = step; i < step + kRunSteps; ++i) {
        sum = Short::dot(sum, offsets, load<Words>(panel + i * kPanelWidth + c));
      }
      store(starts + c, -sum);
    }
  }
}

// Two tiles must be able to fetch a whole panel between them, and a burst of fetches would stall.
constexpr int kRunLines = ceil_div(kPanelWidth, 32), kStepsPerFetch = ceil_div(32, kPanelWidth);

// Gives the same sums as `multiply_tile`, for which `offsets` puts back what `starts` took out.
template <class Format, int Height>
[[gnu::noinline]] void multiply_runs(Rows<const Word> inputs, const Word* panel, int steps,
                                     const Word* starts, const Word* offsets,
                                     Walking<kRunLines> ahead, float* sums) {
  using Short = typename Format::Short;
  const Word* rows[Height];
  for (int r = 0; r < Height; ++r) {
    rows[r] = inputs[r];
    for (int c = 0; c < kPanelWidth; c += kLanes)
      store(sums + r * kPanelWidth + c, load(offsets + c));
  }
  for (const Word* end = panel + steps * kPanelWidth; panel < end; starts += kPanelWidth) {
    Tile<Short, Height, kTileVectors> tile;
    tile.start([&](int c) { return load<typename Short::Sum>(starts + c * kLanes); });
#pragma GCC unroll 8
    for (int step = 0; step < kRunSteps; ++step, panel += kPanelWidth) {
      if (step % kStepsPerFetch == 0) {
        for (int line = 0; line < kRunLines; ++line) ahead(0, line);
        ahead.from += kStepsPerFetch * ahead.pace;
      }
      tile.add([&](int r) { return splat(rows[r][step]); },
               [&](int c) { return load<Words>(panel + c * kLanes); });
    }
    // Hidden from GCC, which would work each address out anew, and keep copies of the wide sums.
    asm("" : "+r"(sums));
#pragma GCC unroll 8
    for (int r = 0; r < Height; ++r) {
      rows[r] += kRunSteps;
      asm("" : "+r"(rows[r]));
      for (int c = 0; c < kTileVectors; ++c) {
        float* sum = sums + r * kPanelWidth + c * kLanes;
        store(sum, load<Ints>(sum) + Short::widen(tile.sums[r][c]));
      }
    }
  }
}

}  // namespace inlaid::INLAID_ISA
