// Elementwise work between the products, for layers whose epilogues cannot hold it.
#pragma once

#include "kernels/functions.h"

namespace inlaid::INLAID_ISA {

INLAID_INLINE Floats tanh(Floats x) {
  const Floats square = x * x, power = exp2(abs(x) * (-2 * kLog2E));
  const Floats far = (1.0f - power) / (1.0f + power);
  // Near 0 that quotient cancels, and the series takes over.
  const Floats near = fma(x * square, fma(square, splat(2.0f / 15), splat(-1.0f / 3)), x);
  return square < 0.005f ? near : x < 0 ? -far : far;
}

inline void combine(const Elementwise& op, int row, const float* x, int first, int end) {
  const auto each = [&](auto formula) {
    for (int i = first; i < end; i += kLanes) {
      const int left = end - i;
      const auto y = [&] { return op.is_column ? splat(*op.y[row]) : load(op.y[row] + i, left); };
      Floats result = formula(load(x + i, left), y);
      if (op.residual.data) result += load(op.residual[row] + i, left);
      store(op.out[row] + i, result, left);
    }
  };
  const Floats a = splat(op.a), b = splat(op.b);
  switch (op.formula) {
    case Formula::scaled_sum:
      return each([&](Floats v, auto y) { return (v + y()) * a; });
    case Formula::product:
      return each([](Floats v, auto y) { return v * y(); });
    case Formula::sigmoid_gate:
      return each([](Floats v, auto y) { return gate(v, y() * -kLog2E); });
    case Formula::clamp:
      return each([&](Floats v, auto) { return min(b, max(a, v)); });
    case Formula::soft_cap:
      return each([&](Floats v, auto) { return a * tanh(v / a); });
  }
}

}  // namespace inlaid::INLAID_ISA
