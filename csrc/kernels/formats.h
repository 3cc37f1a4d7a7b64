// The three number formats. Each says how floats become words, and how words are multiplied:
// `encode` joins neighbouring lanes, `stack` the same lane of neighbouring vectors, and
// `dot` adds to each lane of `sum` the dot product of one word of inputs and one word of weights.
#pragma once

#include "kernels/simd.h"

namespace inlaid::INLAID_ISA {

struct Fp32 {
  using Sum = Floats;
  static constexpr int kPerWord = 1;

  INLAID_INLINE static Words encode(const Floats* x) { return Words(x[0]); }
  INLAID_INLINE static Words stack(const Floats* x) { return Words(x[0]); }
  INLAID_INLINE static Sum dot(Sum sum, Words inputs, Words weights) {
    return fma(Floats(inputs), Floats(weights), sum);
  }
};

struct Bf16 {
  using Sum = Floats;
  static constexpr int kPerWord = 2;
  static constexpr Word kUpper = 0xFFFF0000u;

  // Leaves the nearest bf16, ties to even, in the upper half of each lane.
  INLAID_INLINE static Words round(Floats x) {
    return Words(x) + 0x7FFFu + ((Words(x) >> 16) & 1u);
  }

  INLAID_INLINE static Words encode(const Floats* x) {
#if defined(__AVX512BF16__)
    return Words(_mm512_cvtne2ps_pbh(x[1], x[0]));
#else
    return upper_halves(round(x[0]), round(x[1]));
#endif
  }

  INLAID_INLINE static Words stack(const Floats* x) {
    return round(x[0]) >> 16 | (round(x[1]) & kUpper);
  }

  INLAID_INLINE static Floats half(Words x, bool upper) {
    return Floats(upper ? x & kUpper : x << 16);
  }

  INLAID_INLINE static Sum dot(Sum sum, Words inputs, Words weights) {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, __m512bh(inputs), __m512bh(weights));
#else
    sum = fma(half(inputs, true), half(weights, true), sum);
    return fma(half(inputs, false), half(weights, false), sum);
#endif
  }
};

struct Int8 {
  using Sum = Ints;
  static constexpr int kPerWord = 4;
  static constexpr Word kOnes = 0x01010101u;

  // VNNI wants unsigned inputs, so they are stored plus 128; `Matrix::kOffset` takes that out.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
  static constexpr int kInputOffset = 128;
#else
  static constexpr int kInputOffset = 0;
#endif

  INLAID_INLINE static Words encode(const Floats* x) { return to_bytes(x[0], x[1], x[2], x[3]); }

  INLAID_INLINE static Words stack(const Floats* x) {
    Words word{};
    for (int j = 0; j < kPerWord; ++j) word |= (Words(nearest_ints(x[j])) & 0xFFu) << 8 * j;
    return word;
  }

  INLAID_INLINE static Sum dot(Sum sum, Words inputs, Words weights) {
#if defined(__AVX512VNNI__)
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(inputs), __m512i(weights)));
#elif defined(__AVXVNNI__)
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(inputs), __m256i(weights)));
#elif defined(__AVX2__)
    // With the inputs' signs moved to the weights, two products stay below 2^15 and never saturate.
    const auto pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(inputs)),
                                            _mm256_sign_epi8(__m256i(weights), __m256i(inputs)));
    return sum + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#else
    return vdotq_s32(sum, int8x16_t(inputs), int8x16_t(weights));
#endif
  }
};

// Writes `count` floats, times `factor`, as whole vectors of words. `out` may be `x`.
template <class Format>
INLAID_INLINE void encode_row(const float* x, int count, Word* out, float factor = 1,
                              Word flip = 0) {
  for (int i = 0; i < count; i += Format::kPerWord * kLanes, out += kLanes) {
    Floats group[Format::kPerWord];
    for (int j = 0; j < Format::kPerWord; ++j) {
      group[j] = load(x + i + j * kLanes, count - i - j * kLanes) * factor;
    }
    store(out, Format::encode(group) ^ flip);
  }
}

}  // namespace inlaid::INLAID_ISA
