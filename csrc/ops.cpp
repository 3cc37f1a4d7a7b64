// The ops that go row by row. The others are in packing.cpp, products.cpp and attention.cpp.
#include "ops.h"

namespace inlaid {

size_t line_floats(int width) { return round_up(width, kRotationBlock) + kPartialTail; }

void add_rowwise(Program& program, int rows, size_t scratch_floats,
                 std::function<void(int row, float* scratch)> body) {
  program.add({[=] { return rows; }, scratch_floats, std::move(body)});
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

void add_elementwise(Program& program, const Kernels& kernels, int rows, int width,
                     const Elementwise& op, const Norm& norm) {
  constexpr int kPiece = 16384;  // A row of logits is worth several tasks.
  const int piece = norm.weight ? width : kPiece, pieces = ceil_div(width, piece);
  add_rowwise(program, rows * pieces, 0, [=, &kernels](int task, float*) {
    const int row = task / pieces, first = task % pieces * piece;
    if (norm.weight) kernels.normalize(op.x[row], width, norm, op.out[row]);
    const float* x = norm.weight ? op.out[row] : op.x[row];
    kernels.combine(op, row, x, first, std::min(first + piece, width));
  });
}

void add_positioning(Program& program, const Kernels& kernels, int rows, const CacheWrite& op) {
  add_rowwise(program, rows, 0, [=, &kernels](int row, float*) {
    for (int head = 0; head < op.group; ++head) {
      kernels.position_head(op, row, op.q_norm, op.q[row] + head * op.cache.head_dim);
    }
  });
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
