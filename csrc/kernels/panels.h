// Where a matrix's panels lie, and how a row of weights is packed into them.
#pragma once

#include "kernels/four_bits.h"
#include "kernels/rows.h"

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
    return write_trailer(matrix, row, unit / kRotationGain, total * Int8::kLinearInputs.offset,
                         bias);
  }
  Word* words = reinterpret_cast<Word*>(spare);
  const float scale = encode_weights(matrix, weights, words, line);
  for (int step = 0; step < matrix.steps; ++step) *column[step] = words[step];
  const bool has_offset = multiplies_bytes(matrix.precision) && !sums_in_runs(matrix.precision);
  Ints total{};
  for (int step = 0; has_offset && step < matrix.steps; step += kLanes) {
    total = Int8::dot(total, splat(Int8::kOnes), load<Words>(words + step));
  }
  int32_t offset = 0;
  for (int lane = 0; lane < kLanes; ++lane) offset += total[lane] * Int8::kLinearInputs.offset;
  write_trailer(matrix, row, scale, offset, bias);
}

inline void pack_codes(const Matrix& matrix, int row, const CodedRow& weights, float bias) {
  write_codes(matrix, weights, column_of(matrix, row));
  write_trailer(matrix, row, weights.unit, 0, bias);
}

}  // namespace inlaid::INLAID_ISA
