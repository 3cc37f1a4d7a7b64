// A short causal convolution over each channel, whose past lies in the pages of the cache.
#pragma once

#include "kernels/simd.h"

namespace inlaid::INLAID_ISA {

inline float* remembered(const Convolution& op, const Block& block, int index) {
  const ptrdiff_t page = block.pages[index / kPageTokens];
  return op.state[page * (op.taps - 1) + index % (op.taps - 1)];
}

inline void convolve(const Convolution& op, const Block& block) {
  for (int token = 0; token < block.tokens; ++token) {
    const int row = block.row + token, index = block.index + token;
    const int reach = min(op.taps, index + 1);
    const float* past[kMaxTaps];
    for (int back = 0; back < reach; ++back) {
      past[back] =
          index - back >= block.start ? op.x[row - back] : remembered(op, block, index - back);
    }
    for (int c = 0; c < op.width; c += kLanes) {
      const int left = op.width - c;
      Floats y = load(op.x[row] + c, left);
      for (int back = 0; back < reach; ++back) {
        y = fma(load(op.weights[op.taps - 1 - back] + c, left), load(past[back] + c, left), y);
      }
      store(op.out[row] + c, op.residual.data ? y + load(op.residual[row] + c, left) : y, left);
    }
  }
}

inline void remember(const Convolution& op, const Block& block) {
  for (int token = 0; token < block.tokens; ++token) {
    const int index = block.index + token;
    if (min(round_up(index + 1, kPageTokens), block.length) - index >= op.taps) continue;
    __builtin_memcpy(remembered(op, block, index), op.x[block.row + token],
                     op.width * sizeof(float));
  }
}

}  // namespace inlaid::INLAID_ISA
