// What follows a tile's product in a linear layer.
#pragma once

#include "kernels/functions.h"
#include "kernels/panels.h"

namespace inlaid::INLAID_ISA {

// Turns a tile's sums into outputs: scales, bias, activation, gate, residual. The `Usual` case, a
// full panel without an adapter's terms, unrolls to straight code.
template <bool Integer, Activation A, bool Gated, bool Usual>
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
      if (!Integer) return load(sums + column) + bias;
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

template <bool Integer, bool Gated, bool Usual>
constexpr decltype(&finish<Integer, Activation::none, Gated, Usual>) kFinishers[] = {
    finish<Integer, Activation::none, Gated, Usual>,
    finish<Integer, Activation::silu, Gated, Usual>,
    finish<Integer, Activation::gelu, Gated, Usual>,
    finish<Integer, Activation::gelu_tanh, Gated, Usual>,
    finish<Integer, Activation::quick_gelu, Gated, Usual>};

template <bool Integer>
auto finisher(const Matrix& matrix, int panel, const Epilogue& epilogue) {
  const bool is_full = (panel + 1) * outputs_per_panel(matrix) <= matrix.outputs;
  const int activation = int(epilogue.activation);
  if (is_full && !epilogue.addend.data && !epilogue.factor.data) {
    return (matrix.gated ? kFinishers<Integer, true, true>
                         : kFinishers<Integer, false, true>)[activation];
  }
  return (matrix.gated ? kFinishers<Integer, true, false>
                       : kFinishers<Integer, false, false>)[activation];
}

}  // namespace inlaid::INLAID_ISA
