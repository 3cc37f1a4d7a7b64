// Flash attention over pages, for encoders, prefill and decode alike.
//
// Each chunk of keys gets a softmax of its own, and chunks are merged in order. Hidden keys add
// exact zeros. So a query's result is the same to the bit in any block, and whether one thread
// walks its chunks or several share them.
//
// Decoding waits on memory, so reading a chunk's keys fetches its values, and reading those fetches
// the next chunk's keys. Only a block's first tile of queries does so.
#pragma once

#include "kernels/cache.h"
#include "kernels/functions.h"
#include "kernels/tile.h"

namespace inlaid::INLAID_ISA {

constexpr float kHidden = -__builtin_inff();

struct KeyRange {
  int begin, end;
};

inline KeyRange visible_keys(const Attention& op, const Block& block, int token, int chunk) {
  const int end = op.causal ? block.index + token + 1 : block.length;
  const int begin = op.window ? end - op.window : 0;
  return {max(begin, chunk * kKeyChunk), min(end, (chunk + 1) * kKeyChunk)};
}

inline Softmax& softmax_of(float* partial, int width) {
  return *reinterpret_cast<Softmax*>(partial + width);
}

// The factor that turns the query's raw scores into base-2 exponents.
inline float& factor_of(float* partial, int width) { return partial[width + kPartialTail - 1]; }

inline void merge(float* into, float* from, int width) {
  Softmax& ours = softmax_of(into, width);
  const Softmax theirs = softmax_of(from, width);
  if (theirs.sum == 0) return;
  if (ours.sum == 0) {
    for (int i = 0; i < width; i += kLanes) store(into + i, load(from + i));
    ours = theirs;
    return;
  }
  const float top = ours.max > theirs.max ? ours.max : theirs.max;
  const Floats a = exp2(splat(ours.max - top)), b = exp2(splat(theirs.max - top));
  for (int i = 0; i < width; i += kLanes) {
    store(into + i, fma(load(into + i), a, load(from + i) * b));
  }
  ours = {top, ours.sum * a[0] + theirs.sum * b[0]};
}

constexpr unsigned kFetchedKeys = 4 * kPageTokens;

// Prefetches the four pages around `key`, but none past the key `end`, starting `offset` words into
// the head.
inline Abreast four_pages(const Cache& cache, const int* pages, int head, int key, int end,
                          int offset) {
  Abreast fetch;
  for (int i = 0; i < 4; ++i) {
    const int page = min(key / kFetchedKeys * 4 + i, (end - 1) / kPageTokens);
    fetch.from[i] = keys_at(cache, pages[page], head) + offset;
  }
  return fetch;
}

// Prefetches a sequence's first chunk of keys, which has no earlier chunk to do so.
INLAID_INLINE void fetch_keys(const Cache& cache, const int* pages, int head, KeyRange keys) {
  for (int word = 0; word < cache.key_steps * kPageTokens; word += 16) {
    for (int page = keys.begin / kPageTokens; page < ceil_div(keys.end, kPageTokens); ++page) {
      __builtin_prefetch(keys_at(cache, pages[page], head) + word, 0, 2);
    }
  }
}

// scores[r][key - keys.begin] = queries[r] . key, in whole panels.
template <class Format, int Height>
[[gnu::noinline]] void score_keys(const Cache& cache, const int* pages, int head, KeyRange keys,
                                  Rows<const Word> queries, bool fetches, float* scores) {
  for (int first = keys.begin; first < keys.end; first += kPanelWidth) {
    const Word* columns[kTileVectors];
    for (int c = 0; c < kTileVectors; ++c) {
      const unsigned key = first + c * kLanes < keys.end ? first + c * kLanes : first;
      const int page = pages[key / kPageTokens], slot = key % kPageTokens;
      columns[c] = keys_at(cache, page, head) + slot;
    }
    Tile<Format, Height, kTileVectors> tile;
    const Rows<float> out{scores + first - keys.begin, kKeyChunk};
    if constexpr (Format::kPerWord == 4) {
      const int units = key_units_offset(cache);
      tile.start([&](int c) { return load<Ints>(columns[c] + units + kPageTokens); });
      tile.accumulate(queries, columns, kPageTokens, cache.key_steps);
      tile.write(out, [&](int c) { return load(columns[c] + units); });
    } else {
      if (fetches) {
        const int offset = (kPageTokens + first % kFetchedKeys / 4) * cache.key_steps;
        tile.accumulate(queries, columns, kPageTokens, cache.key_steps,
                        four_pages(cache, pages, head, first, keys.end, offset));
      } else {
        tile.accumulate(queries, columns, kPageTokens, cache.key_steps);
      }
      tile.write(out);
    }
  }
}

// out[r] = the sum of weights[r][key - keys.begin] * value, for Width vectors from `column` on.
template <class Format, int Height, int Width>
[[gnu::noinline]] void weigh_values(const Cache& cache, const int* pages, int head, KeyRange keys,
                                    int fetch_end, const Word* weights, int column,
                                    Rows<float> out) {
  Tile<Format, Height, Width> tile;
  if constexpr (Format::kPerWord == 4) {
    const Word* offsets =
        value_row(cache, pages[keys.begin / kPageTokens], head, kOffsets) + column;
    tile.start([&](int c) { return load<Ints>(offsets + c * kLanes); });
  }
  for (int first = keys.begin; first < keys.end; first += kPageTokens) {
    const Word* values = values_at(cache, pages[first / kPageTokens], head) + column;
    const Word* columns[Width];
    for (int c = 0; c < Width; ++c) columns[c] = values + c * kLanes;
    const int steps = ceil_div(min(kPageTokens, keys.end - first), Format::kPerWord);
    const Rows<const Word> inputs{weights + (first - keys.begin) / Format::Input::kPerWord,
                                  kKeyChunk};
    if (const int later = first + kKeyChunk; Format::kPerWord < 4 && later < fetch_end) {
      const int offset =
          (column * kPageTokens + later % kFetchedKeys / 4 * Width * kLanes) / Format::kPerWord;
      tile.accumulate(inputs, columns, cache.value_width, steps,
                      four_pages(cache, pages, head, later, fetch_end, offset));
    } else {
      tile.accumulate(inputs, columns, cache.value_width, steps);
    }
  }
  if constexpr (Format::kPerWord == 4) {
    const Word* units = value_row(cache, pages[0], head, kUnits) + column;
    tile.write({out.data + column, out.stride}, [&](int c) { return load(units + c * kLanes); });
  } else {
    tile.write({out.data + column, out.stride});
  }
}

// Scores are padded with kHidden to a multiple of this.
template <class Format>
constexpr int kScoreUnit = Format::kPerWord * kLanes > kPageTokens ? 2 * kPageTokens : kPageTokens;

INLAID_INLINE float top_score(const float* scores, int count) {
  Floats even = splat(kHidden), odd = even;
  for (int i = 0; i < count; i += 2 * kLanes) {
    even = max(even, load(scores + i));
    odd = max(odd, load(scores + i + kLanes));
  }
  return max_of(max(even, odd));
}

// Turns `count` scores into weights, in place. `factor` takes a score to a power of two.
template <class Format>
INLAID_INLINE Softmax exponentiate(float* scores, int count, float factor, float top) {
  const Floats shift = splat(top == kHidden ? 0 : -top);
  Floats sum{};
  for (int i = 0; i < count; i += Format::kPerWord * kLanes) {
    Floats weights[Format::kPerWord];
    for (int j = 0; j < Format::kPerWord; ++j) {
      weights[j] = exp2(fma(load(scores + i + j * kLanes), splat(factor), shift));
      sum += weights[j];
    }
    store(scores + i / Format::kPerWord, Format::encode(weights));
  }
  return {top, sum_of(sum)};
}

// The chunk's best key gets nearly the largest byte. Many weights round to 0, so the sum is taken
// before rounding: what they lose then goes to the values' mean.
template <>
INLAID_INLINE Softmax exponentiate<Int8>(float* scores, int count, float factor, float top) {
  constexpr float kBits = kMiddleWeight == 128 ? 7.99f : 7.57f, kExponent = 0x1p23f;
  const Floats slope = splat(factor * kExponent), shift = splat((127 + kBits - top) * kExponent);
  Floats sum{};
  for (int i = 0; i < count; i += 4 * kLanes) {
    Floats weights[4];
    for (int j = 0; j < 4; ++j) {
      const Floats biased = fma(load(scores + i + j * kLanes), slope, shift);
      weights[j] = rough_exp2(biased, -kMiddleWeight);
    }
    sum += (weights[0] + weights[1]) + (weights[2] + weights[3]);
    store(scores + i / 4, Int8::plus(Int8::encode(weights), Int8::kInputs.offset));
  }
  return {top, sum_of(sum) + count * kMiddleWeight};
}

// Writes a query as words, and returns their scale.
template <class Format>
INLAID_INLINE float encode_query(const float* q, int size, Word* out) {
  if constexpr (Format::kPerWord == 4) {
    Floats peaks{};
    for (int i = 0; i < size; i += kLanes) peaks = max(peaks, abs(load(q + i, size - i)));
    const float peak = max_of(peaks) + 1e-20f;
    encode_row<Int8>(q, size, out, Int8::kInputs.peak / peak, Int8::kInputs.offset);
    return peak / Int8::kInputs.peak;
  }
  encode_row<Format>(q, size, out);
  return 1;
}

// Queries are numbered by token, then by head within the key head's group.
template <class Format>
void attend_as(const Attention& op, const Block& block, int head, int first_chunk, int end_chunk,
               float* partials, float* scratch) {
  using Input = typename Format::Input;
  const Cache& cache = op.cache;
  const int count = block.tokens * op.group, dim = cache.head_dim, width = cache.value_width;
  const Rows<float> state{partials, width + kPartialTail};
  const Rows<float> fresh{scratch, state.stride};
  const Rows<Word> queries{reinterpret_cast<Word*>(fresh[kTileRows]),
                           round_up(ceil_div(dim, Input::kPerWord), kLanes)};
  if (first_chunk == 0) fetch_keys(cache, block.pages, head, visible_keys(op, block, 0, 0));
  const auto place = [&](auto rows, int i) {
    return rows[block.row + i / op.group] + (head * op.group + i % op.group) * dim;
  };
  // A head's rows lie far apart, so those of the next tile are fetched while this one is computed.
  const auto begin_query = [&](int i) {
    if (i + kTileRows < count) prefetch(place(op.q, i + kTileRows), dim);
    const float gain = op.gain.data ? *op.gain[block.row + i / op.group] : 1;
    const float unit = encode_query<Input>(place(op.q, i), dim, queries[i]);
    factor_of(state[i], width) = unit * op.scale * gain * kLog2E;
    softmax_of(state[i], width) = {kHidden, 0};
  };
  for (int i = 0; i < min(kTileRows, count); ++i) prefetch(place(op.q, i), dim);

  alignas(64) float scores[kTileRows][kKeyChunk];
  static_assert(kKeyChunk % kPanelWidth == 0);
  for (int chunk = first_chunk; chunk < end_chunk; ++chunk) {
    for (int first = 0; first < count; first += kTileRows) {
      const int height = min(kTileRows, count - first);
      for (int i = first; chunk == first_chunk && i < first + height; ++i) begin_query(i);
      KeyRange keys{visible_keys(op, block, first / op.group, chunk).begin,
                    visible_keys(op, block, (first + height - 1) / op.group, chunk).end};
      if (keys.begin >= keys.end) continue;
      keys.begin -= keys.begin % kPageTokens;
      const int padded = round_up(keys.end - keys.begin, kScoreUnit<Input>);

      with_constant<kTileRows>(height, [&](auto kHeight) {
        score_keys<Format, kHeight>(cache, block.pages, head, keys,
                                    {queries[first], queries.stride}, first == 0, scores[0]);
      });
      // Row by row within each phase, so that the rows hide one another's latencies.
      float tops[kTileRows];
      for (int r = 0; r < height; ++r) {
        const int token = (first + r) / op.group;
        const KeyRange seen = visible_keys(op, block, token, chunk);
        float* row = scores[r];
        if (chunk + 1 == end_chunk) prefetch(place(op.out, first + r), dim);
        if (op.bias.data) {
          const int query_head = head * op.group + (first + r) % op.group;
          const float* bias = op.bias[block.row + token] + query_head * op.extent;
          const int own = block.index + token;
          for (int key = max(seen.begin, own - op.extent + 1); key < seen.end; ++key) {
            row[key - keys.begin] += bias[own - key] / op.scale;
          }
        }
        for (int i = 0; i < min(seen.begin - keys.begin, padded); ++i) row[i] = kHidden;
        for (int i = max(seen.end - keys.begin, 0); i < padded; ++i) row[i] = kHidden;
        tops[r] = top_score(row, padded);
      }
      for (int r = 0; r < height; ++r) {
        const float factor = factor_of(state[first + r], width);
        softmax_of(fresh[r], width) =
            exponentiate<Input>(scores[r], padded, factor, tops[r] * factor);
      }
      for (int done = 0, vectors = width / kLanes; done < vectors;) {
        const int span = ceil_div(vectors - done, ceil_div(vectors - done, kTileVectors));
        with_constant<kTileRows>(height, [&](auto kHeight) {
          with_constant<kTileVectors>(span, [&](auto kWidth) {
            weigh_values<Format, decltype(kHeight){}, kWidth>(
                cache, block.pages, head, keys, first ? 0 : block.length,
                reinterpret_cast<Word*>(scores), done * kLanes, fresh);
          });
        });
        done += span;
      }
      for (int r = 0; r < height; ++r) merge(state[first + r], fresh[r], width);
    }
  }
}

inline void attend(const Attention& op, const Block& block, int head, int first_chunk,
                   int end_chunk, float* partials, float* scratch) {
  const auto body = op.cache.precision == Precision::int8   ? attend_as<Int8>
                    : op.cache.precision == Precision::bf16 ? attend_as<Bf16>
                                                            : attend_as<Fp32>;
  body(op, block, head, first_chunk, end_chunk, partials, scratch);
}

inline void conclude(const Attention& op, const Block& block, int head, float* partials, int sets) {
  const int count = block.tokens * op.group, dim = op.cache.head_dim, width = op.cache.value_width;
  const Rows<float> state{partials, width + kPartialTail};
  const bool centered = op.cache.precision == Precision::int8;
  const Word* means = centered ? value_row(op.cache, block.pages[0], head, kMeans) : nullptr;
  for (int i = 0; i < count; ++i) {
    for (int set = 1; set < sets; ++set) merge(state[i], state[set * count + i], width);
    float* out = op.out[block.row + i / op.group] + (head * op.group + i % op.group) * dim;
    const float factor = 1 / softmax_of(state[i], width).sum;
    for (int d = 0; d < dim; d += kLanes) {
      const Floats mixed = load(state[i] + d) * factor;
      store(out + d, means ? mixed + load(means + d) : mixed, dim - d);
    }
  }
}

}  // namespace inlaid::INLAID_ISA
