// Attention's two products, for one tile of queries and one chunk of keys.
//
// Decoding waits on memory, so reading a chunk's keys fetches its values, and reading those fetches
// the next chunk's keys. Only a block's first tile of queries does so.
#pragma once

#include "kernels/softmax.h"
#include "kernels/tile.h"

namespace inlaid::INLAID_ISA {

// Neighbouring tokens of one sequence and head in the cache.
struct Keys {
  const Cache& cache;
  const int* pages;
  int head, begin, end;

  // Where the page that holds `token` starts.
  INLAID_INLINE const Word* page_of(unsigned token) const {
    return keys_at(cache, pages[token / kPageTokens], head);
  }
};

constexpr unsigned kFetchedKeys = 4 * kPageTokens;

// Prefetches the four pages around `key`, but none past the key `end`, starting `offset` words into
// the head.
inline Abreast four_pages(const Keys& keys, int key, int end, int offset) {
  Abreast fetch;
  for (int i = 0; i < 4; ++i) {
    const int token = key / kFetchedKeys * kFetchedKeys + i * kPageTokens;
    fetch.from[i] = keys.page_of(min(token, end - 1)) + offset;
  }
  return fetch;
}

// Prefetches the words [first, end) of each page.
INLAID_INLINE void fetch_pages(const Keys& keys, int first, int end) {
  for (int word = first; word < end; word += 16) {
    for (int key = keys.begin; key < keys.end; key += kPageTokens) {
      __builtin_prefetch(keys.page_of(key) + word, 0, 2);
    }
  }
}

// scores[r][key - keys.begin] = queries[r] . key, in whole panels.
template <class Format, int Height>
[[gnu::noinline]] void score_keys(const Keys& keys, Rows<const Word> queries, bool fetches,
                                  float* scores) {
  const int steps = keys.cache.key_steps, units = units_offset(keys.cache);
  for (int first = keys.begin; first < keys.end; first += kPanelWidth) {
    const Word* columns[kTileVectors];
    for (int c = 0; c < kTileVectors; ++c) {
      const unsigned key =
          kPanelWidth <= kPageTokens || first + c * kLanes < keys.end ? first + c * kLanes : first;
      columns[c] = kPanelWidth <= kPageTokens && c ? columns[0] + c * kLanes
                                                   : keys.page_of(key) + key % kPageTokens;
    }
    const auto unit = [&](int c) { return load(columns[c] + units); };
    const auto offset = [&](int c) { return load<Ints>(columns[c] + units + kPageTokens); };
    const Rows<float> out{scores + first - keys.begin, kKeyChunk};
    Tile<Format, Height, kTileVectors> tile;
    if constexpr (HasShortSums<Format>) {
      using Short = typename Format::Short;
      Tile<Short, Height, kTileVectors> run;
      run.start([&](int c) { return typename Short::Sum(offset(c)); });
#pragma GCC unroll 4
      for (ptrdiff_t step = 0; step < steps; ++step) {
        run.add([&](int r) { return splat(queries[r][step]); },
                [&](int c) { return load<Words>(columns[c] + step * kPageTokens); });
      }
      for (int r = 0; r < Height; ++r) {
        for (int c = 0; c < kTileVectors; ++c) tile.sums[r][c] = Short::widen(run.sums[r][c]);
      }
    } else if constexpr (Compact<Format>) {
      tile.start(offset);
      tile.accumulate(queries, columns, kPageTokens, steps);
    } else if (fetches) {
      const int values = (kPageTokens + first % kFetchedKeys / 4) * steps;
      tile.accumulate(queries, columns, kPageTokens, steps,
                      four_pages(keys, first, keys.end, values));
    } else {
      tile.accumulate(queries, columns, kPageTokens, steps);
    }
    if constexpr (Compact<Format> || Scaled<Format>) {
      tile.write(out, unit);
    } else {
      tile.write(out);
    }
  }
}

// Adds up the weighted values of a compact cache in short sums: one run for each word of a page.
template <class Format, int Height, int Width>
INLAID_INLINE void weigh_in_runs(const Keys& keys, Rows<const Word> weights, int column,
                                 Tile<Format, Height, Width>& tile) {
  using Short = typename Format::Short;
  constexpr int kPages = kKeyChunk / kPageTokens, kWords = kPageTokens / Format::kPerWord;
  const int pages = ceil_div(keys.end - keys.begin, kPageTokens);
  const Word* values[kPages] = {};
  for (int page = 0; page < pages; ++page) {
    values[page] = keys.page_of(keys.begin + page * kPageTokens) + values_offset(keys.cache);
  }
  for (ptrdiff_t word = 0, at = column; word < kWords; ++word, at += keys.cache.value_width) {
    Tile<Short, Height, Width> run;
#pragma GCC unroll 8
    for (int page = 0; page < kPages; ++page) {
      if (page && page == pages) break;
      run.add([&](int r) { return splat(weights[r][page * kWords + word]); },
              [&](int c) { return load<Words>(values[page] + at + c * kLanes); });
    }
#pragma GCC unroll 8
    for (int r = 0; r < Height; ++r) {
      const Words scales = splat(weights[r][kWeightScales + 4 * word]);
      for (int c = 0; c < Width; ++c) {
        tile.sums[r][c] = Int16::dot(tile.sums[r][c], scales, Words(run.sums[r][c]));
      }
    }
  }
}

// out[r] = the sum of weights[r][key - keys.begin] * value, for Width vectors from `column` on.
template <class Format, int Height, int Width>
[[gnu::noinline]] void weigh_values(const Keys& keys, int fetch_end, const float* scores,
                                    int column, Rows<float> out) {
  const Cache& cache = keys.cache;
  const Rows<const Word> weights{reinterpret_cast<const Word*>(scores), kKeyChunk};
  const auto row = [&](ValueRow name, int c) {
    return keys.page_of(keys.begin) + value_row_offset(cache, name) + column + c * kLanes;
  };
  Tile<Format, Height, Width> tile;
  if constexpr (HasShortSums<Format>) {
    weigh_in_runs(keys, weights, column, tile);
  } else {
    if constexpr (Compact<Format>) tile.start([&](int c) { return load<Ints>(row(kOffsets, c)); });
    for (int first = keys.begin; first < keys.end; first += kPageTokens) {
      const Word* values = keys.page_of(first) + values_offset(cache) + column;
      const Word* columns[Width];
      for (int c = 0; c < Width; ++c) columns[c] = values + c * kLanes;
      const int steps = ceil_div(min(kPageTokens, keys.end - first), Format::kPerWord);
      const Rows<const Word> inputs{weights.data + (first - keys.begin) / Format::Input::kPerWord,
                                    kKeyChunk};
      if (const int later = first + kKeyChunk; !Compact<Format> && later < fetch_end) {
        const int offset =
            (column * kPageTokens + later % kFetchedKeys / 4 * Width * kLanes) / Format::kPerWord;
        tile.accumulate(inputs, columns, cache.value_width, steps,
                        four_pages(keys, later, fetch_end, offset));
      } else {
        tile.accumulate(inputs, columns, cache.value_width, steps);
      }
    }
  }
  out.data += column;
  if constexpr (Compact<Format>) {
    tile.write(out, [&](int c) { return load(row(kUnits, c)); });
  } else if constexpr (Scaled<Format>) {
#pragma GCC unroll 8
    for (int r = 0; r < Height; ++r) {
      const float unit = scores[r * kKeyChunk + kWeightScales];
      for (int c = 0; c < Width; ++c) {
        store(out[r] + c * kLanes, __builtin_convertvector(tile.sums[r][c], Floats) * unit);
      }
    }
  } else {
    tile.write(out);
  }
}

}  // namespace inlaid::INLAID_ISA
