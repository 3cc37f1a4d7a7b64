// Linear layers: packing the weights, preparing the inputs, and the product with its epilogue.
#pragma once

#include "kernels/four_bits.h"
#include "kernels/functions.h"
#include "kernels/rows.h"
#include "kernels/runs.h"
#include "kernels/tile.h"

namespace inlaid::INLAID_ISA {

inline Word* panel_at(const Matrix& matrix, ptrdiff_t panel) {
  return matrix.data + panel * (matrix.depth + Matrix::kTrailerRows) * kPanelWidth;
}

inline Rows<const Word> trailer_at(const Matrix& matrix, ptrdiff_t panel) {
  return {panel_at(matrix, panel) + matrix.depth * kPanelWidth, kPanelWidth};
}

inline int outputs_per_panel(const Matrix& matrix) {
  return matrix.gated ? kPanelWidth / 2 : kPanelWidth;
}

// Where a row of the weights goes. In a gated matrix, those from `outputs` on are the up
// projection.
inline Rows<Word> column_of(const Matrix& matrix, int row) {
  const int width = outputs_per_panel(matrix), output = row % matrix.outputs;
  return {panel_at(matrix, output / width) + row / matrix.outputs * width + output % width,
          kPanelWidth};
}

inline void write_trailer(const Matrix& matrix, int row, float scale, int32_t offset, float bias) {
  const Rows<Word> trailer = column_of(matrix, row).from(matrix.depth);
  *trailer[Matrix::kScale] = __builtin_bit_cast(Word, scale);
  *trailer[Matrix::kOffset] = __builtin_bit_cast(Word, offset);
  *trailer[Matrix::kBias] = __builtin_bit_cast(Word, bias);
}

inline void pack(const Matrix& matrix, int row, const float* weights, float bias, float* line) {
  const Rows<Word> column = column_of(matrix, row);
  float* spare = line + round_up(matrix.inputs, kRotationBlock);
  if (matrix.precision == Precision::int4) {
    rotate(weights, matrix.inputs, line);
    const auto [unit, total] = fit_int4(line, 4 * matrix.steps, column, spare);
    return write_trailer(matrix, row, unit / kRotationGain, total * Int8::kInt4Inputs.offset, bias);
  }
  Word* words = reinterpret_cast<Word*>(spare);
  const float scale = to_words(matrix, weights, Side::weights, words, line);
  for (int step = 0; step < matrix.steps; ++step) *column[step] = words[step];
  Ints total{};
  for (int step = 0; is_integer(matrix.precision) && step < matrix.steps; step += kLanes) {
    total = Int8::dot(total, splat(Int8::kOnes), load<Words>(words + step));
  }
  int32_t offset = 0;
  for (int lane = 0; lane < kLanes; ++lane) offset += total[lane] * Int8::kInputs.offset;
  write_trailer(matrix, row, scale, offset, bias);
}

inline void pack_codes(const Matrix& matrix, int row, const CodedRow& weights, float bias) {
  write_codes(matrix, weights, column_of(matrix, row));
  write_trailer(matrix, row, weights.unit, 0, bias);
}

inline void prepare(const Matrix& matrix, Rows<const float> x, int rows, const Norm& norm,
                    const Operand& out, float* line) {
  for (int r = 0; r < rows; ++r) {
    if (norm.weight) normalize(x[r], matrix.inputs, norm, line);
    out.scales[r] = to_words(matrix, norm.weight ? line : x[r], Side::inputs, out.words[r], line);
  }
}

template <class Format, int Height, int Lines>
[[gnu::noinline]] void multiply_tile(Rows<const Word> inputs, const Word* panel, int steps,
                                     Walking<Lines> ahead, float* sums) {
  const Word* columns[kTileVectors];
  for (int c = 0; c < kTileVectors; ++c) columns[c] = panel + c * kLanes;
  Tile<Format, Height, kTileVectors> tile;
  tile.accumulate(inputs, columns, kPanelWidth, steps, ahead);
  tile.write({sums, kPanelWidth});
}

// Multiplies a tile by several neighbouring panels at once, and near their ends prefetches the next
// panels. `sums` is [Height][Panels][kPanelWidth].
template <class Format, int Height, int Panels>
[[gnu::noinline]] void multiply_panels(const Matrix& matrix, Rows<const Word> inputs, int first,
                                       float* sums) {
  constexpr int kLeadSteps = 8, kWidth = Panels * kTileVectors;
  const Word* columns[kWidth];
  for (int c = 0; c < kWidth; ++c) {
    columns[c] = panel_at(matrix, first + c / kTileVectors) + c % kTileVectors * kLanes;
  }
  Tile<Format, Height, kWidth> tile;
  const int early = max(0, matrix.steps + Matrix::kTrailerRows - kLeadSteps);
  ptrdiff_t lead = kLeadSteps * kPanelWidth;
  tile.accumulate(inputs, columns, kPanelWidth, early, Leading{columns, lead});

  inputs.data += early * Format::kPerWord / Format::Input::kPerWord;
  for (const Word*& column : columns) column += early * kPanelWidth;
  lead += panel_at(matrix, Panels - 1) - matrix.data;
  tile.accumulate(inputs, columns, kPanelWidth, matrix.steps - early, Leading{columns, lead});
  tile.write({sums, Panels * kPanelWidth});
}

// Turns a tile's sums into outputs: scales, bias, activation, gate, residual. The `Usual` case, a
// full panel without an adapter's terms, unrolls to straight code.
template <class Format, Activation A, bool Gated, bool Usual>
void finish(const Matrix& matrix, int panel, const float* sums, const float* scales, int first_row,
            int rows, const Epilogue& epilogue) {
  constexpr int kWidth = kPanelWidth / (Gated ? 2 : 1);
  const Rows<const Word> trailer = trailer_at(matrix, panel);
  const int first = panel * kWidth, count = Usual ? kWidth : min(kWidth, matrix.outputs - first);
  const Rows<const float> residual = epilogue.residual.from(first_row);
  const Rows<const float> addend = epilogue.addend.from(first_row);
  const Rows<const float> factor = epilogue.factor.from(first_row);
  const Rows<float> out = epilogue.out.from(first_row);

  for (int r = 0; r < rows; ++r, sums += kPanelWidth) {
    const float scale = scales[first_row + r];
    const auto product = [&](int c, int half) {
      const int column = half * kWidth + c;
      Floats bias = load(trailer[Matrix::kBias] + column);
      if (!Usual && addend.data) {
        bias += load(addend[r] + half * matrix.outputs + first + c, count - c);
      }
      if (Format::kPerWord < 4) return load(sums + column) + bias;
      const Words exact =
          load<Words>(sums + column) - load<Words>(trailer[Matrix::kOffset] + column);
      return fma(__builtin_convertvector(Ints(exact), Floats),
                 load(trailer[Matrix::kScale] + column) * scale, bias);
    };
    for (int c = 0; c < count; c += kLanes) {
      Floats y = activate<A>(product(c, 0));
      if (Gated) y *= product(c, 1);
      if (!Usual && factor.data) y *= *factor[r];
      if (residual.data) y += load(residual[r] + first + c, count - c);
      store(out[r] + first + c, y, count - c);
    }
  }
}

template <class Format, bool Gated, bool Usual>
constexpr decltype(&finish<Format, Activation::none, Gated, Usual>) kFinishers[] = {
    finish<Format, Activation::none, Gated, Usual>, finish<Format, Activation::silu, Gated, Usual>,
    finish<Format, Activation::gelu, Gated, Usual>,
    finish<Format, Activation::gelu_tanh, Gated, Usual>,
    finish<Format, Activation::quick_gelu, Gated, Usual>};

template <class Format>
auto finisher(const Matrix& matrix, int panel, const Epilogue& epilogue) {
  const bool is_full = (panel + 1) * outputs_per_panel(matrix) <= matrix.outputs;
  const int activation = int(epilogue.activation);
  if (is_full && !epilogue.addend.data && !epilogue.factor.data) {
    return (matrix.gated ? kFinishers<Format, true, true>
                         : kFinishers<Format, false, true>)[activation];
  }
  return (matrix.gated ? kFinishers<Format, true, false>
                       : kFinishers<Format, false, false>)[activation];
}

template <class Format>
const Word* expanded_panel(const Matrix& matrix, int panel, Word* out) {
  if constexpr (Format::kPerWord == 4) {
    expand_int4(matrix, panel_at(matrix, panel), out);
  } else {
    expand_codes<Format>(matrix, panel_at(matrix, panel), trailer_at(matrix, panel)[Matrix::kScale],
                         out, reinterpret_cast<float*>(out + matrix.steps * kPanelWidth));
  }
  return out;
}

template <class Format, int Height>
void stream(const Matrix& matrix, const Operand& x, int first_panel, int end_panel,
            const Epilogue& epilogue) {
  constexpr int kMost = panels_at_once(Height);
  alignas(64) float sums[Height * kMost * kPanelWidth];
  for (int p = first_panel; p < end_panel;) {
    const int count = ceil_div(end_panel - p, ceil_div(end_panel - p, kMost));
    with_constant<kMost>(count, [&](auto kPanels) {
      multiply_panels<Format, Height, kPanels>(matrix, {x.words.data, x.words.stride}, p, sums);
    });
    for (int i = 0; i < count; ++i, ++p) {
      for (int r = 0; r < Height; ++r) {
        const float* own = sums + (r * count + i) * kPanelWidth;
        finisher<Format>(matrix, p, epilogue)(matrix, p, own, x.scales, r, 1, epilogue);
      }
    }
  }
}

template <class Format>
void multiply_as(const Matrix& matrix, const Operand& x, int rows, int first_panel, int end_panel,
                 const Epilogue& epilogue) {
  // Cache lines of weights in a step, and the most that a tile prefetches when tiles share a panel.
  constexpr int kLinesPerStep = kPanelWidth / 16, kSharedLines = (kLinesPerStep + 1) / 2;
  if (panels_at_once(rows) > 1 && !matrix.in_four_bits()) {
    return with_constant<2>(rows, [&](auto kHeight) {
      stream<Format, kHeight>(matrix, x, first_panel, end_panel, epilogue);
    });
  }

  const int tiles = ceil_div(rows, kTileRows), steps = matrix.steps;
  const int lower = rows / tiles, taller = rows % tiles, width = outputs_per_panel(matrix);
  const bool in_runs = tiles > 1 && sums_in_runs(matrix);
  const bool in_groups = HasShortSums<Format> && matrix.precision == Precision::int4;
  const bool expands = matrix.in_four_bits() && !in_groups;
  const int whole_pace = ceil_div(matrix.depth * kPanelWidth, tiles * steps);
  const int pace = in_runs ? whole_pace : min(16 * kSharedLines, whole_pace);
  alignas(64) float sums[kTileRows * kPanelWidth];
  for (int p = first_panel; p < end_panel; ++p) {
    const Word* panel =
        expands ? expanded_panel<Format>(matrix, p, x.derived) : panel_at(matrix, p);
    const auto finish = finisher<Format>(matrix, p, epilogue);
    if constexpr (HasShortSums<Format>) {
      if (in_runs) find_starts<Format>(panel, steps, x.derived);
    }
    for (int t = 0, row = 0; t < tiles; ++t) {
      const int height = lower + (t < taller);
      // The output is rarely in the cache, so it is prefetched during the product.
      for (int r = row; r < row + height; ++r) {
        for (int c = 0; c < width; c += 16) {
          __builtin_prefetch(epilogue.out[r] + p * width + c, 1);
          if (epilogue.residual.data) __builtin_prefetch(epilogue.residual[r] + p * width + c);
        }
      }
      const Rows<const Word> inputs{x.words[row], x.words.stride};
      with_constant<kTileRows>(height, [&](auto kHeight) {
        // A lone tile prefetches within its panel. Several tiles each prefetch part of the next.
        if constexpr (HasShortSums<Format>) {
          if (in_groups) {
            const int lines = ceil_div((kBlockCodeRows + 1) * kLinesPerStep, tiles);
            const Word* ahead =
                tiles > 1 ? panel_at(matrix, p + 1) + t * steps * lines : panel + kStreamAhead;
            return multiply_groups<Format, kHeight>(inputs, panel, steps, ahead, lines, sums);
          }
        }
        if (tiles == 1 && !expands) {
          multiply_tile<Format, kHeight, kLinesPerStep>(inputs, panel, steps,
                                                        {panel + kStreamAhead}, sums);
        } else {
          const Word* share = panel_at(matrix, p + 1) + t * steps * pace;
          if constexpr (HasShortSums<Format>) {
            if (in_runs) {
              const Word* offsets = trailer_at(matrix, p)[Matrix::kOffset];
              return multiply_runs<Format, kHeight>(inputs, panel, steps, x.derived, offsets,
                                                    {share, pace}, sums);
            }
          }
          with_constant<kSharedLines>(ceil_div(pace, 16), [&](auto kLines) {
            multiply_tile<Format, decltype(kHeight){}, kLines>(inputs, panel, steps, {share, pace},
                                                               sums);
          });
        }
      });
      finish(matrix, p, sums, x.scales, row, height, epilogue);
      row += height;
    }
  }
}

inline void multiply(const Matrix& matrix, const Operand& x, int rows, int first_panel,
                     int end_panel, const Epilogue& epilogue) {
  const auto body = is_integer(matrix.precision)          ? multiply_as<Int8>
                    : matrix.precision == Precision::bf16 ? multiply_as<Bf16>
                                                          : multiply_as<Fp32>;
  body(matrix, x, rows, first_panel, end_panel, epilogue);
}

}  // namespace inlaid::INLAID_ISA
