// How linear layers and MLPs are cut into tasks, and where their prepared inputs lie.
#include <algorithm>

#include "ops.h"

namespace inlaid {
namespace {

// How a product is cut into blocks of rows. Each thread quantizes the blocks that it works on,
// since repeating that work costs less than a barrier.
struct Split {
  int rows, block_rows, blocks;

  Split(const Kernels& kernels, int rows, int threads) : rows(rows) {
    blocks = ceil_div(rows, kBlockRows);
    if (blocks >= threads) blocks = round_up(blocks, threads);
    block_rows = round_up(ceil_div(rows, blocks), kernels.tile_rows);
    blocks = ceil_div(rows, block_rows);
  }

  int first_row(int block) const { return block * block_rows; }
  int rows_in(int block) const { return std::min(block_rows, rows - first_row(block)); }
};

// How many tasks share a block's panels. Tasks are small, so that threads finish together even if
// one is held up.
int slices_of(const Kernels& kernels, const Matrix& matrix, int rows, int threads) {
  constexpr int kSliceWords = 8192;
  const int least = ceil_div(kSliceWords, matrix.depth * kernels.panel_width);
  const int slices = ceil_div(matrix.panels, round_up(least, panels_at_once(rows)));
  return std::min(matrix.panels, round_up(slices, threads));
}

// One cache line of padding keeps rows from sharing cache sets.
int operand_stride(const Matrix& matrix) { return round_up(matrix.input_words, 16) + 16; }

size_t derived_words(const Matrix& matrix) {
  if (!matrix.in_four_bits()) return size_t(matrix.steps / kRunSteps) * kMaxPanelWidth;
  return size_t(matrix.steps + 2 * matrix.coding.groups) * kMaxPanelWidth;
}

Epilogue from_row(const Epilogue& all, int row) {
  return {all.activation, all.residual.from(row), all.out.from(row), all.addend.from(row),
          all.factor.from(row)};
}

Linear from_row(const Linear& op, int row) {
  return {op.matrix, op.x.from(row), op.norm, from_row(op.epilogue, row)};
}

}  // namespace

size_t linear_scratch(const Matrix& matrix, int rows) {
  return line_floats(matrix.inputs) + derived_words(matrix) +
         size_t(rows) * (operand_stride(matrix) + 1);
}

Operand operand_in(float* scratch, const Matrix& matrix, int rows) {
  Word* derived = reinterpret_cast<Word*>(scratch + line_floats(matrix.inputs));
  const Rows<Word> words{derived + derived_words(matrix), operand_stride(matrix)};
  return {words, reinterpret_cast<float*>(words[rows]), derived};
}

void run_linear(const Kernels& kernels, const Linear& op, int rows, int slice, int slices,
                float* scratch) {
  const Matrix& matrix = op.matrix;
  const Operand operand = operand_in(scratch, matrix, rows);
  kernels.prepare(matrix, op.x, rows, op.norm, operand, scratch);
  kernels.multiply(matrix, operand, rows, matrix.panels * slice / slices,
                   matrix.panels * (slice + 1) / slices, op.epilogue);
}

void add_linear(Program& program, const Kernels& kernels, int rows, const Linear& op) {
  const Split split(kernels, rows, program.threads());
  const int panels = op.matrix.panels,
            slices = slices_of(kernels, op.matrix, rows, program.threads());
  const auto multiply = [=, &kernels](int task, float* scratch) {
    const int block = task / slices;
    const int64_t slice = task % slices;
    kernels.multiply(op.matrix, operand_in(scratch, op.matrix, split.block_rows),
                     split.rows_in(block), int(panels * slice / slices),
                     int(panels * (slice + 1) / slices),
                     from_row(op.epilogue, split.first_row(block)));
  };
  const auto prepare = [=, &kernels](int block, float* scratch) {
    kernels.prepare(op.matrix, op.x.from(split.first_row(block)), split.rows_in(block), op.norm,
                    operand_in(scratch, op.matrix, split.block_rows), scratch);
  };
  program.add({[=] { return split.blocks * slices; }, linear_scratch(op.matrix, split.block_rows),
               multiply, prepare, slices});
}

void add_mlp(Program& program, const Kernels& kernels, int rows, const Linear& up,
             const Linear& down) {
  const Split split(kernels, rows, program.threads());
  if (split.blocks < 4 * program.threads()) {
    add_linear(program, kernels, rows, up);
    add_linear(program, kernels, rows, down);
    return;
  }
  // A thread takes its rows through both products, so the wide rows between them stay in its cache.
  const ptrdiff_t stride = line_floats(up.matrix.outputs);
  const size_t hidden = split.block_rows * stride;
  const size_t rest = std::max(linear_scratch(up.matrix, split.block_rows),
                               linear_scratch(down.matrix, split.block_rows));
  program.add({[=] { return split.blocks; }, hidden + rest,
               [=, &kernels](int block, float* scratch) {
                 Linear first = from_row(up, split.first_row(block));
                 Linear second = from_row(down, split.first_row(block));
                 first.epilogue.out = {scratch, stride};
                 second.x = {scratch, stride};
                 run_linear(kernels, first, split.rows_in(block), 0, 1, scratch + hidden);
                 run_linear(kernels, second, split.rows_in(block), 0, 1, scratch + hidden);
               }});
}

}  // namespace inlaid
