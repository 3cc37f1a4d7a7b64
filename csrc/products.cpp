// How linear layers and MLPs are cut into tasks, and where their prepared inputs lie.
#include <algorithm>

#include "ops.h"

namespace inlaid {
namespace {

constexpr int kFewRows = 20;  // A product of fewer mostly waits for its weights.

// Rows in blocks of whole tiles, as even as they can be.
struct Blocks {
  int rows, tile_rows, count;

  int first_row(int block) const {
    return std::min(rows, int(int64_t(tiles()) * block / count) * tile_rows);
  }
  int rows_in(int block) const { return first_row(block + 1) - first_row(block); }
  int most_rows() const { return ceil_div(tiles(), count) * tile_rows; }
  int tiles() const { return ceil_div(rows, tile_rows); }
};

// Each block reads all the weights, so blocks are made smaller only if threads would lack tasks.
Blocks blocks_of(const Kernels& kernels, const Matrix& matrix, int rows, int threads) {
  constexpr int kTasksPerThread = 8;
  const int wanted = std::min(ceil_div(kTasksPerThread * threads, matrix.panels),
                              rows / std::max(kFewRows, kernels.tile_rows));
  return {rows, kernels.tile_rows, std::max(ceil_div(rows, kBlockRows), wanted)};
}

// One cache line of padding keeps rows from sharing cache sets.
int operand_stride(const Matrix& matrix) { return round_up(matrix.input_words, 16) + 16; }

size_t derived_words(const Matrix& matrix) {
  if (!matrix.in_four_bits()) return size_t(matrix.steps) * kPairedPanelWidth;
  return size_t(matrix.steps + 2 * matrix.coding.groups) * kMaxPanelWidth;
}

Epilogue from_row(const Epilogue& all, int row) {
  return {all.activation, all.residual.from(row), all.out.from(row), all.addend.from(row),
          all.factor.from(row)};
}

Linear from_row(const Linear& op, int row) {
  return {op.matrix, op.x.from(row), op.norm, from_row(op.epilogue, row)};
}

// A whole product of a block of rows, on one thread.
void run_linear(const Kernels& kernels, const Linear& op, int rows, float* scratch) {
  const Operand inputs = operand_in(scratch, op.matrix, rows);
  kernels.prepare(op.matrix, op.x, rows, op.norm, inputs, scratch);
  kernels.multiply(op.matrix, inputs, rows, 0, op.matrix.panels, op.epilogue);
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

int slices_of(const Kernels& kernels, const Matrix& matrix, int rows, int multiple) {
  constexpr int kSliceWords = 8192;  // Of weights, for up to kFewRows rows. More rows need fewer.
  const int words = kSliceWords / ceil_div(rows, kFewRows);
  const int least = ceil_div(words, matrix.depth * kernels.panel_width);
  const int slices = ceil_div(matrix.panels, round_up(least, panels_at_once(rows)));
  return std::min(matrix.panels, round_up(slices, multiple));
}

void multiply_slice(const Kernels& kernels, const Matrix& matrix, const Operand& inputs, int rows,
                    int slice, int slices, const Epilogue& epilogue) {
  const int64_t panels = matrix.panels;
  kernels.multiply(matrix, inputs, rows, int(panels * slice / slices),
                   int(panels * (slice + 1) / slices), epilogue);
}

Operand SharedInputs::from(int row, float* scratch) const {
  const Operand all = operand_in(program.shared(), matrix, rows);
  return {all.words.from(row), all.scales + row, operand_in(scratch, matrix, 0).derived};
}

SharedInputs add_preparing(Program& program, const Kernels& kernels, const Matrix& matrix, int rows,
                           Rows<const float> x, const Norm& norm) {
  const SharedInputs inputs{program, matrix, rows};
  const int batch = std::clamp(rows / (8 * program.threads()), 1, 16);
  program.reserve_shared(linear_scratch(matrix, rows));
  program.add({[=] { return ceil_div(rows, batch); }, linear_scratch(matrix, 0),
               [=, &kernels](int task, float* scratch) {
                 const int first = task * batch;
                 kernels.prepare(matrix, x.from(first), std::min(batch, rows - first), norm,
                                 inputs.from(first, scratch), scratch);
               }});
  return inputs;
}

void add_linear(Program& program, const Kernels& kernels, int rows, const Linear& op) {
  const Matrix& matrix = op.matrix;
  const int threads = program.threads();
  const Blocks blocks = blocks_of(kernels, matrix, rows, threads);
  const int slices = slices_of(kernels, matrix, std::min(rows, blocks.most_rows()), threads);
  const auto count_tasks = [=] { return blocks.count * slices; };
  const auto multiply = [=, &kernels](int task, const Operand& inputs) {
    const int block = task / slices;
    multiply_slice(kernels, matrix, inputs, blocks.rows_in(block), task % slices, slices,
                   from_row(op.epilogue, blocks.first_row(block)));
  };

  // With so few inputs, each thread prepares them for itself, which costs less than a barrier.
  constexpr int kFewInputs = 8192;
  if (rows == 1 || int64_t(rows) * matrix.inputs <= kFewInputs) {
    const int most = blocks.most_rows();
    const auto prepare = [=, &kernels](int block, float* scratch) {
      kernels.prepare(matrix, op.x.from(blocks.first_row(block)), blocks.rows_in(block), op.norm,
                      operand_in(scratch, matrix, most), scratch);
    };
    program.add(
        {count_tasks, linear_scratch(matrix, most),
         [=](int task, float* scratch) { multiply(task, operand_in(scratch, matrix, most)); },
         prepare, slices});
    return;
  }

  const SharedInputs inputs = add_preparing(program, kernels, matrix, rows, op.x, op.norm);
  program.add({count_tasks, linear_scratch(matrix, 0), [=](int task, float* scratch) {
                 multiply(task, inputs.from(blocks.first_row(task / slices), scratch));
               }});
}

void add_mlp(Program& program, const Kernels& kernels, int rows, const Linear& up,
             const Linear& down) {
  const int threads = program.threads(), least = ceil_div(rows, kBlockRows);
  if (least < 4 * threads) {
    add_linear(program, kernels, rows, up);
    add_linear(program, kernels, rows, down);
    return;
  }
  const Blocks blocks{rows, kernels.tile_rows, round_up(least, threads)};
  // A thread takes its rows through both products, so the wide rows between them stay in its cache.
  const ptrdiff_t stride = line_floats(up.matrix.outputs);
  const size_t hidden = blocks.most_rows() * stride;
  const size_t rest = std::max(linear_scratch(up.matrix, blocks.most_rows()),
                               linear_scratch(down.matrix, blocks.most_rows()));
  program.add({[=] { return blocks.count; }, hidden + rest,
               [=, &kernels](int block, float* scratch) {
                 Linear first = from_row(up, blocks.first_row(block));
                 Linear second = from_row(down, blocks.first_row(block));
                 first.epilogue.out = {scratch, stride};
                 second.x = {scratch, stride};
                 run_linear(kernels, first, blocks.rows_in(block), scratch + hidden);
                 run_linear(kernels, second, blocks.rows_in(block), scratch + hidden);
               }});
}

}  // namespace inlaid
