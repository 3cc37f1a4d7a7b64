// The int8 product with Arm's i8mm, whose instruction multiplies two rows by two columns over two
// steps: twice the work of a dot product.
#pragma once

#include "kernels/tile.h"

namespace inlaid::INLAID_ISA {

template <class Format>
concept HasRowPairs = requires { typename Format::Square; };

// Rewrites a panel so that each vector holds two steps of two columns. `out` may be `panel`.
template <class Format>
void pair_steps(const Word* panel, int steps, Word* out) {
  using Square = typename Format::Square;
  static_assert(kPanelWidth <= kPairedPanelWidth || !HasRowPairs<Format>);
  for (int step = 0; step < steps; step += 2, panel += 2 * kPanelWidth, out += 2 * kPanelWidth) {
    Words both[2][kTileVectors];
    __builtin_memcpy(both, panel, sizeof both);
    for (int c = 0; c < 2 * kTileVectors; ++c) {
      store(out + c * kLanes, Square::columns(both[0][c / 2], both[1][c / 2], c % 2));
    }
  }
}

// Gives the sums of `multiply_tile`, from a panel whose steps are paired. An odd row is taken
// twice.
template <class Format, int Height>
[[gnu::noinline]] void multiply_row_pairs(Rows<const Word> inputs, const Word* panel, int steps,
                                          Walking<1> ahead, float* sums) {
  using Square = typename Format::Square;
  Tile<Square, ceil_div(Height, 2), 2 * kTileVectors> tile;
  for (ptrdiff_t step = 0; step < steps; step += 2, panel += 2 * kPanelWidth) {
    ahead(step, 0);
    Words pairs[ceil_div(Height, 2)];
#pragma GCC unroll 4
    for (int r = 0; r < Height; r += 2) {
      pairs[r / 2] = Square::rows(inputs[r] + step, inputs[min(r + 1, Height - 1)] + step);
    }
    tile.add([&](int r) { return pairs[r]; },
             [&](int c) { return load<Words>(panel + c * kLanes); });
  }
#pragma GCC unroll 8
  for (int r = 0; r < Height; ++r) {
#pragma GCC unroll 4
    for (int c = 0; c < kTileVectors; ++c) {
      const auto* squares = tile.sums[r / 2] + 2 * c;
      store(sums + r * kPanelWidth + c * kLanes, Square::row(squares[0], squares[1], r % 2));
    }
  }
}

}  // namespace inlaid::INLAID_ISA
