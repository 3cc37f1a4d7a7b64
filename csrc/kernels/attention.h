// Flash attention over pages, for encoders, prefill and decode alike.
//
// Each chunk of keys gets a softmax of its own, and chunks are merged in order. Hidden keys add
// exact zeros. So a query's result is the same to the bit in any block, and whether one thread
// walks its chunks or several share them.
#pragma once

#include "kernels/attention_products.h"

namespace inlaid::INLAID_ISA {

struct KeyRange {
  int begin, end;
};

inline KeyRange visible_keys(const Attention& op, const Block& block, int token, int chunk) {
  const int end = op.causal ? block.index + token + 1 : block.length;
  const int begin = op.window ? end - op.window : 0;
  const int ahead = op.ahead.data ? min(int(*op.ahead[block.row + token]), block.length - end) : 0;
  return {max(begin, chunk * kKeyChunk), min(end + ahead, (chunk + 1) * kKeyChunk)};
}

// What the block's tokens from `first` to `last` see of a chunk, from the start of a page.
inline Keys keys_seen(const Attention& op, const Block& block, int head, int first, int last,
                      int chunk) {
  const int begin = visible_keys(op, block, first, chunk).begin;
  const int end = visible_keys(op, block, last, chunk).end;
  return {op.cache, block.pages, head, begin < end ? begin - begin % kPageTokens : end, end};
}

// Copies the units of the values to their places in the chunk. The rest of the last page gets
// zeros: a NaN left by its last owner would survive a zero weight.
inline void gather_units(const Keys& keys, float* units) {
  for (int key = keys.begin; key < round_up(keys.end, kPageTokens); key += kLanes) {
    const Floats found =
        load(keys.page_of(key) + units_offset(keys.cache) + kPageTokens + key % kPageTokens);
    store(units + key % kKeyChunk, lane_numbers() < keys.end - key ? found : Floats{});
  }
}

// What one of a query's raw scores is worth. It is kept beside the query's partial.
inline float& unit_in(float* partial, int width) { return partial[width + kPartialTail - 1]; }

// Writes a query as words, and returns their unit. `line` is scratch.
template <class Format>
INLAID_INLINE float encode_query(const float* q, int size, Word* out, float* line) {
  if constexpr (Compact<Format>) {
    const float unit = query_unit(q, size);
    encode_row<Int8>(q, size, out, 1 / unit, Int8::kInputs.offset);
    return unit;
  } else if constexpr (Scaled<Format>) {
    __builtin_memcpy(line, q, size * sizeof(float));
    if (Turned<Format>) turn_head(line, size);
    const float unit = unit_of(line, size, Int16::kPeak);
    encode_row<Int16>(line, size, out, 1 / unit);
    return unit;
  } else {
    encode_row<typename Format::Input>(q, size, out);
    return 1;
  }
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
  const auto seen_by_all = [&](int chunk) {
    return keys_seen(op, block, head, 0, block.tokens - 1, chunk);
  };
  const auto fetch_units = [&](int chunk) {
    if (Scaled<Format>) fetch_pages(seen_by_all(chunk), units_offset(cache), cache.head_words);
  };
  if (first_chunk == 0) {  // No earlier chunk has fetched it.
    fetch_pages(seen_by_all(0), 0, values_offset(cache));
    fetch_units(0);
  }
  const auto place = [&](auto rows, int i) {
    return rows[block.row + i / op.group] + (head * op.group + i % op.group) * dim;
  };
  // A head's rows lie far apart, so those of the next tile are fetched while this one is computed.
  const auto begin_query = [&](int i) {
    if (i + kTileRows < count) prefetch(place(op.q, i + kTileRows), dim);
    unit_in(state[i], width) = encode_query<Format>(place(op.q, i), dim, queries[i], fresh[0]);
    softmax_of(state[i], width) = {kHidden, 0};
  };
  for (int i = 0; i < min(kTileRows, count); ++i) prefetch(place(op.q, i), dim);

  alignas(64) float scores[kTileRows][kKeyChunk], units[kKeyChunk];
  static_assert(kKeyChunk % kPanelWidth == 0);
  for (int chunk = first_chunk; chunk < end_chunk; ++chunk) {
    if (Scaled<Format>) gather_units(seen_by_all(chunk), units);
    for (int first = 0; first < count; first += kTileRows) {
      const int height = min(kTileRows, count - first);
      for (int i = first; chunk == first_chunk && i < first + height; ++i) begin_query(i);
      const Keys keys =
          keys_seen(op, block, head, first / op.group, (first + height - 1) / op.group, chunk);
      if (keys.begin == keys.end) continue;
      const int padded = round_up(keys.end - keys.begin, kScoreUnit<Input>);

      with_constant<kTileRows>(height, [&](auto kHeight) {
        score_keys<Format, kHeight>(keys, {queries[first], queries.stride}, first == 0, scores[0]);
      });
      if (first == 0) fetch_units(chunk + 1);
      // Row by row within each phase, so that the rows hide one another's latencies.
      Scores rows[kTileRows];
      for (int r = 0; r < height; ++r) {
        const int token = (first + r) / op.group;
        const KeyRange seen = visible_keys(op, block, token, chunk);
        const float scale = unit_in(state[first + r], width) * op.scale;
        float* row = scores[r];
        if (chunk + 1 == end_chunk) prefetch(place(op.out, first + r), dim);
        if (op.bias.data) {
          const int query_head = head * op.group + (first + r) % op.group;
          const float* bias = op.bias[block.row + token] + query_head * op.extent;
          const int own = block.index + token + (op.causal ? 0 : op.extent / 2);
          const int end = min(seen.end, own + 1);
          for (int key = max(seen.begin, own - op.extent + 1); key < end; ++key) {
            row[key - keys.begin] += bias[own - key] / scale;
          }
        }
        for (int i = 0; i < min(seen.begin - keys.begin, padded); ++i) row[i] = kHidden;
        for (int i = max(seen.end - keys.begin, 0); i < padded; ++i) row[i] = kHidden;
        const float factor = scale * (op.gain.data ? *op.gain[block.row + token] : 1) * kLog2E;
        rows[r] = {row, padded, factor, top_score(row, padded) * factor};
      }
      for (int r = 0; r < height; ++r) {
        softmax_of(fresh[r], width) = exponentiate<Format>(rows[r], units + keys.begin % kKeyChunk);
      }
      for (int done = 0, vectors = width / kLanes; done < vectors;) {
        const int span = ceil_div(vectors - done, ceil_div(vectors - done, kTileVectors));
        with_constant<kTileRows>(height, [&](auto kHeight) {
          with_constant<kTileVectors>(span, [&](auto kWidth) {
            weigh_values<Format, decltype(kHeight){}, kWidth>(keys, first ? 0 : block.length,
                                                              scores[0], done * kLanes, fresh);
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
  constexpr decltype(&attend_as<Fp32>) kBodies[] = {
      attend_as<Fp32>, attend_as<Bf16>, attend_as<Int16>, attend_as<WidenedInt8>, attend_as<Int8>};
  kBodies[int(op.cache.format)](op, block, head, first_chunk, end_chunk, partials, scratch);
}

template <class Format>
void score_as(const Attention& op, const Block& block, int head, float* line, Word* query) {
  const int dim = op.cache.head_dim;
  alignas(64) float scores[kKeyChunk];
  for (int row = block.row; row < block.row + block.tokens; ++row) {
    const float scale = op.scale * encode_query<Format>(op.q[row] + head * dim, dim, query, line);
    for (int chunk = 0; chunk * kKeyChunk < block.length; ++chunk) {
      const Keys keys = keys_seen(op, block, head / op.group, 0, 0, chunk);
      score_keys<Format, 1>(keys, {query, 0}, false, scores);
      for (int key = keys.begin; key < keys.end; ++key) {
        op.out[row][key] = scale * scores[key - keys.begin];
      }
    }
  }
}

inline void score(const Attention& op, const Block& block, int head, float* line, Word* query) {
  constexpr decltype(&score_as<Fp32>) kBodies[] = {score_as<Fp32>, score_as<Bf16>, score_as<Int16>,
                                                   score_as<WidenedInt8>};
  kBodies[int(op.cache.format)](op, block, head, line, query);
}

inline void conclude(const Attention& op, const Block& block, int head, float* partials, int sets) {
  const Cache& cache = op.cache;
  const int count = block.tokens * op.group, dim = cache.head_dim, width = cache.value_width;
  const Rows<float> state{partials, width + kPartialTail};
  const Word* means = cache.format == CacheFormat::compact
                          ? keys_at(cache, block.pages[0], head) + value_row_offset(cache, kMeans)
                          : nullptr;
  for (int i = 0; i < count; ++i) {
    for (int set = 1; set < sets; ++set) merge(state[i], state[set * count + i], width);
    if (cache.format == CacheFormat::int8) turn_head(state[i], dim);
    float* out = op.out[block.row + i / op.group] + (head * op.group + i % op.group) * dim;
    const float factor = 1 / softmax_of(state[i], width).sum;
    for (int d = 0; d < dim; d += kLanes) {
      const Floats mixed = load(state[i] + d) * factor;
      store(out + d, means ? mixed + load(means + d) : mixed, dim - d);
    }
  }
}

}  // namespace inlaid::INLAID_ISA
