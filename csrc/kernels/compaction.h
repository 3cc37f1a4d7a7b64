// Quantizes one head of a finished sequence, from a bf16 cache into an int8 one.
//
// Keys lose their mean, which no softmax notices, and get a scale each. Values lose theirs too,
// which is added to the result, and get a scale for each channel.
#pragma once

#include "kernels/cache.h"

namespace inlaid::INLAID_ISA {

INLAID_INLINE Floats int8_unit(Floats peak) { return (peak + 1e-30f) / 127; }

// `mean` is scratch for a head's channels, padded to four.
inline void compact_keys(const Cache& from, const Cache& to, const Block& block, int head,
                         float* mean) {
  // One channel of a vector of keys. What lies past the end of either is `padding`.
  const auto channel = [&](int first, int d, float padding) {
    if (d >= from.head_dim) return splat(padding);
    const Word* keys = keys_at(from, block.pages[first / kPageTokens], head) + first % kPageTokens;
    const Floats x = Bf16::half(load<Words>(keys + d / 2 * kPageTokens), d % 2);
    return lane_numbers() < block.length - first ? x : splat(padding);
  };
  const int channels = 4 * to.key_steps;
  for (int d = 0; d < channels; ++d) {
    Floats sum{};
    for (int first = 0; first < block.length; first += kLanes) sum += channel(first, d, 0);
    mean[d] = sum_of(sum) / block.length;
  }
  for (int first = 0; first < round_up(block.length, kPageTokens); first += kLanes) {
    const auto centered = [&](int d) { return channel(first, d, mean[d]) - mean[d]; };
    Floats peak{};
    for (int d = 0; d < channels; d += 2) {
      peak = max(peak, Int8::reach(centered(d), centered(d + 1)));
    }
    const Floats unit = int8_unit(peak), factor = 1 / unit;

    Word* keys = keys_at(to, block.pages[first / kPageTokens], head) + first % kPageTokens;
    Ints total{};
    for (int step = 0; step < to.key_steps; ++step) {
      Floats four[4];
      for (int j = 0; j < 4; ++j) four[j] = centered(4 * step + j) * factor;
      const Words word = Int8::stack(four);
      store(keys + step * kPageTokens, word);
      total = Int8::dot(total, splat(Int8::kOnes), word);
    }
    store(keys + key_units_offset(to), unit);
    store(keys + key_units_offset(to) + kPageTokens, total * -Int8::kInputs.offset);
  }
}

inline void compact_values(const Cache& from, const Cache& to, const Block& block, int head) {
  const int width = to.value_width;
  for (int c = 0; c < width; c += kLanes) {
    Floats mean{}, sum{}, peak{};
    const auto value = [&](int token) {
      if (token >= block.length) return Floats{};
      const Word* values = values_at(from, block.pages[token / kPageTokens], head) + c;
      return Bf16::half(load<Words>(values + token % kPageTokens / 2 * width), token % 2) - mean;
    };
    for (int token = 0; token < block.length; ++token) sum += value(token);
    mean = sum / float(block.length);
    for (int token = 0; token < block.length; token += 2) {
      peak = max(peak, Int8::reach(value(token), value(token + 1)));
    }
    const Floats unit = int8_unit(peak), factor = 1 / unit;
    store(value_row(to, block.pages[0], head, kUnits) + c, unit);
    store(value_row(to, block.pages[0], head, kMeans) + c, mean);

    for (int first = 0; first < block.length; first += kKeyChunk) {
      const int end = min(first + kKeyChunk, round_up(block.length, kPageTokens));
      Ints total{};
      for (int token = first; token < end; token += 4) {
        Floats four[4];
        for (int j = 0; j < 4; ++j) four[j] = value(token + j) * factor;
        const Words word = Int8::stack(four);
        Word* values = values_at(to, block.pages[token / kPageTokens], head) + c;
        store(values + token % kPageTokens / 4 * width, word);
        total = Int8::dot(total, splat(Int8::kOnes), word);
      }
      store(value_row(to, block.pages[first / kPageTokens], head, kOffsets) + c,
            total * (kMiddleWeight - Int8::kInputs.offset));
    }
  }
}

inline void compact(const Cache& from, const Cache& to, const Block& block, int head, float* line) {
  compact_keys(from, to, block, head, line);
  compact_values(from, to, block, head);
}

}  // namespace inlaid::INLAID_ISA
