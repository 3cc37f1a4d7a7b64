// Writing to the paged cache, fused with the per-head norms and the rotary embedding.
#pragma once

#include "kernels/scaled.h"

namespace inlaid::INLAID_ISA {

inline Word* keys_at(const Cache& cache, ptrdiff_t page, int head) {
  return cache.data + (page * cache.heads + head) * cache.head_words;
}

// Words from the start of a head's page to its values.
inline int values_offset(const Cache& cache) { return cache.key_steps * kPageTokens; }

inline Word* values_at(const Cache& cache, ptrdiff_t page, int head) {
  return keys_at(cache, page, head) + values_offset(cache);
}

// Words from an integer key to its unit. Another number lies kPageTokens further on: in a compact
// cache the key's offset, and otherwise its value's unit.
inline int units_offset(const Cache& cache) {
  return values_offset(cache) + kPageTokens / per_word(cache.format) * cache.value_width;
}

// A compact cache's numbers for each channel of the values. Means are in a sequence's first page,
// units and offsets in each chunk's.
enum ValueRow { kUnits, kMeans, kOffsets };

inline int value_row_offset(const Cache& cache, ValueRow row) {
  return units_offset(cache) + 2 * kPageTokens + row * cache.value_width;
}

// Normalises one head in place, then turns the pairs (i, i + head_dim / 2).
inline void position_head(const CacheWrite& op, int row, const Norm& norm, float* x) {
  if (norm.weight) normalize(x, op.cache.head_dim, norm, x);
  if (!op.cos.data) return;
  const int half = op.cache.head_dim / 2;
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const Floats a = load(x + i, left), b = load(x + half + i, left);
    const Floats cos = load(op.cos[row] + i, left), sin = load(op.sin[row] + i, left);
    store(x + i, a * cos - b * sin, left);
    store(x + half + i, b * cos + a * sin, left);
  }
}

// Turns a key or a value into its multiples of a unit, which is left in `unit`.
template <Scaled Format>
INLAID_INLINE void rescale(float* x, int size, int peak, Word* unit) {
  if (Turned<Format>) turn_head(x, size);
  const float found = unit_of(x, size, peak), factor = 1 / found;
  for (int i = 0; i < size; i += kLanes) store(x + i, load(x + i, size - i) * factor);
  store(unit, found);
}

// Writes one token's part of the words that it shares with its neighbours.
template <class Format>
INLAID_INLINE void write_values(Word* words, int place, Floats values) {
  if constexpr (Scaled<Format>) {
    const int shift = Format::kShifts[place];
    const Word own = ((1u << 32 / Format::kPerWord) - 1) << shift;
    store(words, (load<Words>(words) & ~own) | (Words(nearest_ints(values)) << shift & own));
  } else if constexpr (Format::kPerWord == 1) {
    store(words, values);
  } else if (place == 0) {
    // Clears the odd slot too: a NaN left by the page's last owner would survive a zero weight.
    store(words, Bf16::round(values) >> 16);
  } else {
    store(words, (load<Words>(words) & ~Bf16::kUpper) | (Bf16::round(values) & Bf16::kUpper));
  }
}

template <class Format>
void write_cache_as(const CacheWrite& op, const Block& block, int head, float* line) {
  const Cache& cache = op.cache;
  const int dim = cache.head_dim;
  Word* words = reinterpret_cast<Word*>(line);
  for (int token = 0; token < block.tokens; ++token) {
    const int row = block.row + token, index = block.index + token;
    const int page = block.pages[index / kPageTokens], slot = index % kPageTokens;
    if (constexpr int kLead = 4; token + kLead < block.tokens) {
      prefetch(op.k[row + kLead] + head * dim, dim);
      prefetch(op.v[row + kLead] + head * dim, dim);
    }
    if (token == 0 || slot == 0) {
      for (int step = 0; step < cache.key_steps; ++step)
        prefetch(keys_at(cache, page, head) + slot + step * kPageTokens, 1);
    }
    for (int g = 0; op.q.data && g < op.group; ++g) {
      position_head(op, row, op.q_norm, op.q[row] + (head * op.group + g) * dim);
    }

    Word* keys = keys_at(cache, page, head) + slot;
    __builtin_memcpy(line, op.k[row] + head * dim, dim * sizeof(float));
    position_head(op, row, op.k_norm, line);
    if constexpr (Scaled<Format>)
      rescale<Format>(line, dim, Format::kPeak, keys + units_offset(cache));
    encode_row<Format>(line, dim, words);
    for (int step = 0; step < cache.key_steps; ++step) keys[step * kPageTokens] = words[step];

    const float* v = op.v[row] + head * dim;
    if constexpr (Scaled<Format>) {
      __builtin_memcpy(line, v, dim * sizeof(float));
      rescale<Format>(line, dim, Format::kValuePeak, keys + units_offset(cache) + kPageTokens);
      v = line;
    }
    Word* values = values_at(cache, page, head) + slot / Format::kPerWord * cache.value_width;
    for (int i = 0; i < dim; i += kLanes) {
      write_values<Format>(values + i, slot % Format::kPerWord, load(v + i, dim - i));
    }
  }
}

inline void write_cache(const CacheWrite& op, const Block& block, int head, float* line) {
  constexpr decltype(&write_cache_as<Fp32>) kBodies[] = {write_cache_as<Fp32>, write_cache_as<Bf16>,
                                                         write_cache_as<Int16>,
                                                         write_cache_as<WidenedInt8>};
  kBodies[int(op.cache.format)](op, block, head, line);
}

}  // namespace inlaid::INLAID_ISA
