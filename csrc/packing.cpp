// The geometry of a matrix, and the loops that fill it with weights.
#include <algorithm>
#include <bit>
#include <cstring>

#include "ops.h"

namespace inlaid {
namespace {

float to_float(float x) { return x; }
float to_float(uint16_t bf16) { return std::bit_cast<float>(Word(bf16) << 16); }

// Without branches, so that a loop of these is vectorised.
float to_float(Float16 x) {
  constexpr Word kRebias = (127 - 15) << 23;
  const int magnitude = int(x) & 0x7FFF;
  const Word is_subnormal = -Word(magnitude < 0x0400),
             is_infinite_or_nan = -Word(magnitude >= 0x7C00);
  const Word normal = (Word(magnitude) << 13) + kRebias + (kRebias & is_infinite_or_nan);
  const Word subnormal = std::bit_cast<Word>(magnitude * 0x1p-24f);
  const Word sign = (Word(x) & 0x8000) << 16;
  return std::bit_cast<float>(sign | (subnormal & is_subnormal) | (normal & ~is_subnormal));
}

// Neighbouring rows share cache lines, so one thread packs several.
template <class Body>
void add_packing(Program& program, int rows, size_t scratch_floats, Body body) {
  constexpr int kRows = 32;
  program.add({[=] { return ceil_div(rows, kRows); }, scratch_floats,
               [=](int task, float* line) {
                 for (int row = task * kRows; row < std::min(rows, (task + 1) * kRows); ++row) {
                   body(row, line);
                 }
               }});
}

}  // namespace

Matrix describe_matrix(const Kernels& kernels, Precision precision, int outputs, int inputs,
                       bool gated, const Coding& coding) {
  const int padded = multiplies_bytes(precision) ? round_up(inputs, kRotationBlock) : inputs;
  const int steps = ceil_div(padded, per_word(precision)), code_words = ceil_div(padded, 8);
  return {.data = nullptr,
          .precision = precision,
          .gated = gated,
          .inputs = inputs,
          .outputs = outputs,
          .steps = steps,
          .input_words = kernels.input_words(precision, steps),
          .depth = precision == Precision::int4 ? code_words + padded / (4 * kInt4Group)
                   : coding.groups              ? code_words + ceil_div(coding.numbers(), 2)
                                                : steps,
          .panels = ceil_div(outputs, kernels.panel_width / (gated ? 2 : 1)),
          .coding = coding};
}

size_t words_in(const Kernels& kernels, const Matrix& matrix) {
  return size_t(matrix.panels) * (matrix.depth + Matrix::kTrailerRows) * kernels.panel_width;
}

template <class T>
void add_pack(Program& program, const Kernels& kernels, const Matrix& matrix, int first_row,
              int rows, Rows<const T> weights, const float* bias) {
  const size_t line = line_floats(matrix.inputs);
  add_packing(program, rows, 3 * line, [=, &kernels](int row, float* widened) {
    const char* bytes = reinterpret_cast<const char*>(weights[row]);  // Possibly misaligned.
    for (int i = 0, inputs = matrix.inputs; i < inputs; ++i) {
      T weight;
      std::memcpy(&weight, bytes + i * sizeof weight, sizeof weight);
      widened[i] = to_float(weight);
    }
    kernels.pack(matrix, first_row + row, widened, bias ? bias[row] : 0, widened + line);
  });
}

template void add_pack(Program&, const Kernels&, const Matrix&, int, int, Rows<const float>,
                       const float*);
template void add_pack(Program&, const Kernels&, const Matrix&, int, int, Rows<const Float16>,
                       const float*);
template void add_pack(Program&, const Kernels&, const Matrix&, int, int, Rows<const uint16_t>,
                       const float*);

void add_pack_codes(Program& program, const Kernels& kernels, const Matrix& matrix, int first_row,
                    int rows, Rows<const uint8_t> codes, Rows<const int16_t> numbers,
                    const float* units, const float* bias) {
  add_packing(program, rows, 0, [=, &kernels](int row, float*) {
    kernels.pack_codes(matrix, first_row + row, {codes[row], numbers[row], units[row]},
                       bias ? bias[row] : 0);
  });
}

}  // namespace inlaid
