// Quantizes one head of a finished sequence, from a bf16 cache into a compact one, in int8.
//
// Keys lose their mean, which no softmax notices, and get a scale each. Values lose theirs too,
// which is added to the result, and get a scale for each channel and chunk.
//
// On x86 without VNNI, both of attention's products keep short sums, as in runs.h. One takes every
// other pair of a head's channels, or the same two tokens of each page of a chunk.
#pragma once

#include "kernels/cache.h"
#include "kernels/functions.h"

namespace inlaid::INLAID_ISA {

template <class Format>
concept Compact = __is_same(Format, Int8);

// Softmax weights are signed bytes around this, unless sums are short. Offsets undo that.
constexpr int kMiddleWeight = 128;

// The greatest lengths that a short sum meets, once rounded: of queries or softmax weights, and of
// keys or values.
constexpr int kShortInputs = 170, kShortStored = 192;
static_assert(kShortInputs * kShortStored < 1 << 15);

// What rounding can add to the length of a run of 16 tokens, and of half a head.
constexpr int kRunSlack = 2;
static_assert(2 * kKeyChunk / kPageTokens == 4 * kRunSlack * kRunSlack);
inline float head_slack(int size) { return __builtin_sqrtf(2 * ceil_div(size, 4)) / 2; }

INLAID_INLINE float query_unit(const float* q, int size) {
  Floats peaks{}, squares{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats x = load(q + i, size - i);
    peaks = max(peaks, abs(x));
    squares = fma(x, x, squares);
  }
  const float by_peak = max_of(peaks) / Int8::kInputs.peak + 1e-18f;
  if (!HasShortSums<Int8>) return by_peak;
  const auto is_even = (lane_numbers() & 2) == 0;
  const float even = sum_of(is_even ? squares : Floats{}),
              odd = sum_of(is_even ? Floats{} : squares);
  const float by_length =
      __builtin_sqrtf(even > odd ? even : odd) / (kShortInputs - head_slack(size));
  return by_peak > by_length ? by_peak : by_length;
}

// `squares` is the greatest sum of squares that a short sum will meet.
INLAID_INLINE Floats stored_unit(Floats peak, Floats squares, float slack) {
  const Floats by_peak = peak / 127;
  return (HasShortSums<Int8> ? max(by_peak, sqrt(squares) / (kShortStored - slack)) : by_peak) +
         1e-18f;
}

// What the sums over a vector of keys start from, to cancel the queries' offset.
template <class Format>
INLAID_INLINE Words key_offsets(const Word* keys, int steps) {
  const auto total = [&]<class Sums>() {
    typename Sums::Sum sum{};
    const Words offsets = splat(Format::kInputs.offset * Format::kOnes);
    for (int step = 0; step < steps; ++step) {
      sum = Sums::dot(sum, offsets, load<Words>(keys + step * kPageTokens));
    }
    return Words(-sum);
  };
  if constexpr (HasShortSums<Format>) {
    return total.template operator()<typename Format::Short>();
  } else {
    return total.template operator()<Format>();
  }
}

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
    Floats peak{}, squares[2] = {};
    for (int d = 0; d < channels; d += 4) {
      for (int pair = 0; pair < 2; ++pair) {
        const Floats a = centered(d + 2 * pair), b = centered(d + 2 * pair + 1);
        peak = max(peak, Int8::reach(a, b));
        squares[pair] = fma(a, a, fma(b, b, squares[pair]));
      }
    }
    const Floats unit = stored_unit(peak, max(squares[0], squares[1]), head_slack(channels));
    const Floats factor = 1 / unit;

    Word* keys = keys_at(to, block.pages[first / kPageTokens], head) + first % kPageTokens;
    for (int step = 0; step < to.key_steps; ++step) {
      Floats four[4];
      for (int j = 0; j < 4; ++j) four[j] = centered(4 * step + j) * factor;
      store(keys + step * kPageTokens, Int8::stack(four));
    }
    store(keys + units_offset(to), unit);
    store(keys + units_offset(to) + kPageTokens, key_offsets<Int8>(keys, to.key_steps));
  }
}

inline void compact_values(const Cache& from, const Cache& to, const Block& block, int head) {
  const int width = to.value_width;
  for (int c = 0; c < width; c += kLanes) {
    const auto row = [&](int token, ValueRow name) {
      return keys_at(to, block.pages[token / kPageTokens], head) + value_row_offset(to, name) + c;
    };
    Floats mean{}, sum{};
    const auto value = [&](int token) {
      if (token >= block.length) return Floats{};
      const Word* values = values_at(from, block.pages[token / kPageTokens], head) + c;
      return Bf16::half(load<Words>(values + token % kPageTokens / 2 * width), token % 2) - mean;
    };
    for (int token = 0; token < block.length; ++token) sum += value(token);
    mean = sum / float(block.length);
    store(row(0, kMeans), mean);

    for (int first = 0; first < block.length; first += kKeyChunk) {
      const int end = min(first + kKeyChunk, round_up(block.length, kPageTokens));
      Floats peak{}, longest{};
      for (int slot = 0; slot < kPageTokens; slot += 2) {
        Floats squares{};
        for (int token = first + slot; token < end; token += kPageTokens) {
          const Floats a = value(token), b = value(token + 1);
          peak = max(peak, max(abs(a), abs(b)));
          squares = fma(a, a, fma(b, b, squares));
        }
        longest = max(longest, squares);
      }
      const Floats unit = stored_unit(peak, longest, kRunSlack), factor = 1 / unit;
      Ints total{};
      for (int token = first; token < end; token += 4) {
        Floats four[4];
        for (int j = 0; j < 4; ++j) four[j] = value(token + j) * factor;
        const Words word = Int8::stack(four);
        Word* values = values_at(to, block.pages[token / kPageTokens], head) + c;
        store(values + token % kPageTokens / 4 * width, word);
        total = Int8::dot(total, splat(Int8::kOnes), word);
      }
      store(row(first, kUnits), unit);
      store(row(first, kOffsets), total * (kMiddleWeight - Int8::kInputs.offset));
    }
  }
}

inline void compact(const Cache& from, const Cache& to, const Block& block, int head, float* line) {
  compact_keys(from, to, block, head, line);
  compact_values(from, to, block, head);
}

}  // namespace inlaid::INLAID_ISA
