// The gated delta rule: linear attention whose past is one matrix for each head.
//
// Tokens are taken one by one, in prefill as in decode, so the bits are the same in any chunking.
// A head's columns do not depend on each other. They go in strips that stay in the L1 cache.
#pragma once

#include "kernels/functions.h"
#include "kernels/rows.h"

namespace inlaid::INLAID_ISA {

constexpr int kStripVectors = 4, kStripWidth = kStripVectors * kLanes;
static_assert(kMaxStripWidth % kStripWidth == 0);

// The input `back` tokens before a row's own. Null before the start of its sequence.
inline const float* earlier_input(const DeltaRule& op, int row, int back) {
  for (; back && op.slots[row][0] == kContinued; --back) --row;
  if (!back) return op.x[row];
  const int64_t slot = op.slots[row][0];
  if (slot == kFresh) return nullptr;
  return op.state[slot] + op.matrix_floats() + (op.taps - 1 - back) * op.channels();
}

inline void to_length(float* x, int size, float length) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats v = load(x + i, size - i);
    squares = fma(v, v, squares);
  }
  const float factor = length / __builtin_sqrtf(sum_of(squares) + 1e-6f);
  for (int i = 0; i < size; i += kLanes) store(x + i, load(x + i, size - i) * factor, size - i);
}

inline void mix_inputs(const DeltaRule& op, int row) {
  const int channels = op.channels();
  const float* inputs[kMaxTaps];
  int reach = 0;
  while (reach < op.taps && (inputs[reach] = earlier_input(op, row, reach))) ++reach;

  float* mixed = op.mixed[row];
  for (int c = 0; c < channels; c += kLanes) {
    const int left = channels - c;
    Floats y{};
    for (int back = 0; back < reach; ++back) {
      y = fma(load(op.filters[op.taps - 1 - back] + c, left), load(inputs[back] + c, left), y);
    }
    store(mixed + c, activate<Activation::silu>(y), left);
  }
  for (int head = 0; head < 2 * op.key_heads; ++head) {
    const float length = head < op.key_heads ? 1 / __builtin_sqrtf(float(op.key_size)) : 1;
    to_length(mixed + head * op.key_size, op.key_size, length);
  }
  for (int head = 0; head < op.value_heads; ++head) {
    const float a = op.gates[row][head], b = op.gates[row][op.value_heads + head];
    const float softplus = a > 20 ? a : __builtin_log1pf(__builtin_expf(a));
    mixed[channels + head] = __builtin_expf(-op.rates[head] * softplus);
    mixed[channels + op.value_heads + head] = 1 / (1 + __builtin_expf(-b));
  }
}

// One token's step on a strip, [key_size][kStripWidth]. `to` may be `from`.
INLAID_INLINE void update_strip(const DeltaRule& op, int row, int head, int column,
                                const float* from, float* to) {
  const int size = op.key_size, left = op.value_size - column;
  const float* mixed = op.mixed[row];
  const float* q = mixed + head / (op.value_heads / op.key_heads) * size;
  const float* k = q + op.key_heads * size;
  const float* v = mixed + 2 * op.key_heads * size + head * op.value_size + column;
  const float decay = mixed[op.channels() + head];
  const float beta = mixed[op.channels() + op.value_heads + head];

  // Even and odd keys have their own sums, so that a product need not wait for the last.
  Floats recalled[2][kStripVectors] = {}, delta[kStripVectors], out[kStripVectors] = {};
  const auto recall = [&](int i, Floats(&sums)[kStripVectors]) {
    for (int j = 0; j < kStripVectors; ++j) {
      sums[j] = fma(splat(k[i]), load(from + i * kStripWidth + j * kLanes), sums[j]);
    }
  };
  for (int i = 0; i + 1 < size; i += 2) {
    recall(i, recalled[0]);
    recall(i + 1, recalled[1]);
  }
  if (size % 2) recall(size - 1, recalled[0]);
  for (int j = 0; j < kStripVectors; ++j) {
    const Floats value = load(v + j * kLanes, left - j * kLanes);
    delta[j] = beta * (value - decay * (recalled[0][j] + recalled[1][j]));
  }
  for (int i = 0; i < size; ++i) {
    const Floats key = splat(k[i]), query = splat(q[i]);
    for (int j = 0; j < kStripVectors; ++j) {
      const int at = i * kStripWidth + j * kLanes;
      const Floats s = fma(key, delta[j], decay * load(from + at));
      store(to + at, s);
      out[j] = fma(query, s, out[j]);
    }
  }
  for (int j = 0; j < kStripVectors; ++j) {
    store(op.out[row] + head * op.value_size + column + j * kLanes, out[j], left - j * kLanes);
  }
}

inline void recur(const DeltaRule& op, int first, int end, int head, float* strip) {
  const int size = op.value_size;
  for (int column = 0; column < size; column += kStripWidth) {
    const auto in_slot = [&](int64_t slot) {
      const ptrdiff_t offset = (head * round_up(size, kMaxStripWidth) + column) * op.key_size;
      return slot < 0 ? strip : op.state[slot] + offset;
    };
    float* from = in_slot(op.slots[first][0]);
    if (from == strip) __builtin_memset(strip, 0, op.key_size * kStripWidth * sizeof(float));
    for (int row = first; row < end; ++row) {
      float* to = in_slot(op.slots[row][1]);
      update_strip(op, row, head, column, from, to);
      from = to;
    }
  }
  for (int row = first; row < end; ++row) {
    float* out = op.out[row] + head * size;
    const float* z = op.x[row] + op.channels() + head * size;
    normalize(out, size, op.norm, out);
    for (int i = 0; i < size; i += kLanes) {
      const int left = size - i;
      store(out + i, load(out + i, left) * activate<Activation::silu>(load(z + i, left)), left);
    }
  }
}

inline void save_inputs(const DeltaRule& op, int first, int end) {
  const size_t bytes = op.channels() * sizeof(float);
  for (int row = first; row < end; ++row) {
    if (op.slots[row][1] < 0) continue;
    float* to = op.state[op.slots[row][1]] + op.matrix_floats();
    for (int back = op.taps - 2; back >= 0; --back, to += op.channels()) {
      const float* input = earlier_input(op, row, back);
      input ? __builtin_memcpy(to, input, bytes) : __builtin_memset(to, 0, bytes);
    }
  }
}

}  // namespace inlaid::INLAID_ISA
