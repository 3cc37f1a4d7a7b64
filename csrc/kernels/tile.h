// The multiply loop behind linear layers and both halves of attention.
#pragma once

#include "kernels/formats.h"

namespace inlaid::INLAID_ISA {

// Prefetch policies, which the loop calls for each step and column. This one fetches nothing.
struct Nothing {
  INLAID_INLINE void operator()(ptrdiff_t, int) const {}
};

// Prefetches `Lines` cache lines in every `Period` steps, from one advancing address.
template <int Lines, int Period = 1>
struct Walking {
  const Word* from;
  int pace = Lines * 16;  // Words a step.

  INLAID_INLINE void operator()(ptrdiff_t step, int column) const {
    if (column < Lines && step % Period == 0) {
      __builtin_prefetch(from + step * pace + column * 16, 0, 2);
    }
  }
};

// Prefetches `lead` words ahead in each column.
struct Leading {
  const Word* const* columns;
  ptrdiff_t lead;

  INLAID_INLINE void operator()(ptrdiff_t step, int column) const {
    if (column * kLanes % 16 == 0) __builtin_prefetch(columns[column] + step * kPanelWidth + lead);
  }
};

// Prefetches a cache line for each 16 columns, from four addresses in turn.
struct Abreast {
  const Word* from[4];

  INLAID_INLINE void operator()(ptrdiff_t step, int column) const {
    const size_t line = step * (kPanelWidth / 16) + column * kLanes / 16;
    if (column * kLanes % 16 == 0) __builtin_prefetch(from[line % 4] + line / 4 * 16, 0, 2);
  }
};

// Height x Width vectors of sums, held in registers. Inputs are broadcast, so nothing is summed
// across lanes, and each sum is the same whatever the tile's shape.
template <class Format, int Height, int Width>
struct Tile {
  typename Format::Sum sums[Height][Width] = {};

  template <class Column>
  INLAID_INLINE void start(const Column& offsets) {
#pragma GCC unroll 8
    for (int r = 0; r < Height; ++r) {
#pragma GCC unroll 16
      for (int c = 0; c < Width; ++c) sums[r][c] = offsets(c);
    }
  }

  // Adds the products of one word of each row and one vector of each column.
  template <class Input = Format, class Row, class Column>
  INLAID_INLINE void add(const Row& input, const Column& weights) {
    // The smaller operand stays in registers while the other is streamed.
    if constexpr (Width <= kTileVectors) {
      Words held[Width];
#pragma GCC unroll 4
      for (int c = 0; c < Width; ++c) held[c] = weights(c);
#pragma GCC unroll 8
      for (int r = 0; r < Height; ++r) {
        const Words row = input(r);
#pragma GCC unroll 4
        for (int c = 0; c < Width; ++c) sums[r][c] = Input::dot(sums[r][c], row, held[c]);
      }
    } else {
#pragma GCC unroll 16
      for (int c = 0; c < Width; ++c) {
        const Words column = weights(c);
#pragma GCC unroll 8
        for (int r = 0; r < Height; ++r) sums[r][c] = Input::dot(sums[r][c], input(r), column);
      }
    }
  }

  // inputs: Height rows, in Format::Input. Column c of the weights starts at columns[c] and
  // advances by `stride` words a step.
  template <class Fetch = Nothing>
  INLAID_INLINE void accumulate(Rows<const Word> inputs, const Word* const (&columns)[Width],
                                ptrdiff_t stride, int steps, Fetch fetch = {}) {
    using Input = typename Format::Input;
    constexpr int kParts = Format::kPerWord / Input::kPerWord;
    for (ptrdiff_t step = 0; step < steps; ++step) {
#pragma GCC unroll 2
      for (int part = 0; part < kParts; ++part) {
        const auto input = [&](int r) { return splat(inputs[r][step * kParts + part]); };
        const auto weights = [&](int c) {
          if (part == 0) fetch(step, c);
          const Words words = load<Words>(columns[c] + step * stride);
          if constexpr (kParts == 2) {
            return Words(Format::half(words, part));
          } else {
            return words;
          }
        };
        add<Input>(input, weights);
      }
    }
  }

  INLAID_INLINE void write(Rows<float> out) const {
#pragma GCC unroll 8
    for (int r = 0; r < Height; ++r) {
#pragma GCC unroll 16
      for (int c = 0; c < Width; ++c) store(out[r] + c * kLanes, sums[r][c]);
    }
  }

  // Writes integer sums as floats, each times its column's unit.
  template <class Column>
  INLAID_INLINE void write(Rows<float> out, const Column& units) const {
#pragma GCC unroll 16
    for (int c = 0; c < Width; ++c) {
      const Floats unit = units(c);
#pragma GCC unroll 8
      for (int r = 0; r < Height; ++r) {
        store(out[r] + c * kLanes, __builtin_convertvector(sums[r][c], Floats) * unit);
      }
    }
  }
};

template <int N>
struct Constant {
  constexpr operator int() const { return N; }
};

// Calls `body` with `n`, which lies in [1, Most], as a compile-time constant.
template <int Most, class Body>
INLAID_INLINE void with_constant(int n, const Body& body) {
  if constexpr (Most > 1) {
    if (n < Most) return with_constant<Most - 1>(n, body);
  }
  body(Constant<Most>{});
}

}  // namespace inlaid::INLAID_ISA
