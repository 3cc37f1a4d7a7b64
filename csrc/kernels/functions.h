// Elementwise functions, accurate to a few units in fp32's last place unless they say otherwise.
#pragma once

#include "kernels/simd.h"

namespace inlaid::INLAID_ISA {

constexpr float kLog2E = 1.44269504f;

INLAID_INLINE Floats sqrt(Floats x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  return vsqrtq_f32(x);
#endif
}

// 2^x for x < 127. Exactly 1 at 0, and exactly 0 from -127 down, which masks rely on.
INLAID_INLINE Floats exp2(Floats x) {
  constexpr float kRound =
      0x1.8p23f + 127;  // Adding it leaves the biased exponent in the low bits.
  x = max(splat(-127.0f), x);
  const Floats rounded = x + kRound;
  const Floats f = x - (rounded - kRound);
  Floats p = splat(1.32647275e-3f);
  p = fma(p, f, splat(9.67151299e-3f));
  p = fma(p, f, splat(5.55073358e-2f));
  p = fma(p, f, splat(2.40222424e-1f));
  p = fma(p, f, splat(6.93147004e-1f));
  p = fma(p, f, splat(1.0f));
  return p * Floats(Words(rounded) << 23);
}

// 2^x + addend, with the power right to 0.4%, given (x + 127) * 2^23. That integer, read as a
// float, is the chord between two powers of two, and a parabola bends it.
INLAID_INLINE Floats rough_exp2(Floats biased, float addend) {
  const Words chord = Words(nearest_ints(max(Floats{}, biased)));
  const Floats m = Floats((chord & 0x007FFFFFu) | 0x3F800000u);
  const Floats bend = fma(fma(m, splat(0.233710f), splat(-0.694244f)), m, splat(1.457093f));
  return fma(Floats(chord), bend, splat(addend));
}

// x * sigmoid(y), given -y * log2(e).
INLAID_INLINE Floats gate(Floats x, Floats exponent) {
  return x / (1.0f + exp2(min(splat(100.0f), exponent)));
}

// The error function is formula 7.1.26 of Abramowitz and Stegun.
INLAID_INLINE Floats gelu(Floats x) {
  const Floats t = 1.0f / fma(abs(x), splat(0.3275911f * 0.70710678f), splat(1.0f));
  Floats p = splat(1.061405429f);
  p = fma(p, t, splat(-1.453152027f));
  p = fma(p, t, splat(1.421413741f));
  p = fma(p, t, splat(-0.284496736f));
  p = fma(p, t, splat(0.254829592f));
  const Floats tail = 0.5f * p * t * exp2(x * x * (-0.5f * kLog2E));
  return fma(-abs(x), tail, max(Floats{}, x));
}

template <Activation A>
INLAID_INLINE Floats activate(Floats x) {
  constexpr float kTanh = -2 * 0.79788456f * kLog2E;  // (1 + tanh(u)) / 2 = sigmoid(2u)
  switch (A) {
    case Activation::silu:
      return gate(x, x * -kLog2E);
    case Activation::gelu:
      return gelu(x);
    case Activation::gelu_tanh:
      return gate(x, x * fma(x * x, splat(0.044715f * kTanh), splat(kTanh)));
    case Activation::quick_gelu:
      return gate(x, x * (-1.702f * kLog2E));
    default:
      return x;
  }
}

// `out` may be `x`.
template <Activation A>
void activate_as(const float* x, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    store(out + i, activate<A>(load(x + i, width - i)), width - i);
  }
}

inline void activate_row(const float* x, int width, Activation activation, float* out) {
  constexpr decltype(&activate_as<Activation::none>) kBodies[] = {
      activate_as<Activation::none>, activate_as<Activation::silu>, activate_as<Activation::gelu>,
      activate_as<Activation::gelu_tanh>, activate_as<Activation::quick_gelu>};
  kBodies[int(activation)](x, width, out);
}

}  // namespace inlaid::INLAID_ISA
