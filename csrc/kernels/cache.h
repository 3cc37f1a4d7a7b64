// Writing to the paged cache, fused with the per-head norms and the rotary embedding.
#pragma once

#include "kernels/rows.h"

namespace inlaid::INLAID_ISA {

inline Word* keys_at(const Cache& cache, ptrdiff_t page, int head) {
  return cache.data + (page * cache.heads + head) * cache.head_words;
}

inline Word* values_at(const Cache& cache, ptrdiff_t page, int head) {
  return keys_at(cache, page, head) + cache.key_steps * kPageTokens;
}

// An int8 cache's numbers for each channel of the values. Scales (units) and means are in a
// sequence's first page. Offsets, in each chunk's first page, undo the subtraction of kMiddleWeight
// from the attention weights.
enum ValueRow { kUnits, kMeans, kOffsets };
constexpr int kMiddleWeight = Int8::kInputs.offset ? Int8::kInputs.offset : 128;

inline Word* value_row(const Cache& cache, ptrdiff_t page, int head, ValueRow row) {
  return keys_at(cache, page, head) + cache.head_words - (kValueRows - row) * cache.value_width;
}

// Words from an int8 key to its scale. The key's offset lies kPageTokens further on.
inline int key_units_offset(const Cache& cache) {
  return cache.head_words - kValueRows * cache.value_width - 2 * kPageTokens;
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

    __builtin_memcpy(line, op.k[row] + head * dim, dim * sizeof(float));
    position_head(op, row, op.k_norm, line);
    encode_row<Format>(line, dim, words);
    Word* keys = keys_at(cache, page, head) + slot;
    for (int step = 0; step < cache.key_steps; ++step) keys[step * kPageTokens] = words[step];

    Word* values = values_at(cache, page, head) + slot / Format::kPerWord * cache.value_width;
    for (int i = 0; i < dim; i += kLanes) {
      const Floats v = load(op.v[row] + head * dim + i, dim - i);
      if constexpr (Format::kPerWord == 1) {
        store(values + i, v);
      } else if (slot % 2 == 0) {
        // Clears the odd slot too: a NaN left by the page's last owner would survive a zero weight.
        store(values + i, Bf16::round(v) >> 16);
      } else {
        const Words even = load<Words>(values + i) & ~Bf16::kUpper;
        store(values + i, even | (Bf16::round(v) & Bf16::kUpper));
      }
    }
  }
}

inline void write_cache(const CacheWrite& op, const Block& block, int head, float* line) {
  const bool halved = op.cache.precision == Precision::bf16;
  (halved ? write_cache_as<Bf16> : write_cache_as<Fp32>)(op, block, head, line);
}

}  // namespace inlaid::INLAID_ISA
