// The number formats. Each says how floats become words, and how words are multiplied:
// `encode` joins neighbouring lanes, `stack` the same lane of neighbouring vectors.
// `Input` is the format of what they are multiplied with, and its
// `dot` adds to each lane of `sum` the dot product of one word of inputs and one word of weights.
#pragma once

#include "kernels/simd.h"

namespace inlaid::INLAID_ISA {

struct Fp32 {
  using Input = Fp32;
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

#if defined(__AVX512BF16__)
  using Input = Bf16;

  INLAID_INLINE static Sum dot(Sum sum, Words inputs, Words weights) {
    return _mm512_dpbf16_ps(sum, __m512bh(inputs), __m512bh(weights));
  }
#else
  using Input = Fp32;  // The weights are widened for it, so inputs need never be narrowed.
#endif
};

// Inputs are rounded to within `peak`, and stored plus `offset`.
struct InputRange {
  int peak, offset;
};

struct Int8 {
  using Input = Int8;
  using Sum = Ints;
  static constexpr int kPerWord = 4;
  static constexpr Word kOnes = 0x01010101u;

  // x86 wants unsigned inputs. Without VNNI it also adds each two neighbouring products in 16 bits.
  // They fit if neighbouring weights sum to at most `kPairPeak`, and inputs give up 0.4 bits. That
  // is how attention multiplies there. For linear layers, see runs.h and four_bits.h.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
  static constexpr InputRange kInputs{127, 128}, kLinearInputs = kInputs;
  static constexpr int kPairPeak = 255;
#elif defined(__AVX2__)
#define INLAID_SHORT_SUMS
  static constexpr InputRange kInputs{96, 96}, kLinearInputs{64, 64};
  static constexpr int kPairPeak = 169;  // Rounding can add 1.
  static_assert((kInputs.peak + kInputs.offset) * (kPairPeak + 1) < 1 << 15);

  // The int8 dot product with two 16-bit sums for each lane, which wrap on overflow.
  struct Short {
    using Sum = uint16_t __attribute__((vector_size(4 * kLanes)));

#if defined(__AVX512F__)
    INLAID_INLINE static Sum products(Words inputs, Words weights) {
      return Sum(_mm512_maddubs_epi16(__m512i(inputs), __m512i(weights)));
    }
    INLAID_INLINE static Ints widen(Sum sum) {
      return Ints(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi16(1)));
    }
    INLAID_INLINE static Words shuffle(Words bytes, Words index) {
      return Words(_mm512_shuffle_epi8(__m512i(bytes), __m512i(index)));
    }
#else
    INLAID_INLINE static Sum products(Words inputs, Words weights) {
      return Sum(_mm256_maddubs_epi16(__m256i(inputs), __m256i(weights)));
    }
    INLAID_INLINE static Ints widen(Sum sum) {
      return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)));
    }
    INLAID_INLINE static Words shuffle(Words bytes, Words index) {
      return Words(_mm256_shuffle_epi8(__m256i(bytes), __m256i(index)));
    }
#endif

    // One signed byte of each word, in both of that word's halves.
    INLAID_INLINE static Words spread(Words words, int byte) {
      using Shorts = int16_t __attribute__((vector_size(sizeof words)));
      return Words(Shorts(shuffle(words, Words(lane_numbers() % 4 * 4 + byte) * kOnes)) >> 8);
    }

    INLAID_INLINE static Sum dot(Sum sum, Words inputs, Words weights) {
      // Given a plain sum, GCC reorders those of a run, and runs out of registers.
      asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(products(inputs, weights)));
      return sum;
    }
  };
#else
  static constexpr InputRange kInputs{127, 0}, kLinearInputs = kInputs;
  static constexpr int kPairPeak = 255;
#endif

#if defined(__ARM_FEATURE_MATMUL_INT8)
  // The sums of two rows by two columns, row by row.
  struct Square {
    using Sum = Ints;

    INLAID_INLINE static Words rows(const Word* first, const Word* second) {
      return vcombine_u32(vld1_u32(first), vld1_u32(second));
    }
    // Two of the four columns that two steps hold.
    INLAID_INLINE static Words columns(Words step, Words next, bool upper) {
      return upper ? vzip2q_u32(step, next) : vzip1q_u32(step, next);
    }
    // One row of two squares that lie side by side.
    INLAID_INLINE static Ints row(Sum left, Sum right, bool second) {
      const auto a = int64x2_t(left), b = int64x2_t(right);
      return Ints(second ? vzip2q_s64(a, b) : vzip1q_s64(a, b));
    }
    INLAID_INLINE static Sum dot(Sum sum, Words rows, Words columns) {
      return vmmlaq_s32(sum, int8x16_t(rows), int8x16_t(columns));
    }
  };
#endif

  // The least magnitude that may be scaled to 127 if neighbouring weights a and b are to fit.
  INLAID_INLINE static Floats reach(Floats a, Floats b) {
    return max(max(abs(a), abs(b)), abs(a + b) * (127.0f / kPairPeak));
  }

  INLAID_INLINE static Words plus(Words bytes, int offset) {
    using Bytes = uint8_t __attribute__((vector_size(sizeof bytes)));
    return Words(Bytes(bytes) + uint8_t(offset));
  }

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
    sum += Short::widen(Short::products(inputs, weights));
    asm("" : "+v"(sum));  // Or GCC forms all of a step's products first, and runs out of registers.
    return sum;
#else
    return vdotq_s32(sum, int8x16_t(inputs), int8x16_t(weights));
#endif
  }
};

struct Int16 {
  using Input = Int16;
  using Sum = Ints;
  static constexpr int kPerWord = 2, kPeak = 32767;
  static constexpr int kValuePeak = 8191;    // Leaves 18 bits of a sum to the softmax weights.
  static constexpr int kShifts[] = {0, 16};  // Where each of a word's numbers lies in it.

  INLAID_INLINE static Words encode(const Floats* x) {
    const Ints a = nearest_ints(x[0]), b = nearest_ints(x[1]);
#if defined(__AVX512F__)
    const auto shorts = _mm512_packs_epi32(__m512i(a), __m512i(b));
    return Words(_mm512_permutexvar_epi64(__m512i{0, 2, 4, 6, 1, 3, 5, 7}, shorts));
#elif defined(__AVX2__)
    return Words(_mm256_permute4x64_epi64(_mm256_packs_epi32(__m256i(a), __m256i(b)), 0xD8));
#else
    return Words(vqmovn_high_s32(vqmovn_s32(a), b));
#endif
  }

  INLAID_INLINE static Sum dot(Sum sum, Words inputs, Words weights) {
#if defined(__AVX512VNNI__)
    return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(inputs), __m512i(weights)));
#elif defined(__AVXVNNI__)
    return Ints(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(inputs), __m256i(weights)));
#elif defined(__AVX2__)
#if defined(__AVX512F__)
    const Words products = Words(_mm512_madd_epi16(__m512i(inputs), __m512i(weights)));
#else
    const Words products = Words(_mm256_madd_epi16(__m256i(inputs), __m256i(weights)));
#endif
    sum = Ints(Words(sum) + products);
    asm("" : "+v"(sum));  // As in Int8::dot.
    return sum;
#else
    const auto x = int32x4_t(inputs), y = int32x4_t(weights);
    sum = vmlal_s16(sum, vmovn_s32(x), vmovn_s32(y));
    return vmlal_s16(sum, vshrn_n_s32(x, 16), vshrn_n_s32(y, 16));
#endif
  }
};

template <class Format>
concept HasShortSums = requires { typename Format::Short; };

// Writes `count` floats, times `factor`, as whole vectors of words. `out` may be `x`.
template <class Format>
INLAID_INLINE void encode_row(const float* x, int count, Word* out, float factor = 1,
                              int offset = 0) {
  for (int i = 0; i < count; i += Format::kPerWord * kLanes, out += kLanes) {
    Floats group[Format::kPerWord];
    for (int j = 0; j < Format::kPerWord; ++j) {
      group[j] = load(x + i + j * kLanes, count - i - j * kLanes) * factor;
    }
    store(out, Int8::plus(Format::encode(group), offset));
  }
}

}  // namespace inlaid::INLAID_ISA
