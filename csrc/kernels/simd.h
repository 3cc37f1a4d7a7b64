// One vector register of the instruction set being compiled. With the dot products in formats.h,
// this is all the code that differs between instruction sets.
#pragma once

#include "kernels.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#else
// GCC 12 mistakes the deliberately undefined vectors in its own header for bugs.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define INLAID_INLINE [[gnu::always_inline]] inline

namespace inlaid::INLAID_ISA {

// A tile of kTileRows x kTileVectors sums fills the registers that its operands leave.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileRows = 6, kTileVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 5, kTileVectors = 2;
#elif defined(__ARM_FEATURE_MATMUL_INT8)
constexpr int kLanes = 4, kTileRows = 6, kTileVectors = 4;  // Its int8 rows come in pairs.
#else
constexpr int kLanes = 4, kTileRows = 5, kTileVectors = 4;
#endif
constexpr int kPanelWidth = kLanes * kTileVectors;
static_assert(kTileRows <= kMaxTileRows && kPanelWidth <= kMaxPanelWidth);
constexpr int kStreamAhead = 1024;  // Words by which prefetching leads a stream of weights.

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = Word __attribute__((vector_size(4 * kLanes)));

INLAID_INLINE int min(int a, int b) { return a < b ? a : b; }
INLAID_INLINE int max(int a, int b) { return a > b ? a : b; }

INLAID_INLINE Floats splat(float x) { return x - Floats{}; }
INLAID_INLINE Words splat(Word x) { return x + Words{}; }

template <class Vector = Floats>
INLAID_INLINE Vector load(const void* from) {
  Vector v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class Vector>
INLAID_INLINE void store(void* to, Vector v) {
  __builtin_memcpy(to, &v, sizeof v);
}

// For ragged ends: `count` floats remain, which may be more than a vector. Missing lanes are zero.
INLAID_INLINE Floats load(const float* from, int count) {
  if (count >= kLanes) [[likely]]
    return load(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1 << max(count, 0)) - 1, from);
#else
  Floats v{};
  for (int i = 0; i < count; ++i) v[i] = from[i];
  return v;
#endif
}

INLAID_INLINE void store(float* to, Floats v, int count) {
  if (count >= kLanes) [[likely]]
    return store(to, v);
  for (int i = 0; i < count; ++i) to[i] = v[i];
}

// Starts to bring `count` words into the cache. Fetching never faults, wherever they lie.
INLAID_INLINE void prefetch(const void* from, int count) {
  for (int i = 0; i < count; i += 16) __builtin_prefetch(static_cast<const Word*>(from) + i);
}

INLAID_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

// The helpers whose names do not say it all:
//   exchange<D>    swaps each lane with the one whose number differs in bit D;
//   to_bytes       rounds four vectors to the nearest int8, saturating, in order;
//   upper_halves   joins the upper 16 bits of each lane of two vectors, in order;
//   true_lanes     has bit i set if lane i of a comparison is true;
//   lookup         reads a table of 16 floats by the low 4 bits of each lane;
//   lookup_bytes   reads a table of 16 bytes by each byte;
//   scale_bytes    gives each int8 times its lane's scale / 128, rounding halves up.
#if defined(__AVX512F__)

INLAID_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLAID_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLAID_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }

template <int D>
INLAID_INLINE Floats exchange(Floats v) {
  if constexpr (D < 4) return _mm512_permute_ps(v, D == 1 ? 0xB1 : 0x4E);
  return _mm512_shuffle_f32x4(v, v, D == 4 ? 0xB1 : 0x4E);
}

INLAID_INLINE Words to_bytes(Floats a, Floats b, Floats c, Floats d) {
  const auto bytes =
      _mm512_packs_epi16(_mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b)),
                         _mm512_packs_epi32(_mm512_cvtps_epi32(c), _mm512_cvtps_epi32(d)));
  const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return Words(_mm512_permutexvar_epi32(__m512i(order), bytes));
}

INLAID_INLINE Words upper_halves(Words a, Words b) {
  const auto halves = _mm512_packus_epi32(__m512i(a >> 16), __m512i(b >> 16));
  return Words(_mm512_permutexvar_epi64(__m512i{0, 2, 4, 6, 1, 3, 5, 7}, halves));
}

INLAID_INLINE Ints nearest_ints(Floats x) { return Ints(_mm512_cvtps_epi32(x)); }
INLAID_INLINE Word true_lanes(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)); }

INLAID_INLINE Floats lookup(const float* table, Words index) {
  return _mm512_permutexvar_ps(__m512i(index), load(table));
}

INLAID_INLINE Words lookup_bytes(const int8_t* table, Words index) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(index)));
}

INLAID_INLINE Words scale_bytes(Words bytes, Ints scales) {
  const auto x = __m512i(bytes), pairs = __m512i((Words(scales) & 0xFFFFu) | Words(scales) << 16);
  return Words(_mm512_packs_epi16(
      _mm512_mulhrs_epi16(_mm512_unpacklo_epi8(__m512i{}, x), _mm512_unpacklo_epi32(pairs, pairs)),
      _mm512_mulhrs_epi16(_mm512_unpackhi_epi8(__m512i{}, x),
                          _mm512_unpackhi_epi32(pairs, pairs))));
}

#elif defined(__AVX2__)

INLAID_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLAID_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLAID_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }

template <int D>
INLAID_INLINE Floats exchange(Floats v) {
  if constexpr (D < 4) return _mm256_permute_ps(v, D == 1 ? 0xB1 : 0x4E);
  return _mm256_permute2f128_ps(v, v, 1);
}

INLAID_INLINE Words to_bytes(Floats a, Floats b, Floats c, Floats d) {
  const auto bytes =
      _mm256_packs_epi16(_mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b)),
                         _mm256_packs_epi32(_mm256_cvtps_epi32(c), _mm256_cvtps_epi32(d)));
  return Words(_mm256_permutevar8x32_epi32(bytes, __m256i(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
}

INLAID_INLINE Words upper_halves(Words a, Words b) {
  const auto halves = _mm256_packus_epi32(__m256i(a >> 16), __m256i(b >> 16));
  return Words(_mm256_permute4x64_epi64(halves, 0xD8));
}

INLAID_INLINE Ints nearest_ints(Floats x) { return Ints(_mm256_cvtps_epi32(x)); }
INLAID_INLINE Word true_lanes(Ints mask) { return _mm256_movemask_ps(Floats(mask)); }

INLAID_INLINE Floats lookup(const float* table, Words index) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(table), __m256i(index)),
                          _mm256_permutevar8x32_ps(load(table + 8), __m256i(index)),
                          Floats(index << 28));
}

INLAID_INLINE Words lookup_bytes(const int8_t* table, Words index) {
  const auto both = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return Words(_mm256_shuffle_epi8(both, __m256i(index)));
}

INLAID_INLINE Words scale_bytes(Words bytes, Ints scales) {
  const auto x = __m256i(bytes), pairs = __m256i((Words(scales) & 0xFFFFu) | Words(scales) << 16);
  return Words(_mm256_packs_epi16(
      _mm256_mulhrs_epi16(_mm256_unpacklo_epi8(__m256i{}, x), _mm256_unpacklo_epi32(pairs, pairs)),
      _mm256_mulhrs_epi16(_mm256_unpackhi_epi8(__m256i{}, x),
                          _mm256_unpackhi_epi32(pairs, pairs))));
}

#else

INLAID_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLAID_INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLAID_INLINE Floats min(Floats a, Floats b) { return vminq_f32(a, b); }

template <int D>
INLAID_INLINE Floats exchange(Floats v) {
  return D == 1 ? vrev64q_f32(v) : vextq_f32(v, v, 2);
}

INLAID_INLINE Words to_bytes(Floats a, Floats b, Floats c, Floats d) {
  const auto shorts = [](Floats x, Floats y) {
    return vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(x)), vcvtnq_s32_f32(y));
  };
  return Words(vqmovn_high_s16(vqmovn_s16(shorts(a, b)), shorts(c, d)));
}

INLAID_INLINE Words upper_halves(Words a, Words b) {
  return Words(vuzp2q_u16(uint16x8_t(a), uint16x8_t(b)));
}

INLAID_INLINE Ints nearest_ints(Floats x) { return vcvtnq_s32_f32(x); }
INLAID_INLINE Word true_lanes(Ints mask) { return vaddvq_u32(Words(mask) & Words{1, 2, 4, 8}); }

INLAID_INLINE Floats lookup(const float* table, Words index) {
  const auto bytes = uint8x16_t((index & 15u) * 0x04040404u + 0x03020100u);
  return Floats(vqtbl4q_u8(load<uint8x16x4_t>(table), bytes));
}

INLAID_INLINE Words lookup_bytes(const int8_t* table, Words index) {
  return Words(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(index)));
}

INLAID_INLINE Words scale_bytes(Words bytes, Ints scales) {
  const auto x = int8x16_t(bytes), y = int8x16_t((Words(scales) & 0xFFu) * 0x01010101u);
  const auto low = vrshrn_n_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), 7);
  return Words(vrshrn_high_n_s16(low, vmull_high_s8(x, y), 7));
}

#endif

INLAID_INLINE Floats abs(Floats v) { return Floats(Words(v) & 0x7FFFFFFFu); }

template <int D = kLanes / 2>
INLAID_INLINE float sum_of(Floats v) {
  if constexpr (D == 0) {
    return v[0];
  } else {
    return sum_of<D / 2>(v + exchange<D>(v));
  }
}

template <int D = kLanes / 2>
INLAID_INLINE float max_of(Floats v) {
  if constexpr (D == 0) {
    return v[0];
  } else {
    return max_of<D / 2>(max(v, exchange<D>(v)));
  }
}

}  // namespace inlaid::INLAID_ISA
