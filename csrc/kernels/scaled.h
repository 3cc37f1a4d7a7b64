// The formats of a cache whose keys and values are integers, with a scale (a unit) for each token
// and head. A token's bits depend on that token alone. Both formats are multiplied with queries and
// softmax weights in int16, which most x86 processors do faster than fp32.
#pragma once

#include "kernels/rows.h"

namespace inlaid::INLAID_ISA {

// int8 that is widened as it is read. A word's first two numbers are the low bytes of its halves.
struct WidenedInt8 {
  using Input = Int16;
  using Sum = Ints;
  static constexpr int kPerWord = 4, kPeak = 127, kValuePeak = kPeak;
  static constexpr int kShifts[] = {0, 16, 8, 24};

  INLAID_INLINE static Words encode(const Floats* x) {
    const Words bytes = Int8::encode(x);
    return (bytes & 0xFF0000FFu) | (bytes >> 8 & 0xFF00u) | (bytes << 8 & 0xFF0000u);
  }

  INLAID_INLINE static Words half(Words x, bool upper) {
    using Shorts = int16_t __attribute__((vector_size(sizeof x)));
    using Halves = uint16_t __attribute__((vector_size(sizeof x)));
    return Words(Shorts(upper ? Halves(x) : Halves(x) << 8) >> 8);
  }
};

template <class Format>
concept Scaled = requires { Format::kShifts; };

// In int8, keys and values are rotated, which spreads their outlier channels. Queries are rotated
// to match, and results are turned back.
template <class Format>
concept Turned = __is_same(Format, WidenedInt8);

// Multiplies by Hadamard matrices, the largest that fit in turn. Doing so twice changes nothing.
inline void turn_head(float* x, int size) {
  for (int block = kRotationBlock; size; x += block, size -= block) {
    while (block > size) block /= 2;
    float turned[kRotationBlock];
    rotate(x, block, turned);
    const float factor = 1 / __builtin_sqrtf(block);
    for (int i = 0; i < block; i += kLanes) store(x + i, load(turned + i) * factor, block - i);
  }
}

}  // namespace inlaid::INLAID_ISA
