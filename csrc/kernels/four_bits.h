// Weights that are kept as 4-bit codes, and expanded a panel at a time for the ordinary product.
//
// A word holds the codes of 8 neighbouring inputs: the first four in the low nibbles of its bytes.
//   int4   For each rotation block, 8 rows of codes and a row with its 4 groups' int8 scales.
//          A weight is the int8 nearest to level * scale / 128. On x86 without VNNI nothing is
//          expanded or rounded: a group's products are one short sum, which its scale widens.
//   coded  The codes as a checkpoint published them, then the groups' scales and zeros as int16,
//          two to a word. A weight is (level - zero) * scale, in bf16 or fp32.
#pragma once

#include "kernels/tile.h"

namespace inlaid::INLAID_ISA {

// Levels from Lloyd's iteration on normal values, which the rotation leaves. They are asymmetric,
// since a scale's sign turns the longer side to a group's outlier. They are multiples of 4, so that
// a quarter of each serves a short sum.
alignas(16) constexpr int8_t kLevels[16] = {-128, -108, -84, -68, -52, -36, -20, -8,
                                            4,    16,   28,  40,  52,  68,  88,  112};
// The levels on which a group's largest weight is tried.
constexpr float kPeakLevels[] = {-141, -134, -127, -120, -113, 102, 110, 118};
constexpr int kBlockSteps = kRotationBlock / 4, kBlockCodeRows = kBlockSteps / 2;

constexpr int code_shift(int input) { return input % 4 * 8 + input / 4 % 2 * 4; }

struct Codebook {
  alignas(64) float levels[16], lower_bounds[16];
  int8_t quarters[16];

  constexpr Codebook() {
    for (int i = 0; i < 16; ++i) {
      levels[i] = kLevels[i];
      quarters[i] = kLevels[i] / 4;
      lower_bounds[i] = i ? (kLevels[i - 1] + kLevels[i]) / 2.0f : 0;
    }
  }

  INLAID_INLINE Words nearest(Floats x) const {
    Words code{};
    for (Word step = 8; step; step /= 2) {
      code = x > lookup(lower_bounds, code + step) ? code + step : code;
    }
    return code;
  }
};
constexpr Codebook kCodebook;

// Groups of weights, transposed to one group a lane, so that the search sums nothing across lanes.
struct Groups {
  Floats x[kInt4Group] = {};

  Groups(const float* first, int count) {
    for (int lane = 0; lane < min(count, kLanes); ++lane) {
      for (int i = 0; i < kInt4Group; ++i) x[i][lane] = first[lane * kInt4Group + i];
    }
  }

  // Tries each of kPeakLevels to choose codes, fits a scale by least squares, and keeps the best.
  Floats best_scales() const {
    Floats peak = splat(1e-30f), best{}, scales{};
    for (const Floats v : x) peak = abs(v) > abs(peak) ? v : peak;
    Floats shares[kInt4Group];
    for (int i = 0; i < kInt4Group; ++i) shares[i] = x[i] / peak;
    for (const float level : kPeakLevels) {
      Floats products{}, squares{};
      for (int i = 0; i < kInt4Group; ++i) {
        const Floats q = lookup(kCodebook.levels, kCodebook.nearest(shares[i] * level));
        products = fma(x[i], q, products);
        squares = fma(q, q, squares);
      }
      const Floats scale = products / squares, explained = scale * products;
      scales = explained <= best ? scales : scale;
      best = max(best, explained);
    }
    return scales;
  }
};

// What one unit of a row's integer weights is worth, and their sum.
struct Fit {
  float unit;
  int total;
};

// Writes a rotated row down its column. `scales` is scratch for a float a group.
inline Fit fit_int4(const float* x, int width, Rows<Word> column, float* scales) {
  const int groups = width / kInt4Group;
  Floats largest{};
  for (int g = 0; g < groups; g += kLanes) {
    const Floats found = Groups(x + g * kInt4Group, groups - g).best_scales();
    store(scales + g, found, groups - g);
    largest = max(largest, abs(found));
  }
  // Widened short sums are below 2^15 times their scale, and a whole row's must fit in 32 bits.
  const int peak = HasShortSums<Int8> ? min(127, 0xFFFF / groups) : 127;
  const float step = max_of(largest) / peak + 1e-30f;

  int total = 0;
  for (int g = 0; g < groups; ++g, x += kInt4Group) {
    const int scale = nearest_ints(splat(scales[g] / step))[0];
    const Rows<Word> block = column.from(g / 4 * (kBlockCodeRows + 1));
    *block[kBlockCodeRows] |= Word(uint8_t(scale)) << g % 4 * 8;
    for (int i = 0; i < kInt4Group; i += kLanes) {
      const Words codes = kCodebook.nearest(load(x + i) / (scale * step));
      const Ints levels = nearest_ints(lookup(kCodebook.levels, codes));
      const Ints weights = HasShortSums<Int8> ? levels / 4 * scale : (levels * scale + 64) >> 7;
      for (int lane = 0; lane < kLanes; ++lane) {
        const int input = g % 4 * kInt4Group + i + lane;
        *block[input / 8] |= codes[lane] << code_shift(input);
        total += weights[lane];
      }
    }
  }
  return {(HasShortSums<Int8> ? 4 : 128) * step, total};
}

// Multiplies a tile by a panel's codes. Each block of them fetches `lines` more from `ahead`.
template <HasShortSums Format, int Height>
[[gnu::noinline]] void multiply_codes(Rows<const Word> inputs, const Word* panel, int steps,
                                      const Word* ahead, int lines, float* sums) {
  using Short = typename Format::Short;
  constexpr int kSteps = kInt4Group / 4;
  static_assert(kInt4Group / 2 * 2 * Format::kLinearInputs.peak * -kLevels[0] / 4 <= 1 << 15);
  Ints totals[Height][kTileVectors] = {};
  for (int step = 0; step < steps; step += kBlockSteps) {
    for (int line = 0; line < lines; ++line, ahead += 16) __builtin_prefetch(ahead, 0, 2);
#pragma GCC unroll 4
    for (int c = 0; c < kTileVectors; ++c) {
      const Rows<const Word> block{panel + c * kLanes, kPanelWidth};
#pragma GCC unroll 4
      for (int group = 0; group < kRotationBlock / kInt4Group; ++group) {
        Words levels[kSteps];
        for (int i = 0; i < kSteps; ++i) {
          const Words codes = load<Words>(block[2 * group + i / 2]) >> i % 2 * 4;
          levels[i] = lookup_bytes(kCodebook.quarters, codes & 0x0F0F0F0Fu);
        }
        const Words scales = Short::spread(load<Words>(block[kBlockCodeRows]), group);
#pragma GCC unroll 8
        for (int r = 0; r < Height; ++r) {
          const Word* x = inputs[r] + step + group * kSteps;
          auto sum = Short::products(splat(x[0]), levels[0]);
          for (int i = 1; i < kSteps; ++i) sum = Short::dot(sum, splat(x[i]), levels[i]);
          totals[r][c] = Int16::dot(totals[r][c], scales, Words(sum));
        }
      }
    }
    panel += (kBlockCodeRows + 1) * kPanelWidth;
  }
  __builtin_memcpy(sums, totals, sizeof totals);
}

// The int8 weights at one step of a block, in the columns that `block` points to.
INLAID_INLINE Words expand_step(const Word* block, int step) {
  const Words scales = load<Words>(block + kBlockCodeRows * kPanelWidth);
  const Words codes = load<Words>(block + step / 2 * kPanelWidth) >> step % 2 * 4;
  return scale_bytes(lookup_bytes(kLevels, codes & 0x0F0F0F0Fu),
                     Ints(scales << (24 - step / 4 * 8)) >> 24);
}

// Without short sums, the weights are expanded on their way into the product.
template <class Format, int Height>
[[gnu::noinline]] void multiply_codes(Rows<const Word> inputs, const Word* panel, int steps,
                                      const Word* ahead, int lines, float* sums) {
  Tile<Format, Height, kTileVectors> tile;
  for (int first = 0; first < steps; first += kBlockSteps) {
    for (int line = 0; line < lines; ++line, ahead += 16) __builtin_prefetch(ahead, 0, 2);
#pragma GCC unroll 16
    for (int step = 0; step < kBlockSteps; ++step) {
      tile.add([&](int r) { return splat(inputs[r][first + step]); },
               [&](int c) { return expand_step(panel + c * kLanes, step); });
    }
    panel += (kBlockCodeRows + 1) * kPanelWidth;
  }
  tile.write({sums, kPanelWidth});
}

inline void expand_int4(const Matrix& matrix, const Word* __restrict panel, Word* __restrict out) {
  for (int first = 0; first < matrix.steps; first += kBlockSteps) {
    for (int i = 0; i < (kBlockCodeRows + 1) * kPanelWidth; i += 16) {
      __builtin_prefetch(panel + kStreamAhead + i, 0, 2);
    }
    for (int c = 0; c < kPanelWidth; c += kLanes) {
#pragma GCC unroll 16
      for (int step = 0; step < kBlockSteps; ++step) {
        store(out + (first + step) * kPanelWidth + c, expand_step(panel + c, step));
      }
    }
    panel += (kBlockCodeRows + 1) * kPanelWidth;
  }
}

inline void write_codes(const Matrix& matrix, const CodedRow& row, Rows<Word> column) {
  for (int i = 0; i < matrix.inputs; ++i) *column[i / 8] |= (row.codes[i] & 15u) << code_shift(i);
  column = column.from(ceil_div(matrix.inputs, 8));
  for (int i = 0; i < matrix.coding.numbers(); ++i) {
    *column[i / 2] |= Word(uint16_t(row.numbers[i])) << i % 2 * 16;
  }
}

// `tables` is scratch for two floats for each group of each output.
template <class Format>
void expand_codes(const Matrix& matrix, const Word* panel, const Word* units, Word* out,
                  float* tables) {
  const Coding& coding = matrix.coding;
  const Rows<const Word> codes{panel, kPanelWidth};
  const Rows<const Word> numbers = codes.from(ceil_div(matrix.inputs, 8));
  const Rows<float> table{tables, 2 * kPanelWidth};
  for (int g = 0; g < coding.groups; ++g) {
    for (int c = 0; c < kPanelWidth; c += kLanes) {
      const auto number = [&](int i) {
        const Words word = load<Words>(numbers[i / 2] + c) << (i % 2 ? 0 : 16);
        return __builtin_convertvector(Ints(word) >> 16, Floats);
      };
      const Floats scale = number(g) * load(units + c);
      store(table[g] + c, scale);
      store(table[g] + kPanelWidth + c,
            coding.has_zeros ? -number(coding.groups + g) * scale : Floats{});
    }
  }
  for (int step = 0; step < matrix.steps; ++step) {
    __builtin_prefetch(codes[step * Format::kPerWord / 8] + kStreamAhead + step % 4 * 16, 0, 2);
    for (int c = 0; c < kPanelWidth; c += kLanes) {
      Floats weights[Format::kPerWord];
      for (int j = 0; j < Format::kPerWord; ++j) {
        const int input = min(step * Format::kPerWord + j, matrix.inputs - 1);  // Padding meets 0.
        const Words code = load<Words>(codes[input / 8] + c) >> code_shift(input);
        const float* group = table[coding.group_of[input]] + c;
        weights[j] = fma(lookup(coding.levels, code), load(group), load(group + kPanelWidth));
      }
      store(out + step * kPanelWidth + c, Format::stack(weights));
    }
  }
}

}  // namespace inlaid::INLAID_ISA
