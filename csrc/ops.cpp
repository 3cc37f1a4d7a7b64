#include "ops.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>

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

float to_float(float x) { return x; }
float to_float(uint16_t bf16) { return std::bit_cast<float>(Word(bf16) << 16); }

// Without branches, so that a loop of these is vectorised.
float to_float(Float16 x) {
  constexpr Word kRebias = (127 - 15) << 23;
  const int magnitude = int(x) & 0x7FFF;
  const Word is_subnormal = -Word(magnitude < 0x0400),
             is_infinite_or_nan = -Word(magnitude >= 0x7C00);
  const Word normal = (Word(magnitude) << 13) + kRebias + (kRebias & is_infinite_or_nan);
  const Word subnormal = std::bit_cast<Word>(magnitude * 0x1p-24f);
  const Word sign = (Word(x) & 0x8000) << 16;
  return std::bit_cast<float>(sign | (subnormal & is_subnormal) | (normal & ~is_subnormal));
}

// Neighbouring rows share cache lines, so one thread packs several.
template <class Body>
void add_packing(Program& program, int rows, size_t scratch_floats, Body body) {
  constexpr int kRows = 32;
  program.add({[=] { return ceil_div(rows, kRows); }, scratch_floats,
               [=](int task, float* line) {
                 for (int row = task * kRows; row < std::min(rows, (task + 1) * kRows); ++row) {
                   body(row, line);
                 }
               }});
}

Epilogue from_row(const Epilogue& all, int row) {
  return {all.activation, all.residual.from(row), all.out.from(row), all.addend.from(row),
          all.factor.from(row)};
}

Linear from_row(const Linear& op, int row) {
  return {op.matrix, op.x.from(row), op.norm, from_row(op.epilogue, row)};
}

}  // namespace

size_t line_floats(int width) { return round_up(width, kRotationBlock) + kPartialTail; }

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

void add_rowwise(Program& program, int rows, size_t scratch_floats,
                 std::function<void(int row, float* scratch)> body) {
  program.add({[=] { return rows; }, scratch_floats, std::move(body)});
}

Matrix describe_matrix(const Kernels& kernels, Precision precision, int outputs, int inputs,
                       bool gated, const Coding& coding) {
  const int padded = is_integer(precision) ? round_up(inputs, kRotationBlock) : inputs;
  const int steps = ceil_div(padded, per_word(precision)), code_words = ceil_div(padded, 8);
  return {.data = nullptr,
          .precision = precision,
          .gated = gated,
          .inputs = inputs,
          .outputs = outputs,
          .steps = steps,
          .input_words =
              precision == Precision::bf16 ? steps * 2 / kernels.bf16_inputs_per_word : steps,
          .depth = precision == Precision::int4 ? code_words + padded / (4 * kInt4Group)
                   : coding.groups              ? code_words + ceil_div(coding.numbers(), 2)
                                                : steps,
          .panels = ceil_div(outputs, kernels.panel_width / (gated ? 2 : 1)),
          .coding = coding};
}

Cache describe_cache(const Kernels& kernels, Precision precision, int pages, int heads,
                     int head_dim) {
  const int key_steps = ceil_div(head_dim, per_word(precision));
  const int value_width = round_up(head_dim, kernels.lanes);
  const int units = precision == Precision::int8 ? 2 * kPageTokens + kValueRows * value_width : 0;
  return {.data = nullptr,
          .precision = precision,
          .pages = pages,
          .heads = heads,
          .head_dim = head_dim,
          .key_steps = key_steps,
          .value_width = value_width,
          .head_words =
              kPageTokens * key_steps + kPageTokens / per_word(precision) * value_width + units};
}

size_t words_in(const Kernels& kernels, const Matrix& matrix) {
  return size_t(matrix.panels) * (matrix.depth + Matrix::kTrailerRows) * kernels.panel_width;
}

size_t words_in(const Cache& cache) { return size_t(cache.pages) * cache.heads * cache.head_words; }

template <class T>
void add_pack(Program& program, const Kernels& kernels, const Matrix& matrix, int first_row,
              int rows, Rows<const T> weights, const float* bias) {
  const size_t line = line_floats(matrix.inputs);
  add_packing(program, rows, 3 * line, [=, &kernels](int row, float* widened) {
    const char* bytes = reinterpret_cast<const char*>(weights[row]);  // Possibly misaligned.
    for (int i = 0, inputs = matrix.inputs; i < inputs; ++i) {
      T weight;
      std::memcpy(&weight, bytes + i * sizeof weight, sizeof weight);
      widened[i] = to_float(weight);
    }
    kernels.pack(matrix, first_row + row, widened, bias ? bias[row] : 0, widened + line);
  });
}

template void add_pack(Program&, const Kernels&, const Matrix&, int, int, Rows<const float>,
                       const float*);
template void add_pack(Program&, const Kernels&, const Matrix&, int, int, Rows<const Float16>,
                       const float*);
template void add_pack(Program&, const Kernels&, const Matrix&, int, int, Rows<const uint16_t>,
                       const float*);

void add_pack_codes(Program& program, const Kernels& kernels, const Matrix& matrix, int first_row,
                    int rows, Rows<const uint8_t> codes, Rows<const int16_t> numbers,
                    const float* units, const float* bias) {
  add_packing(program, rows, 0, [=, &kernels](int row, float*) {
    kernels.pack_codes(matrix, first_row + row, {codes[row], numbers[row], units[row]},
                       bias ? bias[row] : 0);
  });
}

void add_norm(Program& program, const Kernels& kernels, int rows, int width, Rows<const float> x,
              const Norm& norm, Rows<float> out) {
  add_rowwise(program, rows, 0,
              [=, &kernels](int row, float*) { kernels.normalize(x[row], width, norm, out[row]); });
}

void add_activation(Program& program, const Kernels& kernels, int rows, int width,
                    Rows<const float> x, Activation activation, Rows<float> out) {
  add_rowwise(program, rows, 0, [=, &kernels](int row, float*) {
    kernels.activate_row(x[row], width, activation, out[row]);
  });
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

void add_cache_write(Program& program, const Kernels& kernels, int rows, const CacheWrite& op,
                     const AttentionMetadata& metadata) {
  const int heads = op.cache.heads;
  program.add({[=, &metadata] {
                 metadata.check(rows, op.cache.pages, true);
                 return int(metadata.blocks().size()) * heads;
               },
               line_floats(op.cache.head_dim),
               [=, &kernels, &metadata](int task, float* line) {
                 kernels.write_cache(op, metadata.blocks()[task / heads], task % heads, line);
               }});
}

void add_compaction(Program& program, const Kernels& kernels, const Cache& from, const Cache& to,
                    const AttentionMetadata& metadata) {
  program.add({[=, &metadata] {
                 const int sequences = int(metadata.sequences().size());
                 metadata.check(sequences, from.pages, true);
                 return sequences * from.heads;
               },
               line_floats(from.head_dim),
               [=, &kernels, &metadata](int task, float* line) {
                 kernels.compact(from, to, metadata.blocks()[task / from.heads], task % from.heads,
                                 line);
               }});
}

void add_attention(Program& program, const Kernels& kernels, int rows, const Attention& op,
                   AttentionMetadata& metadata) {
  const int heads = op.cache.heads, threads = program.threads();
  const size_t line = line_floats(op.cache.head_dim);
  const size_t queries = size_t(AttentionPlan::most_tokens(kernels, op)) * op.group;
  const size_t partial_floats = op.cache.value_width + kPartialTail;
  const auto plan = std::make_shared<AttentionPlan>();
  const auto partials_of = [=, &metadata](int head, const AttentionPlan::Queries& own, int chunk) {
    const size_t earlier = size_t(chunk - own.first_chunk) * own.block.tokens * op.group;
    return &metadata
                .partials[(head * plan->partials + own.first_partial + earlier) * partial_floats];
  };

  const auto count_tasks = [=, &kernels, &metadata] {
    metadata.check(rows, op.cache.pages, op.causal);
    plan->assign(kernels, op, metadata, rows, threads);
    if (plan->pieces.empty()) return int(plan->queries.size()) * heads;
    const size_t floats = heads * plan->partials * partial_floats;
    metadata.partials.resize(std::max(metadata.partials.size(), floats));
    return int(plan->pieces.size()) * heads;
  };
  const auto attend = [=, &kernels](int task, float* scratch) {
    if (const int pieces = int(plan->pieces.size())) {
      const auto [number, chunk] = plan->pieces[task % pieces];
      const auto& own = plan->queries[number];
      const int head = task / pieces;
      kernels.attend(op, own.block, head, chunk, chunk + 1, partials_of(head, own, chunk), scratch);
      return;
    }
    // Head by head, to reuse its keys; last blocks first, as they see the most.
    const int blocks = int(plan->queries.size()), head = task / blocks;
    const auto& own = plan->queries[blocks - 1 - task % blocks];
    kernels.attend(op, own.block, head, own.first_chunk, own.end_chunk, scratch,
                   scratch + queries * line);
    kernels.conclude(op, own.block, head, scratch, 1);
  };
  program.add({count_tasks, (2 * queries + kMaxTileRows) * line, attend});
  program.add({[=] { return plan->pieces.empty() ? 0 : int(plan->queries.size()) * heads; }, 0,
               [=, &kernels](int task, float*) {
                 const int blocks = int(plan->queries.size()), head = task / blocks;
                 const auto& own = plan->queries[task % blocks];
                 kernels.conclude(op, own.block, head, partials_of(head, own, own.first_chunk),
                                  own.end_chunk - own.first_chunk);
               }});
}

void add_convolution(Program& program, const Kernels& kernels, int rows, int pages,
                     const Convolution& op, const AttentionMetadata& metadata) {
  const auto count_tasks = [=, &metadata] {
    metadata.check(rows, pages, true);
    return int(metadata.blocks().size());
  };
  for (const auto kernel : {kernels.convolve, kernels.remember}) {
    program.add({count_tasks, 0,
                 [=, &metadata](int task, float*) { kernel(op, metadata.blocks()[task]); }});
  }
}

}  // namespace inlaid
