// Linear layers: packing the weights, preparing the inputs, and the product with its epilogue.
#pragma once

#include "kernels/functions.h"
#include "kernels/rows.h"
#include "kernels/tile.h"

namespace inlaid::INLAID_ISA {

inline Word* panel_at(const Matrix& matrix, ptrdiff_t panel) {
  return matrix.data + panel * (matrix.steps + Matrix::kTrailerRows) * kPanelWidth;
}

inline int outputs_per_panel(const Matrix& matrix) {
  return matrix.gated ? kPanelWidth / 2 : kPanelWidth;
}

// In a gated matrix, the rows from `outputs` on are the up projection.
inline void pack(const Matrix& matrix, int row, const float* weights, float bias, float* line) {
  Word* words = reinterpret_cast<Word*>(line);
  const float scale = to_words(matrix, weights, 0, words, line);
  Ints total{};
  if (matrix.precision == Precision::int8) {
    for (int step = 0; step < matrix.steps; step += kLanes) {
      total = Int8::dot(total, splat(Word{0x01010101}), load<Words>(words + step));
    }
  }
  int32_t offset = 0;
  for (int lane = 0; lane < kLanes; ++lane) offset += total[lane] * Int8::kInputOffset;

  const int width = outputs_per_panel(matrix), output = row % matrix.outputs;
  const Rows<Word> column{
      panel_at(matrix, output / width) + row / matrix.outputs * width + output % width,
      kPanelWidth};
  for (int step = 0; step < matrix.steps; ++step) *column[step] = words[step];
  *column[matrix.steps + Matrix::kScale] = __builtin_bit_cast(Word, scale);
  *column[matrix.steps + Matrix::kOffset] = __builtin_bit_cast(Word, offset);
  *column[matrix.steps + Matrix::kBias] = __builtin_bit_cast(Word, bias);
}

inline void prepare(const Matrix& matrix, Rows<const float> x, int rows, const Norm& norm,
                    const Operand& out, float* line) {
  for (int r = 0; r < rows; ++r) {
    if (norm.weight) normalize(x[r], matrix.inputs, norm, line);
    out.scales[r] =
        to_words(matrix, norm.weight ? line : x[r], Int8::kInputOffset, out.words[r], line);
  }
}

template <class Format, int Height, int Lines>
[[gnu::noinline]] void multiply_tile(Rows<const Word> inputs, const Word* panel, int steps,
                                     const Word* ahead, float* sums) {
  const Word* columns[kTileVectors];
  for (int c = 0; c < kTileVectors; ++c) columns[c] = panel + c * kLanes;
  Tile<Format, Height, kTileVectors> tile;
  tile.template accumulate<Lines>(inputs, columns, kPanelWidth, steps, ahead);
  tile.write({sums, kPanelWidth});
}

// Turns a tile's sums into outputs: scales, bias, activation, gate, residual.
template <Activation A>
void finish(const Matrix& matrix, int panel, const float* sums, const float* scales, int first_row,
            int rows, const Epilogue& epilogue) {
  const Rows<const Word> trailer{panel_at(matrix, panel) + matrix.steps * kPanelWidth, kPanelWidth};
  const bool quantized = matrix.precision == Precision::int8, gated = matrix.gated;
  const int width = outputs_per_panel(matrix), first = panel * width;
  const int count = min(width, matrix.outputs - first);
  const Rows<const float> residual = epilogue.residual.from(first_row);
  const Rows<float> out = epilogue.out.from(first_row);

  for (int r = 0; r < rows; ++r, sums += kPanelWidth) {
    const float scale = scales[first_row + r];
    const auto product = [&](int column) {
      const Floats bias = load(trailer[Matrix::kBias] + column);
      if (!quantized) return load(sums + column) + bias;
      const Words exact =
          load<Words>(sums + column) - load<Words>(trailer[Matrix::kOffset] + column);
      return fma(__builtin_convertvector(Ints(exact), Floats),
                 load(trailer[Matrix::kScale] + column) * scale, bias);
    };
    for (int c = 0; c < count; c += kLanes) {
      Floats y = activate<A>(product(c));
      if (gated) y *= product(width + c);
      if (residual.data) y += load(residual[r] + first + c, count - c);
      store(out[r] + first + c, y, count - c);
    }
  }
}

template <class Format>
void multiply_as(const Matrix& matrix, const Operand& x, int rows, int first_panel, int end_panel,
                 const Epilogue& epilogue) {
  constexpr decltype(&finish<Activation::none>) kFinishers[] = {
      finish<Activation::none>, finish<Activation::silu>, finish<Activation::gelu>,
      finish<Activation::gelu_tanh>, finish<Activation::quick_gelu>};
  constexpr int kLinesPerStep = kPanelWidth / 16;
  constexpr int kStreamAhead = 1024;  // Words.

  const int tiles = ceil_div(rows, kTileRows), steps = matrix.steps;
  alignas(64) float sums[kTileRows * kPanelWidth];
  for (int p = first_panel; p < end_panel; ++p) {
    const Word* panel = panel_at(matrix, p);
    for (int t = 0, row = 0; t < tiles; ++t) {
      const int height = ceil_div(rows - row, tiles - t);
      const Rows<const Word> inputs{x.words[row], x.words.stride};
      with_constant<kTileRows>(height, [&](auto kHeight) {
        // A lone tile streams its panel. Several share the fetching of the next, while they
        // compute.
        if (tiles == 1) {
          multiply_tile<Format, kHeight, kLinesPerStep>(inputs, panel, steps, panel + kStreamAhead,
                                                        sums);
        } else {
          const Word* share = panel_at(matrix, p + 1) + min(t, kLinesPerStep - 1) * steps * 16;
          multiply_tile<Format, kHeight, 1>(inputs, panel, steps, share, sums);
        }
      });
      kFinishers[int(epilogue.activation)](matrix, p, sums, x.scales, row, height, epilogue);
      row += height;
    }
  }
}

inline void multiply(const Matrix& matrix, const Operand& x, int rows, int first_panel,
                     int end_panel, const Epilogue& epilogue) {
  const auto body = matrix.precision == Precision::int8   ? multiply_as<Int8>
                    : matrix.precision == Precision::bf16 ? multiply_as<Bf16>
                                                          : multiply_as<Fp32>;
  body(matrix, x, rows, first_panel, end_panel, epilogue);
}

}  // namespace inlaid::INLAID_ISA
