// The product of a linear layer: which loop multiplies its tiles, and what each loop prefetches.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/row_pairs.h"

namespace inlaid::INLAID_ISA {

constexpr int kLinesPerStep = kPanelWidth / 16;  // Cache lines of a panel.

template <class Format, int Height, class Fetch>
[[gnu::noinline]] void multiply_tile(Rows<const Word> inputs, const Word* panel, int steps,
                                     Fetch ahead, float* sums) {
  const Word* columns[kTileVectors];
  for (int c = 0; c < kTileVectors; ++c) columns[c] = panel + c * kLanes;
  Tile<Format, Height, kTileVectors> tile;
  tile.accumulate(inputs, columns, kPanelWidth, steps, ahead);
  tile.write({sums, kPanelWidth});
}

// Multiplies a tile by several neighbouring panels at once, and near their ends prefetches the next
// panels. `sums` is [Height][Panels][kPanelWidth].
template <class Format, int Height, int Panels>
[[gnu::noinline]] void multiply_panels(const Matrix& matrix, Rows<const Word> inputs, int first,
                                       float* sums) {
  constexpr int kLeadSteps = kRunSteps, kWidth = Panels * kTileVectors;
  const Word* columns[kWidth];
  for (int c = 0; c < kWidth; ++c) {
    columns[c] = panel_at(matrix, first + c / kTileVectors) + c % kTileVectors * kLanes;
  }
  Tile<Format, Height, kWidth> tile;
  const int early = max(0, matrix.steps - kLeadSteps);
  ptrdiff_t lead = kLeadSteps * kPanelWidth;
  tile.accumulate(inputs, columns, kPanelWidth, early, Leading{columns, lead});

  inputs.data += input_words(matrix.precision, early);
  for (const Word*& column : columns) column += early * kPanelWidth;
  lead += panel_at(matrix, Panels - 1) - matrix.data;
  tile.accumulate(inputs, columns, kPanelWidth, matrix.steps - early, Leading{columns, lead});
  tile.write({sums, Panels * kPanelWidth});
}

// One task: a block of rows times some panels. Each sum is the same in all of these loops.
template <class Format>
struct Product {
  static constexpr bool kInteger = Format::kPerWord == 4 || __is_same(Format, Int16);

  const Matrix& matrix;
  const Operand& x;
  int rows, first_panel, end_panel;
  const Epilogue& epilogue;
  int tiles = ceil_div(rows, kTileRows), steps = matrix.steps;

  // For one or two rows.
  template <int Height>
  void stream_panels() const {
    constexpr int kMost = panels_at_once(Height);
    alignas(64) float sums[Height * kMost * kPanelWidth];
    for (int p = first_panel; p < end_panel;) {
      const int count = ceil_div(end_panel - p, ceil_div(end_panel - p, kMost));
      with_constant<kMost>(count, [&](auto kPanels) {
        multiply_panels<Format, Height, kPanels>(matrix, {x.words.data, x.words.stride}, p, sums);
      });
      for (int i = 0; i < count; ++i, ++p) {
        for (int r = 0; r < Height; ++r) {
          const float* own = sums + (r * count + i) * kPanelWidth;
          finisher<kInteger>(matrix, p, epilogue)(matrix, p, own, x.scales, r, 1, epilogue);
        }
      }
    }
  }

  // A lone tile prefetches within its panel.
  void lone_tile() const {
    for_each_tile([&](auto kHeight, const Work& work) {
      const Walking<kLinesPerStep> ahead{work.panel + kStreamAhead};
      multiply_tile<Format, kHeight>(work.inputs, work.panel, steps, ahead, work.sums);
    });
  }

  // Tiles that share a panel each prefetch their part of the next.
  void shared_panels() const {
    constexpr int kMostLines = ceil_div(kLinesPerStep, 2);
    const int pace = min(16 * kMostLines, ceil_div(matrix.depth * kPanelWidth, tiles * steps));
    for_each_tile([&](auto kHeight, const Work& work) {
      const Word* weights = expanded(work);
      with_constant<kMostLines>(ceil_div(pace, 16), [&](auto kLines) {
        const Walking<kLines, kFetchPeriod<Format>> ahead{share_of_next(work, steps * pace), pace};
        multiply_tile<Format, decltype(kHeight){}>(work.inputs, weights, steps, ahead, work.sums);
      });
    });
  }

  // int4, multiplied from its codes.
  void from_codes() const {
    constexpr int kBlockLines = (kBlockCodeRows + 1) * kLinesPerStep;
    const int lines = ceil_div(kBlockLines, tiles);
    for_each_tile([&](auto kHeight, const Work& work) {
      const Word* ahead =
          tiles > 1 ? share_of_next(work, steps * lines) : work.panel + kStreamAhead;
      multiply_codes<Format, kHeight>(work.inputs, work.panel, steps, ahead, lines, work.sums);
    });
  }

  // int8 or int4, on Arm's matrix instructions.
  void in_row_pairs() const {
    const int pace = ceil_div(matrix.depth * kPanelWidth, tiles * steps);
    for_each_tile([&](auto kHeight, const Work& work) {
      if (work.tile == 0) pair_steps<Format>(expanded(work), steps, x.derived);
      const Walking<1> ahead{share_of_next(work, steps * pace), pace};
      multiply_row_pairs<Format, kHeight>(work.inputs, x.derived, steps, ahead, work.sums);
    });
  }

  struct Work {
    const Word* panel;
    int tile;
    Rows<const Word> inputs;
    float* sums;  // [height][kPanelWidth]
  };

  const Word* share_of_next(const Work& work, int words) const {
    return work.panel + (matrix.depth + Matrix::kTrailerRows) * kPanelWidth + work.tile * words;
  }

  // The panel in whole words. If it is in 4 bits, its first tile expands it for all.
  const Word* expanded(const Work& work) const {
    if (!matrix.in_four_bits()) return work.panel;
    if (work.tile > 0) return x.derived;
    if constexpr (kInteger) {
      expand_int4(matrix, work.panel, x.derived);
    } else {
      const Word* units = work.panel + (matrix.depth + Matrix::kScale) * kPanelWidth;
      float* tables = reinterpret_cast<float*>(x.derived + steps * kPanelWidth);
      expand_codes<Format>(matrix, work.panel, units, x.derived, tables);
    }
    return x.derived;
  }

  // Panel by panel, has `multiply` fill each tile's sums, and finishes them.
  template <class Multiply>
  void for_each_tile(const Multiply& multiply) const {
    const int lower = rows / tiles, taller = rows % tiles, width = outputs_per_panel(matrix);
    alignas(64) float sums[kTileRows * kPanelWidth];
    for (int p = first_panel; p < end_panel; ++p) {
      const auto finish = finisher<kInteger>(matrix, p, epilogue);
      for (int t = 0, row = 0; t < tiles; ++t) {
        const int height = lower + (t < taller);
        // The output is rarely in the cache, so it is prefetched during the product.
        for (int r = row; r < row + height; ++r) {
          for (int c = 0; c < width; c += 16) {
            __builtin_prefetch(epilogue.out[r] + p * width + c, 1);
            if (epilogue.residual.data) __builtin_prefetch(epilogue.residual[r] + p * width + c);
          }
        }
        const Work work{panel_at(matrix, p), t, {x.words[row], x.words.stride}, sums};
        with_constant<kTileRows>(height, [&](auto kHeight) { multiply(kHeight, work); });
        finish(matrix, p, sums, x.scales, row, height, epilogue);
        row += height;
      }
    }
  }
};

template <class Format>
void multiply_words(const Product<Format>& product) {
  if constexpr (HasRowPairs<Format>) {
    if (product.tiles > 1) return product.in_row_pairs();
  }
  if (product.tiles > 1 || product.matrix.in_four_bits()) return product.shared_panels();
  if (panels_at_once(product.rows) == 1) return product.lone_tile();
  with_constant<2>(product.rows, [&](auto kHeight) { product.template stream_panels<kHeight>(); });
}

// Without short sums, expanding a panel once costs less than doing so for each of several tiles.
template <class Format>
void multiply_int4(const Product<Format>& product) {
  if constexpr (!HasShortSums<Format>) {
    if (product.tiles > 1) return multiply_words(product);
  }
  product.from_codes();
}

inline void multiply(const Matrix& matrix, const Operand& x, int rows, int first_panel,
                     int end_panel, const Epilogue& epilogue) {
  switch (matrix.precision) {
    case Precision::int4:
      return multiply_int4<Int8>({matrix, x, rows, first_panel, end_panel, epilogue});
    case Precision::int8:
      return multiply_words<LinearInt8>({matrix, x, rows, first_panel, end_panel, epilogue});
    case Precision::int16:
      return multiply_words<Int16>({matrix, x, rows, first_panel, end_panel, epilogue});
    case Precision::bf16:
      return multiply_words<Bf16>({matrix, x, rows, first_panel, end_panel, epilogue});
    case Precision::fp32:
      return multiply_words<Fp32>({matrix, x, rows, first_panel, end_panel, epilogue});
  }
}

}  // namespace inlaid::INLAID_ISA
